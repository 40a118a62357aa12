"""A dense layer is a convolution of size 1, and chains as one does."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import keras
from keras import layers, ops

from keras_fusednorm.backend import Tensor
from keras_fusednorm.chains.known import Known, is_activation
from keras_fusednorm.chains.pending import Pending, Shape
from keras_fusednorm.chains.report import Part
from keras_fusednorm.chains.rule import Call, Declined, Result, Rule
from keras_fusednorm.chains.windowed import Geometry, WindowedCall
from keras_fusednorm.engines.base import Engine
from keras_fusednorm.ops import arguments
from keras_fusednorm.ops.conv import op


class Dense(Rule):
    known = Known(
        (layers.Dense, layers.EinsumDense),
        settings={"activation": is_activation},
        # The layer's `kernel` has LoRA's adapters in it.
        options=(
            "units", "use_bias", "equation", "output_shape", "bias_axes", "lora_rank", "lora_alpha",
            "gptq_unpacked_column_size",
        ),
    )  # fmt: skip
    is_derived = False

    def op_of(self, layer: keras.Layer) -> str:
        return "dense"

    def why_stock(self, layer: keras.Layer) -> str | None:
        return super().why_stock(layer) or (
            "its equation is no matrix product" if _product_of(layer) is None else None
        )

    def is_too_small(self, layer: keras.Layer, shape: Shape) -> bool:
        if not isinstance(layer, layers.Dense) or len(shape) < 2:
            return False
        return op.why_dense_is_slower(shape[:-1], (shape[-1], layer.units)) is not None

    def apply(self, call: Call) -> Result:
        layer, engine = call.operation, call.engine("dense", derived=False)
        product = _product_of(layer)
        assert product is not None
        if engine is None:
            return Declined()
        if not call.is_in_own_dtype():
            return Declined("it computes in another dtype")
        if why := call.why_framework_wins(engine) or call.why_plain_product_stays():
            return Declined(why)
        kernel = arguments.as_tensor(layer.kernel, arguments.at_least_float32(call.x.dtype))
        sizes = tuple(kernel.shape[axis] for axis in product.order)
        inner, outer = sizes[: product.summed], sizes[product.summed :]
        rows, shape = call.x.shape[: -product.summed], (math.prod(inner), math.prod(outer))
        if not rows or 0 in (*rows, *shape) or call.x.shape[len(rows) :] != inner:
            return Declined("the size of its input is not known")
        if product.rank not in (None, len(call.x.shape)):
            return Declined("its input has another rank than its equation")
        if call.choices.engine != "native" and (why := op.why_dense_is_slower(rows, shape)):
            return Declined(why)

        if product.order != tuple(sorted(product.order)):
            kernel = ops.transpose(kernel, product.order)
        if len(sizes) == 2:
            whole = _product_call(call, engine, call.x.unfinished, kernel)
            return whole.reading(call.x).followed_by(call)
        x = call.x.tensor()
        leading = ops.shape(x)[: len(rows)]
        x = x if len(inner) == 1 else ops.reshape(x, (*leading, shape[0]))
        flat = _product_call(call, engine, Pending(x), ops.reshape(kernel, shape))
        if len(outer) == 1:
            return flat.followed_by(call)
        return call.activated(ops.reshape(flat.finish(), (*leading, *outer)))


@dataclasses.dataclass
class _ProductCall(WindowedCall):
    """The op takes the input as it is, at any rank."""

    @property
    def _images_shape(self) -> Shape:
        return self.before.shape

    def _output_shape(self) -> Shape:
        return *self.before.shape[:-1], self._kernel_shape[1]

    def _as_operand(self, x: Tensor) -> Tensor:
        return x

    def _as_result(self, y: Tensor) -> Tensor:
        return y


def _product_call(call: Call, engine: Engine, before: Pending, kernel: Tensor) -> _ProductCall:
    layer, ones = call.operation, (1,) * (len(before.shape) - 2)
    weights = {"kernel": kernel}
    if layer.bias is not None:
        bias = arguments.as_tensor(layer.bias, arguments.dtype_of(kernel))
        weights["bias"] = bias if len(bias.shape) == 1 else ops.reshape(bias, (-1,))
    return _ProductCall(
        Part(layer, "dense", leads=True),
        engine,
        functools.partial(op.Dense, is_trainable=layer.trainable),
        Geometry(ones, ones, ones, "valid", "channels_last"),
        weights,
        before,
        takes_padding=False,
        takes_residual=True,
    )


class _Product(NamedTuple):
    """The input's last axes are summed against the kernel's, whose others end the output."""

    summed: int
    order: tuple[int, ...]  # Of the kernel's axes, with the summed ones first.
    rank: int | None = None  # The input's, if the equation fixes it.


def _product_of(layer: Any) -> _Product | None:
    if isinstance(layer, layers.Dense):
        return _Product(1, (0, 1))
    return _parsed(layer.equation, layer.bias_axes)


@functools.lru_cache(maxsize=256)
def _parsed(equation: str, bias_axes: str | None) -> _Product | None:
    operands, _, output = equation.replace(" ", "").replace("...", ".").partition("->")
    x, _, kernel = operands.partition(",")
    summed = "".join(axis for axis in x if axis in kernel)
    rows = x.removesuffix(summed)
    made = output.removeprefix(rows)
    is_product = (
        bool(summed and made)
        and "." not in kernel
        and (x, output) == (rows + summed, rows + made)
        and len(set(x + made)) == len(x + made)
        and sorted(kernel) == sorted(summed + made)
        and (bias_axes is None or set(bias_axes) == set(made))
    )
    if not is_product:
        return None
    order = tuple(kernel.index(axis) for axis in summed + made)
    return _Product(len(summed), order, None if "." in x else len(x))
