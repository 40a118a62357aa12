"""The fused drop-in for `keras.layers.BatchNormalization`."""

from collections.abc import Sequence
from typing import Any, Literal

import keras

from keras_fusednorm import _keras_internals as internals
from keras_fusednorm import engines
from keras_fusednorm.backend import Tensor
from keras_fusednorm.layers import calls
from keras_fusednorm.layers.common import HasEngine, TakesResidual
from keras_fusednorm.ops import activations, arguments
from keras_fusednorm.packing.naming import StockNamed, saved_as
from keras_fusednorm.packing.restores import GuardsRestores


@saved_as("BatchNormalization")
class FusedBatchNormalization(
    StockNamed, GuardsRestores, HasEngine, TakesResidual, keras.layers.BatchNormalization
):
    """Batch normalization, a residual and an activation, in one kernel.

    `layer(x, residual=r)` is `activation(batch_norm(x) + r)`. The variables, the defaults and the
    numbers are those of `keras.layers.BatchNormalization`, and so are the checkpoints.

    Args:
        axis: The channel axis.
        momentum: The weight of the old value in each moving statistic.
        epsilon: Added to the variance.
        center: Whether to add beta.
        scale: Whether to multiply by gamma.
        beta_initializer: As for the stock layer.
        gamma_initializer: Likewise.
        moving_mean_initializer: Likewise.
        moving_variance_initializer: Likewise.
        beta_regularizer: Likewise.
        gamma_regularizer: Likewise.
        beta_constraint: Likewise.
        gamma_constraint: Likewise.
        renorm: Whether to use batch renormalization, where Keras has it. That runs the stock code.
        renorm_clipping: As for the stock layer.
        renorm_momentum: Likewise.
        synchronized: Whether to measure over all the replicas of a `tf.distribute` strategy, or
            all the processes of `torch.distributed`. Under `jax.jit` a batch is always whole.
        activation: Any Keras activation. relu, relu6, leaky_relu, silu (swish), hard_silu, gelu
            and the `ReLU` and `LeakyReLU` layers are fused; any other is applied after the kernel.
        engine: "auto", "native", "xla", "cudnn" or "reference".
        lock_gamma_beta: A pair of numbers `(gamma, beta)`, or True for `(1, 0)`. They are then
            non-trainable weights; the moving statistics still update.
        broadcast_residual: Whether a size of 1 in the input or the residual may broadcast against
            the other, as in `Add`.
        **kwargs: Those of `keras.Layer`.

    Examples:
        >>> layer = FusedBatchNormalization(activation="relu", epsilon=0.0)
        >>> y = layer(keras.ops.array([[1.0], [3.0]]), training=True)
        >>> keras.ops.convert_to_numpy(y).tolist()
        [[0.0], [1.0]]
    """

    op_name = "batch_norm"

    def __init__(
        self,
        axis: int = -1,
        momentum: float = 0.99,
        epsilon: float = 1e-3,
        center: bool = True,
        scale: bool = True,
        beta_initializer: Any = "zeros",
        gamma_initializer: Any = "ones",
        moving_mean_initializer: Any = "zeros",
        moving_variance_initializer: Any = "ones",
        beta_regularizer: Any = None,
        gamma_regularizer: Any = None,
        beta_constraint: Any = None,
        gamma_constraint: Any = None,
        renorm: bool = False,
        renorm_clipping: dict[str, float] | None = None,
        renorm_momentum: float = 0.99,
        synchronized: bool = False,
        *,
        activation: Any = None,
        engine: str = "auto",
        lock_gamma_beta: bool | Sequence[float] = False,
        broadcast_residual: bool = False,
        **kwargs: Any,
    ) -> None:
        self._go_by("BatchNormalization")
        if renorm:  # Older releases of Keras do not know these.
            kwargs.update(
                renorm=True, renorm_clipping=renorm_clipping, renorm_momentum=renorm_momentum
            )
        if isinstance(axis, list | tuple) and len(axis) == 1:  # As Keras 2 wrote it.
            axis = axis[0]
        elif isinstance(axis, list | tuple):
            raise ValueError(f"`axis` must name one axis of the input. Received: axis={axis}.")
        super().__init__(
            axis=axis, momentum=momentum, moving_mean_initializer=moving_mean_initializer,
            moving_variance_initializer=moving_variance_initializer,
            epsilon=epsilon, center=center, scale=scale, beta_initializer=beta_initializer,
            gamma_initializer=gamma_initializer, beta_regularizer=beta_regularizer,
            gamma_regularizer=gamma_regularizer, beta_constraint=beta_constraint,
            gamma_constraint=gamma_constraint, **kwargs,
        )  # fmt: skip
        self.synchronized = synchronized  # The stock layer refuses it except on TensorFlow.
        self.autocast = False
        self.activation = activations.get(activation)
        self.engine = engines.check_name(engine)
        self.lock_gamma_beta = _check_lock(lock_gamma_beta)
        self.broadcast_residual = bool(broadcast_residual)
        arguments.check_number("epsilon", self.epsilon, lowest=0)
        if self.lock_gamma_beta and not (self.scale and self.center):
            raise ValueError("`lock_gamma_beta` needs both weights. Leave `scale` and `center` on.")
        if renorm and synchronized:  # That is for the stock code to refuse, or to do.
            keras.layers.BatchNormalization(synchronized=True, name=self.name)

    def build(self, input_shape: Any) -> None:
        arguments.check_axis(self.axis, input_shape)
        super().build(input_shape)
        self._build_activation(input_shape)

    def add_weight(self, *args: Any, **kwargs: Any) -> keras.Variable:
        locked = dict(zip(("gamma", "beta"), self.lock_gamma_beta or ()))
        if kwargs.get("name") in locked:
            constant = keras.initializers.Constant(locked[kwargs["name"]])
            kwargs.update(initializer=constant, trainable=False, regularizer=None, constraint=None)
        return super().add_weight(*args, **kwargs)

    def compute_output_spec(
        self, inputs: Any, training: Any = None, mask: Any = None, residual: Any = None
    ) -> keras.KerasTensor:
        return self._output_spec(inputs, residual)

    def call(
        self,
        inputs: Tensor,
        training: bool | None = None,
        mask: Tensor | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        """Normalizes.

        Args:
            inputs: A tensor of any rank.
            training: Whether to normalize by the batch's statistics, and update the moving ones.
            mask: Booleans that broadcast against the inputs without their last axis. Only the
                values where it is true enter the statistics.
            residual: A tensor of the inputs' shape, added before the activation.

        Returns:
            A tensor of the inputs' shape.
        """
        if mask is None and residual is not None:  # Keras fills it in only for a lone tensor.
            mask = internals.mask_of(inputs)
        x, residual = self._addends(inputs, residual)
        if getattr(self, "renorm", False):  # Rare enough to be left to the stock code.
            z = keras.layers.BatchNormalization.call(self, calls.widened(self, x), training, mask)
            return self.activation(
                z if residual is None else z + arguments.like("residual", residual, z)
            )
        fused, after = activations.split(self.activation)
        y = after(calls.batch_norm(self, self.engine, x, training, mask, residual, fused))
        return arguments.as_tensor(y, self.compute_dtype)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "lock_gamma_beta": self.lock_gamma_beta}


def _check_lock(lock: Any) -> tuple[float, float] | Literal[False]:
    if isinstance(lock, bool):
        return (1.0, 0.0) if lock else False
    if not isinstance(lock, Sequence) or len(lock) != 2:
        raise ValueError(
            f"`lock_gamma_beta` must be a bool or a pair (gamma, beta). Received: {lock!r}."
        )
    return arguments.check_number("gamma", lock[0]), arguments.check_number("beta", lock[1])
