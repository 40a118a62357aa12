// How a thread's processor treats floating-point numbers while it runs a kernel.
#pragma once

#include <cstdint>

namespace fusednorm {

// While one of these lives, subnormal numbers count as zero, as they do on TensorFlow's and XLA's
// threads. Many processors take a hundred times as long over them. Every thread of a loop has one,
// so a task rounds alike wherever it runs.
class FlushingSubnormals {
 public:
  FlushingSubnormals() { set(kFlushing); }
  ~FlushingSubnormals() { set(outer_); }

 private:
#if defined(__x86_64__)
  // MXCSR: flush results and operands, mask every exception, and round to the nearest.
  static constexpr std::uint64_t kFlushing = 0x9fc0;
  static std::uint64_t get() { return __builtin_ia32_stmxcsr(); }
  static void set(std::uint64_t mode) { __builtin_ia32_ldmxcsr(mode); }
#elif defined(__aarch64__)
  static constexpr std::uint64_t kFlushing = 1 << 24;  // The FZ bit of FPCR.
  static std::uint64_t get() {
    std::uint64_t mode;
    asm volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
  }
  static void set(std::uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode) : "memory"); }
#else
  static constexpr std::uint64_t kFlushing = 0;
  static std::uint64_t get() { return 0; }
  static void set(std::uint64_t) {}
#endif

  const std::uint64_t outer_ = get();
};

}  // namespace fusednorm
