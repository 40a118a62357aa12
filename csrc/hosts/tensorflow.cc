// Registers each kernel as a TensorFlow op, on the C API: `norm_forward` is `FusednormNormForward`.
#include <memory>

#include "core/call.h"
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

class TensorFlowCall : public Call {
 public:
  TensorFlowCall(const Signature& signature, tf::Context* context)
      : Call(signature, tf::NumInputs(context), tf::NumOutputs(context)), context_(context) {}

 private:
  Array input_at(int index) override {
    tf::Tensor* tensor = nullptr;
    tf::GetInput(context_, index, &tensor, status_);
    status_.check();
    return view(tensor, index);
  }

  Array output_at(int index, const Shape& shape, const std::vector<int>& reusable) override {
    int reused = -1;
    tf::Tensor* tensor =
        tf::ForwardInputOrAllocateOutput(context_, reusable.data(), reusable.size(), index,
                                         shape.data(), shape.size(), &reused, status_);
    status_.check();
    const Array output = view(tensor, index);
    if (reused < 0) prefer_huge_pages(output.data, output.bytes());
    return output;
  }

  // It keeps no reference, since one would stop TensorFlow from reusing an input's memory.
  static Array view(tf::Tensor* tensor, int index) {
    const std::unique_ptr<tf::Tensor, void (*)(tf::Tensor*)> handle(tensor, tf::DeleteTensor);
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
      default: return DType::kOther;
    }
  }

  tf::Context* context_;
  const Status status_;
};

void* create(tf::Construction* construction) {
  Signature* signature = nullptr;
  guard(construction, tf::OpKernelConstruction_Failure, [&] {
    const Status status;
    std::int32_t list_size = 0, length = 0;
    tf::OpKernelConstruction_GetAttrSize(construction, "signature", &list_size, &length, status);
    status.check();
    require(length > 0, "The signature is empty.");
    std::string text(length, '\0');
    tf::OpKernelConstruction_GetAttrString(construction, "signature", text.data(), length, status);
    status.check();
    signature = new Signature(text);
  });
  return signature;
}

void compute(void* signature, tf::Context* context) {
  guard(context, tf::OpKernelContext_Failure,
        [&] { TensorFlowCall(*static_cast<const Signature*>(signature), context).run(); });
}

void destroy(void* signature) { delete static_cast<Signature*>(signature); }

void register_op(const std::string& kernel) {
  std::string name = "Fusednorm";
  for (std::size_t i = 0; i < kernel.size(); ++i) {
    const bool starts_word = i == 0 || kernel[i - 1] == '_';
    if (kernel[i] != '_') name += starts_word ? kernel[i] - 'a' + 'A' : kernel[i];
  }
  tf::OpBuilder* op = tf::NewOpDefinitionBuilder(name.c_str());
  for (const char* spec : {"Tin: list(type)", "Tout: list(type)", "signature: string"}) {
    tf::OpDefinitionBuilderAddAttr(op, spec);
  }
  tf::OpDefinitionBuilderAddInput(op, "inputs: Tin");
  tf::OpDefinitionBuilderAddOutput(op, "outputs: Tout");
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
      for (const std::string& name : kernel_names()) register_op(name);
      return "";
    } catch (const std::exception& error) {
      return error.what();
    }
  }();
  return problem.c_str();
}

}  // namespace fusednorm
