"""The framework's own fused kernels: cuDNN's and the like on a GPU."""

import keras

from keras_fusednorm.backend import Tensors, backend
from keras_fusednorm.backend.base import Names, without_gradients
from keras_fusednorm.engines.base import Engine, Op, Request, Style


class Cudnn(Engine):
    """Those kernels have no masks, no replicas, no empty batch and no backward pass of their own
    to call. For such a case, which `Op.by_vendor` declines, this engine runs the op's formulas."""

    name = "cudnn"

    def why_missing(self) -> str | None:
        if not backend.vendor_kernels:
            return "it needs the TensorFlow back end or PyTorch's (set KERAS_BACKEND)"
        return None

    def why_not(self, request: Request) -> str | None:
        if reason := self.why_missing():
            return reason
        if request.kernel not in backend.vendor_kernels:
            listed = ", ".join(backend.vendor_kernels).replace("_", " ")
            return f"on {backend.name} it computes only {listed}"
        if keras.backend.standardize_dtype(request.dtype) not in backend.vendor.DTYPES:
            return f"it has no {keras.backend.standardize_dtype(request.dtype)} kernel"
        return None

    def forward(self, op: Op, tensors: Tensors, wanted: Names) -> Tensors:
        return op.formulas.forward(op, tensors, wanted, _style(tensors))

    def backward(self, op: Op, tensors: Tensors, wanted: Names) -> Tensors:
        return op.formulas.backward(op, tensors, wanted, _style(tensors))

    def run(self, op: Op, inputs: Tensors) -> Tensors:
        results = op.by_vendor(inputs)
        return (
            super().run(op, inputs) if results is None else without_gradients(results, op.outputs)
        )


def _style(tensors: Tensors) -> Style:
    return Style(wide=not backend.site(tensors["x"]).on_gpu)
