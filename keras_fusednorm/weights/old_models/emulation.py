"""What an old layer computed where Keras 3's computes something else, out of stock parts."""

import math
from collections.abc import Callable
from typing import Any

import keras
from keras import layers, ops

from keras_fusednorm import _keras_internals as internals
from keras_fusednorm.weights.checks import padding
from keras_fusednorm.weights.contents import HARD_SIGMOID_RATIO, Contents
from keras_fusednorm.weights.doubts import Doubt, Kind
from keras_fusednorm.weights.old_models.layers import Maker, name
from keras_fusednorm.weights.old_spellings import COSINE, Config, modern, refusal
from keras_fusednorm.weights.wiring import Call

Step = Callable[..., Any]  # A layer, or a function of tensors.
_LOWEST = -3e38  # Below any value that a window of max pooling can hold.
_MERGES = {
    "concat": layers.Concatenate,
    "sum": layers.Add,
    "mul": layers.Multiply,
    "ave": layers.Average,
}


class Emulator:
    def __init__(self, contents: Contents, maker: Maker) -> None:
        self.doubts: list[Doubt] = []
        self._contents, self._maker = contents, maker

    def steps(self, kind: str, config: Config) -> list[Step]:
        """One layer, or the several steps that stand for it."""
        if kind == "Lambda" or self._maker.custom(kind):
            return [self._maker.own(kind, config)]
        kind, config = modern(kind, config, self._contents.keras_version)
        config = {**config, "name": name(config.get("name"))}
        if kind == COSINE:
            return [_cosine(config["axes"])]
        if padding.axes_of(Call(kind, config=config), ()):
            return self._windowed(kind, config)
        if kind == "UpSampling2D" and config.get("interpolation") == "bilinear":
            return self._bilinear(config)
        if kind == "GaussianNoise":
            return self._noise(config)
        if kind == "Embedding" and 0 < (rate := config.pop("dropout", 0)) < 1:
            dropout = layers.Dropout(rate, (None, None, 1), name=f"{config['name']}_dropout")
            return [self._maker.stock(kind, config), dropout]
        if kind == "LeakyReLU" and (slope := config.get("negative_slope", 0)) < 0:
            return [
                lambda x: with_mask(ops.relu(x) + slope * ops.minimum(x, 0), internals.mask_of(x))
            ]
        if (
            kind.endswith(("Dropout", "Dropout1D", "Dropout2D", "Dropout3D"))
            and not 0 < config["rate"] < 1
        ):
            config["rate"] = 0.0  # It did nothing at such a rate.
        layer = self._maker.stock(kind, config)
        if kind == "Activation" and layer.activation is keras.activations.hard_sigmoid:
            return [_scaling(HARD_SIGMOID_RATIO, layer, "slope"), layer]
        return [layer]

    def doubt(self, kind: Kind, config: Config, text: str) -> None:
        self.doubts.append(Doubt(kind, config["name"], text))

    def _windowed(self, kind: str, config: Config) -> list[Step]:
        axes, mode = padding.axes_of(Call(kind, config=config), ()), config["padding"]
        is_theanos = self._contents.in_theano and mode == "same"
        if "Transpose" in kind:
            is_plain = mode != "full" and not is_theanos and not config.get("output_shape")
            return (
                [self._maker.stock(kind, config)]
                if is_plain
                else self._transposed(kind, config, axes)
            )
        if mode == "full":
            sides = [(axis.span - 1, axis.span - 1) for axis in axes]
        else:
            sides = [padding.same_in_theano(axis, "Pool" in kind) for axis in axes]
            if not is_theanos or sides == [padding.same_in_keras(axis) for axis in axes]:
                return [self._maker.stock(kind, config)]
        if "LSTM" in kind:
            self.doubt(
                "padding", config, "Theano padded its convolutions in a way that Keras 3 cannot."
            )
            return [self._maker.stock(kind, config)]
        layer = self._maker.stock(kind, config | {"padding": "valid"})
        if "Pool" in kind:
            return [_padded_pooling(layer, sides)]
        return [_beside(layer, "ZeroPadding", sides), layer]

    def _transposed(self, kind: str, config: Config, axes: list[padding.Axis]) -> list[Step]:
        """It computes every output that the kernel reaches, and crops them to the old ones."""
        mode, wanted = config["padding"], config.pop("output_shape", None)
        is_first = config.get("data_format") == "channels_first"
        sizes = (wanted[-2:] if is_first else wanted[-3:-1]) if wanted else [None] * len(axes)
        extras, crops = padding.for_each_axis(config.get("output_padding"), len(axes)), []
        for (_, span, stride), size, extra in zip(axes, sizes, extras):
            if self._contents.in_theano and mode == "same" and span % 2 == 0:
                raise refusal(kind, config, "has an even kernel, which Theano cropped wrongly")
            front = {"valid": 0, "same": span // 2, "full": span - 1}[mode]
            if size is not None:  # Keras 1 states the size, from which the input's follows.
                steps = (
                    math.ceil(size / stride)
                    if mode == "same"
                    else (size + 2 * front - span) // stride + 1
                )
                reach = (steps - 1) * stride + span
                if mode == "same" and not self._contents.in_theano:
                    front = max(reach - size, 0) // 2
                back = reach + stride - 1 - front - size
            elif extra is not None:
                back = stride - 1 + front - extra
            else:
                back = span - 1 - front if mode == "same" else stride - 1 + front
            crops.append((front, back))
        strides = [axis.stride for axis in axes]
        extra = [stride - 1 for stride in strides] if max(strides) > 1 else None
        layer = self._maker.stock(kind, config | {"padding": "valid", "output_padding": extra})
        return [layer, _beside(layer, "Cropping", crops)]

    def _bilinear(self, config: Config) -> list[Step]:
        kind, contents = "UpSampling2D", self._contents
        if contents.in_theano:
            self.doubt("setting", config, "Theano's bilinear upsampling is not Keras 3's.")
        elif contents.is_tf_keras and contents.keras_version == (2, 2, 4):
            text = "this version had two kinds of bilinear upsampling, and the later is assumed."
            self.doubt("setting", config, text)
        elif contents.has_early_semantics:
            return [_interpolation(self._maker.stock(kind, config | {"interpolation": "nearest"}))]
        return [self._maker.stock(kind, config)]

    def _noise(self, config: Config) -> list[Step]:
        """Keras 3 takes no deviation above 1. Scaling by a power of two changes no digit."""
        width = abs(config["stddev"])
        factor = 2.0 ** math.ceil(math.log2(max(width, 1)))
        layer = self._maker.stock("GaussianNoise", config | {"stddev": width / factor})
        if factor == 1:
            return [layer]
        return [_scaling(1 / factor, layer, "down"), layer, _scaling(factor, layer, "up")]


def with_mask(x: Any, mask: Any) -> Any:
    if mask is not None:
        internals.set_mask(x, mask)
    return x


def repeat_masked_steps(forward: Any, backward: Any, mask: Any, merge_mode: str | None) -> Any:
    """Each direction gives its last output again at a masked step, or zeros if it has had none."""
    valid = ops.cast(mask, "int32")
    count, steps = ops.cumsum(valid, axis=1), ops.cumsum(ops.ones_like(valid), axis=1)
    # This lists the valid steps in order, and then the masked ones, whose outputs are zeros.
    order = ops.argsort(steps + (1 - valid) * 2**24, axis=1)

    def at_rank(sequence: Any, rank: Any) -> Any:
        places = ops.take_along_axis(order, rank, axis=1)
        return ops.take_along_axis(sequence, ops.expand_dims(places, -1), axis=1)

    has_begun = ops.expand_dims(ops.cast(count > 0, forward.dtype), -1)
    halves = [
        at_rank(forward, ops.maximum(count - 1, 0)) * has_begun,
        at_rank(backward, count - valid),
    ]
    if merge_mode is None:
        return [with_mask(half, mask) for half in halves]
    return with_mask(_MERGES[merge_mode]()(halves), mask)


def _scaling(factor: float, layer: keras.Layer, suffix: str) -> keras.Layer:
    return layers.Rescaling(factor, name=f"{layer.name}_{suffix}", dtype=layer.dtype_policy)


def _beside(layer: keras.Layer, kind: str, sides: list[padding.Sides]) -> keras.Layer:
    """A layer that pads or crops for a convolution."""
    options = {"name": f"{layer.name}_{kind.lower()}", "dtype": layer.dtype_policy}
    if len(sides) > 1 or layer.data_format == "channels_first":
        options["data_format"] = layer.data_format
    return getattr(layers, f"{kind}{len(sides)}D")(
        sides[0] if len(sides) == 1 else tuple(sides), **options
    )


def _padded_pooling(pool: keras.Layer, sides: list[padding.Sides]) -> Step:
    """The padding counts neither in a maximum nor in an average."""
    widths = (
        [(0, 0), (0, 0), *sides]
        if pool.data_format == "channels_first"
        else [(0, 0), *sides, (0, 0)]
    )
    if "Max" in type(pool).__name__:
        return lambda x: pool(ops.pad(x, widths, constant_values=_LOWEST))
    return lambda x: pool(ops.pad(x, widths)) / pool(ops.pad(ops.ones_like(x), widths))


def _interpolation(nearest: keras.Layer) -> Step:
    """Output `i` lay at `i / size` of the input. That is a moving average of repeated pixels."""
    first = 2 if nearest.data_format == "channels_first" else 1
    average = layers.AveragePooling2D(
        nearest.size, 1, data_format=nearest.data_format, name=f"{nearest.name}_average"
    )

    def step(x: Any) -> Any:
        x = nearest(x)
        for axis, size in enumerate(nearest.size, first):
            if size > 1:
                x = ops.concatenate([x, x[(slice(None),) * axis + (slice(1 - size, None),)]], axis)
        return average(x)

    return step


def _cosine(axes: Any) -> Step:
    def step(pair: list[Any]) -> Any:
        a, b = pair
        both, aa, bb = (layers.Dot(axes)(list(two)) for two in ((a, b), (a, a), (b, b)))
        return ops.expand_dims(both / ops.maximum(ops.sqrt(aa * bb), 1e-7), 1)

    return step
