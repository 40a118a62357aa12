"""The suite that times a model from a file."""

import argparse
from pathlib import Path

import keras

from keras_fusednorm.chains.accelerate import accelerate
from keras_fusednorm.cli import models
from keras_fusednorm.cli.bench import gradients
from keras_fusednorm.cli.bench.cases import OURS, STOCK, Case, Suite


def suite(arguments: argparse.Namespace) -> Suite:
    path = arguments.model.expanduser()
    model = models.uncompiled(path, arguments.imports, arguments.accept)
    shapes = _input_shapes(path, getattr(model, "inputs", None) or [], arguments.shape)
    options = {"file": [str(path), arguments.imports, arguments.accept], "shapes": shapes}
    cases = [Case("model", shapes[0], options, title) for title in ("training step", "predict")]
    return Suite(path.name, (STOCK,), cases, module=__name__)


def step(contender: str, backend: str, threads: int, case: Case) -> gradients.Step:
    model = accelerate(models.uncompiled(*case.options["file"]), enabled=contender == OURS)
    shapes = case.options["shapes"]
    dtypes = [x.dtype for x in getattr(model, "inputs", None) or ()] or ["float32"] * len(shapes)
    xs = [gradients.random(backend, shape, dtype) for shape, dtype in zip(shapes, dtypes)]
    x = keras.tree.pack_sequence_as(model.input, xs) if len(xs) > 1 else xs[0]
    if case.title == "predict":
        return gradients.inference(backend, model, x, "predict")
    y = keras.tree.map_structure(keras.ops.zeros_like, model(x))
    model.compile(keras.optimizers.Adam(1e-4), "mse")
    return gradients.training(backend, model, x, y)


def _input_shapes(
    path: Path, inputs: list[keras.KerasTensor], given: list[tuple[int, ...]] | None
) -> list[tuple[int, ...]]:
    if any(x.dtype == "string" for x in inputs):
        raise ValueError(
            f"{path} takes strings, which cannot be timed. Save the part after its text layers."
        )
    if not given:
        if not inputs or any(None in x.shape[1:] for x in inputs):
            raise ValueError(f"{path} does not fix the size of its inputs. Give them with --shape.")
        return [(x.shape[0] or 32, *x.shape[1:]) for x in inputs]
    if inputs and (len(given) != len(inputs) or not all(map(_fits, given, inputs))):
        wanted = " ".join(
            "x".join([str(x.shape[0] or 32), *(str(n or "N") for n in x.shape[1:])]) for x in inputs
        )
        raise ValueError(
            f"--shape must fit each input of {path}, with the batch first: such as {wanted}."
        )
    return given


def _fits(shape: tuple[int, ...], x: keras.KerasTensor) -> bool:
    return len(shape) == len(x.shape) and all(
        fixed in (size, None) for size, fixed in zip(shape, x.shape)
    )
