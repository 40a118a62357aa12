"""Local response normalization, which Keras 3 lacks."""

from typing import Any

import keras

from keras_fusednorm import engines, ops
from keras_fusednorm.backend import Tensor
from keras_fusednorm.layers import calls
from keras_fusednorm.layers.common import HasEngine
from keras_fusednorm.ops import arguments, lrn
from keras_fusednorm.packing.naming import PACKAGE
from keras_fusednorm.packing.restores import GuardsRestores


@keras.saving.register_keras_serializable(PACKAGE)
class LocalResponseNormalization(GuardsRestores, HasEngine, keras.Layer):
    """Computes `x / (k + alpha * window_sum(x^2))^beta`, with the window along `axis`.

    See Krizhevsky, Sutskever and Hinton, 2012, section 3.3.

    Args:
        size: Channel c's window runs from `c - (size - 1) // 2` to `c + size // 2`, as in ONNX.
        k: Added to the scaled sum. It must not be negative.
        alpha: Scales the sum. It must not be negative.
        beta: The exponent.
        average: False takes alpha as it is, as TensorFlow and DL4J do. True divides it by `size`,
            as cuDNN, ONNX and PyTorch do.
        axis: The channel axis.
        engine: "auto", "native", "xla" or "reference".
        **kwargs: Those of `keras.Layer`.

    Examples:
        >>> layer = LocalResponseNormalization(size=3, k=1.0, alpha=1.0, beta=0.5)
        >>> y = layer(keras.ops.array([[1.0, 2.0, 3.0, 4.0]]))
        >>> print(keras.ops.convert_to_numpy(y).round(3))
        [[0.408 0.516 0.548 0.784]]
    """

    op_name = "lrn"

    def __init__(
        self,
        size: int = 5,
        k: float = 2.0,
        alpha: float = 1e-4,
        beta: float = 0.75,
        average: bool = False,
        axis: int = -1,
        engine: str = "auto",
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        lrn.constants(size, k, alpha, beta, average, axis)
        self.size, self.k, self.alpha, self.beta = int(size), float(k), float(alpha), float(beta)
        self.average, self.axis = bool(average), axis
        self.engine = engines.check_name(engine)
        self.autocast = False
        self.supports_masking = True

    def build(self, input_shape: Any) -> None:
        arguments.check_axis(self.axis, input_shape)

    def compute_output_shape(self, input_shape: Any) -> Any:
        return input_shape

    def call(self, inputs: Tensor, training: bool | None = None) -> Tensor:
        x = calls.widened(self, inputs)
        y = ops.local_response_norm(x, **self._arguments(), training=training is True)
        return arguments.as_tensor(y, self.compute_dtype)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), **self._arguments()}

    def _arguments(self) -> dict[str, Any]:
        names = ("size", "k", "alpha", "beta", "average", "axis", "engine")
        return {name: getattr(self, name) for name in names}
