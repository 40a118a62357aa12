"""The TensorFlow functions that Keras 2 turned into layers, as `keras.ops`."""

import functools
import inspect
import math
import operator
import re
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_fusednorm.weights.old_spellings import Config, refusal

KINDS = ("TFOpLambda", "SlicingOpLambda", "TensorFlowOpLayer")

_UNARY = {
    f"{module}.{name}": getattr(ops, name)
    for module, names in {
        "math": "abs ceil cos erf exp floor log log1p logical_not negative reciprocal round rsqrt "
        "sigmoid sign sin softplus sqrt square tanh",
        "nn": "elu relu relu6 selu silu softsign",
    }.items()
    for name in names.split()
} | {"stop_gradient": ops.stop_gradient, "identity": lambda x: x}
_BINARY = {
    name: getattr(ops, name)
    for name in "add subtract multiply divide maximum minimum equal not_equal greater "  # noqa: SIM905
    "greater_equal less less_equal logical_and logical_or divide_no_nan".split()
} | {
    "truediv": ops.divide,
    "pow": ops.power,
    "floordiv": ops.floor_divide,
    "floormod": ops.mod,
    "squared_difference": lambda x, y: ops.square(ops.subtract(x, y)),
}
_ON_SIZES = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "floordiv": operator.floordiv,
}


def _matmul(a: Any, b: Any, transpose_a: bool = False, transpose_b: bool = False) -> Any:
    flip = functools.partial(ops.swapaxes, axis1=-1, axis2=-2)
    return ops.matmul(flip(a) if transpose_a else a, flip(b) if transpose_b else _constant(b, a))


def _reshape(tensor: Any, shape: Any) -> Any:
    if None in shape and -1 in shape and tensor.shape.count(None) == 1:  # The batch stays.
        rest = math.prod(filter(None, tensor.shape)) // -math.prod(filter(None, shape))
        shape = [rest if size == -1 else size for size in shape]
    return ops.reshape(tensor, [-1 if size is None else size for size in shape])


def _split(value: Any, num_or_size_splits: Any, axis: int = 0) -> Any:
    sizes = num_or_size_splits
    if not isinstance(sizes, int):
        sizes = [value.shape[axis] - sum(sizes) - 1 if size < 0 else size for size in sizes]
        sizes = np.cumsum(sizes[:-1]).tolist()
    return ops.split(value, sizes, axis)


def _getitem(tensor: Any, slice_spec: Any) -> Any:
    def index(spec: Any) -> Any:
        return slice(spec["start"], spec["stop"], spec["step"]) if isinstance(spec, dict) else spec

    many = isinstance(slice_spec, list | tuple)
    return tensor[tuple(map(index, slice_spec)) if many else index(slice_spec)]


def _stack(values: Any, axis: int = 0) -> Any:
    return (
        ops.stack(values, axis)
        if any(map(keras.backend.is_keras_tensor, values))
        else tuple(values)
    )


def _pad(tensor: Any, paddings: Any, mode: str = "constant", constant_values: float = 0) -> Any:
    return ops.pad(tensor, paddings, mode.lower(), constant_values or None)


def _l2_normalize(x: Any, axis: Any = None, epsilon: float = 1e-12) -> Any:
    return x * ops.rsqrt(ops.maximum(ops.sum(ops.square(x), axis, keepdims=True), epsilon))


def _mean(x: Any, axis: Any, keepdims: bool) -> Any:
    """Of integers, TensorFlow's is an integer, rounded toward zero. Keras's is a float."""
    if "int" not in x.dtype:
        return ops.mean(x, axis=axis, keepdims=keepdims)
    total, count = (ops.sum(each, axis, keepdims) for each in (x, ops.ones_like(x)))
    return ops.cast(ops.sign(total) * ops.floor_divide(ops.abs(total), count), x.dtype)


