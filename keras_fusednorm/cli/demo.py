"""Train a small residual network, stock and fused, and restore one into the other."""

import argparse
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from keras_fusednorm import engines
from keras_fusednorm.cli import idx
from keras_fusednorm.cli.options import positive
from keras_fusednorm.rewrites.explain import explain
from keras_fusednorm.rewrites.fuse import fuse
from keras_fusednorm.tables import table

BATCH_SIZE = 50


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--data",
        metavar="DIR",
        type=Path,
        help="a folder of IDX files, gzipped or not (default: 2,500 images of Fashion-MNIST)",
    )
    parser.add_argument("--epochs", type=positive, help="default: 6, or 1 with --data")
    parser.add_argument("--engine", default="auto", choices=["auto", *engines.NAMES])


def run(arguments: argparse.Namespace) -> None:
    train, test = idx.load(arguments.data.expanduser() if arguments.data else idx.SAMPLE)
    epochs = arguments.epochs or (1 if arguments.data else 6)
    shape, classes = train[0].shape[1:], int(max(train[1].max(), test[1].max())) + 1
    source = arguments.data or "a sample of Fashion-MNIST (Zalando Research, MIT licence)"
    print(f"Data: {len(train[0]):,} training and {len(test[0]):,} test images from {source}")

    stock, fused = network(shape, classes), fuse(network(shape, classes), arguments.engine)
    rows = explain(fused).rows
    print(f"Engine: {rows[0].engine}, in {len(rows)} fused layers\n")
    results = {
        name: _train(name, m, train, test, epochs)
        for name, m in (("stock", stock), ("fused", fused))
    }
    cells = [
        (name, f"{1000 * step:.1f} ms", f"{accuracy:.1%}")
        for name, (step, accuracy) in results.items()
    ]
    print("\n" + table(["model", "median step", "test accuracy"], cells))
    print(f"\nThe fused model's step is {results['stock'][0] / results['fused'][0]:.2f}x as fast.")

    with tempfile.TemporaryDirectory() as folder:
        path = tf.train.Checkpoint(model=fused).save(f"{folder}/fused")
        tf.train.Checkpoint(model=stock).restore(path).assert_consumed()
    ours, theirs = (model.predict(test[0], batch_size=250, verbose=0) for model in (fused, stock))
    print(
        "Restored the fused checkpoint into the stock model: they predict the same class for "
        f"{np.sum(ours.argmax(1) == theirs.argmax(1)):,} of {len(ours):,} test images, and their "
        f"logits differ by at most {np.abs(ours - theirs).max():.1e}."
    )


def network(shape: tuple[int, ...], classes: int) -> keras.Model:
    """A residual network of stock layers. Every call gives the same initial weights."""
    keras.utils.set_random_seed(0)

    def conv_norm(x: Any, filters: int, size: int = 3, strides: int = 1) -> Any:
        x = layers.Conv2D(filters, size, strides, "same", use_bias=False)(x)
        return layers.BatchNormalization(momentum=0.9)(x)

    images = keras.Input(shape)
    x = layers.Reshape((*shape, 1))(layers.Rescaling(1 / 255)(images))
    x = layers.ReLU()(conv_norm(x, 16))
    for filters, strides in ((16, 1), (32, 2), (64, 2)):
        shortcut = x if strides == 1 else conv_norm(x, filters, 1, strides)
        x = layers.ReLU()(conv_norm(x, filters, 3, strides))
        x = layers.ReLU()(layers.Add()([shortcut, conv_norm(x, filters)]))
    return keras.Model(images, layers.Dense(classes)(layers.GlobalAveragePooling2D()(x)))


def _train(
    name: str, model: keras.Model, train: idx.Split, test: idx.Split, epochs: int
) -> tuple[float, float]:
    """The median seconds per step, and the test accuracy."""
    steps = -(-len(train[0]) // BATCH_SIZE)
    rate = keras.optimizers.schedules.CosineDecay(1e-2, steps * epochs)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.Adam(rate), loss, metrics=["accuracy"])
    progress = _Progress(name, steps, epochs)
    keras.utils.set_random_seed(0)
    model.fit(*train, batch_size=BATCH_SIZE, epochs=epochs, verbose=0, callbacks=[progress])
    _, accuracy = model.evaluate(*test, batch_size=250, verbose=0)
    return statistics.median(progress.seconds[1:] or progress.seconds), accuracy


class _Progress(keras.callbacks.Callback):
    def __init__(self, name: str, steps: int, epochs: int) -> None:
        super().__init__()
        self._name, self._steps, self._epochs = name, steps, epochs
        self.seconds: list[float] = []

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        self._start = time.perf_counter()

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self.seconds.append(time.perf_counter() - self._start)
        epoch, done = (len(self.seconds) - 1) // self._steps + 1, batch + 1
        line = (
            f"{self._name}: epoch {epoch}/{self._epochs}, step {done}/{self._steps}, "
            f"loss {float(logs['loss']):.3f}"
        )
        if sys.stdout.isatty():
            print(f"\r{line}", end="\n" if done == self._steps else "", flush=True)
        elif done == self._steps or done % 200 == 0:
            print(line, flush=True)
