"""One contender, in a process of its own. It answers each line of JSON with another.

It runs on one framework only, so that none carries another's threads or allocator.
"""

import gc
import importlib
import json
import statistics
import sys
import time
from typing import Any

from keras_fusednorm.cli.bench.cases import Case
from keras_fusednorm.cli.bench.gradients import Step


def median_seconds(step: Step, duration: float) -> float:
    times: list[float] = []
    # The first call finds the caches full of another contender's data. A long call hides that.
    while not times or (times[0] < 4 * duration and (len(times) < 3 or sum(times[1:]) < duration)):
        start = time.perf_counter()
        result = step()
        times.append(time.perf_counter() - start)
        del result
    return statistics.median(times[1:] or times)


def peak_bytes(step: Step) -> int:
    """The most that TensorFlow's allocator holds during one step, the weights included."""
    import tensorflow as tf

    device = "GPU:0" if tf.config.list_logical_devices("GPU") else "CPU:0"
    tf.config.experimental.reset_memory_stats(device)
    step()
    return int(tf.config.experimental.get_memory_info(device)["peak"])


def serve(module: str, contender: str, backend: str, threads: str) -> None:
    replies, sys.stdout = sys.stdout, sys.stderr
    if backend == "torch":
        importlib.import_module("torch").set_num_threads(int(threads))
    prepare = importlib.import_module(module).step
    step: Any = None
    for line in sys.stdin:
        command, arguments = json.loads(line)
        reply: Any = None
        if command == "prepare":
            step = None
            gc.collect()
            step = prepare(contender, backend, int(threads), Case(**arguments))
            step()
            median_seconds(step, 0.1)
        else:
            reply = peak_bytes(step) if command == "memory" else median_seconds(step, arguments)
        print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    serve(*sys.argv[1:])
