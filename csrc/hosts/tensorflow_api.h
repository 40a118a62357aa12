// The few functions of TensorFlow's stable C API that the ops call. They are looked up at run
// time, so the library builds without TensorFlow and one binary serves many releases.
#pragma once

#include <cstddef>
#include <cstdint>

namespace fusednorm::tf {

struct Status;
struct Tensor;
struct OpBuilder;
struct KernelBuilder;
struct Construction;
struct Context;
struct ShapeContext;

enum DataType : int {
  kFloat = 1, kDouble = 2, kInt32 = 3, kInt64 = 9, kBool = 10, kBFloat16 = 14, kHalf = 19
};
enum Code : int { kOk = 0, kInvalidArgument = 3, kResourceExhausted = 8 };

// X(result, name without "TF_", parameters...)
#define FUSEDNORM_TF_FUNCTIONS(X)                                                                 \
  X(Status*, NewStatus)                                                                           \
  X(void, DeleteStatus, Status*)                                                                  \
  X(void, SetStatus, Status*, Code, const char*)                                                  \
  X(Code, GetCode, const Status*)                                                                 \
  X(const char*, Message, const Status*)                                                          \
  X(void, DeleteTensor, Tensor*)                                                                  \
  X(DataType, TensorType, const Tensor*)                                                          \
  X(int, NumDims, const Tensor*)                                                                  \
  X(std::int64_t, Dim, const Tensor*, int)                                                        \
  X(std::size_t, TensorByteSize, const Tensor*)                                                   \
  X(void*, TensorData, const Tensor*)                                                             \
  X(OpBuilder*, NewOpDefinitionBuilder, const char*)                                              \
  X(void, OpDefinitionBuilderAddAttr, OpBuilder*, const char*)                                    \
  X(void, OpDefinitionBuilderAddInput, OpBuilder*, const char*)                                   \
  X(void, OpDefinitionBuilderAddOutput, OpBuilder*, const char*)                                  \
  X(void, OpDefinitionBuilderSetShapeInferenceFunction, OpBuilder*,                               \
    void (*)(ShapeContext*, Status*))                                                             \
  X(void, OpDefinitionBuilderSetIsStateful, OpBuilder*, bool)                                     \
  X(void, RegisterOpDefinition, OpBuilder*, Status*)                                              \
  X(void, ShapeInferenceContextSetUnknownShape, ShapeContext*, Status*)                           \
  X(KernelBuilder*, NewKernelBuilder, const char*, const char*, void* (*)(Construction*),         \
    void (*)(void*, Context*), void (*)(void*))                                                   \
  X(void, RegisterKernelBuilder, const char*, KernelBuilder*, Status*)                            \
  X(void, OpKernelConstruction_GetAttrSize, Construction*, const char*, std::int32_t*,            \
    std::int32_t*, Status*)                                                                       \
  X(void, OpKernelConstruction_GetAttrString, Construction*, const char*, char*, std::size_t,     \
    Status*)                                                                                      \
  X(void, OpKernelConstruction_Failure, Construction*, Status*)                                   \
  X(void, OpKernelContext_Failure, Context*, Status*)                                             \
  X(int, NumInputs, Context*)                                                                     \
  X(int, NumOutputs, Context*)                                                                    \
  X(void, GetInput, Context*, int, Tensor**, Status*)                                             \
  X(Tensor*, ForwardInputOrAllocateOutput, Context*, const int*, int, int, const std::int64_t*,   \
    int, int*, Status*)

#define FUSEDNORM_DECLARE(result, name, ...) inline result (*name)(__VA_ARGS__);
FUSEDNORM_TF_FUNCTIONS(FUSEDNORM_DECLARE)
#undef FUSEDNORM_DECLARE

// This one is marked experimental, so it may be null. If others refer to the variable's memory, it
// first gives the variable new memory, which `copy` fills. `copy` owns both of its tensors.
inline void (*GetInputTensorFromVariable)(Context*, int input, bool lock_held, bool is_variant,
                                          bool is_sparse, void (*copy)(Context*, Tensor*, Tensor*),
                                          Tensor** result, Status*);

}  // namespace fusednorm::tf
