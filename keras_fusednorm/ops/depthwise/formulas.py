"""The chain, link by link. The framework has the convolution, and differentiates it."""

from keras import ops

from keras_fusednorm.backend import Tensor, Tensors
from keras_fusednorm.backend.base import Names
from keras_fusednorm.engines.base import Style
from keras_fusednorm.ops import activations
from keras_fusednorm.ops.arguments import as_tensor, dtype_of
from keras_fusednorm.ops.depthwise.settings import MOMENTS, DepthwiseSettings, Stage
from keras_fusednorm.ops.norm.formulas import View
from keras_fusednorm.ops.norm.op import Norm


def forward(chain: DepthwiseSettings, tensors: Tensors, wanted: Names, style: Style) -> Tensors:
    given, results = dtype_of(tensors["x"]), {}
    dtype = style.dtype(given)

    def through(stage: Stage, x: Tensor) -> Tensor:
        if stage.norm is None:
            return activations.apply(stage.activation, x, exact=True)
        inputs = {"x": x, **stage.own(tensors)}
        found = stage.norm.formulas.forward(stage.norm, inputs, ("y",), Style(style.wide))
        results.update(stage.named(found))
        return found["y"]

    x = through(chain.before, as_tensor(tensors["x"], dtype))
    windows = (chain.rows, chain.columns)
    if any(w.before or w.after for w in windows):
        x = ops.pad(x, [(0, 0), *((w.before, w.after) for w in windows), (0, 0)])
    x = _convolve(chain, x, as_tensor(tensors["kernel"], dtype))
    if "bias" in tensors:
        x = x + as_tensor(tensors["bias"], dtype)
    if given in ("float16", "bfloat16"):  # As a layer of its own would round it.
        x = as_tensor(as_tensor(x, given), dtype)
    if chain.measures:
        measured = View(Norm(3, 0, 0.0), x, Style(style.wide)).measure()
        results |= {
            name: as_tensor(value, Style().dtype(given)) for name, value in zip(MOMENTS, measured)
        }
    return results | {"y": as_tensor(through(chain.after, x), given)}


def _convolve(chain: DepthwiseSettings, x: Tensor, kernel: Tensor) -> Tensor:
    """TensorFlow's takes only equal strides, and none beside a dilation. Slicing does the rest."""
    strides = (chain.rows.stride, chain.columns.stride)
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
