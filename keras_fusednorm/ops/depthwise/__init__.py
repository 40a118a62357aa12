"""Depthwise convolution on tensors."""

import numbers
from collections.abc import Sequence
from typing import Any

import keras

from keras_fusednorm import engines
from keras_fusednorm.backend import Tensor, Tensors, backend
from keras_fusednorm.ops import arguments
from keras_fusednorm.ops.depthwise.op import Depthwise
from keras_fusednorm.ops.windows import Padding, as_images, like_input
from keras_fusednorm.ops.windows.settings import Window


@backend.untraced
def depthwise_conv(
    x: Any,
    kernel: Any,
    bias: Any = None,
    *,
    strides: int | Sequence[int] = 1,
    padding: str | Padding = "valid",
    dilation_rate: int | Sequence[int] = 1,
    data_format: str | None = None,
    training: bool = True,
    engine: str = "auto",
) -> Tensor:
    """Convolves each channel with filters of its own, in one or two dimensions.

    Args:
        x: A floating-point tensor of rank 3 or 4.
        kernel: Of shape (*kernel size, channels, depth multiplier), as in Keras.
        bias: One value per output channel, or None.
        strides: One for all spatial axes, or one for each.
        padding: "valid", "same", or the zeros to put (before, after) each spatial axis.
        dilation_rate: One for all spatial axes, or one for each.
        data_format: "channels_last" or "channels_first". None takes Keras's setting.
        training: Changes no result. False traces plain ops into a graph that may be exported.
        engine: "auto", or the name of an engine.

    Returns:
        The output, in x's dtype and format.
    """
    x = arguments.floats("x", x)
    data_format = keras.config.image_data_format() if data_format is None else data_format
    if len(x.shape) not in (3, 4) or data_format not in ("channels_last", "channels_first"):
        raise ValueError(
            "`x` must have rank 3 or 4, and `data_format` be 'channels_last' or 'channels_first'. "
            f"Received: shape {tuple(x.shape)}, data_format={data_format!r}."
        )
    if isinstance(padding, str) and padding not in ("valid", "same"):
        raise ValueError(f"`padding` must be 'valid', 'same' or pairs. Received: {padding!r}.")
    images = as_images(x, data_format)
    zeros = None if isinstance(padding, str) else padding
    down, across = _windows(len(x.shape) - 2, strides, dilation_rate, zeros)
    chain = Depthwise(down, across, padding == "same")
    inputs = _operands(chain, images, kernel, bias, len(x.shape))
    return like_input(engines.run(engine, chain, inputs, training)["y"], len(x.shape), data_format)


def _windows(rank: int, strides: Any, dilations: Any, padding: Padding | None) -> list[Window]:
    """Those of the rows and the columns. A sequence is an image of one row."""

    def each(name: str, value: Any, count: int, lowest: int) -> list[int]:
        values = list(value) if isinstance(value, list | tuple) else [value] * count
        if len(values) != count or not all(
            isinstance(v, numbers.Integral) and int(v) >= lowest for v in values
        ):
            raise ValueError(
                f"`{name}` must be {count} integers of at least {lowest}. Received: {value!r}."
            )
        return [int(v) for v in values]

    padding = [(0, 0)] * rank if padding is None else padding
    if len(padding) != rank:
        raise ValueError(
            f"`padding` must have a pair for each of {rank} axes. Received: {padding!r}."
        )
    steps = zip(
        each("strides", strides, rank, 1), each("dilation_rate", dilations, rank, 1), padding
    )
    found = [
        Window(stride, dilation, *each("padding", pair, 2, 0)) for stride, dilation, pair in steps
    ]
    return found if rank == 2 else [Window(), *found]


def _operands(chain: Depthwise, images: Tensor, kernel: Any, bias: Any, rank: int) -> Tensors:
    dtype, channels = arguments.at_least_float32(arguments.dtype_of(images)), images.shape[3]
    kernel = arguments.as_tensor(kernel, dtype)
    expected = (*[None] * (rank - 2), channels, None)
    arguments.check_shape("kernel", kernel.shape, expected, "(*size, channels, multiplier)")
    inputs = {"x": images, "kernel": kernel if rank == 4 else kernel[None]}
    shape = chain.output_shape(images.shape, inputs["kernel"].shape)
    if 0 in tuple(kernel.shape) or (
        not chain.same and any(n is not None and n < 1 for n in shape[1:3])
    ):
        raise ValueError(
            "The kernel must not be empty, or larger than the padded input. Received: input of "
            f"{tuple(images.shape[1:3])}, kernel {tuple(kernel.shape)}. Try padding='same'."
        )
    if bias is not None:
        inputs["bias"] = arguments.as_tensor(bias, dtype)
        arguments.check_shape("bias", inputs["bias"].shape, shape[3:], "one per output channel")
    return inputs
