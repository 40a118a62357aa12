"""Trains a U-Net, and fine-tunes a pretrained DistilBERT: stock, then accelerated, from one seed.

    python -m benchmarks.end_to_end

The U-Net learns to find the garments in noisy images from the package's sample of Fashion-MNIST.
DistilBERT learns a made-up task: which half of the vocabulary most of a sequence is from. It needs
the `peers` and `torch` extras, and downloads 270 MB.
"""

import time
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import transformers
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


def pretrained_distilbert() -> keras.Model:
    def norm(name: str) -> keras.Layer:
        return layers.LayerNormalization(epsilon=1e-12, name=name)

    names = "input_ids", "position_ids", "attention_mask"
    ids, positions, mask = inputs = [keras.Input((64,), dtype="int32", name=n) for n in names]
    x = layers.Embedding(30522, 768, name="word_embeddings")(ids)
    x += layers.Embedding(512, 768, name="position_embeddings")(positions)
    x = layers.Dropout(0.1)(norm("embeddings_LayerNorm")(x))
    for i in range(6):
        attention = layers.MultiHeadAttention(12, 64, dropout=0.1, name=f"{i}_attention")
        x = norm(f"{i}_sa_layer_norm")(x + attention(x, x, attention_mask=mask[:, None] > 0))
        hidden = layers.Dense(3072, "gelu", name=f"{i}_ffn_lin1")(x)
        y = layers.Dropout(0.1)(layers.Dense(768, name=f"{i}_ffn_lin2")(hidden))
        x = norm(f"{i}_output_layer_norm")(x + y)
    encoder = keras.Model(inputs, x)

    original = transformers.DistilBertModel.from_pretrained("distilbert/distilbert-base-uncased")
    places = np.arange(64)[None]
    example = [2000 + places, places, np.int32(places < 50)]

    def rename(module: str) -> str:
        return module.removeprefix("transformer.layer.")

    kf.load_weights(encoder, original, names=rename, example=example)
    return encoder


def distilbert() -> Task:
    encoder = pretrained_distilbert()
    pooled = layers.Dropout(0.1)(layers.GlobalAveragePooling1D()(encoder.output))
    model = keras.Model(encoder.inputs, layers.Dense(1, "sigmoid")(pooled))
    model.compile(keras.optimizers.AdamW(2e-5), "binary_crossentropy", metrics=["accuracy"])

    rng = np.random.default_rng(0)
    labels = rng.integers(2, size=(128, 1))
    halves = labels ^ (rng.random((128, 64)) < 0.2)
    ids = 2000 + 14000 * halves + rng.integers(14000, size=halves.shape)
    positions = np.broadcast_to(np.arange(64), ids.shape)
    mask = positions < rng.integers(40, 65, size=(128, 1))
    inputs = [np.int32(x) for x in (ids, positions, mask)]
    return model, inputs, labels.astype("float32")


def row(task: Callable[[], Task], accelerated: bool) -> str:
    """The time leaves out the first epoch, which traces the step."""
    keras.utils.set_random_seed(0)
    model, x, y = task()
    kf.accelerate(model, enabled=accelerated)
    ends: list[float] = []
    clock = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: ends.append(time.perf_counter()))
    history = model.fit(
        x, y, 8 if task is distilbert else 16, EPOCHS, verbose=0, shuffle=False, callbacks=[clock]
    ).history
    cells = [
        f"{task.__name__}, {'accelerated' if accelerated else 'stock'}",
        " ".join(f"{loss:.4f}" for loss in history["loss"]),
        f"{history['accuracy'][-1]:.1%}",
        f"{(ends[-1] - ends[0]) / (EPOCHS - 1):.1f}",
    ]
    return f"| {' | '.join(cells)} |"


if __name__ == "__main__":
    print("| Run | Loss by epoch | Training accuracy | Seconds an epoch |\n" + "| --- " * 4 + "|")
    for task in (unet, distilbert):
        for accelerated in (False, True):
            print(row(task, accelerated), flush=True)
