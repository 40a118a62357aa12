"""Reads what only the model can explain: a cuDNN buffer, and a cell that has no name."""

import dataclasses
import functools
import math
from collections.abc import Iterator

from keras_fusednorm.packing.layout import Layout, batch_norm_fields
from keras_fusednorm.packing.saveable import SaveableLayer
from keras_fusednorm.weights import pairing
from keras_fusednorm.weights.contents import SavedLayer, Stored, derive, grouped, without_numbers
from keras_fusednorm.weights.targets import Target, Weight, cudnn_layout


def interpret(layers: list[SavedLayer], targets: list[Target]) -> Iterator[SavedLayer]:
    cells = [target for target in targets if target.recurrent]
    fits = pairing.fits_any(targets)
    lacks_cells = bool(cells) and not any(layer.recurrent or layer.opaque for layer in layers)
    for layer in layers:
        is_packed = "buffer" in layer.weights and not layer.dialect and not fits(layer)
        if layer.as_cell and not fits(layer) and fits(layer.as_cell):
            yield layer.as_cell
        elif is_packed and (parts := _unpacked(layer, targets, cells)):
            yield from parts
        elif layer.opaque or (lacks_cells and layer.dialect != "pytorch" and not fits(layer)):
            rest = dict(layer.weights)
            for role, stored in layer.weights.items():
                if (layer.opaque or len(stored.shape) == 1) and (
                    found := _open(layer, role, cells)
                ):
                    del rest[role]
                    yield from found
            if rest:
                yield dataclasses.replace(layer, weights=rest)
        else:
            yield layer


def _unpacked(layer: SavedLayer, targets: list[Target], cells: list[Target]) -> list[SavedLayer]:
    """An `.h5` model, an export and a state tree hold a packed layer's variables as they are."""
    if norm := _packed_norm(layer):
        return [norm]
    if len(layer.weights) == 1 and (found := _open(layer, "buffer", cells)):
        return found
    return _as_the_models_own(layer, targets)


def _as_the_models_own(layer: SavedLayer, targets: list[Target]) -> list[SavedLayer]:
    """Only a packed layer of the model knows a layout that is not cuDNN's."""
    buffer = _read_once(layer.weights["buffer"])
    packed = (target for target in targets if isinstance(target.layer, SaveableLayer))
    fitting = [
        parts
        for parts in grouped(packed, lambda target: id(target.layer)).values()
        if tuple(parts[0].layer.buffer.shape) == buffer.shape
        and {variable.name for variable in parts[0].layer.weights} == layer.weights.keys()
    ]
    if len({parts[0].layer.buffer.buffer_layout.fields for parts in fitting}) != 1:
        return []
    layout = fitting[0][0].layer.buffer.buffer_layout

    def stored(weight: Weight) -> Stored:
        if weight.key in layout.shapes:
            return _part(buffer, layout, weight.key)
        return layer.weights[weight.key.replace("/", "_")]

    return [
        dataclasses.replace(
            layer,
            path=f"{layer.path}/buffer[{index}]",
            weights={role: stored(weight) for role, weight in part.weights.items()},
            recurrent=part.recurrent,
            backward=part.backward,
            conversion="cut from its buffer, by the model's layout",
        )
        for index, part in enumerate(fitting[0])
    ]


def _packed_norm(layer: SavedLayer) -> SavedLayer | None:
    weights = dict(layer.weights)
    buffer, mean = weights.pop("buffer"), weights.get("moving_mean")
    roles = [
        role
        for role, setting in (("gamma", "scale"), ("beta", "center"))
        if layer.settings.get(setting, True)
    ]
    if mean is None or buffer.shape != (len(roles) * math.prod(mean.shape),):
        return None
    layout = Layout(batch_norm_fields(math.prod(mean.shape), roles))
    cut = {role: _part(buffer, layout, role) for role in roles}
    return dataclasses.replace(layer, weights=cut | weights, conversion="cut from its buffer")


def _open(layer: SavedLayer, role: str, cells: list[Target]) -> list[SavedLayer]:
    buffer = layer.weights[role]
    runs = (cudnn_layout(cells[start:], math.prod(buffer.shape)) for start in range(len(cells)))
    layout, run = next(filter(None, runs), (None, ()))
    if layout is None:
        return []
    whole = _read_once(buffer)
    reverses = layer.settings.get("go_backwards")
    direction = {} if reverses is None else {"reverses": reverses}
    return [
        dataclasses.replace(
            layer,
            path=f"{layer.path}/{role}[{index}]".lstrip("/"),
            weights={name: _part(whole, layout, w.label) for name, w in cell.weights.items()},
            series=layer.series if role == "buffer" else without_numbers(f"{layer.path}/{role}"),
            settings=layer.settings | direction,
            recurrent=True,
            backward=cell.backward,
            conversion="cut from a cuDNN buffer, by the model's sizes",
        )
        for index, cell in enumerate(run)
    ]


def _read_once(buffer: Stored) -> Stored:
    return dataclasses.replace(buffer, read=functools.cache(buffer.read))


def _part(buffer: Stored, layout: Layout, name: str) -> Stored:
    part = derive(layout.shapes[name], lambda flat: layout.unpack(flat.reshape(-1))[name], buffer)
    return dataclasses.replace(part, part_of=(layout, name))
