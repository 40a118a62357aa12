"""`demo`: trains a small network, stock and accelerated, and restores one into the other."""

import argparse
import statistics
import tempfile
import time
from typing import Any

import keras
import numpy as np
from keras import layers

from keras_fusednorm.chains.accelerate import accelerate
from keras_fusednorm.cli import idx, terminal
from keras_fusednorm.explaining.explain import explain
from keras_fusednorm.printing import table

BATCH_SIZE = 50


def run(arguments: argparse.Namespace) -> None:
    train, test = idx.load(arguments.data.expanduser() if arguments.data else idx.SAMPLE)
    epochs = arguments.epochs or (1 if arguments.data else 6)
    shape, classes = train[0].shape[1:], int(max(train[1].max(), test[1].max())) + 1
    source = arguments.data or "a sample of Fashion-MNIST (Zalando Research, MIT licence)"
    print(f"Data: {len(train[0]):,} training and {len(test[0]):,} test images from {source}")

    stock, ours = (network(arguments.network, shape, classes) for _ in range(2))
    explained = explain(accelerate(ours, arguments.engine)).rows
    rows = [row for row in explained if row.engine != "stock"] or explained
    print(f"Engine: {rows[0].engine}, in {len(rows)} layers, on {keras.backend.backend()}\n")
    models = {"stock": stock, "accelerated": ours}
    runs = {name: _train(name, model, train, epochs) for name, model in models.items()}
    losses = [(str(n + 1), *(f"{r.losses[n]:.3f}" for r in runs.values())) for n in range(epochs)]
    print(table(["epoch", "stock loss", "accelerated loss"], losses))

    steps = {name: statistics.median(run.seconds[1:] or run.seconds) for name, run in runs.items()}
    logits = {name: m.predict(test[0], batch_size=250, verbose=0) for name, m in models.items()}
    cells = [
        (name, f"{sum(runs[name].seconds):.1f} s", f"{1000 * steps[name]:.1f} ms",
         f"{np.mean(logits[name].argmax(1) == test[1]):.1%}")
        for name in models
    ]  # fmt: skip
    print("\n" + table(["model", "training", "median step", "test accuracy"], cells))
    print(f"\nThe accelerated step is {steps['stock'] / steps['accelerated']:.2f}x as fast.")

    with tempfile.TemporaryDirectory() as folder:
        ours.save_weights(path := f"{folder}/accelerated.weights.h5")
        stock.load_weights(path)
    expected, restored = logits["accelerated"], stock.predict(test[0], batch_size=250, verbose=0)
    print(
        "Restored its checkpoint into the stock model: they predict the same class for "
        f"{np.sum(restored.argmax(1) == expected.argmax(1)):,} of {len(restored):,} test images, "
        f"and their logits differ by at most {np.abs(restored - expected).max():.1e}."
    )


def network(kind: str, shape: tuple[int, ...], classes: int) -> keras.Model:
    """A network of stock layers. Every call gives the same initial weights."""
    keras.utils.set_random_seed(0)
    images = keras.Input(shape)
    x = layers.Reshape((*shape, 1))(layers.Rescaling(1 / 255)(images))
    x = layers.ReLU()(_conv_norm(x, 16))
    for filters, strides in ((16, 1), (32, 2), (64, 2)):
        x = (_residual_block if kind == "residual" else _mobile_block)(x, filters, strides)
    return keras.Model(images, layers.Dense(classes)(layers.GlobalAveragePooling2D()(x)))


def _conv_norm(x: Any, filters: int, size: int = 3, strides: int = 1) -> Any:
    x = layers.Conv2D(filters, size, strides, "same", use_bias=False)(x)
    return layers.BatchNormalization(momentum=0.9)(x)


def _residual_block(x: Any, filters: int, strides: int) -> Any:
    shortcut = x if strides == 1 else _conv_norm(x, filters, 1, strides)
    x = layers.ReLU()(_conv_norm(x, filters, 3, strides))
    return layers.ReLU()(layers.Add()([shortcut, _conv_norm(x, filters)]))


def _mobile_block(x: Any, filters: int, strides: int) -> Any:
    """MobileNetV2's: widen, convolve each channel alone, and narrow again."""
    y = layers.ReLU(6)(_conv_norm(x, 4 * x.shape[-1], 1))
    y = layers.DepthwiseConv2D(3, strides, "same", use_bias=False)(y)
    y = _conv_norm(layers.ReLU(6)(layers.BatchNormalization(momentum=0.9)(y)), filters, 1)
    return layers.Add()([x, y]) if strides == 1 else y


class _Run(keras.callbacks.Callback):
    """Notes each step's time and each epoch's loss."""

    def __init__(self, advance: Any) -> None:
        super().__init__()
        self._advance = advance
        self.seconds: list[float] = []
        self.losses: list[float] = []

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        self._start = time.perf_counter()

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        float(logs["loss"])  # Waits for the step.
        self.seconds.append(time.perf_counter() - self._start)
        self._advance()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.losses.append(float(logs["loss"]))


def _train(name: str, model: keras.Model, data: idx.Split, epochs: int) -> _Run:
    steps = epochs * -(-len(data[0]) // BATCH_SIZE)
    optimizer = keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(1e-2, steps))
    model.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    keras.utils.set_random_seed(0)
    with terminal.progress() as progress:
        task = progress.add_task(f"Training the {name} model", total=steps)
        run = _Run(lambda: progress.advance(task))
        model.fit(*data, batch_size=BATCH_SIZE, epochs=epochs, verbose=0, callbacks=[run])
    return run
