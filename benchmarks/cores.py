"""Simulates how the kernels would gain from more cores than this machine has.

    python benchmarks/cores.py [SUITE ...]

A step runs on one thread, cut up as it would be for each count of cores, and each task is timed.
The tasks of a loop are then dealt out to that many threads. What lies outside the loops counts as
serial. Memory bandwidth, shared caches and the framework's own work are not modelled.
"""

import collections
import ctypes
import heapq
import os
import sys
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

os.environ["KERAS_BACKEND"] = "torch"  # There each kernel is one call from Python.

from keras_fusednorm.backend import backend, library
from keras_fusednorm.backend.torch import kernels
from keras_fusednorm.cli.bench import in_keras
from keras_fusednorm.cli.bench.suites import SUITES

CORES = (8, 16, 64)
WAKING = 5e-6  # Seconds that a loop is charged for starting and ending its threads.
REPEATS = 3
Recorder = ctypes.CFUNCTYPE(None, ctypes.POINTER(ctypes.c_double), ctypes.c_int64, ctypes.c_int)


def dealt_out(tasks: list[float], threads: int) -> float:
    """Each task goes to the thread that is free first."""
    ends = [0.0] * threads
    for task in tasks:
        heapq.heapreplace(ends, ends[0] + task)
    return max(ends) + WAKING


def simulated_calls(step: Callable[[], Any], cores: int) -> list[tuple[str, float]]:
    """The name and the seconds of each kernel that one step calls."""
    functions, calls = library.get().functions, []
    run, saved = functions.fusednorm_run, 0.0

    @Recorder
    def on_loop(seconds: Any, count: int, threads: int) -> None:
        nonlocal saved
        start, tasks = time.perf_counter(), seconds[:count]
        saved += sum(tasks) - dealt_out(tasks, threads)
        saved += time.perf_counter() - start

    def timed(signature: bytes, *arguments: Any) -> Any:
        nonlocal saved
        saved, start = 0.0, time.perf_counter()
        result = run(signature, *arguments)
        calls.append((signature.decode().partition(";")[0], time.perf_counter() - start - saved))
        return result

    functions.fusednorm_use_recorder(on_loop)
    with (
        mock.patch.object(functions, "fusednorm_run", timed),
        mock.patch.object(kernels, "threads", lambda: cores),
    ):
        step()
    functions.fusednorm_use_recorder(None)
    return calls


def by_kernel(step: Callable[[], Any], cores: int) -> dict[str, float]:
    """Each call counts with its fastest repeat, since one interruption delays a whole loop."""
    totals: dict[str, float] = collections.defaultdict(float)
    for repeats in zip(*(simulated_calls(step, cores) for _ in range(REPEATS))):
        name, seconds = min(repeats)
        totals[name] += seconds
    return totals


def main(suites: list[str]) -> None:
    print(f"| Simulated | {' | '.join(f'{n} cores' for n in CORES)} | Most time on 16 |")
    print("| --- " * (len(CORES) + 2) + "|")
    for case in (case for name in suites for case in SUITES[name].cases):
        step = in_keras.step("fused", backend.name, case)
        step()
        times = {cores: by_kernel(step, cores) for cores in (1, *CORES)}
        gains = [sum(times[1].values()) / sum(times[cores].values()) for cores in CORES]
        slowest = max(times[16], key=times[16].__getitem__)
        own_gain = times[1][slowest] / times[16][slowest]
        cells = [*(f"{gain:.1f}x" for gain in gains), f"`{slowest}`, {own_gain:.1f}x"]
        print(f"| {case.label} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:] or ["everyday", "mobile", "encoders"])
