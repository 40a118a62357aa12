"""Trains a U-Net, and fine-tunes a pretrained BERT: stock, and then accelerated, from one seed.

    python benchmarks/end_to_end.py

The U-Net learns to find the garments in noisy images from the package's sample of Fashion-MNIST.
BERT is the manual's own, and learns a made-up task: which half of the vocabulary most of a sequence
is from. It needs the `peers` extra, and downloads 90 MB.
"""

import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import numpy as np
from keras import layers

import keras_fusednorm as kf
from benchmarks.suites import networks
from keras_fusednorm.cli import idx

EPOCHS = 4
Task = tuple[keras.Model, Any, np.ndarray]  # A compiled model, and its data.


def unet() -> Task:
    (images, _), _ = idx.load()
    images = np.pad(images[:640, ..., None] / 255, [(0, 0), (2, 2), (2, 2), (0, 0)])
    noisy = images + np.random.default_rng(0).normal(0, 0.3, images.shape)
    model = networks.unet(images.shape[1:])
    model.compile("adam", "binary_crossentropy", metrics=["accuracy"])
    return model, noisy.astype("float32"), (images > 0.1).astype("float32")


def bert() -> Task:
    page = (Path(__file__).parent.parent / "docs" / "pytorch.md").read_text()
    (example,) = re.findall(r"## BERT.*?```python\n(.*?)```", page, re.DOTALL)
    names: dict[str, Any] = {"keras": keras, "layers": layers, "kf": kf, "np": np}
    exec(example, names)
    encoder = names["bert"]
    pooled = layers.Dropout(0.1)(layers.GlobalAveragePooling1D()(encoder.outputs[0]))
    model = keras.Model(encoder.inputs, layers.Dense(1, "sigmoid")(pooled))
    model.compile(keras.optimizers.Adam(2e-5), "binary_crossentropy", metrics=["accuracy"])

    rng = np.random.default_rng(0)
    labels = rng.integers(2, size=(128, 1))
    halves = labels ^ (rng.random((128, 64)) < 0.2)
    ids = 2000 + 14000 * halves + rng.integers(14000, size=halves.shape)
    positions = np.broadcast_to(np.arange(64), ids.shape)
    mask = positions < rng.integers(40, 65, size=(128, 1))
    inputs = [np.int32(x) for x in (ids, positions, 0 * ids, mask)]
    return model, inputs, labels.astype("float32")


def row(task: Callable[[], Task], accelerated: bool) -> str:
    """The time leaves out the first epoch, which traces the step."""
    keras.utils.set_random_seed(0)
    model, x, y = task()
    kf.accelerate(model, enabled=accelerated)
    ends: list[float] = []
    clock = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: ends.append(time.perf_counter()))
    history = model.fit(x, y, 16, EPOCHS, verbose=0, shuffle=False, callbacks=[clock]).history
    cells = [
        f"{task.__name__}, {'accelerated' if accelerated else 'stock'}",
        " ".join(f"{loss:.4f}" for loss in history["loss"]),
        f"{history['accuracy'][-1]:.1%}",
        f"{(ends[-1] - ends[0]) / (EPOCHS - 1):.1f}",
    ]
    return f"| {' | '.join(cells)} |"


if __name__ == "__main__":
    print("| Run | Loss by epoch | Training accuracy | Seconds an epoch |\n" + "| --- " * 4 + "|")
    for task in (unet, bert):
        for accelerated in (False, True):
            print(row(task, accelerated), flush=True)
