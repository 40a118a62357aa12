// Chooses among the copies of the kernels at run time.
#include <algorithm>
#include <map>

#if defined(__x86_64__)
#include <cpuid.h>
#endif

#include "core/call.h"

namespace fusednorm {
namespace {

// By instruction set and name. Never destroyed, since a framework may run a kernel after main().
auto& kernels() {
  static auto* const all = new std::map<std::pair<std::string, std::string>, Kernel>;
  return *all;
}

#if defined(__x86_64__)
// `__builtin_cpu_supports` relies on the compiler's runtime, and Zig's answers no to everything.
struct Features {
  unsigned basic = 0, extended = 0, saved_registers = 0;

  Features() {
    unsigned unused;
    __get_cpuid(1, &unused, &unused, &basic, &unused);
    __get_cpuid_count(7, 0, &unused, &extended, &unused, &unused);
    if (basic & bit_OSXSAVE) asm("xgetbv" : "=a"(saved_registers), "=d"(unused) : "c"(0));
  }
};

bool has_all(unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; }

// The system must also save those registers when it switches between threads.
bool has_avx2() {
  const Features cpu;
  return has_all(cpu.basic, bit_AVX | bit_FMA | bit_F16C) && has_all(cpu.extended, bit_AVX2) &&
         has_all(cpu.saved_registers, 0x06);
}

bool has_avx512() {
  const Features cpu;
  return has_avx2() && has_all(cpu.saved_registers, 0xe6) &&
         has_all(cpu.extended, bit_AVX512F | bit_AVX512BW | bit_AVX512VL | bit_AVX512DQ);
}
#endif

}  // namespace

const std::vector<std::string>& targets() {
  static const auto* const supported = [] {
    auto* found = new std::vector<std::string>;
#if defined(__x86_64__)
    if (has_avx512()) found->push_back("avx512");
    if (has_avx2()) found->push_back("avx2");
#endif
    found->push_back(kNarrowestTarget);
    return found;
  }();
  return *supported;
}

bool multiplies_in([[maybe_unused]] DType half) {
#if defined(__x86_64__)
  unsigned unused, first_edx = 0, second_eax = 0;
  __get_cpuid_count(7, 0, &unused, &unused, &unused, &first_edx);
  __get_cpuid_count(7, 1, &second_eax, &unused, &unused, &unused);
  // The bits are AVX512_BF16 and AVX512_FP16. Each processor with AMX has them too.
  return has_avx512() && (half == DType::kBFloat16 ? second_eax >> 5 & 1 : first_edx >> 23 & 1);
#else
  return true;  // Nothing has been measured on ARM, so there the framework keeps such products.
#endif
}

void add_kernel(const char* target, Kernel kernel) { kernels()[{target, kernel.name}] = kernel; }

std::vector<std::string> kernel_names() {
  std::vector<std::string> names;
  for (const auto& [key, kernel] : kernels()) {
    if (key.first == kNarrowestTarget) names.push_back(kernel.name);
  }
  return names;
}

Kernel find_kernel(const std::string& target, const std::string& name) {
  const auto found = kernels().find({target, name});
  require(found != kernels().end() && std::count(targets().begin(), targets().end(), target),
          "The signature names no kernel that this CPU can run.");
  return found->second;
}

}  // namespace fusednorm
