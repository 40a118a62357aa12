"""Show a checkpoint's format, and each layer in it with its sizes."""

import argparse

from keras_fusednorm.printing import table
from keras_fusednorm.weights import readers
from keras_fusednorm.weights.contents import SavedLayer


def run(arguments: argparse.Namespace) -> None:
    with readers.open_contents(arguments.path) as contents:
        print(f"format: {contents.format}")
        has_state = contents.optimizers or contents.has_old_optimizer
        print(f"optimizer state: {'yes' if has_state else 'no'}\n")
        rows = [
            (layer.path or ".", layer.scope, _kind(layer), layer.describe())
            for layer in contents.layers
        ]
        print(table(["layer", "scope", "kind", "weights"], rows))


def _kind(layer: SavedLayer) -> str:
    shapes = [weight.shape for weight in layer.weights.values()]
    if cell := layer.cell():
        return f"{cell.kind}, {cell.inputs} inputs, {cell.units} units"
    if layer.opaque:
        return "cuDNN buffer"
    if layer.as_cell:
        return "dense, or an LSTM cell"
    if "moving_mean" in layer.weights or "batch_normalization" in layer.path:
        return f"batch norm, {(shapes[0] or (1,))[0]} channels"
    if "running_mean" in layer.weights:
        return f"batch norm, {layer.weights['running_mean'].shape[0]} channels"
    kernel = layer.weights.get("kernel")
    return "" if kernel is None else "dense" if len(kernel.shape) == 2 else "convolution"
