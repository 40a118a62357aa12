// One call of a kernel: its tensors and settings by name, whichever framework holds them.
//
// A host implements `input_at` and `output_at`. A kernel asks for what it needs and checks it, so
// that nothing a caller can pass makes it read or write out of bounds.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <map>
#include <memory>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "core/pooled.h"

namespace fusednorm {

using Index = std::int64_t;
using Shape = std::vector<Index>;

enum class DType { kFloat32, kFloat64, kFloat16, kBFloat16, kBool, kInt32, kInt64, kOther };

// Each host turns this into its framework's error.
struct InvalidArgument : std::runtime_error {
  using runtime_error::runtime_error;
};

constexpr const char* kOutOfMemory = "Out of memory for the kernel's workspace.";

void require(bool condition, const char* message);
std::vector<std::string> split(std::string_view text, char separator);
Index product(const Shape& shape, std::size_t begin, std::size_t end);

// A dense, row-major tensor that the host keeps alive for the length of the call.
struct Array {
  int index = -1;  // Among the inputs or the outputs. Negative if it is absent.
  void* data = nullptr;
  DType dtype = DType::kOther;
  Shape shape;

  explicit operator bool() const { return index >= 0; }
  Index size() const { return product(shape, 0, shape.size()); }
  Index bytes() const;
  template <class T> T* as() const { return static_cast<T*>(data); }
  // The dtype of the parameters and the statistics beside this tensor: float32 or float64.
  DType real() const;
  // For small tensors of those two dtypes. An absent one reads as `otherwise`, and takes no write.
  Numbers read(Index count, double otherwise = 0) const;
  void write(const Numbers& values) const;
  Index integer_at(Index i) const;  // Of an int32 or an int64 tensor.
};

class Names {
 public:
  void add(const std::string& name);
  int find(std::string_view name) const;  // Its index, or -1.
  const std::vector<std::string>& all() const { return all_; }

 private:
  std::vector<std::string> all_;
  std::map<std::string, int, std::less<>> indices_;
};

// What is the same at every call, parsed from "kernel;isa;inputs;outputs;settings". The lists are
// separated by commas. A setting is "name=" and a double's bits in hexadecimal, which no locale
// and no framework's attribute type can round. Any further lines are a program (core/program.h).
struct Signature {
  explicit Signature(std::string_view text);
  // For a host that is handed the text at every call. It is valid until this thread asks again.
  static const Signature& remembered(std::string_view text);

  void (*kernel)(class Call&) = nullptr;
  Names inputs, outputs, settings;
  std::vector<double> values;
  std::shared_ptr<const struct Program> program;
};

class Call {
 public:
  Call(const Signature& signature, Index inputs, Index outputs);
  virtual ~Call() = default;
  void run();

  Array input(std::string_view name);
  Array input(std::string_view name, DType dtype, const Shape& shape);
  Array optional(std::string_view name, DType dtype, const Shape& shape);
  Array optional(std::string_view name, DType dtype);  // Of any shape.
  bool has(std::string_view input) const { return signature_.inputs.find(input) >= 0; }
  bool wants(std::string_view output) const;
  // Absent unless it is wanted. It may take over the memory of a `reusable` input.
  Array output(std::string_view name, DType dtype, const Shape& shape,
               std::initializer_list<const Array*> reusable = {});

  // An input that the kernel changes, or an absent array. Where the framework's tensors never
  // change, it is the output of the same name, which may have the input's memory.
  Array variable(std::string_view name, DType dtype);

  double number(std::string_view name) const;
  Index integer(std::string_view name, Index lowest, Index highest) const;
  bool flag(std::string_view name) const { return number(name) != 0; }
  int threads() const { return static_cast<int>(integer("threads", 1, 1 << 20)); }

  // What earlier calls have made of an input, if it is sure to be unchanged since. Else null.
  virtual std::shared_ptr<class Kept> kept(const Array&) { return nullptr; }

 protected:
  virtual Array input_at(int index) = 0;
  virtual Array output_at(int index, DType dtype, const Shape& shape,
                          const std::vector<int>& reusable) = 0;
  virtual Array variable_at(int index);
  // A host that can keep an input from changing after the call does so (core/kept.h).
  virtual void hold_input(int) {}

 private:
  friend class ProgramRun;

  const Signature& signature_;
  std::size_t written_ = 0;
};

struct Kernel {
  const char* name;
  void (*run)(Call&);
};

// The instruction set that every processor of this architecture has.
#if defined(__aarch64__)
constexpr char kNarrowestTarget[] = "neon";
#else
constexpr char kNarrowestTarget[] = "baseline";
#endif

// The instruction sets that this CPU can run, fastest first.
const std::vector<std::string>& targets();

// Whether this CPU has instructions for products in a half-precision dtype.
bool multiplies_in(DType half);

// Each kernel's file adds its copies as the library loads.
void add_kernel(const char* target, Kernel kernel);
std::vector<std::string> kernel_names();
// Throws unless there is such a kernel, and this CPU can run it.
Kernel find_kernel(const std::string& target, const std::string& name);

}  // namespace fusednorm
