"""`load_model`: a whole model that Keras 1 or Keras 2 saved, as one of stock Keras 3 layers."""

import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import keras

from keras_fusednorm.errors import CheckpointError
from keras_fusednorm.weights import load, matching, readers, targets
from keras_fusednorm.weights.contents import Contents, listed
from keras_fusednorm.weights.lookalikes import Chooser
from keras_fusednorm.weights.old_models import graphs
from keras_fusednorm.weights.readers import configs, paths
from keras_fusednorm.weights.readers.damage import as_damage

_BY_HAND = "Build the model in Keras 3, and fill it with `load_weights` or `convert --model`"


def load_model(
    path: str | os.PathLike[str], custom_objects: Mapping[str, Any] | None = None
) -> keras.Model:
    """Opens a whole `.h5` model of Keras 1 or Keras 2, as stock layers that give the old outputs.

    No code from the file is run. A slash in a layer's name becomes an underscore. Weights in front
    of the old `hard_sigmoid` are scaled by 6/5, since Keras 3's has another slope.

    Args:
        path: A file that `model.save` wrote. One of Keras 3's own is handed on to Keras.
        custom_objects: Keras 3 classes for custom layers, and functions for custom activations, by
            their names in the file. For a `Lambda` layer, a function under the layer's name.

    Returns:
        The model, with its weights. An old one is not compiled.

    Raises:
        FileNotFoundError: If there is no file at `path`.
        CheckpointError: If the file is damaged or has no model, or a layer cannot be rebuilt.
    """
    return load_with_report(path, custom_objects)[0]


def load_with_report(
    path: str | os.PathLike[str], custom_objects: Mapping[str, Any] | None = None
) -> tuple[keras.Model, load.LoadReport | None]:
    """There is no report if Keras itself has opened the file."""
    location = paths.locate(path)
    with readers.open_contents(location) as contents:
        if not contents.model_config:
            raise CheckpointError(f"It holds weights, but no model. {_BY_HAND}.")
        if contents.keras_version >= 3:
            return _through_keras(location, contents, custom_objects or {}), None
        with as_damage("Its model cannot be rebuilt", _BY_HAND):
            model = graphs.rebuild(
                contents.model_config, contents.keras_version, custom_objects or {}
            )
        layers = targets.targets_of(model)
        # The layers have the file's own names, so the automatic ones count too.
        pairs = matching.match(contents, layers, None, {}, Chooser(automatic=frozenset()))
        filled = {pair.saved for pair in pairs}
        if spare := [repr(layer.path) for layer in contents.layers if layer not in filled]:
            raise CheckpointError(
                f"Keras 3's layers have no place for {listed(spare)}. {_BY_HAND}."
            )
        return model, load.fill(model, layers, contents, pairs, None)


def _through_keras(
    file: Path, contents: Contents, custom_objects: Mapping[str, Any]
) -> keras.Model:
    for names, entry in configs.layers_of(contents.model_config):
        function = entry["config"].get("function") if entry["class_name"] == "Lambda" else None
        if isinstance(function, list) or "__lambda__" in str(function):
            raise CheckpointError(
                f"The Lambda layer {names[-1]!r} holds code, which is never run. {_BY_HAND}."
            )
    with as_damage("Keras cannot rebuild its model", _BY_HAND), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Skipping variable loading for optimizer")
        compiled = file.suffix == ".keras"
        return keras.saving.load_model(file, dict(custom_objects), compile=compiled, safe_mode=True)
