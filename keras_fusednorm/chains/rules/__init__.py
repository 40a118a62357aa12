"""A file for each family of layers. A new chain is one more rule here, and no other changes."""

import functools
from typing import Any

import keras

from keras_fusednorm.backend.notes import Shown
from keras_fusednorm.chains.rule import Rule
from keras_fusednorm.chains.rules import (
    activations,
    attention,
    conv_lstm,
    convolutions,
    dense,
    dropout,
    embedding,
    gates,
    merging,
    norms,
    padding,
    pooling,
    recurrent,
    row_norms,
)

_RULES: list[Rule] = [
    norms.BatchNormRule(),
    norms.GroupNormRule(),
    row_norms.RowNormRule(),
    row_norms.DeclaredNormRule(),
    activations.ActivationRule(),
    activations.SoftmaxRule(),
    merging.AddRule(),
    padding.PaddingRule(),
    convolutions.DepthwiseRule(),
    convolutions.ConvolutionRule(),
    dense.DenseRule(),
    attention.AttentionRule(),
    dropout.DropoutRule(),
    pooling.PoolingRule(),
    gates.SqueezeRule(),
    gates.ExciteRule(),
    recurrent.RecurrentRule(),
    conv_lstm.ConvLstmRule(),
    embedding.EmbeddingRule(),
]
_BY_FUNCTION = {name: rule for rule in _RULES for name in rule.functions}


def of(operation: Any) -> Rule | None:
    if isinstance(operation, keras.Layer):
        return next((rule for rule in _for_class_of(operation) if rule.covers(operation)), None)
    if isinstance(operation, Shown):
        return _BY_FUNCTION.get(operation.name)
    is_kerases = type(operation).__module__.startswith("keras.")
    return _BY_FUNCTION.get(type(operation).__name__) if is_kerases else None


def might_cover(layer: keras.Layer) -> Rule | None:
    """A rule may depend on what a layer learns as it is built."""
    return next((rule for rule in _for_class_of(layer) if rule.known.classes), None)


def _for_class_of(layer: keras.Layer) -> list[Rule]:
    kind: Any = type(layer)
    return _for_class(kind)


@functools.lru_cache(maxsize=1024)
def _for_class(kind: type) -> list[Rule]:
    return [r for r in _RULES if not r.known.classes or issubclass(kind, r.known.classes)]
