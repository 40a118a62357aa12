"""Several ops as one native call, for inference. It has no backward pass."""

import dataclasses
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from keras import ops

from keras_fusednorm.backend import Spec, Tensor, Tensors, backend, library
from keras_fusednorm.backend.base import Names
from keras_fusednorm.engines.base import Engine, Op, Reference, Style
from keras_fusednorm.ops.calling import Listing


class Reshape(NamedTuple):
    """A size of `-1 - i` is that of the input's axis i."""

    sizes: tuple[int, ...]

    def __call__(self, x: Tensor) -> list[Tensor]:
        given = ops.shape(x)
        return [ops.reshape(x, [size if size >= 0 else given[-1 - size] for size in self.sizes])]


class Line(NamedTuple):
    work: Op | Reshape
    operands: Mapping[str, str]  # By the op's name for each, the program's.
    results: Mapping[str, str]


@dataclasses.dataclass(frozen=True, eq=False)
class Program(Op):
    kernel = formulas = sys.modules[__name__]
    name, derived = "program", False

    lines: tuple[Line, ...]
    inputs: Names
    results: Names
    weights: frozenset[str]  # The inputs that have no batch axis.
    # Its text for each set of shapes. Only a framework that shards a batch gives it more than one.
    texts: dict[Any, tuple[str, dict[str, Spec]]] = dataclasses.field(default_factory=dict)

    @property
    def splits(self) -> bool:
        return all(line.work.splits for line in self.lines if isinstance(line.work, Op))

    def batch_axis(self, name: str) -> int | None:
        return None if name in self.weights else 0

    def evaluate(
        self, engine: Engine, tensors: Tensors, reshape: Callable[[Tensor, Reshape], Tensor]
    ) -> Tensors:
        values = dict(tensors)
        for work, operands, results in self.lines:
            given = {name: values[value] for name, value in operands.items()}
            if isinstance(work, Reshape):
                found = {"y": reshape(given["x"], work)}
            else:
                found = work.forward(engine, given, False)
            values |= {value: found[name] for name, value in results.items()}
        return {name: values[name] for name in self.results}


class _Kernels(Engine):
    """Hands each pass straight to its kernel."""

    def forward(self, op: Op, tensors: Tensors, wanted: Names) -> Tensors:
        return op.kernel.forward(op, tensors, wanted)

    def backward(self, op: Op, tensors: Tensors, wanted: Names) -> Tensors:
        return op.kernel.backward(op, tensors, wanted)


def forward(op: Program, tensors: Tensors, wanted: Names, style: Style | None = None) -> Tensors:
    """With a `style` by the formulas, for a trace that turns out to run where no kernel can."""
    if style is not None:
        return op.evaluate(Reference(style), tensors, lambda x, reshape: reshape(x)[0])
    inputs = {str(number): tensors[name] for number, name in enumerate(op.inputs)}
    shapes = tuple(tuple(tensors[name].shape) for name in op.inputs if name not in op.weights)
    key = shapes, library.instruction_set(), backend.threads()
    if key not in op.texts:
        op.texts[key] = _written(op, list(inputs.values()))
    text, outputs = op.texts[key]
    return dict(zip(op.results, backend.call_kernel("program", inputs, outputs, {}, text).values()))


def _written(op: Program, inputs: Sequence[Tensor]) -> tuple[str, dict[str, Spec]]:
    listing = Listing()
    given = {name: listing.value(x.shape, x.dtype) for name, x in zip(op.inputs, inputs)}
    results = op.evaluate(_Kernels(), given, lambda x, reshape: listing.reshape(x, reshape.sizes))
    outputs = {value.number: Spec(value.shape, value.dtype) for value in results.values()}
    return "".join(f"\n{line}" for line in listing.lines), outputs
