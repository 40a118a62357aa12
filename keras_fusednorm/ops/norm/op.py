"""The op: which passes make up a batch norm or a group norm, on any engine.

Its inputs are `x`, and any of `gamma`, `beta`, `residual` and `mask`. It takes `mean` and
`variance` unless it is `measured`, and `moving_mean` and `moving_variance` if it has a `momentum`.
A measured one may be given x's own `mean`, `offset` and `variance`, which saves the kernel a pass.
"""

import dataclasses
import math
from typing import Any

from keras import ops

from keras_fusednorm.backend import Tensors, backend
from keras_fusednorm.backend.base import Names
from keras_fusednorm.engines.base import Engine, Style
from keras_fusednorm.ops.activations import LINEAR
from keras_fusednorm.ops.arguments import only
from keras_fusednorm.ops.norm import formulas, kernel, moments, vendor
from keras_fusednorm.ops.norm.settings import NormSettings


@dataclasses.dataclass(frozen=True)
class Norm(NormSettings):
    kernel, formulas = kernel, formulas
    writes = ("residual", "activation")
    overwritten = ("mean", "variance", "moving_mean", "moving_variance")

    @property
    def name(self) -> str:
        return "group_norm" if self.groups else "batch_norm"

    @property
    def constants(self) -> Names:
        moments = ("mean", "offset", "variance") if self.measured else ()
        return "mask", "moving_mean", "moving_variance", *moments

    @property
    def splits(self) -> bool:
        return self.axis > 0 and (bool(self.groups) or not self.measured)

    def batch_axis(self, name: str) -> int | None:
        if name == "statistics":
            return 1 if self.groups else None
        return 0 if name.removeprefix("d") in ("x", "y", "residual") else None

    @property
    def released(self) -> Names:
        kind, parameter = self.activation
        # In half precision an output may be rounded up to a ceiling, and then hides the gate.
        shows_gate = "y" in self.saves and (kind != "relu" or parameter == math.inf)
        return ("residual",) if self.has_residual and (kind == "linear" or shows_gate) else ()

    def stand_ins(self, known: Tensors) -> Tensors:
        """A residual moves no derivative but through the side of the gate that it puts z on."""
        if "y" not in known:
            return {"residual": ops.zeros_like(known["x"])}
        plain = self.but(activation=LINEAR, has_residual=False, momentum=None)
        z = formulas.forward(plain, known, ("y",), Style())["y"]
        return {"residual": ops.stop_gradient(ops.where(known["y"] > 0, 1 - z, -1 - z))}

    @property
    def reports(self) -> Names:
        return ("statistics",) if self.momentum is None else ("next_mean", "next_variance")

    @property
    def saves(self) -> Names:
        # A rectifier's gate shows in its output, which the next layer keeps anyway. Reading it
        # there lets go of the residual, and of x too where the statistics are constants.
        rectifier = self.activation.kind in ("relu", "leaky_relu") and self.activation.parameter > 0
        reads_y = rectifier and (self.has_residual or not self.measured)
        return ("statistics", "y") if reads_y else ("statistics",)

    def but(self, **changes: Any) -> "Norm":
        """The plain op with these constants."""
        fields = ("axis", "groups", "epsilon", "activation", "measured", "momentum", "has_residual")
        return Norm(**{**{name: getattr(self, name) for name in fields}, **changes})

    def forward(self, engine: Engine, tensors: Tensors, keep: bool) -> Tensors:
        moving = () if self.momentum is None else self.reports
        return engine.forward(self, tensors, ("y", "statistics", *moving))

    def backward(self, engine: Engine, tensors: Tensors, wanted: Names) -> Tensors:
        of_inputs = ("dx", "dresidual") if "dresidual" in wanted else ("dx",)
        of_weights = tuple(name for name in ("dgamma", "dbeta") if name in wanted)
        if self.measured:
            return engine.backward(self, tensors, of_inputs + of_weights)
        # Two passes, so that a graph can drop the second when the layer's weights are frozen.
        found = (
            engine.backward(self, tensors, of_inputs)
            if "dx" in wanted or "dresidual" in wanted
            else {}
        )
        if any(name not in of_inputs for name in wanted):
            found |= engine.backward(self, tensors, ("dgamma", "dbeta"))
            found |= formulas.moment_gradients(tensors | found, wanted)
        return found

    def by_vendor(self, tensors: Tensors) -> Tensors | None:
        return vendor.forward(self, tensors)


@dataclasses.dataclass(frozen=True)
class PooledNorm(Norm):
    """A batch norm that measures part of its input (a mask), or more than it (replicas)."""

    synchronized: bool = False

    released = ()

    @property
    def reports(self) -> Names:
        return ("statistics", "count") if self.momentum is None else ("next_mean", "next_variance")

    @property
    def saves(self) -> Names:
        return ("statistics", "count")

    def forward(self, engine: Engine, tensors: Tensors, keep: bool) -> Tensors:
        x = tensors["x"]
        if "mask" in tensors:
            batch = moments.masked(self.axis, x, tensors["mask"])
        else:
            own = engine.forward(self.but(momentum=None), {"x": x}, ("statistics",))["statistics"]
            batch = moments.of(own, moments.count(self.axis, x, own))
        if self.synchronized:
            batch = moments.merged_over_replicas(batch)
        inputs = only(tensors, "x", "gamma", "beta", "residual") | batch.given(x)
        results = engine.forward(
            self.but(measured=False, momentum=None), inputs, ("y", "statistics")
        )
        return results | {"count": batch.size} | moments.moving(self.momentum, tensors, batch)

    def backward(self, engine: Engine, tensors: Tensors, wanted: Names) -> Tensors:
        frozen, mask, dy = self.but(measured=False), tensors.get("mask"), tensors["dy"]
        of_inputs = ("dx", "dresidual") if "dresidual" in wanted else ("dx",)
        if mask is not None:  # Padding that the loss ignores may hold NaN, which would poison sums.
            x = tensors["x"]
            tensors = tensors | {"x": ops.where(mask | (dy != 0), x, ops.zeros_like(x))}
        # dgamma and dbeta stay local: the optimizer sums them over the replicas.
        found = engine.backward(frozen, tensors, ("dgamma", "dbeta"))
        sums = ops.stack([found["dbeta"], found["dgamma"]])
        if self.synchronized:
            sums = backend.sum_over_replicas(sums)
        means = sums / ops.cast(ops.maximum(tensors["count"], 1), sums.dtype)
        pooled = tensors | {"mean_g": means[0], "mean_g_x_hat": means[1]}
        found |= engine.backward(frozen, pooled, of_inputs)
        if mask is not None:  # Masked values do not move the statistics.
            found["dx"] = ops.where(
                mask, found["dx"], engine.backward(frozen, tensors, ("dx",))["dx"]
            )
        return found

    def by_vendor(self, tensors: Tensors) -> Tensors | None:
        return None
