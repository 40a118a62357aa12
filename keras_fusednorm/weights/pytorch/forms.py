"""How `torch.nn` names and arranges each layer's weights. Loading and saving both read it here."""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from keras import layers

from keras_fusednorm.weights.contents import Shape
from keras_fusednorm.weights.targets import Target

CONVOLUTIONS = (layers.Conv1D, layers.Conv2D, layers.Conv3D)
TRANSPOSED = (layers.Conv1DTranspose, layers.Conv2DTranspose, layers.Conv3DTranspose)
DEPTHWISE = (layers.DepthwiseConv1D, layers.DepthwiseConv2D)
SEPARABLE = (layers.SeparableConv1D, layers.SeparableConv2D)

_RENAMED = {
    "gamma": "weight",
    "scale": "weight",
    "embeddings": "weight",
    "beta": "bias",
    "moving_mean": "running_mean",
    "moving_variance": "running_var",
}


class Form(NamedTuple):
    """PyTorch's tensor is Keras's, reshaped to `merged` and then transposed by `axes`."""

    name: str
    merged: Shape
    axes: tuple[int, ...]

    @property
    def shape(self) -> Shape:
        return tuple(self.merged[axis] for axis in self.axes)

    def to_pytorch(self, value: np.ndarray) -> np.ndarray:
        return value.reshape(self.merged).transpose(self.axes)

    def to_keras(self, shape: Shape, value: np.ndarray) -> np.ndarray:
        return value.transpose(np.argsort(self.axes)).reshape(shape)


def forms(target: Target) -> dict[str, Form]:
    """By role, for a layer that is not recurrent. A weight that PyTorch lacks stays as it is."""
    return {role: next(candidates(target, role)) for role in target.weights}


def candidates(target: Target, role: str) -> Iterator[Form]:
    """The forms that a weight may have in a file, with the usual one first."""
    weight = target.weights[role]
    usual = _form(target.layer, role, weight.shape)
    arrangements, rank = [usual], len(usual.merged)
    if role in ("gamma", "beta", "scale") and rank > 1:
        channels_first = usual._replace(axes=(rank - 1, *range(rank - 1)))
        arrangements.insert(0 if target.over_image else 1, channels_first)
    yield from arrangements
    if role in ("gamma", "beta") or not is_stock(target.layer):
        for name in filter(None, (role, weight.attribute)):
            yield from (form._replace(name=name) for form in arrangements)


def is_stock(layer: layers.Layer) -> bool:
    return type(layer).__module__.startswith("keras.")


def swap_gru_gates(value: np.ndarray) -> np.ndarray:
    """Along the last axis. PyTorch has r, z, n, and Keras z, r, n."""
    first, second, third = np.split(value, 3, axis=-1)
    return np.concatenate([second, first, third], axis=-1)


def _form(layer: layers.Layer, role: str, shape: Shape) -> Form:
    rank = len(shape)
    if role.endswith("kernel"):
        if isinstance(layer, DEPTHWISE) or role == "depthwise_kernel":
            shape = (*shape[:-2], 1, shape[-2] * shape[-1])
        if isinstance(layer, (layers.Dense, *CONVOLUTIONS, *TRANSPOSED, *DEPTHWISE, *SEPARABLE)):
            return Form("weight", shape, (rank - 1, rank - 2, *range(rank - 2)))
        if isinstance(layer, layers.EinsumDense) and (inputs := _summed_axes(layer.equation)):
            return Form("weight", (math.prod(shape[:inputs]), math.prod(shape[inputs:])), (1, 0))
    if isinstance(layer, layers.EinsumDense) and role == "bias":
        return Form(role, (math.prod(shape),), (0,))
    if isinstance(layer, layers.PReLU) and math.prod(shape) == max(shape):
        return Form("weight", (max(shape),), (0,))
    return Form(_RENAMED.get(role, role), shape, tuple(range(rank)))


def _summed_axes(equation: str) -> int:
    """How many of the kernel's axes are its input, if it is a matrix product. Otherwise 0."""
    given, kernel, result = re.split(",|->", equation)
    summed = "".join(axis for axis in kernel if axis not in result)
    is_product = given.endswith(summed) and result.endswith(kernel.removeprefix(summed))
    return len(summed) if is_product and kernel.startswith(summed) else 0
