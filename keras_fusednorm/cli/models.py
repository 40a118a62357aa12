"""Opens the model that a command is given, with the user's own code where it needs some."""

import contextlib
import importlib
import inspect
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import keras

from keras_fusednorm.errors import CheckpointError
from keras_fusednorm.weights import readers
from keras_fusednorm.weights.load_model import load_with_report
from keras_fusednorm.weights.report import LoadReport


def uncompiled(path: str | Path, imports: Sequence[str], accept: Sequence[str]) -> keras.Model:
    return load_with_report(path, custom_objects(imports), accept, compiled=False)[0]


def for_training(
    path: str | Path, objects: dict[str, Any], accept: Sequence[str], needs_loss: bool
) -> tuple[keras.Model, LoadReport | None]:
    """Compiled as it was saved. Without `needs_loss`, the code of its loss may be missing."""
    with contextlib.suppress(CheckpointError):  # If it is not the loss, it fails again below.
        return load_with_report(path, objects, accept)
    model, report = load_with_report(path, objects, accept, compiled=False)
    with readers.open_contents(path) as contents:
        optimizer = (contents.model_config.get("compile_config") or {}).get("optimizer")
    with contextlib.suppress(TypeError, ValueError):  # The optimizer may be the user's own too.
        model.compile(keras.optimizers.deserialize(optimizer, objects))
    if needs_loss or not model.compiled:
        lost = "its loss and metrics" if model.compiled else "its optimizer, loss and metrics"
        raise CheckpointError(
            f"{path} was compiled with code of its own, so it would lose {lost}. To keep them, "
            "pass --import MODULE. To write it uncompiled, pass --no-optimizer."
        )
    return model, report


def custom_objects(imports: Sequence[str]) -> dict[str, Any]:
    """The classes and functions of these modules, so that none needs to be registered."""
    found: dict[str, Any] = {}
    for name in imports:
        file = Path(name).expanduser()
        folder, name = (file.parent, file.stem) if file.suffix == ".py" else (Path(), name)
        if (place := str(folder.resolve())) not in sys.path:
            sys.path.insert(0, place)
        try:
            module = importlib.import_module(name)
        except Exception as error:
            raise ValueError(f"--import {name} failed: {type(error).__name__}: {error}") from error
        found |= {key: value for key, value in vars(module).items() if _is_users(value, name)}
    return found


def _is_users(value: Any, module: str) -> bool:
    package = str(getattr(value, "__module__", "")).partition(".")[0]
    if inspect.isclass(value):
        return package != "keras" and hasattr(value, "get_config")
    return inspect.isfunction(value) and package == module.partition(".")[0]
