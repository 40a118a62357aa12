"""The ops, and which values a dropout keeps: always those that Keras's own would keep."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

from keras import ops

from keras_fusednorm import _keras_internals as internals
from keras_fusednorm import engines
from keras_fusednorm.backend import Tensor, backend
from keras_fusednorm.engines.base import Op, Use
from keras_fusednorm.ops.dropout import formulas, kernel

_LEAST_VALUES = 2_000  # For a sample. On fewer, the cost of two calls decides.


@dataclasses.dataclass(frozen=True)
class Dropout(Op):
    """Its inputs are `x`, and booleans `kept` of that shape."""

    kernel, formulas, name, derived, competes = kernel, formulas, "dropout", False, True
    constants = ("kept",)

    rate: float
    multiplies: bool = False  # Whether it multiplies by zero, so that a NaN stays.

    def why_slower(self, use: Use) -> str | None:
        is_small = None not in use.shape[1:] and math.prod(use.shape[1:]) < _LEAST_VALUES
        return "the framework is as fast on one this small" if is_small else None


@dataclasses.dataclass(frozen=True)
class Choice(Op):
    """Its inputs are a `seed` that Keras has drawn, and the `shape` as a tensor."""

    kernel, formulas, name, derived, splits = kernel, formulas, "dropout", False, False

    rate: float
    shape: tuple[int | None, ...]


def choose(
    engine: engines.Engine, shape: Sequence[Any], dtype: str, rate: float, seed: Any
) -> Tensor:
    """Booleans for the values that `keras.random.dropout` would keep. The seed moves alike."""
    if engine is not engines.NATIVE or dtype != "float32" or not _draws_as_the_framework():
        return backend.kept(shape, dtype, rate, seed)
    return _by_kernel(shape, rate, seed if backend.is_dense(seed) else internals.draw_seed(seed))


def _by_kernel(shape: Sequence[Any], rate: float, seed: Tensor) -> Tensor:
    op = Choice(rate, tuple(size if isinstance(size, int) else None for size in shape))
    inputs = {"seed": seed, "shape": ops.convert_to_tensor(list(shape), "int32")}
    return engines.NATIVE.forward(op, inputs, ("kept",))["kept"]


def _draws_as_the_framework() -> bool:
    return bool(backend.generator and internals.draw_seed) and _matches(backend.random_settings())


@functools.cache
def _matches(settings: Any) -> bool:
    """No framework promises its generator, so each setting of it is tried once."""
    with backend.eagerly():
        seed, shape = 20_110_917, (3, 171)
        theirs, drawn = backend.kept(shape, "float32", 0.3, seed), internals.draw_seed(seed)
        return len(drawn) == 2 and bool(ops.all(_by_kernel(shape, 0.3, drawn) == theirs))
