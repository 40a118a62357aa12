"""Write a checkpoint that stock Keras 3 opens without this package."""

import argparse
import json
import os
import tempfile
import warnings
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from keras_fusednorm.errors import CheckpointError, OptimizerStateWarning
from keras_fusednorm.rewrites.graph import walk
from keras_fusednorm.rewrites.unfuse import to_stock
from keras_fusednorm.tables import printable
from keras_fusednorm.weights import matching, readers
from keras_fusednorm.weights.contents import Contents, SavedLayer
from keras_fusednorm.weights.load import load_weights

_NEEDS_MODEL = "Build the model in Keras 3, save it, and pass it as --model FILE.keras."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SRC", help="a checkpoint of any supported format")
    parser.add_argument(
        "destination",
        metavar="DST",
        type=Path,
        help="NAME.weights.h5, NAME.keras, or else the prefix of a tf.train.Checkpoint(model=...)",
    )
    parser.add_argument(
        "--model", metavar="FILE.keras", help="the model, where SRC does not determine it"
    )
    parser.add_argument("--scope", help="the part of SRC to convert")
    parser.add_argument("--forget-bias", type=float, help="of a TF1 LSTM cell, if not its default")
    parser.add_argument(
        "--activation",
        choices=["tanh", "relu"],
        help="of a simple RNN, which a checkpoint does not record",
    )
    parser.add_argument("--force", action="store_true", help="overwrite DST")


def run(arguments: argparse.Namespace) -> None:
    destination = arguments.destination.expanduser()
    _check_destination(destination, arguments.force)
    model = _stock(_load_model(arguments.model) if arguments.model else _model_in(arguments))
    if destination.suffix == ".keras" and (ours := _our_parts(model)):
        raise NotImplementedError(
            f"Stock Keras has no {', '.join(ours)}, so it could not open a .keras file of this "
            "model. Convert to NAME.weights.h5 instead."
        )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", OptimizerStateWarning)  # The report says the same.
        report = load_weights(model, arguments.source, arguments.scope, arguments.forget_bias)
    if report.optimizer != "carried over":
        model = to_stock(model)  # Uncompiled: a fresh optimizer's zeros must not pass for state.
    _write(model, destination, arguments.force)
    print(printable(repr(report)))
    print(printable(f"Wrote {destination}, for: {_outline(model)}"))


def _load_model(path: str) -> keras.Model:
    file = Path(path).expanduser()
    if file.suffix != ".keras" or not file.exists():
        raise FileNotFoundError(f"--model must be an existing .keras file. Received: {path}")
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Skipping variable loading for optimizer")
            return keras.saving.load_model(file, safe_mode=True)
    except (TypeError, KeyError) as error:
        raise CheckpointError(
            f"Keras cannot rebuild the model in {path}: {str(error).splitlines()[0][:200]} For "
            "layers of your own, call `keras_fusednorm.load_weights` from Python."
        ) from error


def _stock(model: keras.Model) -> keras.Model:
    stock = to_stock(model)
    if getattr(model, "compiled", False) and model.optimizer is not None:
        stock.compile_from_config(model.get_compile_config())
    return stock


def _our_parts(model: keras.Model) -> list[str]:
    parts = [layer for _, layer in walk(model)]
    optimizer = getattr(model, "optimizer", None)
    while optimizer is not None:
        parts.append(optimizer)
        optimizer = getattr(optimizer, "inner_optimizer", None)
    ours = (type(part) for part in parts if type(part).__module__.startswith("keras_fusednorm"))
    return sorted({kind.__qualname__ for kind in ours})


def _model_in(arguments: argparse.Namespace) -> keras.Model:
    """The model that a file determines by itself."""
    location = readers.locate(arguments.source)
    with readers.open_contents(location) as contents:
        if location.suffix == ".keras":
            return _load_model(str(location))
        layers = matching.within(contents.layers, arguments.scope or "")
        if all(layer.cell() for layer in layers):
            return _recurrent_stack(contents, layers, arguments)
        if len(scopes := {layer.scope for layer in layers if layer.cell()}) > 1:
            raise CheckpointError(
                f"The file has recurrent layers in several scopes: {sorted(scopes)}. Pass one as "
                f"--scope. Or, for all of them: {_NEEDS_MODEL}"
            )
        if (
            contents.model_config
            and not arguments.scope
            and _is_stock(json.loads(contents.model_config))
        ):
            return keras.saving.load_model(location, compile=False)
    raise CheckpointError(
        f"This {contents.format} file does not determine its model. {_NEEDS_MODEL}"
    )


