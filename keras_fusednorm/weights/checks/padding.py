"""How much a convolution or a pooling layer pads, in Keras and elsewhere."""

from typing import Any, NamedTuple

from keras_fusednorm.weights.wiring import NO_EFFECT, Call, Sizes

Sides = tuple[int, int]  # Before and after.


class Axis(NamedTuple):
    size: int | None
    span: int  # Of the window, with its dilation.
    stride: int


def axes_of(call: Call, input_shape: Sizes) -> list[Axis]:
    """Empty for a layer that slides no window."""
    window = call.get("kernel_size") or call.get("pool_size")
    if not window or not isinstance(call.get("padding"), str):
        return []
    digit = next((int(char) for char in call.kind if char in "123"), 1)
    rank = len(window) if isinstance(window, list | tuple) else digit
    is_first = call.get("data_format") == "channels_first"
    sizes = input_shape[-rank:] if is_first else input_shape[-rank - 1 : -1]
    settings = (window, call.get("dilation_rate") or 1, call.get("strides") or window)
    return [
        Axis(size, (width - 1) * dilation + 1, stride)
        for size, width, dilation, stride in zip(
            sizes or [None] * rank, *(for_each_axis(value, rank) for value in settings)
        )
    ]


def for_each_axis(value: Any, rank: int) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value] * rank


def same_in_keras(axis: Axis) -> Sides | None:
    """None if it depends on a size that is not known."""
    if axis.span == 1:
        return 0, 0
    if axis.size is None and axis.stride > 1:
        return None
    total = max(axis.span - ((axis.size or 0) % axis.stride or axis.stride), 0)
    return total // 2, total - total // 2


def same_in_theano(axis: Axis, pools: bool) -> Sides:
    """Keras padded in front whatever the stride was, and cut off the outputs that were too many."""
    if not pools:
        return axis.span // 2, axis.span - 1 - axis.span // 2
    before = axis.span - 2 if axis.span > 2 and axis.span % 2 else axis.span - 1
    return before, axis.span - 1 - before


def of(call: Call, input_shape: Sizes, in_theano: bool = False) -> list[Sides | str]:
    """For each axis, with what a layer of zero padding before it adds."""
    mode, found = call.get("padding"), list[Sides | str]()
    axes = axes_of(call, input_shape)
    for axis, (before, after) in zip(axes, _added_before(call, len(axes))):
        sides: Sides | None = (0, 0)
        if mode == "causal":
            sides = axis.span - 1, 0
        elif mode == "same" and in_theano:
            sides = same_in_theano(axis, "Pool" in call.kind)
        elif mode == "same":
            sides = same_in_keras(axis)
        if sides is None or mode == "full" or (mode != "valid" and "Transpose" in call.kind):
            found.append(mode)
        else:
            found.append((sides[0] + before, sides[1] + after))
    return found


def unpadded_shape(call: Call) -> Sizes:
    """Of a live call's input, before a layer of zero padding."""
    return (_padding_layer(call) or call).input_shape


def _padding_layer(call: Call) -> Call | None:
    while len(call.sources) == 1:
        call = call.sources[0]
        if call.kind not in NO_EFFECT:
            return call if call.kind.startswith("ZeroPadding") else None
    return None


def _added_before(call: Call, rank: int) -> list[Sides]:
    if (layer := _padding_layer(call)) is None:
        return [(0, 0)] * rank
    amounts = [layer.get("padding")] if rank == 1 else for_each_axis(layer.get("padding"), rank)
    return [tuple(for_each_axis(amount, 2)) for amount in amounts]
