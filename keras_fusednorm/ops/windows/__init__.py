"""What convolutions and pooling share: windows over images, and the stages on either side."""

import numbers
from collections.abc import Sequence
from typing import Any

from keras import ops

from keras_fusednorm.backend import Tensor
from keras_fusednorm.ops.windows.settings import Window

Padding = Sequence[Sequence[int]]


def windows(rank: int, strides: Any, dilations: Any, padding: Padding | None) -> list[Window]:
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


def as_images(x: Tensor, data_format: str) -> Tensor:
    x = ops.moveaxis(x, 1, -1) if data_format == "channels_first" else x
    return x if len(x.shape) == 4 else ops.expand_dims(x, 1)


def like_input(images: Tensor, rank: int, data_format: str) -> Tensor:
    y = images if rank == 4 else ops.squeeze(images, 1)
    return ops.moveaxis(y, -1, 1) if data_format == "channels_first" else y
