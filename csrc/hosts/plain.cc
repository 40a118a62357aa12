// Plain C: the kernels on raw pointers, for PyTorch, and what Python asks about the library.
#include <chrono>

#include "core/kept.h"
#include "core/system.h"
#include "core/thread_pool.h"
#include "core/tiling.h"

namespace fusednorm {
namespace {

class PlainCall : public Call {
 public:
  PlainCall(const Signature& signature, const Index* words, Index inputs, Index outputs)
      : Call(signature, inputs, outputs), inputs_(inputs) {
    for (Index i = 0; i < inputs + outputs; words += 3 + words[2], ++i) {
      arrays_.push_back({static_cast<int>(i < inputs ? i : i - inputs),
                         reinterpret_cast<void*>(words[0]), static_cast<DType>(words[1]),
                         Shape(words + 3, words + 3 + words[2])});
    }
  }

 private:
  Array input_at(int index) override { return arrays_[index]; }

  Array variable_at(int index) override { return arrays_[index]; }

  Array output_at(int index, DType, const Shape&, const std::vector<int>&) override {
    const Array& array = arrays_[inputs_ + index];
    prefer_huge_pages(array.data, array.bytes());
    return array;
  }

  Index inputs_;
  std::vector<Array> arrays_;
};

}  // namespace

// `words` holds the address, the dtype, the rank and the sizes of each input, then of each output.
// Returns null, or what went wrong.
FUSEDNORM_EXPORT const char* fusednorm_run(const char* signature, const Index* words, Index inputs,
                                           Index outputs) {
  thread_local std::string problem;
  try {
    PlainCall(Signature::remembered(signature), words, inputs, outputs).run();
    return nullptr;
  } catch (const InvalidArgument& error) {
    return (problem = error.what()).c_str();
  } catch (const std::exception&) {
    return kOutOfMemory;
  }
}

// The same for benchmarks/cores.py. It reports the call's seconds, and the record of its loops.
FUSEDNORM_EXPORT const char* fusednorm_run_recorded(
    const char* signature, const Index* words, Index inputs, Index outputs,
    void (*report)(double seconds, const double* record, Index size)) {
  using Clock = std::chrono::steady_clock;
  thread_local std::vector<double> record;
  record.clear();
  record_into(&record);
  const auto start = Clock::now();
  const char* problem = fusednorm_run(signature, words, inputs, outputs);
  const std::chrono::duration<double> seconds = Clock::now() - start;
  record_into(nullptr);
  report(seconds.count(), record.data(), record.size());
  return problem;
}

FUSEDNORM_EXPORT void fusednorm_hold(const void* address) { hold(address); }
FUSEDNORM_EXPORT void fusednorm_release(const void* address) { release(address); }
FUSEDNORM_EXPORT Index fusednorm_kept_bytes() { return Kept::total_bytes(); }

FUSEDNORM_EXPORT void fusednorm_use_openmp(GnuParallel gnu, LlvmFork llvm) { use_openmp(gnu, llvm); }

// The instruction sets that this CPU can run, fastest first; null past the last.
FUSEDNORM_EXPORT const char* fusednorm_target(std::size_t index) {
  return index < targets().size() ? targets()[index].c_str() : nullptr;
}

FUSEDNORM_EXPORT bool fusednorm_multiplies_in_half(bool is_bfloat) {
  return multiplies_in(is_bfloat ? DType::kBFloat16 : DType::kFloat16);
}

// All sizes must be positive, and `groups` must divide `channels`.
FUSEDNORM_EXPORT Index fusednorm_backward_workspace(Index samples, Index rows, Index channels,
                                                    Index inner, Index groups, Index real_bytes,
                                                    Index threads) {
  const Index parameters = sizeof(double) * (6 * channels + 7 * samples * groups);
  const Tiling tiling({samples, rows, channels, inner, groups});
  return parameters + tiling.backward_workspace(real_bytes, static_cast<int>(threads));
}

}  // namespace fusednorm
