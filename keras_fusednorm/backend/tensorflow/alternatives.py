"""Leaves it to TensorFlow whether a graph runs a kernel or its formulas.

A `tf.function` keeps its trace, and may later be compiled by XLA or placed on a GPU. So the graph
holds both, as the branches of a `Case` on the device. XLA and a GPU take the formulas. On a CPU,
Grappler puts the kernel in the place of the `Case`, where it can write over a dead input.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from keras_fusednorm.backend.base import Pass, Tensors


def run(work: Pass, inputs: Tensors, setting: Any) -> Tensors:
    specs = tuple((name, tf.TensorSpec(t.shape, t.dtype)) for name, t in inputs.items())
    return _case(_branch_index(), _traced(work, specs, setting), inputs)


def run_for_effect(by_kernel: Callable[[], None], by_stock: Callable[[], None]) -> None:
    """For two functions that change variables, and give nothing."""
    tf.switch_case(_branch_index(), [by_kernel, by_stock])


def _case(index: tf.Tensor, branches: Sequence[Any], inputs: Tensors) -> Any:
    """Grappler does not resolve a `StatelessCase`, which is what `tf.switch_case` would make."""
    for branch in branches:
        branch.add_to_graph()
    outputs = branches[0].structured_outputs
    results = tf.raw_ops.Case(
        branch_index=index,
        input=tf.nest.flatten(inputs),
        Tout=[output.dtype for output in tf.nest.flatten(outputs)],
        branches=list(branches),
        output_shapes=[output.shape for output in tf.nest.flatten(outputs)],
    )
    return tf.nest.pack_sequence_as(outputs, results)


def _branch_index() -> tf.Tensor:
    """0 on a CPU, and else 1."""
    index = tf.raw_ops.DeviceIndex(device_names=["CPU"])
    # Grappler makes a constant of the index if a `Case` reads it directly. It crashes if two do.
    _case(index, [_idle()] * 2, {})
    # `tf.vectorized_map` takes an index for each sample, and on those it fails to convert a `Case`
    # with several outputs. It knows that a shape is the same for all samples.
    return tf.shape(tf.range(index))[0]


@functools.cache
def _idle() -> Any:
    return tf.function(lambda: tf.constant(0), autograph=False).get_concrete_function()


@functools.lru_cache(maxsize=256)
def _traced(
    work: Pass, specs: tuple[tuple[str, tf.TensorSpec], ...], setting: Any
) -> tuple[Any, Any]:
    """The kernel and the formulas, as functions of one signature."""

    def trace(function: Callable[[Tensors], Tensors]) -> Any:
        # A function's dictionaries come to it sorted, and a kernel's tensors go by name anyway.
        return tf.function(function, autograph=False).get_concrete_function(dict(specs))

    kernel = trace(work.by_kernel)

    def like_kernel(inputs: Tensors) -> Tensors:
        found, results = work.by_formulas(inputs), {}
        for name, like in kernel.structured_outputs.items():
            result = found.get(name)
            if result is None:
                result = _never_read(like)
            results[name] = tf.cast(result, like.dtype)
            results[name].set_shape(like.shape)
        return results

    return kernel, trace(like_kernel)


def _never_read(like: tf.Tensor) -> tf.Tensor:
    """What only the kernel saves, only the kernel reads."""
    unused = tf.fill([size or 0 for size in like.shape], tf.constant(float("nan"), like.dtype))
    return tf.compat.v1.placeholder_with_default(unused, like.shape)
