// Registers each kernel as a TensorFlow op, on the C API: `norm_forward` is `FusednormNormForward`.
#include <cstring>
#include <map>
#include <memory>
#include <mutex>

#include "core/call.h"
#include "core/kept.h"
#include "core/system.h"
#include "hosts/tensorflow_api.h"

namespace fusednorm {
namespace {

struct StatusError : std::runtime_error {
  StatusError(tf::Code code, const char* message) : runtime_error(message), code(code) {}
  tf::Code code;
};

class Status {
 public:
  Status() : raw_(tf::NewStatus(), tf::DeleteStatus) {}
  operator tf::Status*() const { return raw_.get(); }
  void check() const {
    if (tf::GetCode(*this) != tf::kOk) throw StatusError(tf::GetCode(*this), tf::Message(*this));
  }

 private:
  std::unique_ptr<tf::Status, void (*)(tf::Status*)> raw_;
};

// No exception may cross into TensorFlow.
template <class Where, class Body>
void guard(Where* where, void (*fail)(Where*, tf::Status*), const Body& body) {
  const auto report = [&](tf::Code code, const char* message) {
    const Status status;
    tf::SetStatus(status, code, message);
    fail(where, status);
  };
  try {
    body();
  } catch (const StatusError& error) {
    report(error.code, error.what());
  } catch (const InvalidArgument& error) {
    report(tf::kInvalidArgument, error.what());
  } catch (const std::exception&) {
    report(tf::kResourceExhausted, kOutOfMemory);
  }
}

using Tensor = std::unique_ptr<tf::Tensor, void (*)(tf::Tensor*)>;

// TensorFlow writes a variable in place only while nobody else has a reference to its memory.
class HeldTensor {
 public:
  explicit HeldTensor(Tensor tensor) : tensor_(std::move(tensor)) { hold(address()); }
  ~HeldTensor() { release(address()); }
  const void* address() const { return tf::TensorData(tensor_.get()); }

 private:
  const Tensor tensor_;
};

bool changes_variables(std::string_view kernel) { return kernel == "update"; }

// One op of a graph. It lives as long as the traced function does.
struct Node {
  explicit Node(std::string_view text)
      : signature(text), writes_variables(changes_variables(text.substr(0, text.find(';')))) {}

  const Signature signature;
  const bool writes_variables;
  std::mutex mutex;
  std::map<int, std::unique_ptr<HeldTensor>> held;  // By the input's index.
};

class TensorFlowCall : public Call {
 public:
  TensorFlowCall(Node& node, tf::Context* context)
      : Call(node.signature, tf::NumInputs(context), tf::NumOutputs(context)),
        node_(node),
        context_(context) {}

 private:
  Tensor input_tensor(int index) const {
    tf::Tensor* tensor = nullptr;
    tf::GetInput(context_, index, &tensor, status_);
    status_.check();
    return {tensor, tf::DeleteTensor};
  }

  Array input_at(int index) override { return view(input_tensor(index), index); }

  Array variable_at(int index) override {
    const auto copy = [](tf::Context*, tf::Tensor* source, tf::Tensor* target) {
      const Tensor from(source, tf::DeleteTensor), to(target, tf::DeleteTensor);
      std::memcpy(tf::TensorData(target), tf::TensorData(source), tf::TensorByteSize(source));
    };
    require(node_.writes_variables && tf::GetInputTensorFromVariable, "This op takes no variables.");
    tf::Tensor* tensor = nullptr;
    tf::GetInputTensorFromVariable(context_, index, false, false, false, copy, &tensor, status_);
    status_.check();
    return view(variables_.emplace_back(tensor, tf::DeleteTensor), index);
  }

  // An eager op is never freed, so there Python holds the weights instead.
  void hold_input(int index) override {
    if (!flag("in_graph")) return;
    Tensor tensor = input_tensor(index);
    const std::lock_guard<std::mutex> lock(node_.mutex);
    std::unique_ptr<HeldTensor>& held = node_.held[index];
    if (held && held->address() == tf::TensorData(tensor.get())) return;
    held = std::make_unique<HeldTensor>(std::move(tensor));
  }

  Array output_at(int index, DType, const Shape& shape, const std::vector<int>& reusable) override {
    int reused = -1;
    tf::Tensor* tensor =
        tf::ForwardInputOrAllocateOutput(context_, reusable.data(), reusable.size(), index,
                                         shape.data(), shape.size(), &reused, status_);
    status_.check();
    const Array output = view({tensor, tf::DeleteTensor}, index);
    if (reused < 0) prefer_huge_pages(output.data, output.bytes());
    return output;
  }

