"""Whether one saved layer fits one of the model's, and which weight goes where."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from keras_fusednorm.weights.contents import (
    HARD_SIGMOID_RATIO,
    SavedLayer,
    Stored,
    derive,
    grouped,
    listed,
)
from keras_fusednorm.weights.pytorch import forms
from keras_fusednorm.weights.pytorch.forms import Form
from keras_fusednorm.weights.targets import Target, Weight

# Weights that share a shape with each other, so that only their names tell them apart.
_NAMED_ROLES = {"gamma", "beta", "moving_mean", "moving_variance"}
# Keras made up for Theano's flip in its depthwise and separable convolutions, but not in these.
_CONVOLUTIONS = (*forms.CONVOLUTIONS, *forms.TRANSPOSED)


@dataclasses.dataclass
class Pair:
    target: Target
    saved: SavedLayer
    sources: dict[Weight, Stored] = dataclasses.field(default_factory=dict)
    conversions: list[str] = dataclasses.field(default_factory=list)
    paired_by: str = ""  # Why these two were put together, if that is a guess.
    guess: str = ""  # What else was guessed.
    forms: dict[str, Form] = dataclasses.field(default_factory=dict)  # In PyTorch's file.


def sizes(layer: Target | SavedLayer) -> tuple[Any, ...]:
    """Equal for any two layers that fit."""
    counts = sorted(math.prod(weight.shape) for weight in layer.weights.values())
    return layer.recurrent, layer.backward, layer.projection, *counts


def kind(layer: Target | SavedLayer) -> tuple[Any, ...]:
    """Layers of one kind fit the same others."""
    shapes = tuple((role, weight.shape) for role, weight in layer.weights.items())
    if isinstance(layer, SavedLayer):
        return shapes, layer.dialect, layer.problem, layer.settings.get("reset_after")
    return shapes, type(layer.layer), getattr(layer.layer, "reset_after", None)


def fits_any(targets: list[Target]) -> Callable[[SavedLayer], bool]:
    samples = grouped({(sizes(target), kind(target)): target for target in targets}.values(), sizes)
    return lambda layer: any(pair(target, layer) for target in samples.get(sizes(layer), ()))


def pair(target: Target, saved: SavedLayer) -> Pair | None:
    if saved.problem or sizes(target) != sizes(saved):
        return None
    # Without a bias, the two kinds of GRU have the same shapes.
    recorded = saved.settings.get("reset_after")
    if recorded is not None and recorded != getattr(target.layer, "reset_after", recorded):
        return None
    result = Pair(target, saved, conversions=[saved.conversion] * bool(saved.conversion))
    from_pytorch = saved.dialect == "pytorch" and not saved.recurrent
    held = _from_pytorch(result) if from_pytorch else _by_role(result)
    if held is None:
        return None
    for role, weight in target.weights.items():
        stored = held[role] if from_pytorch else _rearranged(result, role, held[role])
        if stored.shape != weight.shape:
            return None
        result.sources[weight] = stored
    _rescale_gates(result)
    return result


def _by_role(result: Pair) -> dict[str, Stored] | None:
    wanted, held = result.target.weights, dict(result.saved.weights)
    if all(role.isdigit() for role in held):
        places = [
            weight.key if weight.variable is None else str(i)
            for i, weight in enumerate(wanted.values())
        ]
        return (
            dict(zip(wanted, map(held.__getitem__, places))) if set(places) == set(held) else None
        )
    found = {role: held.pop(role) for role in wanted if role in held}
    found |= {
        r: held.pop(w.attribute)
        for r, w in wanted.items()
        if r not in found and w.attribute in held
    }
    others = [role for role in wanted if role not in found]
    if _NAMED_ROLES & {*others, *held}:
        return None
    by_size = grouped(held, lambda role: math.prod(held[role].shape))
    for size, roles in grouped(others, lambda role: math.prod(wanted[role].shape)).items():
        if len(roles) != len(by_size.get(size, ())):
            return None
        found |= {role: held[other] for role, other in zip(roles, by_size[size])}
        if len({wanted[role].shape for role in roles}) < len(roles):
            result.guess = (
                f"{listed(roles)} took {listed(by_size[size])} by "
                "their order. Name the weights as the file does."
            )
    return found


def _from_pytorch(result: Pair) -> dict[str, Stored] | None:
    target, held, found = result.target, dict(result.saved.weights), {}
    for role, weight in target.weights.items():
        options = list(forms.candidates(target, role))
        if len(target.weights) == 1 and not forms.is_stock(target.layer):
            options += [options[0]._replace(name=name) for name in held]  # It can be no other.
        form = next((f for f in options if f.name in held and held[f.name].shape == f.shape), None)
        if form is None:
            return None
        stored, result.forms[role] = held.pop(form.name), form
        if isinstance(target.layer, forms.TRANSPOSED):
            stored = stored.if_transposed or stored
        found[role] = derive(weight.shape, functools.partial(form.to_keras, weight.shape), stored)
        if list(form.axes) != sorted(form.axes) and not result.saved.transposed:
            result.conversions.append(f"{role} transposed")
    return found


def _rearranged(result: Pair, role: str, stored: Stored) -> Stored:
    layer, saved, shape = result.target.layer, result.saved, result.target.weights[role].shape
    if (
        role in _NAMED_ROLES
        and stored.shape != shape
        and _squeezed(stored.shape) == _squeezed(shape)
    ):
        return derive(shape, lambda value: value.reshape(shape), stored)  # As ghost batch norm's.
    convolves = isinstance(layer, _CONVOLUTIONS) or result.target.recurrent
    if not convolves or not role.endswith("kernel") or len(shape) < 3:
        return stored
    if saved.dialect == "keras1":
        stored = _keras1_kernel(result, stored, shape)
    if saved.flipped:
        result.conversions.append(f"{role} flipped, since Theano convolves")
        return derive(stored.shape, lambda k: np.flip(k, tuple(range(len(shape) - 2))), stored)
    return stored


def _keras1_kernel(result: Pair, stored: Stored, shape: tuple[int, ...]) -> Stored:
    """With channels first it was (out, in, ...). A 1-D kernel had a second spatial axis of 1."""
    layer = result.target.layer
    wanted = (shape[0], 1, *shape[1:]) if len(shape) == 3 else shape
    axes = (*range(2, len(stored.shape)), 1, 0)
    recorded = result.saved.settings.get("data_format")
    if isinstance(layer, forms.TRANSPOSED):  # It had the input's channels where any other has.
        wanted = (*shape[:-2], shape[-1], shape[-2])
    first = len(stored.shape) > 2 and tuple(stored.shape[axis] for axis in axes) == wanted
    if first and stored.shape == wanted:
        first = (recorded or layer.data_format) == "channels_first"
        result.conversions.append(f"kernel read as dim_ordering={'th' if first else 'tf'}")
    if isinstance(layer, forms.TRANSPOSED) and (first or stored.shape == wanted):
        *window, inputs, outputs = axes if first else range(len(shape))
        result.conversions.append("kernel transposed from Keras 1's order")
        return derive(shape, lambda kernel: kernel.transpose(*window, outputs, inputs), stored)
    if first:
        result.conversions.append("kernel transposed from Keras 1's (out, in, ...)")
        return derive(shape, lambda kernel: kernel.transpose(axes).reshape(shape), stored)
    return (
        derive(shape, lambda kernel: kernel.reshape(shape), stored)
        if stored.shape == wanted
        else stored
    )


def _rescale_gates(result: Pair) -> None:
    """Scales whatever enters a `hard_sigmoid`, so that Keras 3's gives the old one's values."""
    if not result.saved.is_old or not any(
        role.endswith("kernel") for role in result.target.weights
    ):
        return
    # Where the file does not record a function, the model is taken to have the same one.
    gates, output = (
        result.saved.settings.get(name, "hard_sigmoid") == "hard_sigmoid"
        and getattr(result.target.layer, name, None) is keras.activations.hard_sigmoid
        for name in ("recurrent_activation", "activation")
    )
    blocks = [output]
    if result.target.recurrent:
        *_, units, width = result.target.weights["recurrent_kernel"].shape
        # An LSTM applies its activation to the carry too, which no weight scales.
        blocks = {4 * units: [gates, gates, False, gates], 3 * units: [gates, gates, output]}.get(
            width, blocks
        )
    if not any(blocks):
        return
    factors = np.where(blocks, HARD_SIGMOID_RATIO, 1)
    for role, weight in result.target.weights.items():
        if role != "depthwise_kernel":
            scale = np.repeat(factors, weight.shape[-1] // len(factors))
            result.sources[weight] = derive(weight.shape, scale.__mul__, result.sources[weight])
    result.conversions.append(
        "scaled by 6/5 where it enters hard_sigmoid, whose slope Keras 3 changed"
    )


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]
