"""`load_model`: a whole model that Keras 1 or Keras 2 saved, as one of stock Keras 3 layers."""

import functools
import math
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import keras

from keras_fusednorm.errors import CheckpointError
from keras_fusednorm.weights import doubts, limits, load, matching, readers, targets
from keras_fusednorm.weights.checks import guesses
from keras_fusednorm.weights.contents import Contents, listed
from keras_fusednorm.weights.lookalikes import Chooser
from keras_fusednorm.weights.old_models import graphs
from keras_fusednorm.weights.ordering import Orderer
from keras_fusednorm.weights.readers import configs, paths
from keras_fusednorm.weights.readers.damage import as_damage
from keras_fusednorm.weights.report import LoadReport

_BY_HAND = "Build the model in Keras 3, and fill it with `load_weights` or `convert --model`"
_UNKNOWN = re.compile(r"(?:Could not locate \w+|Unknown \w+:) '([^']+)'")


def load_model(
    path: str | os.PathLike[str],
    custom_objects: Mapping[str, Any] | None = None,
    *,
    accept: doubts.Accept = (),
) -> keras.Model:
    """Opens a whole model of Keras 1 or Keras 2, as stock layers that give the old outputs.

    No code from the file is run. A slash in a layer's name becomes an underscore. Weights in front
    of the old `hard_sigmoid` are scaled by 6/5, since Keras 3's has another slope.

    Args:
        path: An `.h5` or `.keras` file that `model.save` wrote. One of Keras 3's own is handed
            on to Keras.
        custom_objects: Keras 3 classes for custom layers, and functions for custom activations, by
            their names in the file. For a `Lambda` layer, a function under the layer's name.
        accept: The kinds of doubt that you have checked, as for `load_weights`.

    Returns:
        The model, with its weights. An old one is not compiled.

    Raises:
        FileNotFoundError: If there is no file at `path`.
        CheckpointError: If the file is damaged or has no model, or a layer cannot be rebuilt.
    """
    return load_with_report(path, custom_objects, accept)[0]


def load_with_report(
    path: str | os.PathLike[str],
    custom_objects: Mapping[str, Any] | None = None,
    accept: doubts.Accept = (),
    compiled: bool = True,
) -> tuple[keras.Model, LoadReport | None]:
    """There is no report if Keras itself has opened the file."""
    accepted, location = doubts.accepted_kinds(accept), paths.locate(path)
    custom_objects = dict(custom_objects or {})
    with readers.open_contents(location) as contents:
        if not contents.model_config:
            raise CheckpointError(f"It holds weights, but no model. {_BY_HAND}.")
        if contents.keras_version >= (3,):
            return _through_keras(location, contents, custom_objects, compiled), None
        rebuild = functools.partial(graphs.rebuild, contents, custom_objects)
        limits.check_model(rebuild, _count_values(contents))
        with as_damage("Its model cannot be rebuilt", _BY_HAND):
            model, found = rebuild()
        layers = targets.targets_of(model, contents.is_by_position)
        # The layers have the file's own names, so the automatic ones count too.
        chooser = Chooser(Orderer(in_a_row=lambda _: False))
        pairs = matching.match(contents, layers, None, {}, chooser).pairs
        filled = {pair.saved.path for pair in pairs}
        if spare := [layer for layer in contents.layers if layer.path not in filled]:
            names = listed(repr(layer.path) for layer in spare)
            raise CheckpointError(f"Keras 3's layers have no place for {names}. {_BY_HAND}.")
        found += guesses.doubts(pairs)
        doubts.settle(found, accepted)
        return model, load.fill(model, layers, contents, pairs, found, None)


def _count_values(contents: Contents) -> int:
    return sum(math.prod(w.shape) for layer in contents.layers for w in layer.weights.values())


def _through_keras(
    file: Path, contents: Contents, custom_objects: dict[str, Any], compiled: bool
) -> keras.Model:
    for entry in configs.Catalog(contents.model_config, contents.keras_version).entries:
        function = entry.call.get("function") if entry.call.kind == "Lambda" else None
        if isinstance(function, list | tuple) or "__lambda__" in str(function):
            raise CheckpointError(
                f"The Lambda layer {entry.call.get('name')!r} holds code, which is never run. "
                f"{_BY_HAND}."
            )
    config = {**contents.model_config, "compile_config": None}
    build = (
        functools.partial(keras.saving.deserialize_keras_object, config, custom_objects)
        if contents.is_by_position
        else functools.partial(keras.saving.load_model, file, custom_objects, compile=False)
    )
    limits.check_model(lambda: build(safe_mode=True), _count_values(contents))
    compiled = compiled and contents.is_by_position
    with as_damage("Keras cannot rebuild its model", _BY_HAND):
        try:
            return keras.saving.load_model(file, custom_objects, compile=compiled, safe_mode=True)
        except (TypeError, ValueError) as error:
            if not (names := _UNKNOWN.findall(str(error))):
                raise
            raise CheckpointError(
                f"It has a {names[-1]!r} of its own, whose code it does not hold. Pass it in "
                "`custom_objects`."
            ) from error
