"""What differs between TensorFlow, JAX and PyTorch. Only the one that Keras runs on is imported."""

import keras

from keras_fusednorm.backend.base import Backend, CustomGradient, Site, Spec, Tensor, Tensors

__all__ = ["CustomGradient", "Site", "Spec", "Tensor", "Tensors", "backend"]


def _load(name: str) -> Backend:
    if name == "tensorflow":
        from keras_fusednorm.backend.tensorflow import TensorFlow

        return TensorFlow()
    if name == "jax":
        from keras_fusednorm.backend.jax import Jax

        return Jax()
    if name == "torch":
        from keras_fusednorm.backend.torch import Torch

        return Torch()
    return Backend()


backend = _load(keras.backend.backend())
