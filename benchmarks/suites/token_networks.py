"""The benchmark's models of tokens. Each gives logits, but for the one that embeds a sentence."""

from collections.abc import Callable

import keras
from keras import layers, ops

from benchmarks.suites.batches import CLASSES, ITEMS, USERS, VOCABULARIES
from benchmarks.suites.networks import post_norm_block
from keras_fusednorm.cli.bench.cases import Shape


def text(shape: Shape) -> keras.Model:
    ids = keras.Input(shape, dtype="int32")
    x = layers.Dropout(0.5)(layers.Embedding(VOCABULARIES["text"], 128)(ids))
    for _ in range(2):
        x = layers.Conv1D(128, 7, 3, activation="relu")(x)
    x = layers.Dropout(0.5)(layers.Dense(128, "relu")(layers.GlobalMaxPooling1D()(x)))
    return keras.Model(ids, layers.Dense(CLASSES)(x))


def recommender(shape: Shape) -> keras.Model:
    pairs = keras.Input(shape, dtype="int32")
    user, item = layers.Embedding(USERS, 64)(pairs[:, 0]), layers.Embedding(ITEMS, 64)(pairs[:, 1])
    x = layers.Dense(128, "relu")(layers.Concatenate()([user, item]))
    return keras.Model(pairs, layers.Dense(CLASSES)(layers.Dense(64, "relu")(x)))


def language(shape: Shape) -> keras.Model:
    ids = keras.Input(shape, dtype="int32")
    x = layers.Embedding(VOCABULARIES["language"], 128)(ids)
    for _ in range(2):
        x = post_norm_block(x, 4, 512, 0.0, use_causal_mask=True)
    return keras.Model(ids, layers.Dense(VOCABULARIES["language"])(x))


def fine_tuning(shape: Shape) -> keras.Model:
    ids = keras.Input(shape, dtype="int32")
    x = layers.Embedding(VOCABULARIES["fine-tuning"], 384)(ids)
    for _ in range(6):
        x = post_norm_block(x, 12, 1536, 0.1)
    return keras.Model(ids, layers.Dense(CLASSES)(layers.GlobalAveragePooling1D()(x)))


def minilm(shape: Shape) -> keras.Model:
    """The layers of all-MiniLM-L6-v2, with random weights."""
    ids = keras.Input(shape, dtype="int32")
    x = layers.Embedding(VOCABULARIES["MiniLM"], 384)(ids)
    x += layers.Embedding(512, 384)(ops.cumsum(ops.ones_like(ids), 1))
    x = layers.LayerNormalization()(x + layers.Embedding(2, 384)(ops.zeros_like(ids)))
    mask = ids[:, None] > 0
    for _ in range(6):
        x = post_norm_block(x, 12, 1536, 0.1, attention_mask=mask)
    return keras.Model(ids, x)


GRAPHS: dict[str, Callable[[Shape], keras.Model]] = {
    "text": text,
    "recommender": recommender,
    "language": language,
    "fine-tuning": fine_tuning,
    "MiniLM": minilm,
}
