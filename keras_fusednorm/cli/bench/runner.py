"""Runs contenders side by side: one process each, in alternating rounds."""

import contextlib
import importlib.util
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from keras_fusednorm.cli.bench.suites import REQUIRES, Case, Suite

ROUND_SECONDS = 0.25
# Without these, page faults make PyTorch look slow.
_PYTORCH_ENVIRONMENT = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "4000000000"}
# TensorFlow's default CPU allocator may keep no count. This one does, but it changes the times.
_COUNTING_ENVIRONMENT = {"TF_CPU_ALLOCATOR_USE_BFC": "true"}


def installed(contender: str) -> bool:
    return contender not in REQUIRES or importlib.util.find_spec(REQUIRES[contender]) is not None


class Worker:
    def __init__(self, contender: str, stack: contextlib.ExitStack, **variables: str) -> None:
        self.contender = contender
        environment = {
            **os.environ,
            **variables,
            **(_PYTORCH_ENVIRONMENT if contender == "pytorch" else {}),
            "KERAS_BACKEND": "tensorflow",
            "KERAS_FUSEDNORM_BENCH_THREADS": str(2),
        }
        self._log = stack.enter_context(tempfile.TemporaryFile("w+"))  # noqa: SIM115
        self._process: Any = subprocess.Popen(
            [sys.executable, str(Path(__file__).with_name("worker.py")), contender],
            stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self._log,
            env=environment, text=True,
        )  # fmt: skip
        stack.enter_context(self._process)
        stack.callback(self._process.kill)

    def send(self, command: str, arguments: Any = None) -> None:
        with contextlib.suppress(BrokenPipeError):  # `receive` tells why.
            print(json.dumps([command, arguments]), file=self._process.stdin, flush=True)

    def receive(self) -> Any:
        if line := self._process.stdout.readline():
            return json.loads(line)
        self._log.seek(0)
        raise ChildProcessError(f"The {self.contender} process failed:\n{self._log.read()[-2000:]}")

    def ask(self, command: str, arguments: Any = None) -> Any:
        self.send(command, arguments)
        return self.receive()


def measure(suite: Suite, contenders: list[str], rounds: int) -> Iterator[dict[str, Any]]:
    """For each case: every contender's median and spread over the rounds."""
    with contextlib.ExitStack() as stack:
        workers = [Worker(contender, stack) for contender in contenders]
        for case in suite.cases:
            results = _times(case, workers, rounds)
            if case.kind == "model":
                for contender, peak in zip(contenders, peak_bytes(case, contenders)):
                    results[contender]["peak_mb"] = peak / 2**20
            label = f"{case.kind} {case.label}" if suite.name_kinds else case.label
            yield {"case": label, "results": results}


def _prepare(case: Case, workers: list[Worker]) -> None:
    for worker in workers:
        worker.send("prepare", [case.kind, case.shape, case.options])
    for worker in workers:
        worker.receive()


def _times(case: Case, workers: list[Worker], rounds: int) -> dict[str, dict[str, float]]:
    _prepare(case, workers)
    times: dict[str, list[float]] = {worker.contender: [] for worker in workers}
    for _ in range(rounds):
        for worker in workers:
            times[worker.contender].append(1000 * worker.ask("time", ROUND_SECONDS))
    return {
        name: {"ms": statistics.median(ms), "min_ms": min(ms), "max_ms": max(ms)}
        for name, ms in times.items()
    }


def peak_bytes(case: Case, contenders: list[str]) -> list[int]:
    """Taken in new processes, which hold nothing from an earlier case."""
    with contextlib.ExitStack() as stack:
        workers = [Worker(contender, stack, **_COUNTING_ENVIRONMENT) for contender in contenders]
        _prepare(case, workers)
        return [worker.ask("memory") for worker in workers]
