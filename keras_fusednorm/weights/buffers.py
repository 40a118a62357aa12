"""Reads what only the model can explain: a cuDNN buffer, and a cell that has no name."""

import dataclasses
import functools
import math
from collections.abc import Iterator

import numpy as np

from keras_fusednorm.packing.layout import Layout, batch_norm_fields
from keras_fusednorm.weights import pairing
from keras_fusednorm.weights.contents import SavedLayer, derive, without_numbers
from keras_fusednorm.weights.targets import Target, cudnn_layout


def interpret(layers: list[SavedLayer], targets: list[Target]) -> Iterator[SavedLayer]:
    cells = [target for target in targets if target.recurrent]
    fits = pairing.fits_any(targets)
    lacks_cells = bool(cells) and not any(layer.recurrent or layer.opaque for layer in layers)
    for layer in layers:
        if layer.as_cell and not fits(layer) and fits(layer.as_cell):
            yield layer.as_cell
        elif "buffer" in layer.weights and not fits(layer) and (norm := _packed_norm(layer)):
            yield norm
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


def _packed_norm(layer: SavedLayer) -> SavedLayer | None:
    """An `.h5` model, or an export, holds a packed batch norm's variables as they are."""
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
    cut = {
        role: derive(mean.shape, functools.partial(_cut, layout, role), buffer) for role in roles
    }
    return dataclasses.replace(layer, weights=cut | weights, conversion="cut from its buffer")


def _open(layer: SavedLayer, role: str, cells: list[Target]) -> list[SavedLayer]:
    buffer = layer.weights[role]
    runs = (cudnn_layout(cells[start:], math.prod(buffer.shape)) for start in range(len(cells)))
    layout, run = next(filter(None, runs), (None, ()))
    if layout is None:
        return []
    whole = dataclasses.replace(buffer, read=functools.cache(buffer.read))
    return [
        dataclasses.replace(
            layer,
            path=f"{layer.path}/{role}[{index}]".lstrip("/"),
            weights={
                name: derive(weight.shape, functools.partial(_cut, layout, weight.label), whole)
                for name, weight in cell.weights.items()
            },
            series=without_numbers(f"{layer.path}/{role}"),
            recurrent=True,
            backward=cell.backward,
            conversion="cut from a cuDNN buffer, by the model's sizes",
        )
        for index, cell in enumerate(run)
    ]


def _cut(layout: Layout, label: str, buffer: np.ndarray) -> np.ndarray:
    return layout.unpack(buffer.reshape(-1))[label]
