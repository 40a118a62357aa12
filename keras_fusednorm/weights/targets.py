"""A model as a list of layers with canonical weights, whether they are stock, fused or packed."""

import collections
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import keras
import numpy as np

from keras_fusednorm import _keras_internals as internals
from keras_fusednorm.packing.layout import GATES, Layout, cudnn_rnn_fields
from keras_fusednorm.packing.saveable import SaveableLayer
from keras_fusednorm.packing.twin import StandIn
from keras_fusednorm.weights.contents import Shape, describe, leaf, parent


@dataclasses.dataclass(frozen=True, eq=False)
class Weight:
    label: str  # Unique in its model.
    shape: Shape
    variable: keras.Variable  # For a packed weight, the buffer that it lies in.
    packed: SaveableLayer | None = None
    canonical_name: str = ""


@dataclasses.dataclass(eq=False)
class Target:
    """One layer that owns weights, or one cell of a recurrent layer."""

    label: str
    name: str  # The name that a user gave it, or the recurrent layer around it.
    h5_path: str | None
    weights: dict[str, Weight]
    backward: bool

    @property
    def recurrent(self) -> bool:
        return "recurrent_kernel" in self.weights

    def describe(self) -> str:
        return describe(
            {role: weight.shape for role, weight in self.weights.items()}, self.backward
        )


def targets_of(model: keras.Layer) -> list[Target]:
    paths, found, seen = internals.h5_paths(model), [], set()
    labels: collections.Counter[str] = collections.Counter()

    def add(label: str, name: str, owner: keras.Layer, backward: bool, weights: list[Any]) -> None:
        labels[label] += 1
        label += f" ({labels[label]})" if labels[label] > 1 else ""
        by_role = {role: Weight(f"{label}/{role}", *rest) for role, *rest in weights}
        found.append(Target(label, name, paths.get(id(owner)), by_role, backward))

    def visit(layer: keras.Layer, label: str, name: str | None, backward: bool) -> None:
        if id(layer) in seen:
            return
        seen.add(id(layer))
        if isinstance(layer, SaveableLayer) and layer.built:
            for owner, names in _parts(layer):
                path = parent(names[0])
                weights = [
                    (leaf(n), layer._shapes[n], _variable(layer, n), layer, n) for n in names
                ]
                reverse = "backward_layer" in path.split("/")
                add(f"{label}/{path}".rstrip("/"), name or layer.name, owner, reverse, weights)
        elif own := [w for w in internals.own_weights(layer) if id(w) not in seen]:
            seen.update(map(id, own))
            roles = [w.name for w in own]
            roles = roles if len(set(roles)) == len(roles) else [str(i) for i in range(len(own))]
            plain = [(role, tuple(w.shape), w) for role, w in zip(roles, own)]
            add(label, name or layer.name, layer, backward, plain)
        if isinstance(layer, keras.layers.RNN | keras.layers.Bidirectional):
            name = name or layer.name
        for child in internals.sublayers(layer):
            reverse = backward or child is getattr(layer, "backward_layer", None)
            at_top = layer is model and isinstance(model, keras.Model)
            visit(child, child.name if at_top else f"{label}/{child.name}", name, reverse)

    visit(model, model.name, None, False)
    return found


def assign(values: Mapping[Weight, np.ndarray]) -> None:
    """Sets weights whose values have been read and checked already."""
    by_layer: dict[int, list[Weight]] = collections.defaultdict(list)
    for weight, value in values.items():
        if weight.packed is None:
            weight.variable.assign(value)
        else:
            by_layer[id(weight.packed)].append(weight)
    for weights in by_layer.values():
        assert weights[0].packed is not None
        weights[0].packed._assign_some({w.canonical_name: values[w] for w in weights})


def cudnn_layout(cells: Sequence[Target], size: int) -> tuple[Layout, Sequence[Target]] | None:
    """The leading cells that one cuDNN buffer of this size would hold, and its layout by label."""
    described: list[tuple[str, int]] = []
    bidirectional = len(cells) > 1 and cells[1].backward
    for index, cell in enumerate(cells):
        if list(cell.weights) != ["kernel", "recurrent_kernel", "bias"]:
            return None
        kernel = cell.weights["kernel"].shape
        if len(kernel) != 2 or cell.backward != (bidirectional and index % 2 == 1):
            return None
        units, width = cells[0].weights["recurrent_kernel"].shape
        mode = next((mode for mode, gates in GATES.items() if gates * units == width), None)
        directions = 1 + bidirectional
        if mode is None or (index >= directions and kernel[0] != directions * units):
            return None
        described.append((cell.label, kernel[0]))
        layout = Layout(cudnn_rnn_fields(mode, units, described))
        if any(layout.shapes[w.label] != w.shape for w in cell.weights.values()):
            return None
        if layout.size == size and len(described) % directions == 0:
            return layout, cells[: index + 1]
    return None


def _variable(layer: SaveableLayer, name: str) -> keras.Variable:
    return layer._unpacked.get(name, layer.buffer)


def _parts(layer: SaveableLayer) -> list[tuple[keras.Layer, list[str]]]:
    """The twin's layers that own weights, in the twin's order, and what Keras saves for each."""

    def walk(part: StandIn, owner: keras.Layer) -> Iterator[tuple[keras.Layer, list[str]]]:
        if part.weight_names:
            yield owner, list(part.weight_names)
        for attribute in part.attributes:
            child = getattr(part, attribute)
            for item in child if isinstance(child, list) else [child]:
                yield from walk(item, item)

    order = list(layer._shapes)
    return sorted(walk(layer._own_part(), layer), key=lambda part: order.index(part[1][0]))
