// One handler for XLA's foreign function interface, which runs whichever kernel it is told to.
#include <algorithm>

#include "core/call.h"
#include "core/system.h"
#include "hosts/xla_api.h"

namespace fusednorm {
namespace {

class XlaCall : public Call {
 public:
  XlaCall(const Signature& signature, const xla::CallFrame& frame)
      : Call(signature, frame.args.size, frame.rets.size), frame_(frame) {}

 private:
  Array input_at(int index) override { return view(*frame_.args.items[index], index); }

  Array output_at(int index, DType, const Shape&, const std::vector<int>&) override {
    const Array output = view(*frame_.rets.items[index], index);
    // XLA lays all of a step's values into one block, which is fresh from the system at each step.
    // So the huge pages that a result shares with its neighbours are worth asking for too.
    constexpr Index kLarge = 1 << 16, kMargin = 2 << 20;
    if (output.bytes() >= kLarge) prefer_huge_pages(output.data, output.bytes(), kMargin);
    return output;
  }

  static Array view(const xla::Buffer& buffer, int index) {
    return {index, buffer.data, dtype_of(buffer), Shape(buffer.dims, buffer.dims + buffer.rank)};
  }

  static DType dtype_of(const xla::Buffer& buffer) {
    switch (buffer.dtype) {
      case xla::kF32: return DType::kFloat32;
      case xla::kF64: return DType::kFloat64;
      case xla::kF16: return DType::kFloat16;
      case xla::kBF16: return DType::kBFloat16;
      case xla::kPred: return DType::kBool;
      case xla::kS32: case xla::kU32: return DType::kInt32;
      case xla::kS64: return DType::kInt64;
      default: return DType::kOther;
    }
  }

  const xla::CallFrame& frame_;
};

xla::Error* failure(const xla::CallFrame& frame, xla::Code code, const char* message) {
  xla::ErrorArguments arguments{sizeof arguments, nullptr, message, code};
  return frame.api->create_error(&arguments);
}

}  // namespace

FUSEDNORM_EXPORT xla::Error* fusednorm_xla_handler(xla::CallFrame* frame) {
  // XLA first asks which version of the interface the handler was written for.
  if (frame->extension_start && frame->extension_start->type == xla::kMetadataExtension) {
    xla::Metadata* metadata =
        reinterpret_cast<xla::MetadataExtension*>(frame->extension_start)->metadata;
    // The structures here are the same in 0.1 to 0.3. A jaxlib that does not tell its own version
    // may accept nothing but 0.1.
    const int minor = frame->api ? std::min(frame->api->api_version.minor_version, 3) : 1;
    metadata->api_version = {sizeof(xla::Version), nullptr, 0, minor};
    metadata->traits = 0;
    return nullptr;
  }
  try {
    require(frame->stage == xla::kExecuteStage && frame->attrs.size == 1 &&
                frame->attrs.types[0] == xla::kStringAttribute,
            "The only attribute must be the signature.");
    const xla::Text& text = *static_cast<const xla::Text*>(frame->attrs.attrs[0]);
    XlaCall(Signature::remembered({text.ptr, text.len}), *frame).run();
    return nullptr;
  } catch (const InvalidArgument& error) {
    return failure(*frame, xla::kInvalidArgument, error.what());
  } catch (const std::exception&) {
    return failure(*frame, xla::kResourceExhausted, kOutOfMemory);
  }
}

}  // namespace fusednorm
