"""The framework's own depthwise convolution, between the stages."""

from keras import ops

from keras_fusednorm.backend import Tensor, Tensors
from keras_fusednorm.backend.base import Names
from keras_fusednorm.engines.base import Style
from keras_fusednorm.ops.arguments import as_tensor
from keras_fusednorm.ops.windows.formulas import around
from keras_fusednorm.ops.windows.settings import Windowed


def forward(chain: Windowed, tensors: Tensors, wanted: Names, style: Style) -> Tensors:
    def convolve(x: Tensor, dtype: str) -> Tensor:
        return _convolve(chain, x, as_tensor(tensors["kernel"], dtype))

    return around(chain, convolve, tensors, style)


def _convolve(chain: Windowed, x: Tensor, kernel: Tensor) -> Tensor:
    """TensorFlow's takes only equal strides, and none beside a dilation. Slicing does the rest."""
    strides = (chain.rows.stride, chain.columns.stride)
    if x.shape[1] == 1:  # In a sequence, any stride down gives the same one row.
        strides = (chain.columns.stride,) * 2
    dilations = (chain.rows.dilation, chain.columns.dilation)
    if strides[0] == strides[1] and (strides == (1, 1) or dilations == (1, 1)):
        padding = "same" if chain.same else "valid"
        return ops.depthwise_conv(x, kernel, strides, padding, "channels_last", dilations)
    if chain.same:
        zeros = []
        for size, taps, stride, dilation in zip(
            ops.shape(x)[1:3], kernel.shape, strides, dilations
        ):
            total = (taps - 1) * dilation - (size - 1) % stride
            total = max(total, 0) if isinstance(total, int) else ops.maximum(total, 0)
            zeros.append((total // 2, total - total // 2))
        x = ops.pad(x, [(0, 0), *zeros, (0, 0)])
    y = ops.depthwise_conv(x, kernel, 1, "valid", "channels_last", dilations)
    return y[:, :: strides[0], :: strides[1]]
