"""The benchmark's whole models that `keras.applications` does not have."""

from collections.abc import Callable
from typing import Any

import keras
from keras import layers

from keras_fusednorm.cli.bench.cases import Shape


def transformer(shape: Shape) -> keras.Model:
    """Patches of 8, and four pre-norm blocks of width 128."""
    images = keras.Input(shape)
    x = layers.Reshape((-1, 128))(layers.Conv2D(128, 8, 8)(images))
    for _ in range(4):
        y = layers.LayerNormalization()(x)
        x = layers.Add()([x, layers.MultiHeadAttention(2, 64)(y, y)])
        y = layers.Dense(256, "relu")(layers.LayerNormalization()(x))
        x = layers.Add()([x, layers.Dense(128)(y)])
    x = layers.GlobalAveragePooling1D()(layers.LayerNormalization()(x))
    return keras.Model(images, layers.Dense(10, "softmax")(x))


def encoder(shape: Shape, blocks: int, hidden: int, dropout: float) -> keras.Model:
    x = sequences = keras.Input(shape)
    for _ in range(blocks):
        x = post_norm_block(x, 4, hidden, dropout)
    return keras.Model(sequences, _head(layers.GlobalAveragePooling1D()(x)))


def post_norm_block(x: Any, heads: int, hidden: int, dropout: float, **masks: Any) -> Any:
    width = x.shape[-1]
    y = layers.MultiHeadAttention(heads, width // heads, dropout=dropout)(x, x, **masks)
    x = layers.LayerNormalization()(layers.Add()([x, layers.Dropout(dropout)(y)]))
    y = layers.Dense(width)(layers.Dense(hidden, "gelu")(x))
    return layers.LayerNormalization()(layers.Add()([x, layers.Dropout(dropout)(y)]))


def dense(shape: Shape) -> keras.Model:
    rows = keras.Input(shape)
    return keras.Model(rows, _head(layers.Dense(64, "relu")(layers.Dense(64, "relu")(rows))))


def scan(shape: Shape) -> keras.Model:
    x = volumes = keras.Input(shape)
    for width in (16, 32, 64):
        x = layers.BatchNormalization()(layers.Conv3D(width, 3, padding="same")(x))
        x = layers.MaxPooling3D()(layers.ReLU()(x))
    return keras.Model(volumes, layers.Dense(10)(layers.GlobalAveragePooling3D()(x)))


def frames(shape: Shape) -> keras.Model:
    """It gives a logit for each pixel of each frame."""
    x = clips = keras.Input(shape)
    for _ in range(2):
        x = layers.ConvLSTM2D(32, 3, padding="same", return_sequences=True)(x)
        x = layers.BatchNormalization()(x)
    return keras.Model(clips, layers.Dense(1)(x))


def tabular(shape: Shape) -> keras.Model:
    x = rows = keras.Input(shape)
    for _ in range(3):
        x = layers.Dropout(0.3)(layers.ReLU()(layers.BatchNormalization()(layers.Dense(256)(x))))
    return keras.Model(rows, _head(x))


def mnist(shape: Shape) -> keras.Model:
    x = images = keras.Input(shape)
    for width in (32, 64):
        x = layers.MaxPooling2D()(layers.Conv2D(width, 3, activation="relu")(x))
    return keras.Model(images, _head(layers.Dropout(0.5)(layers.Flatten()(x))))


def cifar(shape: Shape) -> keras.Model:
    x = images = keras.Input(shape)
    for width in (32, 64, 128):
        x = layers.Dropout(0.25)(layers.MaxPooling2D()(_unit(_unit(x, width), width)))
    return keras.Model(images, _head(layers.Dense(128, "relu")(layers.Flatten()(x))))


def resnet18(shape: Shape) -> keras.Model:
    images = keras.Input(shape)
    x = layers.MaxPooling2D(3, 2, "same")(_unit(images, 64, 7, 2))
    for width in (64, 64, 128, 128, 256, 256, 512, 512):
        stride = width // x.shape[-1]
        shortcut = x if stride == 1 else _normalized(x, width, 1, stride)
        x = layers.ReLU()(layers.Add()([shortcut, _normalized(_unit(x, width, 3, stride), width)]))
    return keras.Model(images, _head(layers.GlobalAveragePooling2D()(x)))


def unet(shape: Shape) -> keras.Model:
    """It gives a probability for each pixel."""
    x = images = keras.Input(shape)
    skips = []
    for width in (16, 32, 64):
        skips.append(_unit(_unit(x, width), width))
        x = layers.MaxPooling2D()(skips[-1])
    x = _unit(_unit(x, 128), 128)
    for width in (64, 32, 16):
        x = layers.Concatenate()([layers.Conv2DTranspose(width, 2, 2)(x), skips.pop()])
        x = _unit(_unit(x, width), width)
    return keras.Model(images, layers.Conv2D(1, 1, activation="sigmoid")(x))


def signal(shape: Shape) -> keras.Model:
    x = sequences = keras.Input(shape)
    for _ in range(3):
        x = _unit(x, 64)
    return keras.Model(sequences, _head(layers.GlobalAveragePooling1D()(x)))


def _normalized(x: Any, width: int, size: int = 3, stride: int = 1) -> Any:
    kind = layers.Conv2D if len(x.shape) == 4 else layers.Conv1D
    return layers.BatchNormalization()(kind(width, size, stride, "same", use_bias=False)(x))


def _unit(x: Any, width: int, size: int = 3, stride: int = 1) -> Any:
    return layers.ReLU()(_normalized(x, width, size, stride))


def _head(x: Any) -> Any:
    return layers.Dense(10, "softmax")(x)


GRAPHS: dict[str, Callable[[Shape], keras.Model]] = {
    "BERT-like": lambda shape: encoder(shape, blocks=4, hidden=1024, dropout=0.1),
    "long": lambda shape: encoder(shape, blocks=2, hidden=512, dropout=0.0),
    "tabular": tabular,
    "dense": dense,
    "scan": scan,
    "frames": frames,
    "transformer": transformer,
    "MNIST": mnist,
    "CIFAR": cifar,
    "ResNet18": resnet18,
    "U-Net": unet,
    "signal": signal,
}


def inverted_residual(shape: Shape, functional: bool, by_ops: bool = False) -> keras.Model:
    """A subclassed model of custom layers, or the same layers as one flat graph.

    With `by_ops`, it calls `keras.ops.relu` and `+` in place of layers.
    """
    model = InvertedResidualNetwork(by_ops)
    if not functional:
        model(keras.ops.zeros((1, *shape)))
        return model
    images = keras.Input(shape)
    x = model.stem.call(images)
    for block in model.blocks:
        x = block.add([x, block.project.call(block.depthwise.call(block.expand.call(x)))])
    return keras.Model(images, model.head(model.pool(x)))


class Unit(keras.Layer):
    def __init__(self, convolution: keras.Layer, by_ops: bool, is_linear: bool = False) -> None:
        super().__init__()
        self.convolution, self.norm = convolution, layers.BatchNormalization()
        self.relu = None if is_linear else keras.ops.relu if by_ops else layers.ReLU()

    def build(self, shape: Shape) -> None:
        self.call(keras.KerasTensor(shape))

    def call(self, x: Any) -> Any:
        x = self.norm(self.convolution(x))
        return x if self.relu is None else self.relu(x)


class Block(keras.Layer):
    def __init__(self, by_ops: bool) -> None:
        super().__init__()
        self.expand = Unit(layers.Conv2D(96, 1, use_bias=False), by_ops)
        self.depthwise = Unit(layers.DepthwiseConv2D(3, padding="same", use_bias=False), by_ops)
        self.project = Unit(layers.Conv2D(16, 1, use_bias=False), by_ops, is_linear=True)
        self.add = None if by_ops else layers.Add()

    def build(self, shape: Shape) -> None:
        self.call(keras.KerasTensor(shape))

    def call(self, x: Any) -> Any:
        y = self.project(self.depthwise(self.expand(x)))
        return x + y if self.add is None else self.add([x, y])


class InvertedResidualNetwork(keras.Model):
    def __init__(self, by_ops: bool) -> None:
        super().__init__()
        self.stem = Unit(layers.Conv2D(16, 3, padding="same", use_bias=False), by_ops)
        self.blocks = [Block(by_ops) for _ in range(4)]
        self.pool, self.head = layers.GlobalAveragePooling2D(), layers.Dense(10, "softmax")

    # Without the argument, `fit` would leave the norms in inference mode.
    def call(self, x: Any, training: bool | None = None) -> Any:
        x = self.stem(x)
        for block in self.blocks:
            x = block(x)
        return self.head(self.pool(x))
