"""The op. Its inputs are `x`, and any of `gamma`, `beta`, `pre_add` and that one's `kept`."""

import dataclasses

from keras import ops

from keras_fusednorm.backend import Tensors, backend
from keras_fusednorm.backend.base import Names
from keras_fusednorm.engines.base import Engine
from keras_fusednorm.ops.arguments import as_tensor, dtype_of
from keras_fusednorm.ops.row_norm import formulas, kernel
from keras_fusednorm.ops.row_norm.settings import RowSettings


@dataclasses.dataclass(frozen=True)
class RowNorm(RowSettings):
    kernel, formulas = kernel, formulas
    reads = ("dropped_residual", "residual")
    optional, shared, constants = ("sum",), ("gamma", "beta"), ("kept",)

    @property
    def splits(self) -> bool:
        return self.first_axis > 0

    @property
    def released(self) -> Names:
        return ("x", "pre_add") if self.return_sum else ()

    def stand_ins(self, known: Tensors) -> Tensors:
        return {"x": known["sum"], "pre_add": ops.zeros_like(known["sum"])}

    @property
    def name(self) -> str:
        return "rms_norm" if self.kind == "rms" else "layer_norm"

    @property
    def word(self) -> str:
        return "RMS norm" if self.kind == "rms" else "layer norm"

    @property
    def outputs(self) -> Names:
        return ("y", "sum") if self.return_sum else ("y",)

    @property
    def saves(self) -> Names:
        return ("statistics", "sum") if self.has_pre_add else ("statistics",)

    def forward(self, engine: Engine, tensors: Tensors, keep: bool) -> Tensors:
        return engine.forward(self, tensors, ("y", *self.saves))

    def backward(self, engine: Engine, tensors: Tensors, wanted: Names) -> Tensors:
        # From here on x is what was normalized, so that a graph lets go of both addends.
        known = {name: t for name, t in tensors.items() if name not in ("x", "pre_add", "sum", "y")}
        known = {"x": tensors["sum" if self.has_pre_add else "x"], **known}
        own = ("dgamma", "dbeta", "dpre_add") if "kept" in known else ("dgamma", "dbeta")
        found = engine.backward(self, known, ("dx", *(name for name in own if name in wanted)))
        return found if "kept" in known else found | {"dpre_add": found["dx"]}

    def by_vendor(self, tensors: Tensors) -> Tensors | None:
        if self.kind == "scaled":
            return None
        x = formulas.sum_of(self, tensors)
        weights = (tensors.get("gamma"), tensors.get("beta"))
        y = backend.vendor.row_norm(
            x, *weights, self.first_axis, self.epsilon, self.kind == "layer"
        )
        return {"y": as_tensor(y, dtype_of(x))} | ({"sum": x} if self.return_sum else {})
