"""Canonical names for a stock layer's weights, and stand-ins for its sublayers."""

from collections.abc import Callable, Iterator
from typing import Any

import keras

from keras_fusednorm import _keras_internals as internals
from keras_fusednorm.packing.naming import StockNamed


def named_weights(layer: keras.Layer) -> dict[str, keras.Variable]:
    """A layer's weights by attribute path, such as "cell/kernel", in the order of `weights`."""
    names: dict[int, str] = {}
    for prefix, sublayer in _walk(layer, ""):
        for weight in internals.own_weights(sublayer):
            names.setdefault(id(weight), prefix + weight.name)
    named = {names[id(weight)]: weight for weight in layer.weights}
    if len(named) != len(layer.weights):
        raise NotImplementedError(
            f"The weights of {layer.name!r} need distinct names. Pass `name=` to `add_weight`."
        )
    return named


def _walk(layer: keras.Layer, prefix: str) -> Iterator[tuple[str, keras.Layer]]:
    yield prefix, layer
    for attribute, child in internals.saved_children(layer):
        if isinstance(child, keras.Layer):
            yield from _walk(child, f"{prefix}{attribute}/")
        else:
            for index, item in enumerate(child):
                yield from _walk(item, f"{prefix}{attribute}/{index}/")


class StandIn(StockNamed, keras.Layer):
    """Takes the place of one of a twin's layers when Keras writes or reads an HDF5 file.

    It has the twin's class name and the same attributes for sublayers, so Keras gives it the same
    path. Its weights are the packed layer's, reached by canonical name.
    """

    def __init__(self, original: keras.Layer, names: dict[int, str], owner: Any) -> None:
        self._go_by(type(original).__name__)
        super().__init__(name=original.name)
        self.built = True
        self.weight_names = [names[id(weight)] for weight in internals.own_weights(original)]
        self._read: Callable[[], Any] = owner.canonical_weights
        self._write: Callable[[Any], None] = owner._assign_some
        self._owner_name = owner.name
        self.attributes = []
        owner._show_weights(self, self.weight_names)
        for attribute, child in internals.saved_children(original):
            stand_in = (
                StandIn(child, names, owner)
                if isinstance(child, keras.Layer)
                else [StandIn(item, names, owner) for item in child]
            )
            self.attributes.append(attribute)
            internals.set_untracked(self, **{attribute: stand_in})  # Keras's saving finds it.

    def save_own_variables(self, store: Any) -> None:
        weights = self._read() if self.weight_names else {}
        for index, name in enumerate(self.weight_names):
            store[str(index)] = weights[name]

    def load_own_variables(self, store: Any) -> None:
        found = len(store.keys())
        if found != len(self.weight_names):
            raise ValueError(
                f"Layer {self._owner_name!r} expected {len(self.weight_names)} weights "
                f"{list(self.weight_names)}, but the file has {found} in its place. If the file "
                "arranges its layers otherwise, use `keras_fusednorm.load_weights`."
            )
        self._write({name: store[str(i)][...] for i, name in enumerate(self.weight_names)})
