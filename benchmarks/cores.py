"""Simulates how the kernels would gain from more cores than this machine has.

    python -m benchmarks.cores [SUITE ...]

A step runs on one thread, cut up as it would be for each count of cores, and each task is timed.
The tasks of a loop are then dealt out to that many threads. What lies outside the loops counts as
serial. Memory bandwidth, shared caches and the framework's own work are not modelled.
"""

import collections
import ctypes
import heapq
import itertools
import os
import sys
from collections.abc import Callable
from typing import Any
from unittest import mock

os.environ["KERAS_BACKEND"] = "torch"  # There each kernel is one call from Python.

from benchmarks.suites import SUITES, in_keras
from keras_fusednorm.backend import backend, library
from keras_fusednorm.backend.torch import kernels

CORES = (8, 16, 64)
WAKING = 5e-6  # Seconds that a loop is charged for starting and ending its threads.
REPEATS = 3
Report = ctypes.CFUNCTYPE(None, ctypes.c_double, ctypes.POINTER(ctypes.c_double), ctypes.c_int64)


def dealt_out(tasks: list[float], threads: int) -> float:
    """Each task goes to the thread that is free first."""
    ends = [0.0] * threads
    for task in tasks:
        heapq.heapreplace(ends, ends[0] + task)
    return max(ends) + WAKING


def simulated(seconds: float, record: list[float]) -> float:
    """A call's time with each loop dealt out. csrc/core/thread_pool.h describes the record."""
    numbers = iter(record)
    for threads in numbers:
        tasks = list(itertools.islice(numbers, int(next(numbers))))
        seconds += dealt_out(tasks, int(threads)) - sum(tasks)
    return seconds


def simulated_calls(step: Callable[[], Any], cores: int) -> list[tuple[str, float]]:
    """The name and the seconds of each kernel that one step calls."""
    functions, calls = library.get().functions, []
    recorded = functions.fusednorm_run_recorded
    recorded.argtypes = [*functions.fusednorm_run.argtypes, Report]
    recorded.restype = functions.fusednorm_run.restype

    def run(signature: bytes, *arguments: Any) -> Any:
        @Report
        def report(seconds: float, record: Any, size: int) -> None:
            calls.append((signature.decode().partition(";")[0], simulated(seconds, record[:size])))

        return recorded(signature, *arguments, report)

    with (
        mock.patch.object(functions, "fusednorm_run", run),
        mock.patch.object(kernels, "threads", lambda: cores),
    ):
        step()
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
