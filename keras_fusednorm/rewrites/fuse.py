"""`fuse`: a copy of a model in which stock normalization layers have become fused ones."""

import warnings
from typing import Any

import keras
from keras import layers

from keras_fusednorm import engines
from keras_fusednorm.chains import rules
from keras_fusednorm.chains.accelerate import accelerate
from keras_fusednorm.layers.batch_normalization import FusedBatchNormalization
from keras_fusednorm.layers.common import HasEngine
from keras_fusednorm.layers.group_normalization import FusedGroupNormalization
from keras_fusednorm.layers.layer_normalization import (
    FusedLayerNormalization,
    FusedRMSNormalization,
)
from keras_fusednorm.rewrites import sharing
from keras_fusednorm.rewrites.rewriter import Rewriter
from keras_fusednorm.walking import walk

FUSED = {
    layers.BatchNormalization: FusedBatchNormalization,
    layers.GroupNormalization: FusedGroupNormalization,
    layers.LayerNormalization: FusedLayerNormalization,
    layers.RMSNormalization: FusedRMSNormalization,
}


def fuse(model: keras.Model, engine: str = "auto") -> keras.Model:
    """Makes a new model, on the same variables, whose normalization layers are fused ones.

    Every layer keeps its place and its output, so checkpoints interchange with the original's, and
    freezing either model freezes both. The new model is accelerated. Once it is saved and loaded,
    each norm still has its kernel, and `accelerate` chains it with its neighbours again.

    Args:
        model: A built model.
        engine: "auto", or the name of an engine.

    Returns:
        The new model. It is not compiled.
    """
    fused = _Fuser(model, engines.check_name(engine)).run()
    left = [
        p
        for p, layer in walk(fused)
        if isinstance(layer, tuple(FUSED)) and not isinstance(layer, HasEngine)
    ]
    if left:
        message = f"`fuse` left {', '.join(left)} as found. `explain(model)` tells why."
        warnings.warn(message, stacklevel=2)
    return accelerate(fused, engine)


class _Fuser(Rewriter):
    def __init__(self, model: keras.Model, engine: str) -> None:
        super().__init__(model)
        self._engine = engine

    def changes(self, layer: keras.Layer) -> bool:
        return _fuses(layer)

    def swap(self, layer: keras.Layer) -> keras.Layer:
        kind: Any = FUSED.get(type(layer), type(layer))
        engine = self._engine if engines.covers(self._engine, kind.op_name) else "auto"
        config = {**layer.get_config(), "engine": engine, "trainable": True}
        if hasattr(layer, "activation"):
            config["activation"] = layer.activation
        return self.adopt(sharing.build_on(kind(**config), layer), layer)


def _fuses(layer: keras.Layer) -> bool:
    if type(layer) not in FUSED:
        return type(layer) in FUSED.values()
    # A fused batch norm has the stock code for renorm. A layer that is not built has no axes yet.
    if type(layer) is layers.BatchNormalization or not layer.built:
        return True
    rule = rules.of(layer)
    return rule is not None and not rule.why_stock(layer)
