"""A layer in files that `fuse` wrote up to 0.2.0, where it had absorbed one of `keras.ops`."""

from typing import Any

import keras

from keras_fusednorm import _keras_internals as internals
from keras_fusednorm.backend import Tensor
from keras_fusednorm.packing.naming import PACKAGE


@keras.saving.register_keras_serializable(PACKAGE)
class Unmasked(keras.layers.Identity):
    """An identity that drops the mask, as the op did."""

    def call(self, inputs: Tensor) -> Tensor:
        for tensor in keras.tree.flatten(inputs):  # Nothing else reads it.
            internals.set_mask(tensor, None)
        return inputs

    def compute_mask(self, inputs: Any, previous_mask: Any) -> None:
        return None
