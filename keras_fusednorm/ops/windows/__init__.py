"""What convolutions and pooling share: windows over images, and the stages on either side."""

from collections.abc import Sequence

from keras import ops

from keras_fusednorm.backend import Tensor

Padding = Sequence[Sequence[int]]


def as_images(x: Tensor, data_format: str) -> Tensor:
    x = ops.moveaxis(x, 1, -1) if data_format == "channels_first" else x
    return x if len(x.shape) == 4 else ops.expand_dims(x, 1)


def like_input(images: Tensor, rank: int, data_format: str) -> Tensor:
    y = images if rank == 4 else ops.squeeze(images, 1)
    return ops.moveaxis(y, -1, 1) if data_format == "channels_first" else y