  // It keeps no reference, since one would stop TensorFlow from reusing an input's memory.
  static Array view(const Tensor& handle, int index) {
    const tf::Tensor* tensor = handle.get();
    Array array{index, tf::TensorData(tensor), dtype_of(tensor), Shape(tf::NumDims(tensor))};
    for (std::size_t i = 0; i < array.shape.size(); ++i) array.shape[i] = tf::Dim(tensor, i);
    return array;
  }

  static DType dtype_of(const tf::Tensor* tensor) {
    switch (tf::TensorType(tensor)) {
      case tf::kFloat: return DType::kFloat32;
      case tf::kDouble: return DType::kFloat64;
      case tf::kHalf: return DType::kFloat16;
      case tf::kBFloat16: return DType::kBFloat16;
      case tf::kBool: return DType::kBool;
      case tf::kInt32: return DType::kInt32;
      case tf::kInt64: return DType::kInt64;
      default: return DType::kOther;
    }
  }

  Node& node_;
  std::vector<Tensor> variables_;  // They keep their memory if another thread assigns meanwhile.
  tf::Context* context_;
  const Status status_;
};

void* create(tf::Construction* construction) {
  Node* node = nullptr;
  guard(construction, tf::OpKernelConstruction_Failure, [&] {
    const Status status;
    std::int32_t list_size = 0, length = 0;
    tf::OpKernelConstruction_GetAttrSize(construction, "signature", &list_size, &length, status);
    status.check();
    require(length > 0, "The signature is empty.");
    std::string text(length, '\0');
    tf::OpKernelConstruction_GetAttrString(construction, "signature", text.data(), length, status);
    status.check();
    node = new Node(text);
  });
  return node;
}

void compute(void* node, tf::Context* context) {
  guard(context, tf::OpKernelContext_Failure,
        [&] { TensorFlowCall(*static_cast<Node*>(node), context).run(); });
}

void destroy(void* node) { delete static_cast<Node*>(node); }

void register_op(const std::string& kernel) {
  std::string name = "Fusednorm";
  for (std::size_t i = 0; i < kernel.size(); ++i) {
    const bool starts_word = i == 0 || kernel[i - 1] == '_';
    if (kernel[i] != '_') name += starts_word ? kernel[i] - 'a' + 'A' : kernel[i];
  }
  tf::OpBuilder* op = tf::NewOpDefinitionBuilder(name.c_str());
  for (const char* spec : {"Tin: list(type)", "Tout: list(type) >= 0", "signature: string"}) {
    tf::OpDefinitionBuilderAddAttr(op, spec);
  }
  tf::OpDefinitionBuilderAddInput(op, "inputs: Tin");
  tf::OpDefinitionBuilderAddOutput(op, "outputs: Tout");
  // TensorFlow 2.19 takes any call of this function for a yes.
  if (changes_variables(kernel)) tf::OpDefinitionBuilderSetIsStateful(op, true);
  // The C API cannot read an attribute while it infers shapes, so Python sets them.
  tf::OpDefinitionBuilderSetShapeInferenceFunction(op, tf::ShapeInferenceContextSetUnknownShape);
  const Status status;
  tf::RegisterOpDefinition(op, status);
  status.check();
  tf::KernelBuilder* cpu = tf::NewKernelBuilder(name.c_str(), "CPU", create, compute, destroy);
  tf::RegisterKernelBuilder(name.c_str(), cpu, status);
  status.check();
}

void* find_symbol(const char* name) {
  if (void* function = find_in_tensorflow(name)) return function;
  throw std::runtime_error(std::string("this TensorFlow does not export ") + name);
}

}  // namespace

// Returns what went wrong, or an empty text. TensorFlow must be loaded already.
FUSEDNORM_EXPORT const char* fusednorm_register_with_tensorflow() {
  static const std::string problem = []() -> std::string {
    try {
#define FUSEDNORM_RESOLVE(result, name, ...) \
  tf::name = reinterpret_cast<decltype(tf::name)>(find_symbol("TF_" #name));
      FUSEDNORM_TF_FUNCTIONS(FUSEDNORM_RESOLVE)
      tf::GetInputTensorFromVariable = reinterpret_cast<decltype(tf::GetInputTensorFromVariable)>(
          find_in_tensorflow("TF_GetInputTensorFromVariable"));
      for (const std::string& name : kernel_names()) register_op(name);
      return "";
    } catch (const std::exception& error) {
      return error.what();
    }
  }();
  return problem.c_str();
}

FUSEDNORM_EXPORT bool fusednorm_reaches_tensorflow_variables() { return tf::GetInputTensorFromVariable; }

}  // namespace fusednorm
