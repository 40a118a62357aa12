"""The fused drop-ins for `keras.layers.LayerNormalization` and `RMSNormalization`."""

from collections.abc import Sequence
from typing import Any

import keras

from keras_fusednorm import engines
from keras_fusednorm.backend import Tensor
from keras_fusednorm.layers import calls
from keras_fusednorm.layers.common import HasEngine
from keras_fusednorm.ops import arguments, row_norm
from keras_fusednorm.packing.naming import StockNamed, saved_as
from keras_fusednorm.packing.restores import GuardsRestores


class TakesPreAdd:
    """A norm that adds a residual first, and can return the sum."""

    took_pre_add = False  # For `unfuse`, which cannot see into Python code.
    compute_dtype: str

    def _output_spec(self, x: Any, pre_add: Any, return_sum: bool) -> Any:
        self._note(pre_add, return_sum)
        if pre_add is not None:
            row_norm.check_addend(x.shape, pre_add.shape)
        y = keras.KerasTensor(x.shape, self.compute_dtype)
        return (y, keras.KerasTensor(x.shape, x.dtype)) if return_sum else y

    def _note(self, pre_add: Any, return_sum: bool) -> None:
        if (pre_add is not None or return_sum) and not self.took_pre_add:
            vars(self)["took_pre_add"] = True


@saved_as("LayerNormalization")
class FusedLayerNormalization(
    StockNamed, GuardsRestores, HasEngine, TakesPreAdd, keras.layers.LayerNormalization
):
    """A residual and layer normalization, in one kernel.

    `layer(x, pre_add=r)` is `layer_norm(x + r)`. The variables, the defaults and the numbers are
    those of `keras.layers.LayerNormalization`, and so are the checkpoints.

    Args:
        axis: The axis, or the axes, that the statistics are taken over.
        epsilon: Added to the variance.
        center: Whether to add beta.
        scale: Whether to multiply by gamma.
        beta_initializer: As for the stock layer.
        gamma_initializer: Likewise.
        beta_regularizer: Likewise.
        gamma_regularizer: Likewise.
        beta_constraint: Likewise.
        gamma_constraint: Likewise.
        rms_scaling: As in Keras: x over its deviation, not centered, and with no beta. That is not
            `FusedRMSNormalization`.
        engine: "auto", "native", "xla", "reference", or on PyTorch "cudnn".
        **kwargs: Those of `keras.Layer`.

    Examples:
        >>> x = keras.ops.array([[1.0, 2.0]])
        >>> y, total = FusedLayerNormalization(epsilon=0.0)(x, pre_add=x, return_sum=True)
        >>> [keras.ops.convert_to_numpy(t).tolist() for t in (y, total)]
        [[[-1.0, 1.0]], [[2.0, 4.0]]]
    """

    op_name = "layer_norm"

    def __init__(
        self,
        axis: int | Sequence[int] = -1,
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
        rms_scaling: bool = False,
        engine: str = "auto",
        **kwargs: Any,
    ) -> None:
        self._go_by("LayerNormalization")
        super().__init__(
            axis=axis, rms_scaling=rms_scaling,
            epsilon=epsilon, center=center, scale=scale, beta_initializer=beta_initializer,
            gamma_initializer=gamma_initializer, beta_regularizer=beta_regularizer,
            gamma_regularizer=gamma_regularizer, beta_constraint=beta_constraint,
            gamma_constraint=gamma_constraint, **kwargs,
        )  # fmt: skip
        self.engine = engines.check_name(engine)
        arguments.check_number("epsilon", epsilon, lowest=0)

    def build(self, input_shape: Any) -> None:
        row_norm.check_axes(self.axis, input_shape)
        super().build(input_shape)

    def compute_output_spec(
        self, inputs: Any, pre_add: Any = None, return_sum: bool = False, training: Any = None
    ) -> Any:
        return self._output_spec(inputs, pre_add, return_sum)

    def compute_mask(self, inputs: Any, previous_mask: Any) -> Any:
        return [previous_mask, previous_mask] if self.took_pre_add else previous_mask

    def call(
        self,
        inputs: Tensor,
        pre_add: Tensor | None = None,
        return_sum: bool = False,
        training: bool | None = None,
    ) -> Any:
        """Normalizes.

        Args:
            inputs: A tensor of any rank.
            pre_add: A tensor to add to the input first.
            return_sum: Whether to return that sum too.
            training: Changes no result.

        Returns:
            The output, or with `return_sum=True`, `(output, inputs + pre_add)`.
        """
        self._note(pre_add, return_sum)
        return calls.layer_norm(self, self.engine, inputs, training, pre_add, return_sum)


@saved_as("RMSNormalization")
class FusedRMSNormalization(
    StockNamed, GuardsRestores, HasEngine, TakesPreAdd, keras.layers.RMSNormalization
):
    """A residual and RMS normalization, in one kernel.

    `layer(x, pre_add=r)` is `rms_norm(x + r)`. The variable, the defaults and the numbers are those
    of `keras.layers.RMSNormalization`, and so are the checkpoints. Over axes other than the last
    ones, the scale follows those axes here, where the stock layer lays it along the last.

    Args:
        axis: The axis, or the axes, that the mean square is taken over.
        epsilon: Added to the mean square.
        engine: "auto", "native", "xla", "reference", or on PyTorch "cudnn".
        **kwargs: Those of `keras.Layer`.

    Examples:
        >>> y = FusedRMSNormalization(epsilon=0.0)(keras.ops.array([[-2.0, 2.0]]))
        >>> keras.ops.convert_to_numpy(y).tolist()
        [[-1.0, 1.0]]
    """

    op_name = "rms_norm"

    def __init__(
        self,
        axis: int | Sequence[int] = -1,
        epsilon: float = 1e-6,
        *,
        engine: str = "auto",
        **kwargs: Any,
    ) -> None:
        self._go_by("RMSNormalization")
        super().__init__(axis=axis, epsilon=epsilon, **kwargs)
        self.autocast = False
        self.engine = engines.check_name(engine)
        if epsilon is not None:
            arguments.check_number("epsilon", epsilon, lowest=0)

    def build(self, input_shape: Any) -> None:
        self.axis: Any
        axes = row_norm.check_axes(self.axis, input_shape)
        if isinstance(self.axis, list | tuple) and min(self.axis) < 0 <= max(self.axis):
            self.axis = axes  # The stock layer would sort the negative ones first.
        super().build(input_shape)

    def compute_output_spec(
        self, x: Any, pre_add: Any = None, return_sum: bool = False, training: Any = None
    ) -> Any:
        return self._output_spec(x, pre_add, return_sum)

    def call(
        self,
        x: Tensor,
        pre_add: Tensor | None = None,
        return_sum: bool = False,
        training: bool | None = None,
    ) -> Any:
        """Normalizes.

        Args:
            x: A tensor of any rank.
            pre_add: A tensor to add to the input first.
            return_sum: Whether to return that sum too.
            training: Changes no result.

        Returns:
            The output, or with `return_sum=True`, `(output, x + pre_add)`.
        """
        self._note(pre_add, return_sum)
        return calls.rms_norm(self, self.engine, x, training, pre_add, return_sum)
