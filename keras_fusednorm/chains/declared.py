"""Layers of other projects, and of users, that are declared to be RMS norms."""

import math
import weakref
from collections.abc import MutableMapping
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_fusednorm import _keras_internals as internals
from keras_fusednorm.backend import backend
from keras_fusednorm.ops import arguments
from keras_fusednorm.ops.row_norm import rms_norm
from keras_fusednorm.plans import keeping


class Declaration(NamedTuple):
    scale: str = "scale"
    epsilon: str | float = "epsilon"
    offset: float = 0.0

    def epsilon_of(self, layer: keras.Layer) -> float:
        return float(
            getattr(layer, self.epsilon) if isinstance(self.epsilon, str) else self.epsilon
        )


# By name, so that keras_hub need not be imported. Each layer is checked before it is trusted.
_KERAS_HUB = {
    "layers.modeling.rms_normalization.RMSNormalization": Declaration(epsilon=1e-6),
    "models.edrec.edrec_layers.EdRecRMSNormalization": Declaration(offset=1.0),
    "models.gemma.rms_normalization.RMSNormalization": Declaration(offset=1.0),
    "models.gemma3.gemma3_layers.RMSNormalization": Declaration(offset=1.0),
    "models.gemma3.rms_normalization.RMSNormalization": Declaration(offset=1.0),
    "models.gemma3n.rms_normalization.Gemma3nRMSNorm": Declaration(epsilon="eps"),
    "models.gemma4.gemma4_layers.RMSNormalization": Declaration(),
    "models.gpt_oss.gpt_oss_layer_norm.GptOssLayerNormalization": Declaration(),
    "models.llama.llama_layernorm.LlamaLayerNorm": Declaration(),
    "models.mistral.mistral_layer_norm.MistralLayerNormalization": Declaration(),
    "models.mixtral.mixtral_layer_norm.MixtralLayerNormalization": Declaration(),
    "models.phi3.phi3_layernorm.Phi3LayerNorm": Declaration(),
    "models.qwen.qwen_layernorm.QwenLayerNorm": Declaration(),
    "models.qwen3.qwen3_layernorm.Qwen3LayerNorm": Declaration(),
    "models.qwen3_5.qwen3_5_layers.Qwen3_5LayerNorm": Declaration(offset=1.0),
    "models.qwen3_moe.qwen3_moe_layernorm.Qwen3MoeLayerNorm": Declaration(),
    "models.qwen_moe.qwen_moe_layernorm.QwenMoeLayerNorm": Declaration(),
    "models.roformer_v2.roformer_v2_attention.RoformerNorm": Declaration(),
    "models.t5.t5_layer_norm.T5LayerNorm": Declaration(scale="weight"),
}
_declared: dict[type, Declaration] = {}
_checked: MutableMapping[keras.Layer, tuple[Declaration, str | None]] = weakref.WeakKeyDictionary()


def declare_rms_norm(
    layer: type | keras.Layer,
    scale: str = "scale",
    epsilon: str | float = "epsilon",
    offset: float = 0.0,
) -> Any:
    """Tells `accelerate` that a class of your own is an RMS norm over the last axis.

    That is `(offset + scale) * x / sqrt(mean(x^2) + epsilon)`. The claim is checked against the
    class's own `call` now, and against each layer of it that `accelerate` finds. Those of keras_hub
    are declared already.

    Args:
        layer: The class, or a built layer of it if its constructor needs arguments.
        scale: The name of the attribute that holds its one weight.
        epsilon: The name of the attribute that holds epsilon, or the number itself.
        offset: 1 for a layer that multiplies by `1 + scale`.

    Returns:
        `layer`, so that this can be a decorator.

    Raises:
        ValueError: If the class computes something else.
    """
    kind = layer if isinstance(layer, type) else type(layer)
    if not issubclass(kind, keras.Layer):
        raise TypeError(f"`layer` must be a Keras layer, or its class. Received: {layer!r}.")
    example = layer
    if isinstance(layer, type):
        try:
            example = layer()
        except TypeError as error:
            raise ValueError(
                f"{kind.__name__} needs arguments ({error}). Pass a built layer of it instead."
            ) from error
        example(keras.ops.ones((2, 3, 8)))
    declaration = Declaration(scale, epsilon, arguments.check_number("offset", offset))
    if problem := mismatch(example, declaration):
        raise ValueError(f"{kind.__name__} is not the RMS norm that is declared: {problem}.")
    _declared[kind] = declaration
    keeping.outdate_all()
    return layer


def declaration_of(layer: Any) -> Declaration | None:
    kind = type(layer)
    name = f"{kind.__module__}.{kind.__name__}"
    hub = name.startswith("keras_hub.src.") and _KERAS_HUB.get(name.removeprefix("keras_hub.src."))
    return _declared.get(kind) or hub or None


def problem_of(layer: keras.Layer) -> str | None:
    """How a layer of a declared class differs from the declaration. It is checked once."""
    declaration = declaration_of(layer)
    assert declaration is not None
    if not layer.built:
        return "it is not built yet"
    if _checked.get(layer, (None,))[0] != declaration:
        _checked[layer] = declaration, mismatch(layer, declaration)
    return _checked[layer][1]


def mismatch(layer: keras.Layer, declaration: Declaration) -> str | None:
    """How a layer's own `call` differs from the declaration, if it does."""
    scale = getattr(layer, declaration.scale, None)
    if not layer.built:
        return "it is not built yet"
    if not isinstance(scale, keras.Variable) or scale.ndim != 1 or len(layer.weights) != 1:
        return f"its one weight must be a vector named `{declaration.scale}` (see `scale=`)"
    if isinstance(declaration.epsilon, str) and not hasattr(layer, declaration.epsilon):
        return f"it has no attribute `{declaration.epsilon}` (see `epsilon=`)"

    # Rows with a mean, and rows so small that epsilon counts, by a scale that is nowhere special.
    rng, epsilon, dtype = (
        np.random.default_rng(0),
        declaration.epsilon_of(layer),
        layer.compute_dtype,
    )
    sizes = np.array([1.0, 4.0, math.sqrt(epsilon) or 0.1])[:, None]
    x, values = rng.normal(0.5, 1, (2, 3, *scale.shape)) * sizes, rng.uniform(0.5, 1.5, scale.shape)
    with internals.outside_scopes(), backend.eagerly():
        x, values = arguments.as_tensor(x, dtype), arguments.as_tensor(values, scale.dtype)
        expected = rms_norm(x, values + declaration.offset, epsilon=epsilon, engine="reference")
        try:
            with keras.StatelessScope([(scale, values)], initialize_variables=False):
                actual = type(layer).call(layer, x)
            pair = [
                keras.ops.convert_to_numpy(keras.ops.cast(y, "float32")) for y in (actual, expected)
            ]
        except Exception as error:
            return f"its `call` fails on a tensor alone ({error})"
    if pair[0].shape != pair[1].shape:
        return f"its output has shape {pair[0].shape} for an input of {pair[1].shape}"
    gap = np.abs(pair[0] - pair[1]).max() / np.abs(pair[1]).max()
    if not gap < (1e-4 if dtype in ("float32", "float64") else 3e-2):
        return f"its output differs by {gap:.2%} (check `offset=` and `epsilon=`)"
    return None
