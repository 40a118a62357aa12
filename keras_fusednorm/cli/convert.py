"""`convert`: finds the model that a file belongs to, fills it, and writes it out as stock Keras."""

import argparse
import warnings
from pathlib import Path
from typing import Any

import keras

from keras_fusednorm.cli import terminal, writers
from keras_fusednorm.errors import CheckpointError, LoadWarning, OptimizerStateWarning
from keras_fusednorm.printing import printable
from keras_fusednorm.rewrites.graph import walk
from keras_fusednorm.rewrites.unfuse import to_stock, unfuse
from keras_fusednorm.weights import matching, readers
from keras_fusednorm.weights.contents import Contents, SavedLayer
from keras_fusednorm.weights.load import load_weights
from keras_fusednorm.weights.load_model import load_model, load_with_report
from keras_fusednorm.weights.report import LoadReport

_NEEDS_MODEL = "Build the model in Keras 3, save it, and pass it as --model FILE.keras."


def run(arguments: argparse.Namespace) -> None:
    destination = arguments.destination.expanduser()
    writers.check(destination, arguments.force)
    whole = destination.suffix == ".keras"
    with terminal.progress() as progress, warnings.catch_warnings():
        for said_in_the_report in (OptimizerStateWarning, LoadWarning):
            warnings.simplefilter("ignore", said_in_the_report)
        task = progress.add_task("Building the model", total=3)
        model, report = _given(arguments.model) if arguments.model else _model_in(arguments)
        progress.update(task, description="Reading the weights", advance=1)
        if report is None:
            # To PyTorch, a packed stack is one module.
            model = model if destination.suffix == ".safetensors" else _stock(model, whole)
            report = load_weights(model, arguments.source, arguments.scope, arguments.forget_bias)
        if report.optimizer != "carried over" and getattr(model, "compiled", False):
            model = unfuse(model)  # Uncompiled: fresh zeros must not pass for state.
        if whole and (ours := _our_parts(model)):
            raise NotImplementedError(
                f"Stock Keras has no {', '.join(ours)}, so it could not open a .keras file of this "
                "model. Convert to NAME.weights.h5 instead."
            )
        progress.update(task, description=f"Writing {printable(destination.name)}", advance=1)
        writers.write(model, destination, arguments.force)
    print(printable(repr(report)))
    print(printable(f"Wrote {destination}, for: {_outline(model)}"))


def _given(path: str) -> tuple[keras.Model, None]:
    file = Path(path).expanduser()
    if file.suffix != ".keras" or not file.exists():
        raise FileNotFoundError(f"--model must be an existing .keras file. Received: {path}")
    return load_model(file), None


def _stock(model: keras.Model, wire_masks: bool) -> keras.Model:
    stock = to_stock(model, wire_masks)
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


def _model_in(arguments: argparse.Namespace) -> tuple[keras.Model, LoadReport | None]:
    """The model that a file determines by itself, and a report if it has its weights already."""
    with readers.open_contents(arguments.source) as contents:
        if not contents.model_config or (arguments.scope and contents.keras_version < (3,)):
            layers = matching.within(contents.layers, arguments.scope or "")
            if all(layer.cell() for layer in layers):
                return _recurrent_stack(contents, layers, arguments), None
            if len(scopes := {layer.scope for layer in layers if layer.cell()}) > 1:
                raise CheckpointError(
                    f"The file has recurrent layers in several scopes: {sorted(scopes)}. Pass one "
                    f"as --scope. Or, for all of them: {_NEEDS_MODEL}"
                )
            raise CheckpointError(
                f"This {contents.format} file does not determine its model. {_NEEDS_MODEL}"
            )
    return load_with_report(arguments.source)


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
            options["reset_after"] = layer.settings.get("reset_after", True)
        if cell.kind == "SimpleRNN":
            if arguments.activation is None and arguments.destination.suffix == ".keras":
                raise CheckpointError(
                    "The file does not record the RNN's activation. Pass --activation."
                )
            options["activation"] = arguments.activation or "tanh"
        if (
            contents.format.startswith("keras")
            and not layer.conversion.startswith("CuDNN")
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
