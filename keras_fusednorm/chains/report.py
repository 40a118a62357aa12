"""What the rules have decided, written down while `explain` rehearses a model."""

import contextlib
import dataclasses
import threading
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from keras_fusednorm import engines

_this_thread = threading.local()


class Part(NamedTuple):
    """One step of a chain."""

    operation: Any  # The layer, or the op, that it stands for.
    word: str
    leads: bool = False  # Whether the kernel is this layer's, so that it gets a row.


@dataclasses.dataclass
class Report:
    """All by the `id` of a layer."""

    site: engines.Request  # Where the model would train. Each op fills in its own name and dtype.
    chains: dict[int, tuple[list[str], str]] = dataclasses.field(
        default_factory=dict
    )  # Words, engine.
    unrehearsed: set[int] = dataclasses.field(default_factory=set)  # Those that failed to run.
    declined: dict[int, str] = dataclasses.field(default_factory=dict)
    notes: dict[int, str] = dataclasses.field(default_factory=dict)


def current() -> Report | None:
    return getattr(_this_thread, "report", None)


@contextlib.contextmanager
def rehearsing(report: Report) -> Iterator[None]:
    outer, _this_thread.report = current(), report
    try:
        yield
    finally:
        _this_thread.report = outer


def ran(parts: Sequence[Part], engine: str, only: Part | None = None) -> None:
    """In Python code a chain grows link by link, so the longest one counts."""
    if report := current():
        words = [part.word for part in parts]
        for part in [only] if only else parts:
            if part.leads and len(words) >= len(report.chains.get(id(part.operation), ((),))[0]):
                report.chains[id(part.operation)] = words, engine


def measured_for(parts: Sequence[Part]) -> None:
    """The kernel that computed these has also measured for the batch norm after it."""
    if (report := current()) and parts:
        engine = report.chains[id(parts[-1].operation)][1]
        ran([*parts, Part(None, "batch norm's statistics")], engine, only=parts[-1])


def declined(layer: Any, why: str) -> None:
    if report := current():
        report.declined[id(layer)] = why


def note(parts: Sequence[Part], text: str) -> None:
    if report := current():
        report.notes |= {id(part.operation): text for part in parts}


def word_for(op: str) -> str:
    words = {
        "lstm": "LSTM",
        "gru": "GRU",
        "rnn": "RNN",
        "rms_norm": "RMS norm",
        "depthwise_conv": "depthwise",
    }
    return words.get(op, op.replace("_", " "))
