"""The hand-derived forward and backward passes, each compiled by XLA."""

from collections.abc import Callable

from keras_fusednorm.backend import Tensor, Tensors, backend
from keras_fusednorm.backend.base import Names
from keras_fusednorm.engines.base import Engine, Op, Style


class Xla(Engine):
    name = "xla"

    def why_missing(self) -> str | None:
        if not backend.has_xla:
            return "it needs the TensorFlow back end or JAX's (set KERAS_BACKEND)"
        return backend.why_no_gradients()

    def forward(self, op: Op, tensors: Tensors, wanted: Names) -> Tensors:
        return _compiled(op.formulas.forward, op, tensors, wanted)

    def backward(self, op: Op, tensors: Tensors, wanted: Names) -> Tensors:
        return _compiled(backward_of(op), op, tensors, wanted)

    def run(self, op: Op, inputs: Tensors) -> Tensors:
        return self._with_own_backward(op, inputs, op.saves if op.derived else ())


def backward_of(op: Op) -> Callable[..., Tensors]:
    return op.formulas.backward if op.derived else _by_autodiff


def _by_autodiff(op: Op, tensors: Tensors, wanted: Names, style: Style) -> Tensors:
    """It computes the forward pass again, since what a loop saves cannot leave XLA."""
    upstream, names = [f"d{name}" for name in op.outputs], [name[1:] for name in wanted]
    inputs = {name: tensor for name, tensor in tensors.items() if name not in upstream}

    def outputs(*moving: Tensor) -> list[Tensor]:
        results = op.formulas.forward(op, inputs | dict(zip(names, moving)), op.outputs, style)
        return [results[name] for name in op.outputs]

    dys = [tensors[name] for name in upstream]
    return dict(zip(wanted, backend.pull_back(outputs, [inputs[name] for name in names], dys)))


def _compiled(formula: Callable[..., Tensors], op: Op, tensors: Tensors, wanted: Names) -> Tensors:
    def function(tensors: Tensors) -> Tensors:
        results = formula(op, tensors, wanted, Style(for_xla=True))
        return {name: result for name, result in results.items() if name in wanted}

    results = backend.compiled((formula, op, wanted), function, tensors)
    # Where shapes keep changing, compiling each would cost more than it saves.
    return (
        formula(op, tensors, wanted, Style(wide=not backend.site().on_gpu))
        if results is None
        else results
    )
