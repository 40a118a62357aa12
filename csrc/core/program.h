// Several kernels as one call, for inference. The values between them lie in one arena.
//
// Values go by number, and the names of the whole call's inputs and outputs are such numbers. Each
// line of the text is one of these:
//   signature|operands|results    a kernel
//   reshape|operand|result|sizes  the same memory; a size of -1 - i is that of the operand's axis i
#pragma once

#include <atomic>
#include <optional>

#include "core/call.h"

namespace fusednorm {

struct Program {
  Program(const Signature& whole, std::string_view text);

  struct Line {
    std::optional<Signature> signature;  // A reshape has none.
    std::vector<Index> operands, results, sizes;
    std::vector<Index> dying;  // The values whose memory no later line reads.
  };

  struct Value {
    int input = -1, output = -1;  // Its index in the whole call, if it or its source has one.
  };

  std::vector<Line> lines;
  std::vector<Value> values;
  std::vector<Index> inputs;
  mutable std::atomic<Index> arena_bytes{0};  // What the last run needed.
};

}  // namespace fusednorm
