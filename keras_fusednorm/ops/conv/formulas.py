"""The framework's own convolution, between the stages."""

from keras import ops

from keras_fusednorm.backend import Tensor, Tensors
from keras_fusednorm.backend.base import Names
from keras_fusednorm.engines.base import Style
from keras_fusednorm.ops.arguments import as_tensor
from keras_fusednorm.ops.conv.settings import ConvSettings
from keras_fusednorm.ops.windows.formulas import around


def forward(chain: ConvSettings, tensors: Tensors, wanted: Names, style: Style) -> Tensors:
    def convolve(x: Tensor, dtype: str) -> Tensor:
        kernel = as_tensor(tensors["kernel"], dtype)
        if len(kernel.shape) == 2:
            return ops.matmul(x, kernel)
        return (ops.conv_transpose if chain.transposed else ops.conv)(
            x,
            kernel,
            strides=tuple(window.stride for window in chain.windows.values()),
            padding="same" if chain.same else "valid",
            data_format="channels_last",
            dilation_rate=tuple(window.dilation for window in chain.windows.values()),
        )

    return around(chain, convolve, tensors, style)
