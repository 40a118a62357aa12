"""Reads what only the model can explain: a cuDNN buffer, and a cell that has no name."""

import dataclasses
import functools
import math
from collections.abc import Iterator

import numpy as np

from keras_fusednorm.packing.layout import Layout
from keras_fusednorm.weights import pairing
from keras_fusednorm.weights.contents import SavedLayer, derive, grouped, without_numbers
from keras_fusednorm.weights.targets import Target, cudnn_layout


def interpret(layers: list[SavedLayer], targets: list[Target]) -> Iterator[SavedLayer]:
    cells = [target for target in targets if target.recurrent]
    by_size = grouped(targets, pairing.sizes)
    lacks_cells = bool(cells) and not any(layer.recurrent or layer.opaque for layer in layers)

    def fits(layer: SavedLayer) -> bool:
        return any(pairing.pair(target, layer) for target in by_size.get(pairing.sizes(layer), ()))

    for layer in layers:
        if layer.as_cell and not fits(layer) and fits(layer.as_cell):
            yield layer.as_cell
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
