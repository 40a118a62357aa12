#include "core/program.h"

#include <algorithm>
#include <charconv>

#include "core/arena.h"
#include "core/kept.h"

namespace fusednorm {
namespace {

constexpr const char* kMalformed = "The program is malformed.";

std::vector<Index> numbers(const std::vector<std::string>& texts) {
  std::vector<Index> found;
  for (const std::string& text : texts) {
    const char* end = text.data() + text.size();
    const auto parsed = std::from_chars(text.data(), end, found.emplace_back());
    require(parsed.ec == std::errc{} && parsed.ptr == end, kMalformed);
  }
  return found;
}

Program::Line parsed(const std::string& text) {
  const std::vector<std::string> parts = split(text, '|');
  const bool is_reshape = parts.size() == 4 && parts[0] == "reshape";
  require(is_reshape || parts.size() == 3, kMalformed);
  Program::Line line;
  line.operands = numbers(split(parts[1], ','));
  line.results = numbers(split(parts[2], ','));
  if (is_reshape) line.sizes = numbers(split(parts[3], ','));
  else line.signature.emplace(parts[0]);
  require(!is_reshape || (line.operands.size() == 1 && line.results.size() == 1), kMalformed);
  return line;
}

Array reshaped(Array array, const std::vector<Index>& sizes) {
  Shape shape;
  for (Index size : sizes) {
    require(size >= -Index(array.shape.size()), kMalformed);
    shape.push_back(size >= 0 ? size : array.shape[-1 - size]);
  }
  require(product(shape, 0, shape.size()) == array.size(), "A reshape must keep the size.");
  array.shape = shape;
  return array;
}

}  // namespace

// Each value must be made once, before it is read.
Program::Program(const Signature& whole, std::string_view text) : inputs(numbers(whole.inputs.all())) {
  for (const std::string& line : split(text, '\n')) lines.push_back(parsed(line));
  Index count = inputs.size();
  for (const Line& line : lines) count += line.results.size();
  values.resize(count);
  // For each value, the one whose memory it has. For each of those, the last line that uses it.
  std::vector<Index> sources(count, -1), last_uses(count, -1);
  const auto source_of = [&](Index value) {
    require(value >= 0 && value < count && sources[value] >= 0, kMalformed);
    return sources[value];
  };
  const auto make = [&](Index value, Index source) {
    require(value >= 0 && value < count && sources[value] < 0, kMalformed);
    sources[value] = source;
  };
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    make(inputs[i], inputs[i]);
    values[inputs[i]].input = i;
  }
  for (std::size_t i = 0; i < lines.size(); ++i) {
    for (Index operand : lines[i].operands) last_uses[source_of(operand)] = i;
    for (Index result : lines[i].results) {
      make(result, lines[i].signature ? result : source_of(lines[i].operands[0]));
      last_uses[sources[result]] = i;
      values[result].input = values[sources[result]].input;
    }
  }
  const std::vector<Index> outputs = numbers(whole.outputs.all());
  for (std::size_t i = 0; i < outputs.size(); ++i) {
    require(source_of(outputs[i]) == outputs[i] && values[outputs[i]].input < 0, kMalformed);
    values[outputs[i]].output = i;
  }
  for (Index value = 0; value < count; ++value) {
    const bool is_inner = values[value].input < 0 && values[value].output < 0;
    if (is_inner && sources[value] == value) lines[last_uses[value]].dying.push_back(value);
  }
}

class ProgramRun {
 public:
  static void run(Call& call) {
    require(call.signature_.program != nullptr, kMalformed);
    ProgramRun(call, *call.signature_.program).run_lines();
  }

 private:
  class LineCall : public Call {
   public:
    LineCall(ProgramRun& run, const Program::Line& line)
        : Call(*line.signature, line.operands.size(), line.results.size()), run_(run), line_(line) {}

    std::shared_ptr<Kept> kept(const Array& input) override {
      return run_.kept(line_.operands[input.index]);
    }

   private:
    Array input_at(int index) override { return at(index, run_.arrays_[line_.operands[index]]); }

    Array output_at(int index, DType dtype, const Shape& shape, const std::vector<int>&) override {
      return at(index, run_.allocate(line_.results[index], dtype, shape));
    }

    static Array at(int index, Array array) {
      array.index = index;
      return array;
    }

    ProgramRun& run_;
    const Program::Line& line_;
  };

  ProgramRun(Call& call, const Program& program)
      : call_(call), program_(program), arena_(program.arena_bytes), arrays_(program.values.size()) {}

  void run_lines() {
    for (std::size_t i = 0; i < program_.inputs.size(); ++i) {
      arrays_[program_.inputs[i]] = call_.input_at(i);
    }
    for (const Program::Line& line : program_.lines) {
      if (line.signature) LineCall(*this, line).run();
      else arrays_[line.results[0]] = reshaped(arrays_[line.operands[0]], line.sizes);
      for (Index value : line.dying) arena_.free(arrays_[value].data);
    }
    program_.arena_bytes = arena_.needed();
  }

  const Array& allocate(Index value, DType dtype, const Shape& shape) {
    Array& array = arrays_[value];
    const int output = program_.values[value].output;
    if (output >= 0) return array = call_.output(call_.signature_.outputs.all()[output], dtype, shape);
    array = {0, nullptr, dtype, shape};
    array.data = arena_.allocate(array.bytes());
    return array;
  }

  std::shared_ptr<Kept> kept(Index value) {
    const int input = program_.values[value].input;
    if (input < 0) return nullptr;
    call_.hold_input(input);
    return Kept::at(arrays_[value].data);
  }

  Call& call_;
  const Program& program_;
  Arena arena_;
  std::vector<Array> arrays_;
};

[[maybe_unused]] static const bool registered = [] {
  for (const std::string& target : targets()) add_kernel(target.c_str(), {"program", ProgramRun::run});
  return true;
}();

}  // namespace fusednorm
