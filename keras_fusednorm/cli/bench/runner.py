"""Runs contenders side by side: one process each, in alternating rounds."""

import contextlib
import dataclasses
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from typing import Any, NamedTuple

from keras_fusednorm.backend import backend
from keras_fusednorm.cli.bench.cases import OURS, Case, Peer, Suite

ROUND_SECONDS = 0.25
# Without these, page faults make JAX and PyTorch look slow.
_KEEP_PAGES = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "4000000000"}
_SHARE_A_GPU = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "TF_FORCE_GPU_ALLOW_GROWTH": "true"}
# TensorFlow's default CPU allocator may keep no count. This one does, but it changes the times.
_COUNT_MEMORY = {"TF_CPU_ALLOCATOR_USE_BFC": "true"}


class Contender(NamedTuple):
    name: str
    backend: str


def contenders(backends: list[str], peers: list[Peer]) -> list[Contender]:
    on_keras = [peer for peer in (Peer(OURS), *peers) if not peer.package]
    found = [Contender(p.name, name) for name in backends for p in on_keras if name in p.backends]
    return found + [Contender(peer.name, peer.backends[0]) for peer in peers if peer.package]


class Worker:
    def __init__(
        self, module: str, contender: Contender, stack: contextlib.ExitStack, **variables: str
    ) -> None:
        self.contender = contender
        environment = {
            **os.environ, **variables, **_SHARE_A_GPU,
            **({} if contender.backend == "tensorflow" else _KEEP_PAGES),
            "KERAS_BACKEND": contender.backend,
        }  # fmt: skip
        self._log = stack.enter_context(tempfile.TemporaryFile("w+"))  # noqa: SIM115
        arguments = [module, *contender, str(backend.threads())]
        self._process: Any = subprocess.Popen(
            [sys.executable, "-m", f"{__package__}.worker", *arguments],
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
        who = " on ".join(self.contender)
        raise ChildProcessError(f"The process for {who} failed:\n{self._log.read()[-2000:]}")

    def ask(self, command: str, arguments: Any = None) -> Any:
        self.send(command, arguments)
        return self.receive()


def measure(suite: Suite, entrants: list[Contender], rounds: int) -> Iterator[dict[str, Any]]:
    """For each case: every contender's median and spread over the rounds."""
    counted = [c for c in entrants if suite.memory and c.backend == "tensorflow"]
    with contextlib.ExitStack() as stack:
        workers = [Worker(suite.module, contender, stack) for contender in entrants]
        for case in suite.cases:
            results = _times(case, workers, rounds)
            for contender in counted:
                results[contender]["peak_mb"] = peak_bytes(suite, case, contender) / 2**20
            yield {"case": suite.label(case), "results": results}


def _times(case: Case, workers: list[Worker], rounds: int) -> dict[Contender, dict[str, float]]:
    for worker in workers:
        worker.send("prepare", dataclasses.asdict(case))
    for worker in workers:
        worker.receive()
    times: dict[Contender, list[float]] = {worker.contender: [] for worker in workers}
    for _ in range(rounds):
        for worker in workers:
            times[worker.contender].append(1000 * worker.ask("time", ROUND_SECONDS))
    return {
        contender: {"ms": statistics.median(ms), "min_ms": min(ms), "max_ms": max(ms)}
        for contender, ms in times.items()
    }


def peak_bytes(suite: Suite, case: Case, contender: Contender) -> int:
    """Taken in a new process, which holds nothing from an earlier case."""
    with contextlib.ExitStack() as stack:
        worker = Worker(suite.module, contender, stack, **_COUNT_MEMORY)
        worker.ask("prepare", dataclasses.asdict(case))
        return int(worker.ask("memory"))
