#include "core/call.h"

#include <algorithm>
#include <charconv>
#include <cstring>
#include <list>
#include <unordered_map>

#include "core/float_mode.h"
#include "core/program.h"

namespace fusednorm {
namespace {

[[noreturn]] void refuse(std::string_view name, const std::string& rule) {
  throw InvalidArgument("`" + std::string(name) + "` " + rule + ".");
}

std::string describe(const Shape& shape) {
  std::string text;
  for (Index size : shape) text += (text.empty() ? "" : ", ") + std::to_string(size);
  return "(" + text + ")";
}

Array checked(Array array, std::string_view name, DType dtype, const Shape& shape) {
  if (array.dtype != dtype) refuse(name, "has the wrong dtype");
  if (array.shape != shape) {
    refuse(name, "must have shape " + describe(shape) + ". Received: " + describe(array.shape));
  }
  return array;
}

}  // namespace

void require(bool condition, const char* message) {
  if (!condition) throw InvalidArgument(message);
}

std::vector<std::string> split(std::string_view text, char separator) {
  std::vector<std::string> parts;
  for (std::size_t start = 0; !text.empty() && start <= text.size();) {
    const std::size_t end = std::min(text.find(separator, start), text.size());
    parts.emplace_back(text.substr(start, end - start));
    start = end + 1;
  }
  return parts;
}

Index product(const Shape& shape, std::size_t begin, std::size_t end) {
  Index result = 1;
  for (std::size_t i = begin; i < end; ++i) {
    // Only an empty tensor can get this far with such dimensions.
    require(!__builtin_mul_overflow(result, shape[i], &result), "The shape is too large.");
  }
  return result;
}

Index Array::bytes() const {
  constexpr Index kBytes[] = {4, 8, 2, 2, 1, 4, 8, 0};  // By DType.
  return size() * kBytes[static_cast<int>(dtype)];
}

DType Array::real() const {
  require(dtype < DType::kBool, "Expected a floating-point tensor.");
  return dtype == DType::kFloat64 ? dtype : DType::kFloat32;
}

Numbers Array::read(Index count, double otherwise) const {
  if (!*this) return Numbers(count, otherwise);
  if (dtype == DType::kFloat64) return {as<double>(), as<double>() + count};
  return {as<float>(), as<float>() + count};
}

void Array::write(const Numbers& values) const {
  if (!*this) return;
  if (dtype == DType::kFloat64) std::copy(values.begin(), values.end(), as<double>());
  else std::copy(values.begin(), values.end(), as<float>());
}

void Names::add(const std::string& name) {
  indices_.emplace(name, all_.size());
  all_.push_back(name);
}

int Names::find(std::string_view name) const {
  const auto found = indices_.find(name);
  return found == indices_.end() ? -1 : found->second;
}

Signature::Signature(std::string_view text) {
  const std::size_t line_end = text.find('\n');
  const std::vector<std::string> parts = split(text.substr(0, line_end), ';');
  require(parts.size() == 5, "The signature must have five parts.");
  kernel = find_kernel(parts[1], parts[0]).run;
  for (const std::string& name : split(parts[2], ',')) inputs.add(name);
  for (const std::string& name : split(parts[3], ',')) outputs.add(name);
  for (const std::string& setting : split(parts[4], ',')) {
    const std::size_t equals = setting.find('=');
    const char* end = setting.data() + setting.size();
    std::uint64_t bits = 0;
    require(equals != setting.npos &&
                std::from_chars(setting.data() + equals + 1, end, bits, 16).ptr == end,
            "A setting must be a name and a number.");
    settings.add(setting.substr(0, equals));
    std::memcpy(&values.emplace_back(), &bits, sizeof bits);
  }
  if (line_end != text.npos) program = std::make_shared<Program>(*this, text.substr(line_end + 1));
}

const Signature& Signature::remembered(std::string_view text) {
  struct Memory {
    std::list<std::string> texts;
    std::unordered_map<std::string_view, Signature> signatures;
    std::size_t characters = 0;
  };
  constexpr std::size_t kMostCharacters = 1 << 19;
  thread_local Memory memory;
  const auto found = memory.signatures.find(text);
  if (found != memory.signatures.end()) return found->second;
  Signature signature(text);
  if (memory.characters > kMostCharacters) memory = {};
  memory.characters += text.size();
  return memory.signatures.emplace(memory.texts.emplace_back(text), std::move(signature)).first->second;
}

Call::Call(const Signature& signature, Index inputs, Index outputs) : signature_(signature) {
  require(Index(signature.inputs.all().size()) == inputs && Index(signature.outputs.all().size()) == outputs,
          "The signature must name each input and each output.");
}

void Call::run() {
  const FlushingSubnormals flushing;
  signature_.kernel(*this);
  require(written_ == signature_.outputs.all().size(), "The kernel does not have all those outputs.");
}

Array Call::input(std::string_view name) {
  const int index = signature_.inputs.find(name);
  if (index < 0) refuse(name, "is needed");
  return input_at(index);
}

Array Call::input(std::string_view name, DType dtype, const Shape& shape) {
  return checked(input(name), name, dtype, shape);
}

Array Call::optional(std::string_view name, DType dtype, const Shape& shape) {
  return signature_.inputs.find(name) < 0 ? Array{} : input(name, dtype, shape);
}

Array Call::optional(std::string_view name, DType dtype) {
  return signature_.inputs.find(name) < 0 ? Array{} : input(name, dtype, input(name).shape);
}

bool Call::wants(std::string_view output) const {
  return signature_.outputs.find(output) >= 0;
}

Array Call::output(std::string_view name, DType dtype, const Shape& shape,
                   std::initializer_list<const Array*> reusable) {
  const int index = signature_.outputs.find(name);
  if (index < 0) return {};
  // TensorFlow aborts the process on a shape whose size overflows.
  if (product(shape, 0, shape.size()) >= Index{1} << 56) refuse(name, "would be too large");
  std::vector<int> candidates;
  for (const Array* array : reusable) {
    if (*array) candidates.push_back(array->index);
  }
  ++written_;
  return checked(output_at(index, dtype, shape, candidates), name, dtype, shape);
}

Array Call::variable(std::string_view name, DType dtype) {
  const int index = signature_.inputs.find(name);
  if (index < 0) return {};
  if (!wants(name)) {
    const Array own = variable_at(index);
    return checked(own, name, dtype, own.shape);
  }
  const Array before = optional(name, dtype), after = output(name, dtype, before.shape);
  if (after.data != before.data) std::memcpy(after.data, before.data, before.bytes());
  return after;
}

Array Call::variable_at(int) { throw InvalidArgument("A variable needs an output of its name."); }

Index Array::integer_at(Index i) const {
  require(dtype == DType::kInt32 || dtype == DType::kInt64, "Expected a tensor of integers.");
  return dtype == DType::kInt32 ? as<std::int32_t>()[i] : as<std::int64_t>()[i];
}

double Call::number(std::string_view name) const {
  const int index = signature_.settings.find(name);
  if (index < 0) refuse(name, "is needed");
  return signature_.values[index];
}

Index Call::integer(std::string_view name, Index lowest, Index highest) const {
  const double value = number(name);
  if (!(value >= lowest && value <= highest)) {
    refuse(name, "must lie between " + std::to_string(lowest) + " and " + std::to_string(highest));
  }
  return static_cast<Index>(value);
}

}  // namespace fusednorm
