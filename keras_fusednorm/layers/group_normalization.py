"""The fused drop-in for `keras.layers.GroupNormalization`."""

from typing import Any

import keras

from keras_fusednorm import engines
from keras_fusednorm.backend import Tensor
from keras_fusednorm.layers import calls
from keras_fusednorm.layers.common import HasEngine, TakesResidual
from keras_fusednorm.ops import activations, arguments
from keras_fusednorm.packing.naming import StockNamed, saved_as
from keras_fusednorm.packing.restores import GuardsRestores


@saved_as("GroupNormalization")
class FusedGroupNormalization(
    StockNamed, GuardsRestores, HasEngine, TakesResidual, keras.layers.GroupNormalization
):
    """Group normalization, a residual and an activation, in one kernel.

    The variables, the defaults and the numbers are those of `keras.layers.GroupNormalization`,
    and so are the checkpoints.

    Args:
        groups: A divisor of the channel count, or -1 for one group per channel.
        axis: The channel axis.
        epsilon: Added to the variance.
        center: Whether to add beta.
        scale: Whether to multiply by gamma.
        beta_initializer: As for the stock layer.
        gamma_initializer: Likewise.
        beta_regularizer: Likewise.
        gamma_regularizer: Likewise.
        beta_constraint: Likewise.
        gamma_constraint: Likewise.
        activation: Any Keras activation; the same ones are fused as in `FusedBatchNormalization`.
        swish_scale: With `activation="swish"`, that is `z * sigmoid(swish_scale * z)`.
        engine: "auto", "native", "xla", "reference", or on PyTorch "cudnn".
        broadcast_residual: Whether a size of 1 in the input or the residual may broadcast against
            the other, as in `Add`.
        **kwargs: Those of `keras.Layer`.

    Examples:
        >>> layer = FusedGroupNormalization(groups=2, activation="swish")
        >>> tuple(layer(keras.ops.ones((1, 8, 8, 4))).shape)
        (1, 8, 8, 4)
    """

    op_name = "group_norm"

    def __init__(
        self,
        groups: int = 32,
        axis: int = -1,
        epsilon: float = 1e-3,
        center: bool = True,
        scale: bool = True,
        beta_initializer: Any = "zeros",
        gamma_initializer: Any = "ones",
        beta_regularizer: Any = None,
        gamma_regularizer: Any = None,
        beta_constraint: Any = None,
        gamma_constraint: Any = None,
        *,
        activation: Any = None,
        swish_scale: float = 1.0,
        engine: str = "auto",
        broadcast_residual: bool = False,
        **kwargs: Any,
    ) -> None:
        self._go_by("GroupNormalization")
        super().__init__(
            groups=groups, axis=axis,
            epsilon=epsilon, center=center, scale=scale, beta_initializer=beta_initializer,
            gamma_initializer=gamma_initializer, beta_regularizer=beta_regularizer,
            gamma_regularizer=gamma_regularizer, beta_constraint=beta_constraint,
            gamma_constraint=gamma_constraint, **kwargs,
        )  # fmt: skip
        self.autocast = False
        self.activation = activations.get(activation)
        self.swish_scale = arguments.check_number("swish_scale", swish_scale)
        self.engine = engines.check_name(engine)
        self.broadcast_residual = bool(broadcast_residual)
        activations.split(self.activation, self.swish_scale)

    def build(self, input_shape: Any) -> None:
        axis = arguments.check_axis(self.axis, input_shape, lowest=1)
        arguments.check_groups(self.groups, input_shape[axis])
        super().build(input_shape)
        self._build_activation(input_shape)

    def compute_output_spec(
        self, inputs: Any, training: Any = None, residual: Any = None
    ) -> keras.KerasTensor:
        return self._output_spec(inputs, residual)

    def call(
        self, inputs: Tensor, training: bool | None = None, residual: Tensor | None = None
    ) -> Tensor:
        """Normalizes.

        Args:
            inputs: A tensor with the batch axis first.
            training: Changes no result.
            residual: A tensor of the inputs' shape, added before the activation.

        Returns:
            A tensor of the inputs' shape.
        """
        x, residual = self._addends(inputs, residual)
        fused, after = activations.split(self.activation, self.swish_scale)
        y = after(calls.group_norm(self, self.engine, x, training, residual, fused))
        return arguments.as_tensor(y, self.compute_dtype)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "swish_scale": self.swish_scale}