def _reduction(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x, axis=None, keepdims=False: function(x, axis=axis, keepdims=keepdims)


def _binary(name: str) -> Callable[..., Any]:
    def apply(x: Any, y: Any) -> Any:
        if name in _ON_SIZES and not any(map(keras.backend.is_keras_tensor, (x, y))):
            return _ON_SIZES[name](x, y)
        return _BINARY[name](_constant(x, y), _constant(y, x))

    return apply


def _constant(value: Any, beside: Any) -> Any:
    if value is None:
        raise TypeError("it computes with a size that is known only at run time")
    return np.asarray(value, beside.dtype) if isinstance(value, list | tuple) else value


# By TensorFlow's whole name for each, since `image.transpose` is not `transpose`.
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: lambda x, f=function: f(x) for name, function in _UNARY.items()},
    **{f"math.{name}": _binary(name) for name in _BINARY},
    **{
        f"math.reduce_{n}": _reduction(getattr(ops, n))
        for n in ("sum", "max", "min", "prod", "std")
    },
    "math.reduce_mean": _reduction(_mean),
    "math.reduce_variance": _reduction(ops.var),
    "math.add_n": lambda inputs: functools.reduce(ops.add, inputs),
    "image.transpose": lambda image: ops.swapaxes(image, -3, -2),
    "linalg.matrix_transpose": lambda a: ops.swapaxes(a, -2, -1),
    "cast": lambda x, dtype: ops.cast(x, dtype),
    "clip_by_value": lambda t, clip_value_min, clip_value_max: ops.clip(
        t, clip_value_min, clip_value_max
    ),
    "concat": lambda values, axis: ops.concatenate(values, axis),
    "convert_to_tensor": lambda value, dtype=None: ops.cast(value, dtype) if dtype else value,
    "expand_dims": lambda x, axis: ops.expand_dims(x, axis),
    "nn.gelu": lambda x, approximate=False: ops.gelu(x, approximate),
    "__operators__.getitem": _getitem,
    "math.l2_normalize": _l2_normalize,
    "nn.leaky_relu": lambda x, alpha=0.2: ops.leaky_relu(x, alpha),
    "nn.log_softmax": lambda x, axis=None: ops.log_softmax(x, -1 if axis is None else axis),
    "linalg.matmul": _matmul,
    "pad": _pad,
    "reshape": _reshape,
    "shape": lambda x, out_type="int32": tuple(x.shape),
    "nn.softmax": lambda x, axis=None: ops.softmax(x, -1 if axis is None else axis),
    "split": _split,
    "squeeze": lambda x, axis=None: ops.squeeze(x, axis),
    "stack": _stack,
    "tile": lambda x, multiples: ops.tile(x, multiples),
    "transpose": lambda a, perm=None: ops.transpose(a, perm),
    "where": lambda condition, x, y: ops.where(condition, x, y),
}
# Other names of the same functions. Those in capitals are from the graphs of TensorFlow 2.3.
_ALIASES = {
    "__operators__.add": "math.add", "__operators__.eq": "math.equal",
    "__operators__.ne": "math.not_equal", "nn.swish": "nn.silu", "math.softsign": "nn.softsign",
    "math.log_softmax": "nn.log_softmax", "compat.v1.floor_div": "math.floordiv",
    "AddV2": "math.add", "Sub": "math.subtract", "Mul": "math.multiply", "RealDiv": "math.divide",
    "Neg": "math.negative", "Mean": "math.reduce_mean", "FloorDiv": "math.floordiv",
    "FloorMod": "math.floormod", "SquaredDifference": "math.squared_difference",
    **{
        symbol.rpartition(".")[2].title().replace("_", "").replace("1P", "1p"): symbol
        for symbol in (
            *_UNARY, "math.add", "math.maximum", "math.minimum", "math.pow", "math.greater",
            "math.less", "math.equal", "nn.softmax", "pad", "reshape", "tile", "transpose",
        )
    },
    # TensorFlow 1's `where` is left out, since it picks whole rows.
    **{f"compat.v1.{symbol}": symbol for symbol in _FUNCTIONS if symbol != "where"},
}  # fmt: skip


def make(kind: str, config: Config) -> Callable[..., Any]:
    node = config.get("node_def")
    symbol = node["op"] if node else config["function"]
    function = _FUNCTIONS.get(_ALIASES.get(symbol, symbol))
    # Of a graph's node, the attributes that do more than name a type.
    if function is None or (node and any(not re.match("T|_", key) for key in node.get("attr", {}))):
        cure = f"Pass a function as `custom_objects={{{config['name']!r}: ...}}`"
        raise refusal(kind, config, f"calls {symbol}, which is not translated. {cure}")

    def call(first: Any, **options: Any) -> Any:
        arguments = [first]
        if node:
            arguments = list(first) if isinstance(first, list) else arguments
            for place, value in sorted(config.get("constants", {}).items()):
                arguments.insert(int(place), value)
        known = inspect.signature(function).parameters
        options = {
            k: v for k, v in options.items() if k != "name" and (k in known or v is not False)
        }
        try:
            return function(*arguments, **options)
        except (TypeError, ValueError) as error:
            raise refusal(
                kind,
                config,
                f"calls {symbol} in a way that Keras 3 cannot: {str(error).rstrip('.')}",
            ) from error

    return call
