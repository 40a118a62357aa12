"""Batch normalization with gamma and beta in one buffer."""

from typing import Any

import keras

from keras_fusednorm import _keras_internals as internals
from keras_fusednorm.layers.batch_normalization import FusedBatchNormalization
from keras_fusednorm.layers.common import documented_as
from keras_fusednorm.ops import arguments
from keras_fusednorm.packing.layout import Field, batch_norm_fields
from keras_fusednorm.packing.naming import saved_as
from keras_fusednorm.packing.saveable import SaveableLayer


@saved_as("BatchNormalization")
@documented_as(FusedBatchNormalization)
class PackedBatchNormalization(SaveableLayer, FusedBatchNormalization):
    """`FusedBatchNormalization`, with gamma and then beta in `buffer`.

    It takes the fused layer's arguments, and its files are those of the stock layer. `gamma` and
    `beta` can be read and assigned to. The twin has no activation: that is the caller's to add.

    Examples:
        >>> layer = PackedBatchNormalization()
        >>> layer.build((None, 2))
        >>> layer.buffer.numpy().tolist()
        [1.0, 1.0, 0.0, 0.0]
        >>> list(layer.canonical_weights())
        ['gamma', 'beta', 'moving_mean', 'moving_variance']
    """

    __init__ = FusedBatchNormalization.__init__

    def stock_twin(self) -> keras.Layer:
        config = keras.layers.BatchNormalization.get_config(self)
        # The twin's own constructor refuses `synchronized` except on TensorFlow.
        twin = keras.layers.BatchNormalization(
            **config | {"trainable": True, "synchronized": False}
        )
        twin.synchronized = self.synchronized
        return twin

    def layout(self, input_shape: tuple[int | None, ...]) -> list[Field]:
        channels = input_shape[arguments.check_axis(self.axis, input_shape)]
        names = [name for name, kept in (("gamma", self.scale), ("beta", self.center)) if kept]
        return batch_norm_fields(channels or 0, names)

    def build(self, input_shape: Any) -> None:
        SaveableLayer.build(self, input_shape)
        self.input_spec = keras.InputSpec(
            ndim=len(input_shape), axes={self.axis: input_shape[self.axis]}
        )
        internals.set_reduction_axes(self, len(input_shape))
        self._build_activation(input_shape)

    def _built_twin(self) -> keras.Layer:
        twin = super()._built_twin()
        for weight, value in zip((twin.gamma, twin.beta), self.lock_gamma_beta or ()):
            if "buffer" not in vars(self):
                weight.assign(keras.ops.full(weight.shape, value, weight.dtype))
            weight.trainable = False
        return twin

    @classmethod
    def config_from_stock(cls, layer: keras.Layer) -> dict[str, Any]:
        if not isinstance(layer, keras.layers.BatchNormalization):
            raise TypeError(f"Expected a `BatchNormalization` layer. Received: {layer!r}.")
        if type(layer).call not in (
            keras.layers.BatchNormalization.call,
            FusedBatchNormalization.call,
        ):
            raise NotImplementedError(
                f"{layer.name!r} has a `call` of its own, which a packed layer would lose. Keep it."
            )
        return dict(layer.get_config())
