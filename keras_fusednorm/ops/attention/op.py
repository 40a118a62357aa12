"""The op. Its inputs are `query`, `key` and `value`, of shape (batch, length, heads, size).

It may have a `mask` and a `bias` that broadcast to (batch, heads, queries, keys), and dropout's
`kept` of just that shape.
"""

import dataclasses

from keras_fusednorm.backend.base import Names
from keras_fusednorm.engines.base import Use
from keras_fusednorm.ops import processor
from keras_fusednorm.ops.attention import formulas, kernel
from keras_fusednorm.ops.attention.settings import AttentionSettings


@dataclasses.dataclass(frozen=True)
class Attention(AttentionSettings):
    kernel, formulas, name, derived = kernel, formulas, "attention", False
    constants, saves = ("mask", "kept"), ("y", "statistics")
    competes = True

    def why_slower(self, use: Use) -> str | None:
        return processor.why_slower(use)

    @property
    def shared(self) -> Names:
        return self.unbatched
