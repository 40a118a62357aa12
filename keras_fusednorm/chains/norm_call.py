"""One call of a batch or group norm, whose last pass over the data may wait."""

import dataclasses

import keras

from keras_fusednorm.backend import Tensor, Tensors
from keras_fusednorm.engines.base import Engine
from keras_fusednorm.layers import calls
from keras_fusednorm.ops.arguments import only
from keras_fusednorm.ops.norm.op import Norm


@dataclasses.dataclass(frozen=True)
class NormCall:
    layer: keras.Layer
    engine: Engine
    op: Norm  # Without an activation or a residual.
    tensors: Tensors  # The op's inputs but x. They include x's moments, once those are known.

    @property
    def wants_moments(self) -> bool:
        return self.op.measured and not self.op.groups and "mean" not in self.tensors

    def given(self, moments: Tensors) -> "NormCall":
        return dataclasses.replace(self, tensors=self.tensors | moments)

    def settled(self, x: Tensor) -> "NormCall":
        """Measures x and moves the averages now. What is left can run any number of times."""
        if self.op.momentum is None:
            return self
        inputs = only(self.tensors, *self.op.constants) | {"x": keras.ops.stop_gradient(x)}
        results = self.engine.forward(self.op, inputs, ("statistics", *self.op.reports))
        self.finish(results)
        statistics = results["statistics"]
        moments = {name: statistics[row] for row, name in enumerate(("mean", "offset", "variance"))}
        tensors = only(self.tensors, "gamma", "beta") | moments
        return dataclasses.replace(self, op=self.op.but(momentum=None), tensors=tensors)

    def finish(self, results: Tensors) -> None:
        """Takes the results of whichever op has computed this norm."""
        calls.update_moving_statistics(self.layer, results)
