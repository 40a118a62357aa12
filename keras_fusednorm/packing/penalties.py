"""A twin's regularizers and constraints, applied to the buffer that holds its weights."""

from collections.abc import Mapping
from typing import Any

import keras

from keras_fusednorm.backend import Tensor
from keras_fusednorm.ops.arguments import as_tensor
from keras_fusednorm.packing.layout import Layout


class BufferRegularizer(keras.regularizers.Regularizer):
    """The twin's regularizers, each on its own weight."""

    def __init__(self, layout: Layout, regularizers: Mapping[str, Any]) -> None:
        self.layout, self.regularizers = layout, regularizers

    @classmethod
    def of(
        cls, layout: Layout, weights: Mapping[str, keras.Variable]
    ) -> "BufferRegularizer | None":
        found = {name: w.regularizer for name, w in weights.items() if w.regularizer}
        return cls(layout, found) if found else None

    def __call__(self, buffer: Any) -> Tensor:
        weights = self.layout.unpack(as_tensor(buffer))
        return sum(penalty(weights[name]) for name, penalty in self.regularizers.items())


class BufferConstraint(keras.constraints.Constraint):
    """The twin's constraints, each on its own weight.

    It also moves any spare stretch into the weight that it is added to. Files hold only the sum,
    so this is what lets a run resume bit for bit.
    """

    def __init__(self, layout: Layout, constraints: Mapping[str, Any]) -> None:
        self.layout, self.constraints = layout, constraints

    @classmethod
    def of(cls, layout: Layout, weights: Mapping[str, keras.Variable]) -> "BufferConstraint | None":
        found = {field.name: as_tensor for field in layout.fields if field.spare}
        found |= {name: w.constraint for name, w in weights.items() if w.constraint}
        return cls(layout, found) if found else None

    def __call__(self, buffer: Any) -> Tensor:
        buffer = as_tensor(buffer)
        weights = self.layout.unpack(buffer)
        changed = {name: project(weights[name]) for name, project in self.constraints.items()}
        return self.layout.replace(buffer, changed)
