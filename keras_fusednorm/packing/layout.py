"""Where each canonical weight lies in a flat buffer. No other module knows an offset."""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import keras
import numpy as np

from keras_fusednorm.backend import Tensor
from keras_fusednorm.ops.recurrent.settings import GATES


@dataclasses.dataclass(frozen=True)
class Field:
    """One stretch of a buffer. Fields lie end to end, in the order they are declared.

    Args:
        name: The weight's attribute path in the stock twin, such as "gamma" or "cell/kernel".
            The layers of a `Sequential` twin are "layers/0", "layers/1" and so on.
        shape: The weight's shape in the twin.
        transposed: Whether the buffer holds it with its axes reversed.
        blocks: If the last axis is cut into equal blocks that the buffer holds in another order:
            for each place in the buffer, the twin's block that lies there.
        spare: Marks a second stretch under the same name, which is added to the first and never
            trains, like cuDNN's second bias.
    """

    name: str
    shape: tuple[int, ...]
    transposed: bool = False
    blocks: tuple[int, ...] = ()
    spare: bool = False

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def stored(self, stretch: Tensor) -> Tensor:
        """The weight as the buffer holds it."""
        return _ops(stretch).reshape(stretch, self.shape[::-1] if self.transposed else self.shape)

    def decode(self, stretch: Tensor) -> Tensor:
        value = self.stored(stretch)
        value = _ops(value).transpose(value) if self.transposed else value
        return _reorder(value, sorted(range(len(self.blocks)), key=self.blocks.__getitem__))

    def encode(self, value: Tensor) -> Tensor:
        value = _reorder(value, self.blocks)
        return _ops(value).reshape(
            _ops(value).transpose(value) if self.transposed else value, (-1,)
        )


def _ops(value: Any) -> Any:
    """An array stays an array, and keeps a dtype that the back end might narrow."""
    return np if isinstance(value, np.ndarray) else keras.ops


def _reorder(value: Tensor, order: Sequence[int]) -> Tensor:
    if not order:
        return value
    blocks = _ops(value).split(value, len(order), axis=-1)
    return _ops(value).concatenate([blocks[i] for i in order], axis=-1)


class Layout:
    """Converts between a flat buffer and canonical weights, in both directions."""

    def __init__(self, fields: Iterable[Field]) -> None:
        self.fields = tuple(dataclasses.replace(f, shape=tuple(f.shape)) for f in fields)
        self.size = sum(field.size for field in self.fields)
        self.shapes: dict[str, tuple[int, ...]] = {}
        for field in self.fields:
            if field.spare != (field.name in self.shapes) or (
                self.shapes.setdefault(field.name, field.shape) != field.shape
            ):
                raise ValueError(
                    "A layout must name each weight once, and may then repeat it, with the same "
                    f"shape, as `spare=True`. Received: {field}."
                )

    def unpack(self, buffer: Any, as_stored: bool = False) -> dict[str, Tensor]:
        """The canonical weights, differentiably. `as_stored` skips transposing and reordering."""
        weights: dict[str, Tensor] = {}
        for field, stretch in zip(self.fields, self._stretches(buffer)):
            value = field.stored(stretch) if as_stored else field.decode(stretch)
            if field.spare:  # If both parts trained, their sum would take a double step.
                value = value if _ops(value) is np else keras.ops.stop_gradient(value)
                value = weights[field.name] + value
            weights[field.name] = value
        return weights

    def pack(self, weights: Mapping[str, Any], dtype: Any) -> Tensor:
        """The buffer that holds these weights. Spare stretches are zero."""
        return self.replace(
            _ops(next(iter(weights.values()), np.zeros(0))).zeros((self.size,), dtype), weights
        )

    def replace(self, buffer: Any, weights: Mapping[str, Any]) -> Tensor:
        """A buffer with some of its weights replaced, and the rest exactly as they were."""
        ops, stretches = _ops(buffer), self._stretches(buffer)
        for i, field in enumerate(self.fields):
            if field.name in weights:
                value = field.encode(weights[field.name])
                value = value.astype(buffer.dtype) if ops is np else ops.cast(value, buffer.dtype)
                stretches[i] = ops.zeros_like(value) if field.spare else value
        return ops.concatenate(stretches, axis=0) if stretches else buffer

    def with_spares_apart(self) -> "Layout":
        """The same stretches, but a spare one is a weight of its own, which nothing is added to."""
        return Layout(
            dataclasses.replace(field, name=f"spare {index}", spare=False) if field.spare else field
            for index, field in enumerate(self.fields)
        )

    def trained(self) -> np.ndarray:
        """For each element of the buffer, whether it gets a gradient."""
        flags = np.array([not field.spare for field in self.fields], bool)
        return np.repeat(flags, [field.size for field in self.fields])

    def _stretches(self, buffer: Any) -> list[Tensor]:
        if len(self.fields) < 2:
            return [buffer] * len(self.fields)
        ends = list(itertools.accumulate(field.size for field in self.fields))
        return list(_ops(buffer).split(buffer, ends[:-1]))


def batch_norm_fields(channels: int, names: Iterable[str]) -> list[Field]:
    """Gamma, then beta, for those that the layer has."""
    return [Field(name, (channels,)) for name in names]


def cudnn_rnn_fields(
    mode: str, units: int, cells: Sequence[tuple[str, int]], use_bias: bool = True
) -> list[Field]:
    """cuDNN's layout: every cell's two matrices, then every cell's two biases.

    Args:
        mode: One of `GATES`.
        units: The width of the state.
        cells: The path and the input width of each cell: layer by layer, forward before backward.
        use_bias: Whether there are biases.
    """
    width = GATES[mode] * units
    blocks = (1, 0, 2) if mode == "gru" else ()  # Keras has z, r, n; cuDNN has r, z, n.
    matrices, biases = [], []
    for path, inputs in cells:
        matrices.append(Field(f"{path}/kernel", (inputs, width), True, blocks))
        matrices.append(Field(f"{path}/recurrent_kernel", (units, width), True, blocks))
        if mode == "gru":  # The reset gate multiplies one bias and not the other: Keras keeps both.
            biases.append(Field(f"{path}/bias", (2, width), blocks=blocks))
        else:
            biases += [Field(f"{path}/bias", (width,), spare=spare) for spare in (False, True)]
    return matrices + biases if use_bias else matrices
