"""A model as a list of layers with canonical weights, whether they are stock, fused or packed."""

import collections
import contextlib
import dataclasses
import inspect
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import keras
import numpy as np

from keras_fusednorm import _keras_internals as internals
from keras_fusednorm.packing.layout import GATES, Layout, cudnn_rnn_fields
from keras_fusednorm.packing.saveable import SaveableLayer
from keras_fusednorm.packing.twin import StandIn
from keras_fusednorm.weights.contents import (
    Names,
    Shape,
    describe,
    grouped,
    joined,
    leaf,
    listed,
    parent,
)

_Weights = dict[str, "Weight"]
ATTENTION = (keras.layers.MultiHeadAttention, keras.layers.GroupQueryAttention)
PROJECTIONS = ("query", "key", "value", "attention_output")  # The layers inside those.
LOOKUPS = (keras.layers.TextVectorization, keras.layers.StringLookup, keras.layers.IntegerLookup)
_OTHER_AUTOMATIC_NAMES = frozenset({
    "model", "functional", "sequential", "cu_dnnlstm", "cu_dnngru", "batchnormalization",
    "convolution1d", "convolution2d", "convolution3d", "simplernn", "timedistributed",
})  # fmt: skip


@dataclasses.dataclass(frozen=True, eq=False)
class Weight:
    label: str  # Unique in its model.
    shape: Shape
    dtype: str
    variable: keras.Variable | None  # For a packed weight, the buffer that it lies in.
    keeper: keras.Layer | None = None  # The layer that sets it, if it is not simply assigned,
    key: str = ""  # and what that layer calls it.
    attribute: str = ""

    def value(self) -> np.ndarray:
        assert self.variable is not None
        return self.keeper.canonical_weights()[self.key] if self.keeper else self.variable.numpy()


@dataclasses.dataclass(eq=False)
class Target:
    """One layer that owns weights, or one cell of a recurrent layer."""

    label: str
    layer: keras.Layer
    weights: dict[str, Weight]
    h5_path: str | None
    names: Names  # A cell goes by the name of the recurrent layer around it.
    attributes: Names  # One for each name. Empty where a graph holds the layer.
    backward: bool
    around: tuple[keras.Layer, ...]  # The layers that hold it, outermost first.
    projection: str = ""  # Which part of an attention layer it is, where PyTorch is the other side.
    over_image: bool = False  # Whether its weights have the axes of an image, channels first there.

    @property
    def lineage(self) -> tuple[keras.Layer, ...]:
        return *self.around, self.layer

    def enclosing(self, kind: type) -> Any:
        return next((layer for layer in reversed(self.around) if isinstance(layer, kind)), None)

    @property
    def reverses(self) -> bool:
        """Whether this cell reverses time, other than by being the backward half of a layer."""
        if isinstance(self.layer, SaveableLayer):
            is_wrapped = self.enclosing(keras.layers.Bidirectional) is not None
            return getattr(self.layer, "go_backwards", False) != (self.backward and is_wrapped)
        stack = self.enclosing(keras.layers.StackedRNNCells)
        if stack is not None and stack.cells[0] is not self.layer:
            return False
        return (
            bool(getattr(self.enclosing(keras.layers.RNN), "go_backwards", False)) != self.backward
        )

    @property
    def name(self) -> str:
        return self.names[-1]

    @property
    def recurrent(self) -> bool:
        return "recurrent_kernel" in self.weights

    @property
    def frozen(self) -> bool:
        return not any(
            w.variable is not None and w.variable.trainable for w in self.weights.values()
        )

    def spelled(self, automatic: frozenset[str]) -> Names:
        """Its names, with an attribute in place of each that Keras made up."""
        pairs = zip(self.names, self.attributes)
        return tuple(
            held if held and is_automatic(name, automatic) else name for name, held in pairs
        )

    def describe(self) -> str:
        return describe({role: w.shape for role, w in self.weights.items()}, self.backward)


def built_targets(model: keras.Layer, as_saved: bool = False) -> list[Target]:
    if not isinstance(model, keras.Layer):
        raise TypeError(f"`model` must be a Keras model or layer. Received: {model!r}.")
    if not (found := targets_of(model, as_saved)):
        raise ValueError(f"{model.name!r} has no weights yet. Build it, or call it, first.")
    return found


class Finder:
    """Looks up a layer by its label, or by any end of its names or attributes."""

    def __init__(self, targets: list[Target]) -> None:
        self._targets = targets
        self._by_label = {target.label: target for target in targets}
        self._index: dict[str, list[tuple[Target, int]]] = collections.defaultdict(list)
        for target in targets:
            for end in range(1, len(target.names) + 1):
                chains = [target.names, *[target.attributes] * bool(target.attributes[end - 1])]
                keys = {joined(*chain[start:end]) for chain in chains for start in range(end)}
                for key in keys:
                    self._index[key].append((target, end))

    def get(self, name: str) -> list[tuple[Target, int]]:
        """What lies under the name, each with how deep the name is in it."""
        if hits := self._index.get(joined(name)):
            outermost = min(depth for _, depth in hits)
            return [hit for hit in hits if hit[1] == outermost]
        target = self._by_label.get(name)
        return [] if target is None else [(target, len(target.names))]

    def require(
        self, wanted: str | Sequence[str], argument: str = "names"
    ) -> list[list[tuple[Target, int]]]:
        """For one name, or for each of several."""
        found = []
        for name in [wanted] if isinstance(wanted, str) else wanted:
            if not (hits := self.get(name)):
                known = dict.fromkeys(repr("/".join(target.names)) for target in self._targets)
                raise ValueError(
                    f"`{argument}` leads to {name!r}, but the model has no such layer with "
                    f"weights. It has: {listed(known)}."
                )
            found.append(hits)
        return found


