"""`convert`: finds the model that a file belongs to, fills it, and writes it out as stock Keras."""

import argparse
import dataclasses
import warnings
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_fusednorm.cli import models, terminal, writers
from keras_fusednorm.cli.advice import with_flags
from keras_fusednorm.errors import CheckpointError, OptimizerStateWarning
from keras_fusednorm.printing import printable
from keras_fusednorm.rewrites.unfuse import to_stock, unfuse
from keras_fusednorm.walking import walk
from keras_fusednorm.weights import matching, readers
from keras_fusednorm.weights.contents import Contents, SavedLayer
from keras_fusednorm.weights.load import load_weights
from keras_fusednorm.weights.load_model import load_with_report
from keras_fusednorm.weights.pytorch.export import to_state_dict
from keras_fusednorm.weights.report import LoadReport

_NEEDS_MODEL = "Build the model in Keras 3, save it, and pass it as --model FILE.keras."


def run(arguments: argparse.Namespace) -> None:
    destination = arguments.destination.expanduser()
    writers.check(destination, arguments.force)
    whole, to_pytorch = destination.suffix == ".keras", destination.suffix == ".safetensors"
    if not to_pytorch and (arguments.skip or (arguments.names and not arguments.model)):
        raise ValueError("--skip is for NAME.safetensors, and so is --names without --model.")
    # PyTorch's file has no place for an optimizer.
    arguments.optimizer = arguments.optimizer and not to_pytorch
    with terminal.progress() as progress, warnings.catch_warnings():
        warnings.simplefilter("ignore", OptimizerStateWarning)  # The report says the same.
        task = progress.add_task("Building the model", total=3)
        model, report = _given(arguments) if arguments.model else _model_in(arguments)
        progress.update(task, description="Reading the weights", advance=1)
        if report is None:
            # To PyTorch, a packed stack is one module.
            model = (
                model
                if to_pytorch
                else _stock(model, whole, models.custom_objects(arguments.imports))
            )
            report = _fill(model, arguments)
        if report.optimizer != "carried over" and getattr(model, "compiled", False):
            _check_no_state_is_lost(arguments, report)
            model = model if whole else unfuse(model)  # Fresh zeros must not pass for state.
        if whole and (ours := _our_parts(model)):
            raise NotImplementedError(
                f"Stock Keras has no {', '.join(ours)}, so it could not open a .keras file of this "
                "model. Convert to NAME.weights.h5 instead."
            )
        progress.update(task, description=f"Writing {printable(destination.name)}", advance=1)
        written = _state_dict(model, report, arguments) if to_pytorch else model
        writers.write(written, destination, arguments.force)
    if report.optimizer and not arguments.optimizer:
        report = dataclasses.replace(report, optimizer="not written")
    print(printable(with_flags(repr(report))))
    print(printable(f"Wrote {destination}, for: {_outline(model)}"))


def _fill(model: keras.Model, arguments: argparse.Namespace) -> LoadReport:
    return load_weights(
        model,
        arguments.source,
        arguments.scope,
        arguments.forget_bias,
        arguments.strict,
        optimizer=None if arguments.optimizer else False,
        names=dict(arguments.names) if arguments.model else None,
        flatten=arguments.flatten,
        accept=arguments.accept,
    )


def _check_no_state_is_lost(arguments: argparse.Namespace, report: LoadReport) -> None:
    with readers.open_contents(arguments.source) as contents:
        has_slots = any(slot.shape for saved in contents.optimizers for slot in saved.variables)
    if has_slots:
        raise CheckpointError(
            f"The optimizer's state is {report.optimizer}. To go without it, pass --no-optimizer."
        )


def _state_dict(
    model: keras.Model, report: LoadReport, arguments: argparse.Namespace
) -> dict[str, np.ndarray]:
    # From PyTorch's format into the same, this flag describes the source, which is being mended.
    is_mended = report.format == "pytorch" and arguments.flatten == "channels_last"
    return to_state_dict(
        model,
        None if arguments.model else dict(arguments.names),
        skip=arguments.skip,
        flatten=None if is_mended else arguments.flatten,
        accept=arguments.accept,
    )


def _given(arguments: argparse.Namespace) -> tuple[keras.Model, None]:
    file = Path(arguments.model).expanduser()
    if file.suffix != ".keras" or not file.exists():
        raise FileNotFoundError(
            f"--model must be an existing .keras file. Received: {arguments.model}"
        )
    return _open(file, arguments)[0], None


def _open(path: str | Path, arguments: argparse.Namespace) -> tuple[keras.Model, LoadReport | None]:
    objects = models.custom_objects(arguments.imports)
    if arguments.optimizer:
        needs_loss = arguments.destination.suffix == ".keras"
        return models.for_training(path, objects, arguments.accept, needs_loss)
    return load_with_report(path, objects, arguments.accept, compiled=False)


def _stock(model: keras.Model, wire_masks: bool, objects: dict[str, Any]) -> keras.Model:
    stock = to_stock(model, wire_masks)
    if getattr(model, "compiled", False) and model.optimizer is not None:
        with keras.saving.custom_object_scope(objects):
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
    return _open(arguments.source, arguments)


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
        recorded = {
            name: layer.settings.get(name) for name in ("activation", "recurrent_activation")
        }
        options |= {name: value for name, value in recorded.items() if isinstance(value, str)}
        if cell.kind == "GRU":
            options["reset_after"] = layer.settings.get("reset_after", True)
        if cell.kind == "SimpleRNN":
            if arguments.activation is None and arguments.destination.suffix == ".keras":
                raise CheckpointError(
                    "The file does not record the RNN's activation. Pass --activation."
                )
            options["activation"] = arguments.activation or options.get("activation", "tanh")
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
