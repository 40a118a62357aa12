"""Cuts up a model's layers and PyTorch's modules, until one of each holds the same weights."""

import dataclasses
from collections.abc import Iterator

import keras

from keras_fusednorm.weights import pairing, targets
from keras_fusednorm.weights.contents import Names, SavedLayer, joined, split, without_numbers
from keras_fusednorm.weights.pytorch import attention, forms
from keras_fusednorm.weights.targets import ATTENTION, PROJECTIONS, Target

_USUAL_ROLES = {"weight", "bias", "running_mean", "running_var", "gamma", "beta"}


def of_model(model: keras.Layer) -> list[Target]:
    return [module for target in targets.built_targets(model) for module in _modules(target)]


def of_file(layers: list[SavedLayer], ours: list[Target]) -> list[SavedLayer]:
    if any(target.projection for target in ours):
        layers = _with_projections(layers, ours)
    fits = pairing.fits_any(ours)
    last_words = {name for target in ours for name in _ends(target.name)} - _USUAL_ROLES

    def is_whole(layer: SavedLayer) -> bool:
        # A layer that is called after a parameter stands for that parameter, not for its module.
        is_named = len(layer.weights) == 1 and layer.weights.keys() <= last_words
        return fits(layer) and not is_named

    return [part for layer in layers for part in ([layer] if is_whole(layer) else _parts(layer))]


def _ends(name: str) -> Iterator[str]:
    words = name.split("_")
    return ("_".join(words[start:]) for start in range(len(words)))


def _modules(target: Target) -> Iterator[Target]:
    """A separable convolution is two modules, `depthwise` and `pointwise`."""
    if target.around and isinstance(target.around[-1], ATTENTION) and target.name in PROJECTIONS:
        target.projection = target.name
    if not isinstance(target.layer, forms.SEPARABLE):
        yield target
        return
    first, *rest = target.weights.items()
    for half, weights in (("depthwise", [first]), ("pointwise", rest)):
        yield dataclasses.replace(
            target,
            weights=dict(weights),
            names=(*target.names, half),
            attributes=(*target.attributes, half),
        )


def _with_projections(layers: list[SavedLayer], ours: list[Target]) -> list[SavedLayer]:
    """Each attention module becomes four layers, unless the model spells it out in dense ones."""
    places = {
        ".".join((*layer.names, role)): (layer, role)
        for layer in layers
        if not layer.recurrent
        for role in layer.weights
    }
    tensors = {key: layer.weights[role] for key, (layer, role) in places.items()}
    plain = {
        joined(*t.names[start:]) for t in ours if not t.projection for start in range(len(t.names))
    }
    left = {layer: dict(layer.weights) for layer in layers}
    added: dict[SavedLayer, list[SavedLayer]] = {}
    for owner, style in attention.find(tensors):
        first, _ = places[owner + style.weights[0]]
        if first.names != split(owner) and joined(*first.names) in plain:
            continue
        for index, weights in enumerate(attention.projections(owner, style, tensors)):
            source, _ = places[owner + style.weights[index]]
            names = (*split(owner), PROJECTIONS[index])
            part = _renamed(source, attention.path_of(owner, style, index), names)
            part.weights, part.projection, part.style = weights, PROJECTIONS[index], style
            added.setdefault(first, []).append(part)
        for key in filter(None, {*style.weights, *style.biases}):
            layer, role = places[owner + key]
            left[layer].pop(role, None)
    found = []
    for layer, weights in left.items():
        found += added.get(layer, [])
        found += [dataclasses.replace(layer, weights=weights)] if weights else []
    return found


def _parts(layer: SavedLayer) -> Iterator[SavedLayer]:
    """A parameter such as `cls_token` or `gamma_1` is often a layer of its own in Keras."""
    if layer.recurrent or layer.problem:
        yield layer
        return
    if usual := {role: w for role, w in layer.weights.items() if role in _USUAL_ROLES}:
        yield dataclasses.replace(layer, weights=usual)
    for role, stored in layer.weights.items():
        if role not in _USUAL_ROLES:
            names = (*layer.names, role)
            part = _renamed(layer, "/".join(names), names)
            part.weights, part.is_parameter = {role: stored}, True
            yield part


def _renamed(layer: SavedLayer, path: str, names: Names) -> SavedLayer:
    series = without_numbers(path) if layer.series or layer.order == "numbers" else ""
    return dataclasses.replace(
        layer, path=path, scope="/".join(names[:-1]), names=names, series=series
    )