def _is_stock(config: Any) -> bool:
    """Whether a Keras 2 config names only layers that Keras 3 has, and that hold no code."""
    kind, inner = config.get("class_name"), config.get("config")
    if kind in ("Sequential", "Functional", "Model"):
        return all(map(_is_stock, inner["layers"] if isinstance(inner, dict) else inner))
    if kind == "Lambda" or not hasattr(keras.layers, str(kind)):
        return False
    return all(
        _is_stock(inner[key]) for key in ("layer", "backward_layer", "cell") if inner.get(key)
    )


def _recurrent_stack(
    contents: Contents, layers: list[SavedLayer], arguments: argparse.Namespace
) -> keras.Model:
    if len(scopes := dict.fromkeys(repr(layer.scope) for layer in layers)) > 1:
        raise CheckpointError(
            f"The file has several scopes: {', '.join(scopes)}. Pass one as --scope."
        )
    if len({layer.series for layer in layers if not layer.backward}) > 1:
        raise CheckpointError(f"The file does not give the order of its layers. {_NEEDS_MODEL}")
    model, width = keras.Sequential(), None
    for index, layer in enumerate(layers):
        cell = layer.cell()
        if cell is None or layer.backward:
            continue
        if width is None:
            model.add(keras.Input((None, cell.inputs)))
        elif width != cell.inputs:
            raise CheckpointError(f"The file's layers do not form one stack. {_NEEDS_MODEL}")
        options: dict[str, Any] = {"return_sequences": True, "use_bias": len(layer.weights) == 3}
        if cell.kind == "GRU":
            options["reset_after"] = len(list(layer.weights.values())[-1].shape) == 2
        if cell.kind == "SimpleRNN":
            if arguments.activation is None and arguments.destination.suffix == ".keras":
                raise CheckpointError(
                    "The file does not record the RNN's activation. Pass --activation."
                )
            options["activation"] = arguments.activation or "tanh"
        if (
            contents.format.startswith("keras2")
            and not layer.conversion
            and arguments.destination.suffix == ".keras"
        ):
            raise CheckpointError(
                f"The weights do not record the layer's activations. {_NEEDS_MODEL}"
            )
        both_ways = any(after.backward for after in layers[index + 1 : index + 2])
        stock = getattr(keras.layers, cell.kind)(cell.units, **options)
        model.add(keras.layers.Bidirectional(stock) if both_ways else stock)
        width = cell.units * (1 + both_ways)
    return model


def _outline(model: keras.Model) -> str:
    names = [type(layer).__name__ for layer in model.layers]
    return f"{type(model).__name__}([{', '.join(names[:8])}{', ...' * (len(names) > 8)}])"


def _is_one_file(destination: Path) -> bool:
    return destination.name.endswith((".weights.h5", ".keras"))


def _check_destination(destination: Path, force: bool) -> None:
    if not _is_one_file(destination):
        if destination.suffix in (".h5", ".hdf5", ".index"):
            raise ValueError(
                f"DST must end in .weights.h5 or .keras, or be a prefix: {destination}"
            )
    if destination.is_dir():
        raise IsADirectoryError(f"DST is a folder: {destination}. Name a file or a prefix in it.")
    taken = destination if _is_one_file(destination) else Path(f"{destination}.index")
    if os.path.lexists(taken) and not force:
        raise FileExistsError(f"{taken} exists. Pass --force to overwrite it.")


def _write(model: keras.Model, destination: Path, force: bool) -> None:
    """Writes beside the destination, then renames, so that no reader sees half a file."""
    destination.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".converting-", dir=destination.parent) as folder:
        draft = Path(folder, destination.name)
        if _is_one_file(destination):
            (model.save if destination.suffix == ".keras" else model.save_weights)(draft)
        else:
            checkpoint = tf.train.Checkpoint(model=model)
            checkpoint.save_counter.assign(1)  # `restore` expects one, as `save` would write.
            checkpoint.write(str(draft))
        _check_destination(destination, force)
        # A checkpoint exists once its index does: the old index goes first, and the new one last.
        if not _is_one_file(destination):
            Path(f"{destination}.index").unlink(missing_ok=True)
        for file in sorted(Path(folder).iterdir(), key=lambda file: file.suffix == ".index"):
            file.replace(destination.with_name(file.name))
