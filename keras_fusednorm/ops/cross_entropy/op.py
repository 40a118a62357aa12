"""The op. Its inputs are `logits`, and `labels` in their dtype or `targets` of their shape."""

import dataclasses

from keras_fusednorm.backend import backend
from keras_fusednorm.engines.base import Op, Use
from keras_fusednorm.ops.cross_entropy import formulas, kernel

# PyTorch takes so long over each of its calls that the kernel gains on any count.
_FEWEST_CLASSES = 2 if backend.name == "torch" else 32


@dataclasses.dataclass(frozen=True)
class CrossEntropy(Op):
    kernel, formulas, name, derived, competes = kernel, formulas, "cross_entropy", False, True
    constants, saves = ("labels", "targets"), ("statistics",)

    smoothing: float = 0.0
    ignored: int | None = None  # A label whose rows have no loss.
    clip: float = 0.0  # Keras keeps probabilities this far from 0 and from 1.

    @property
    def assumes_whole_targets(self) -> bool:
        return backend.assumes_whole_targets and not self.clip

    def why_slower(self, use: Use) -> str | None:
        return "it has few classes" if use.shape[-1] < _FEWEST_CLASSES else None
