"""Leaves it to TensorFlow whether a graph runs a kernel or its formulas.

A `tf.function` keeps its trace, and may later be compiled by XLA or placed on a GPU. So the graph
calls the formulas, and offers the kernel as another implementation of that function. Grappler,
which XLA does not run, swaps it in on a CPU.
"""

import functools
import uuid
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from keras_fusednorm.backend.base import Pass, Tensors


def run(work: Pass, inputs: Tensors, setting: Any) -> Tensors:
    specs = tuple((name, tf.TensorSpec(t.shape, t.dtype)) for name, t in inputs.items())
    formulas, kernel = _traced(work, specs, setting)
    kernel.add_to_graph()
    return dict(formulas(inputs))


@functools.lru_cache(maxsize=256)
def _traced(
    work: Pass, specs: tuple[tuple[str, tf.TensorSpec], ...], setting: Any
) -> tuple[Any, Any]:
    interface = f"fusednorm_{uuid.uuid4().hex}"

    def trace(function: Callable[[Tensors], Tensors], device: str) -> Any:
        attributes = {"api_implements": interface, "api_preferred_device": device}
        # A function's dictionaries come to it sorted, and a kernel's tensors go by name anyway.
        wrapped = tf.function(function, autograph=False, experimental_attributes=attributes)
        return wrapped.get_concrete_function(dict(specs))

    kernel = trace(work.by_kernel, "CPU")

    def like_kernel(inputs: Tensors) -> Tensors:
        found, results = work.by_formulas(inputs), {}
        for name, like in kernel.structured_outputs.items():
            # What only the kernel saves, only the kernel reads.
            unused = tf.fill(
                [size or 0 for size in like.shape], tf.constant(float("nan"), like.dtype)
            )
            result = found.get(name)
            if result is None:
                result = tf.compat.v1.placeholder_with_default(unused, like.shape)
            results[name] = tf.cast(result, like.dtype)
            results[name].set_shape(like.shape)
        return results

    return trace(like_kernel, "GPU"), kernel
