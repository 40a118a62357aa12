"""The C++ kernels in `csrc/`."""

from keras_fusednorm.backend import Tensors, backend
from keras_fusednorm.backend.base import Names
from keras_fusednorm.engines.base import Engine, Op, Request


class Native(Engine):
    name = "native"

    def why_missing(self) -> str | None:
        return backend.why_no_kernels()

    def why_not(self, request: Request) -> str | None:
        if request.on_gpu:
            return "its kernels are for a CPU, and this call runs on an accelerator"
        return "XLA cannot compile a custom CPU op" if request.in_xla else self.why_missing()

    def forward(self, op: Op, tensors: Tensors, wanted: Names) -> Tensors:
        return op.kernel.forward(op, tensors, wanted)

    def backward(self, op: Op, tensors: Tensors, wanted: Names) -> Tensors:
        return op.kernel.backward(op, tensors, wanted)

    def run(self, op: Op, inputs: Tensors) -> Tensors:
        return self._with_own_backward(op, inputs, op.saves)
