"""The C++ kernels in `csrc/`."""

import dataclasses

from keras_fusednorm.backend import CustomGradient, Tensors, backend
from keras_fusednorm.backend.base import Names
from keras_fusednorm.engines import override, xla
from keras_fusednorm.engines.base import Engine, Op, Request, Style


class Native(Engine):
    name = "native"

    def why_missing(self) -> str | None:
        return backend.why_no_kernels()

    def why_not(self, request: Request) -> str | None:
        if request.on_gpu:
            return "its kernels are for a CPU, and this call runs on an accelerator"
        return "XLA cannot compile a custom CPU op" if request.in_xla else self.why_missing()

    def forward(self, op: Op, tensors: Tensors, wanted: Names) -> Tensors:
        return backend.run_pass(_Pass(op, False, wanted), tensors, bool(override.choice()))

    def backward(self, op: Op, tensors: Tensors, wanted: Names) -> Tensors:
        return backend.run_pass(_Pass(op, True, wanted), tensors, bool(override.choice()))

    def run(self, op: Op, inputs: Tensors) -> Tensors:
        return self._with_own_backward(op, inputs, op.saves)

    def _rule(self, op: Op, saves: Names) -> CustomGradient:
        return super()._rule(op, saves)._replace(released=op.released, stand_ins=op.stand_ins)


@dataclasses.dataclass(frozen=True)
class _Pass:
    op: Op
    is_backward: bool
    wanted: Names

    def by_kernel(self, inputs: Tensors) -> Tensors:
        kernel = self.op.kernel.backward if self.is_backward else self.op.kernel.forward
        return self._only_wanted(kernel(self.op, inputs, self.wanted))

    def by_formulas(self, inputs: Tensors) -> Tensors:
        formula = xla.backward_of(self.op) if self.is_backward else self.op.formulas.forward
        return self._only_wanted(formula(self.op, inputs, self.wanted, Style()))

    @property
    def splits(self) -> bool:
        return bool(self.op.splits)

    def batch_axis(self, name: str) -> int | None:
        return self.op.batch_axis(name)

    def is_summed(self, name: str) -> bool:
        return self.is_backward and self.batch_axis(name) is None

    def _only_wanted(self, results: Tensors) -> Tensors:
        return {name: result for name, result in results.items() if name in self.wanted}
