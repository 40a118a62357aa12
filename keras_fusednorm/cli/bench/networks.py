"""The benchmark's whole models that `keras.applications` does not have."""

from typing import Any

import keras
from keras import layers

from keras_fusednorm.cli.bench.suites import Shape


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


def inverted_residual(shape: Shape, functional: bool) -> keras.Model:
    """A subclassed model of custom layers, or the same layers as one flat graph."""
    model = InvertedResidualNetwork()
    if not functional:
        model(keras.ops.zeros((1, *shape)))
        return model
    images = keras.Input(shape)
    x = model.stem.call(images)
    for block in model.blocks:
        x = block.add([x, block.project.call(block.depthwise.call(block.expand.call(x)))])
    return keras.Model(images, model.head(model.pool(x)))


class Unit(keras.Layer):
    def __init__(self, convolution: keras.Layer, is_linear: bool = False) -> None:
        super().__init__()
        self.convolution, self.norm = convolution, layers.BatchNormalization()
        self.relu = None if is_linear else layers.ReLU()

    def build(self, shape: Shape) -> None:
        self.call(keras.KerasTensor(shape))

    def call(self, x: Any) -> Any:
        x = self.norm(self.convolution(x))
        return x if self.relu is None else self.relu(x)


class Block(keras.Layer):
    def __init__(self) -> None:
        super().__init__()
        self.expand = Unit(layers.Conv2D(96, 1, use_bias=False))
        self.depthwise = Unit(layers.DepthwiseConv2D(3, padding="same", use_bias=False))
        self.project = Unit(layers.Conv2D(16, 1, use_bias=False), is_linear=True)
        self.add = layers.Add()

    def build(self, shape: Shape) -> None:
        self.call(keras.KerasTensor(shape))

    def call(self, x: Any) -> Any:
        return self.add([x, self.project(self.depthwise(self.expand(x)))])


class InvertedResidualNetwork(keras.Model):
    def __init__(self) -> None:
        super().__init__()
        self.stem = Unit(layers.Conv2D(16, 3, padding="same", use_bias=False))
        self.blocks = [Block() for _ in range(4)]
        self.pool, self.head = layers.GlobalAveragePooling2D(), layers.Dense(10, "softmax")

    # Without the argument, `fit` would leave the norms in inference mode.
    def call(self, x: Any, training: bool | None = None) -> Any:
        x = self.stem(x)
        for block in self.blocks:
            x = block(x)
        return self.head(self.pool(x))
