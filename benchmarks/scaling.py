"""Shows how time and memory grow with the input, and with the number of distinct shapes.

python benchmarks/scaling.py
"""

import os
import resource
import timeit
from collections.abc import Callable
from typing import Any

import tensorflow as tf

import keras_fusednorm as kf

KERNELS: dict[str, Callable[..., Any]] = {
    "batch norm": lambda x, **options: kf.ops.batch_norm(x, activation="relu", **options).y,
    "group norm": lambda x, **options: kf.ops.group_norm(x, activation="swish", **options).y,
    "layer norm": kf.ops.layer_norm,
    "LRN": kf.ops.local_response_norm,
}


def step(kernel: Callable[..., Any], x: tf.Tensor, **options: Any) -> tf.Tensor:
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = kernel(x, **options)
    return tape.gradient(y, x, x)


def causal_attention(x: tf.Tensor) -> tf.Tensor:
    return kf.ops.attention(x, x, x, is_causal=True)


def cost(kernel: Callable[..., Any], shape: tuple[int, ...]) -> tuple[float, int]:
    """Seconds, and the peak of TensorFlow's allocator."""
    x = tf.random.normal(shape)
    tf.config.experimental.reset_memory_stats("CPU:0")
    seconds = min(timeit.repeat(lambda: step(kernel, x), number=1, repeat=7))
    return seconds, tf.config.experimental.get_memory_info("CPU:0")["peak"]


def growth(engine: str, rows: range) -> float:
    """The MiB by which the process's peak grows over these shapes."""
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    for count in rows:
        step(KERNELS["batch norm"], tf.ones((count, 8)), engine=engine)
    return (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024


def main() -> None:
    os.environ["TF_CPU_ALLOCATOR_USE_BFC"] = "true"  # The default allocator may keep no count.
    for engine in ("native", "xla"):
        first, then = growth(engine, range(2, 102)), growth(engine, range(102, 1102))
        print(f"{engine}: 100 shapes take {first:.0f} MiB, and the next 1,000 take {then:.0f} MiB")
    cases = {
        name: (kernel, (32, 64, 64, 128), (320, 64, 64, 128)) for name, kernel in KERNELS.items()
    }
    cases["attention"] = causal_attention, (1, 1024, 4, 32), (1, 10240, 4, 32)
    for name, (kernel, *shapes) in cases.items():
        small, large = (cost(kernel, shape) for shape in shapes)
        time, memory = (after / before for before, after in zip(small, large))
        print(f"{name}: 10x the input takes {time:.1f}x the time and {memory:.1f}x the memory")


if __name__ == "__main__":
    main()
