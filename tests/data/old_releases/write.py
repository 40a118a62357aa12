"""Writes small whole models, with an input and its output, in the Keras that is installed.

The files here come from Python 3.7 with Keras 1.2.2 and 2.2.4, on Theano 1.0.5 and TensorFlow 1.14:

    KERAS_BACKEND=theano THEANO_FLAGS=optimizer=None,linker=py python write.py
"""

import h5py
import keras
import numpy as np
from keras import layers

IMAGE, BACKEND = (7, 8, 2), keras.backend.backend()


def branches(shape, *makers, dtype="float32"):
    x = layers.Input(shape, dtype=dtype)
    return keras.models.Model(x, [make(x) for make in makers])


def keras_1():
    def deconvolution(size, stride, mode, height, width):
        shape = (2, height, width, 3)
        options = {"subsample": (stride, stride), "border_mode": mode, "dim_ordering": "tf"}
        return layers.Deconvolution2D(3, size, size, shape, **options)

    def cosine(x):
        return layers.merge([layers.Dense(3)(x), layers.Dense(3)(x)], mode="cos", dot_axes=1)

    first = layers.Deconvolution2D(7, 3, 3, (2, 7, 10, 4), dim_ordering="th")
    yield "windows", branches(
        IMAGE,
        deconvolution(3, 2, "same", 14, 16),
        deconvolution(3, 2, "same", 13, 15),
        deconvolution(2, 2, "valid", 14, 16),
        deconvolution(3, 1, "valid", 9, 10),
        first,
        layers.Convolution2D(3, 4, 2, border_mode="same", subsample=(2, 2), dim_ordering="tf"),
    )  # fmt: skip
    yield "cosine", branches((4,), cosine)
    if BACKEND == "tensorflow":  # Its dropout needs an earlier Theano.
        yield "embedding", branches((5,), layers.Embedding(9, 3, dropout=0.3), dtype="int32")


def keras_2():
    def masked(mode):
        def apply(x):
            embedded = layers.Embedding(9, 3, mask_zero=True)(x)
            return layers.Bidirectional(layers.GRU(2, return_sequences=True), mode)(embedded)

        return apply

    def steps(layer):
        return lambda x: layer(layers.Reshape((56, 2))(x))

    windows = [
        layers.Conv2D(3, (4, 2), padding="same"),
        layers.Conv2D(3, 3, strides=2, padding="same"),
        layers.Conv2D(3, 2, dilation_rate=3, padding="same"),
        layers.DepthwiseConv2D(3, depth_multiplier=2),
        layers.DepthwiseConv2D(3, strides=2, padding="same"),
        layers.SeparableConv2D(3, 3, strides=2, padding="same"),
        layers.Conv2DTranspose(3, 3, strides=(3, 2), padding="same"),
        layers.Conv2DTranspose(3, 3, strides=(1, 2), padding="same"),
        layers.Conv2DTranspose(3, 2, strides=2),
        layers.MaxPooling2D(2, padding="same"),
        layers.MaxPooling2D((5, 3), 2, padding="same"),
        layers.AveragePooling2D((4, 3), (1, 2), padding="same"),
        steps(layers.Conv1D(3, 4, padding="same")),
        steps(layers.MaxPooling1D(2, padding="same")),
    ]
    if BACKEND == "tensorflow":
        windows.append(layers.UpSampling2D((2, 3), interpolation="bilinear"))
    yield "windows", branches(IMAGE, *windows)
    yield "masks", branches((6,), masked("concat"), masked("ave"), dtype="int32")
    cells = layers.RNN([layers.LSTMCell(3), layers.GRUCell(3), layers.SimpleRNNCell(2)])
    if BACKEND == "tensorflow":  # On Theano, Keras cannot save a stack of cells.
        yield "cells", branches((5, 3), cells, layers.GaussianNoise(2.5), layers.Dropout(1.0))


def main():
    random = np.random.RandomState(0)
    for name, model in keras_1() if keras.__version__ < "2" else keras_2():
        model.set_weights([random.uniform(-1, 1, w.shape) for w in model.get_weights()])
        x = random.normal(size=(2, *model.input_shape[1:])).astype("float32")
        if name in ("masks", "embedding"):
            x = np.int32([[0, 3, 0, 4, 1, 0], [2, 0, 0, 5, 0, 7]])[:, : x.shape[1]]
        outputs = model.predict(x)
        path = f"keras{keras.__version__}_{BACKEND}_{name}.h5"
        model.save(path)
        with h5py.File(path, "a") as file:
            file["example/x"] = x
            for index, y in enumerate(outputs if isinstance(outputs, list) else [outputs]):
                file[f"example/y{index:02}"] = y


if __name__ == "__main__":
    main()
