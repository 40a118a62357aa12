"""A dense layer is a convolution of size 1, and chains as one does."""

import functools
import math
from typing import Any, NamedTuple

import keras
from keras import layers, ops

from keras_fusednorm import _keras_internals as internals
from keras_fusednorm.chains.known import Known, is_activation
from keras_fusednorm.chains.rule import Call, Declined, Rule, Value, require
from keras_fusednorm.chains.steps import Chain
from keras_fusednorm.chains.windowed import activated, window_step
from keras_fusednorm.ops.conv.op import Dense
from keras_fusednorm.ops.windows.settings import Window


class DenseRule(Rule):
    known = Known(
        (layers.Dense, layers.EinsumDense),
        settings={"activation": is_activation},
        # The layer's `kernel` has LoRA's adapters in it.
        options=(
            "units", "use_bias", "equation", "output_shape", "bias_axes", "lora_rank", "lora_alpha",
            "gptq_unpacked_column_size",
        ),
    )  # fmt: skip

    def why_stock(self, layer: keras.Layer) -> str | None:
        return super().why_stock(layer) or (
            "its equation is no matrix product" if _product_of(layer) is None else None
        )

    def apply(self, call: Call) -> Chain:
        layer, planner, x = call.operation, call.planner, call.x
        product, variable = _product_of(layer), internals.stored_variable(layer, "kernel")
        if product is None or variable is None:
            raise Declined("its `kernel` is no variable")
        sizes = tuple(variable.shape[axis] for axis in product.order)
        inner, outer = sizes[: product.summed], sizes[product.summed :]
        rows, matrix = x.shape[: -product.summed], (math.prod(inner), math.prod(outer))
        require(rows and x.shape[len(rows) :] == inner, "the size of its input is not known")
        require(
            product.rank in (None, len(x.shape)), "its input has another rank than its equation"
        )
        op = Dense(Window(), Window(), False, is_trainable=layer.trainable)
        step = window_step(call, op, (*rows, matrix[0]), matrix)

        weights = call.weights(kernel="kernel", bias="bias")
        if product.order != tuple(sorted(product.order)):
            transpose = functools.partial(ops.transpose, axes=product.order)
            kernel = weights["kernel"]
            weights["kernel"] = planner.function(transpose, [kernel], kernel.like(sizes))
        shapes = {"kernel": matrix, "bias": matrix[1:]}
        weights = {name: planner.reshape(slot, shapes[name]) for name, slot in weights.items()}
        same_rows = [-1 - axis for axis in range(len(rows))]
        if len(inner) > 1:
            x = Value(planner, Chain(planner.reshape(x.slot(), (*same_rows, matrix[0]))))
        chain = step.reading(call, x, weights)
        if len(outer) > 1:
            chain = Chain(planner.reshape(chain.finish(planner), (*same_rows, *outer)))
        return activated(call, chain)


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