def targets_of(model: keras.Layer, as_saved: bool = False) -> list[Target]:
    """With `as_saved`, each layer has the weights that it writes to a Keras 3 file."""
    paths, found, seen = internals.h5_paths(model), [], set()
    labels: collections.Counter[str] = collections.Counter()

    def add(
        label: str, layer: keras.Layer, owner: keras.Layer, weights: _Weights, *rest: Any
    ) -> None:
        labels[label] += 1
        label += f" ({labels[label]})" if labels[label] > 1 else ""
        weights = {r: dataclasses.replace(w, label=f"{label}/{r}") for r, w in weights.items()}
        found.append(Target(label, layer, weights, paths.get(id(owner)), *rest))

    def visit(
        layer: keras.Layer,
        label: str,
        names: Names,
        attributes: Names,
        backward: bool,
        around: tuple[keras.Layer, ...],
    ) -> None:
        if id(layer) in seen:
            return
        seen.add(id(layer))
        held = internals.attribute_names(layer)
        place = names or (layer.name,), attributes or ("",)
        own = [w for w in internals.own_weights(layer) if as_saved or id(w) not in seen]
        # A lookup layer saves its idf weights, though they are no variables.
        has_idf = (
            as_saved
            and isinstance(layer, LOOKUPS)
            and layer.get_config()["output_mode"] == "tf_idf"
        )
        if isinstance(layer, SaveableLayer) and layer.built:
            for owner, keys in _parts(layer):
                path, weights = parent(keys[0]), {leaf(key): _packed(layer, key) for key in keys}
                reverse = backward or "backward_layer" in path.split("/")
                add(f"{label}/{path}".rstrip("/"), layer, owner, weights, *place, reverse, around)
        elif own or has_idf:
            seen.update(map(id, own))
            weights = _as_saved(layer, held) if as_saved else _plain(own, held)
            if weights:
                add(label, layer, layer, weights, *place, backward, around)
        if isinstance(layer, LOOKUPS):
            return  # It saves for the layer inside it.
        around = (*around, layer)
        inside = any(isinstance(x, keras.layers.RNN | keras.layers.Bidirectional) for x in around)
        for child in internals.sublayers(layer):
            at_top = layer is model and isinstance(model, keras.Model)
            visit(
                child,
                child.name if at_top else f"{label}/{child.name}",
                place[0] if inside else (*names, child.name),
                place[1] if inside else (*attributes, held.get(id(child), "")),
                backward or child is getattr(layer, "backward_layer", None),
                around,
            )

    visit(model, model.name, (), (), False, ())
    return found


def automatic_names(model: keras.Layer) -> frozenset[str]:
    """The names that Keras hands out by itself, to this model's layers and to stock ones."""
    kinds, pending = {*filter(inspect.isclass, vars(keras.layers).values())}, [model]
    while pending:
        kinds.add(type(layer := pending.pop()))
        pending += internals.sublayers(layer)
    names = {
        name
        for kind in kinds
        for name in (kind.__name__, leaf(kind.__qualname__.replace(".", "/")))
    }
    return frozenset(map(internals.snake_case, names)) | _OTHER_AUTOMATIC_NAMES


def is_automatic(name: str, automatic: frozenset[str]) -> bool:
    return re.sub(r"(_[0-9]+)+$", "", name) in automatic


def assign(values: Mapping[Weight, np.ndarray]) -> None:
    """Sets weights whose values have been read and checked already."""
    kept = grouped((weight for weight in values if weight.keeper), lambda weight: id(weight.keeper))
    stores = [(ws[0].keeper, {w.key: values[w] for w in ws}) for ws in kept.values()]
    with contextlib.ExitStack() as undo:  # A layer's own way to load may still refuse.
        for layer, store in stores:
            if layer is not None and not isinstance(layer, SaveableLayer):
                for variable in layer.weights:
                    undo.callback(variable.assign, np.array(variable.numpy()))
                layer.load_own_variables(store)
        undo.pop_all()
    for layer, store in stores:
        if isinstance(layer, SaveableLayer):
            layer._assign_some(store)
    for weight, value in values.items():
        if weight.keeper is None and weight.variable is not None:
            weight.variable.assign(value)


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
        if layout.size > size:
            break
    return None


def _plain(variables: Sequence[keras.Variable], held: Mapping[int, str]) -> _Weights:
    roles = [
        held.get(id(v), str(i)) if re.fullmatch(r"variable(_\d+)?", v.name) else v.name
        for i, v in enumerate(variables)
    ]
    if len(set(roles)) < len(roles):
        roles = [str(index) for index in range(len(roles))]
    return {
        role: Weight("", tuple(v.shape), v.dtype, v, attribute=held.get(id(v), ""))
        for role, v in zip(roles, variables)
    }


def _as_saved(layer: keras.Layer, held: Mapping[int, str]) -> _Weights:
    """A layer with LoRA, say, saves other values than its variables, and must load them itself."""
    store: dict[str, Any] = {}
    layer.save_own_variables(store)
    if list(store) == [str(i) for i in range(len(store))] and sorted(
        map(id, store.values())
    ) == sorted(map(id, internals.own_weights(layer))):
        return _plain(list(store.values()), held)
    arrays = {k: v if hasattr(v, "dtype") else np.asarray(v) for k, v in store.items()}
    return {
        key: Weight("", tuple(v.shape), keras.backend.standardize_dtype(v.dtype), None, layer, key)
        for key, v in arrays.items()
    }


def _packed(layer: SaveableLayer, key: str) -> Weight:
    variable = layer._unpacked.get(key, layer.buffer)
    return Weight("", layer._shapes[key], variable.dtype, variable, layer, key)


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
