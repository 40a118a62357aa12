"""Estimates the multiply-adds of one call of a layer or an op, from the shapes of its inputs."""

import math
from typing import Any

import keras
from keras import layers

from keras_fusednorm import _keras_internals as internals
from keras_fusednorm.chains.steps import Visit

_ATTENTION = (layers.MultiHeadAttention, layers.GroupQueryAttention)


def multiplies(operation: Any) -> bool:
    """Whether it is made of matrix products, and so does real work."""
    if isinstance(operation, keras.Layer):
        return bool(_matrices(operation))
    return type(operation).__name__ in ("Matmul", "Einsum", "DotProductAttention")


def of(visit: Visit) -> int:
    """Anything without a product counts one for each value of its input."""
    operation, shapes = visit
    if not shapes or not shapes[0] or any(None in shape for shape in shapes):
        return 0
    x, name = shapes[0], type(operation).__name__
    if isinstance(operation, _ATTENTION) or name == "DotProductAttention":
        return 2 * math.prod(x) * shapes[1][1]
    if not isinstance(operation, keras.Layer):
        if name == "Einsum":
            terms = _terms(operation.subscripts)
            pairs = (zip(term[::-1], shape[::-1]) for term, shape in zip(terms, shapes))
            return math.prod({axis: size for pair in pairs for axis, size in pair}.values())
        return math.prod(x) * (shapes[-1][-1] if name == "Matmul" else 1)
    if isinstance(operation, layers.Embedding):
        return math.prod(x) * operation.output_dim
    weights = sum(math.prod(matrix.shape) for matrix in _matrices(operation))
    if not weights:
        return 0 if internals.sublayers(operation) else math.prod(x)
    return _positions(operation, x) * weights


def _matrices(layer: keras.Layer) -> list[keras.Variable]:
    """A recurrent layer counts its cell's, and a packed layer its whole buffer."""
    if isinstance(layer, layers.RNN) or hasattr(layer, "stock_class"):
        return [weight for weight in layer.weights if weight.name != "bias"]
    if hasattr(layer, "state_size") or "Normalization" in type(layer).__name__:
        return []
    own = internals.own_weights(layer)
    return [weight for weight in own if len(weight.shape) > 1 and weight.name != "bias"]


def _positions(layer: keras.Layer, x: tuple[int, ...]) -> int:
    """How often each of its weights is used."""
    if isinstance(layer, layers.EinsumDense):
        of_x, of_kernel = _terms(layer.equation)
        return math.prod(x) // math.prod(
            n for axis, n in zip(of_x[::-1], x[::-1]) if axis in of_kernel
        )
    if not type(layer).__module__.startswith("keras.") or not hasattr(layer, "kernel_size"):
        return math.prod(x[:-1])
    is_first, rank = layer.data_format == "channels_first", len(layer.kernel_size)
    pixels = math.prod(x) // x[-1 - rank if is_first else -1]
    return pixels if "Transpose" in type(layer).__name__ else pixels // math.prod(layer.strides)


def _terms(equation: str) -> list[str]:
    """The axes of each operand of an einsum."""
    return equation.partition("->")[0].replace("...", "").replace(" ", "").split(",")
