"""What a suite is, and who may run in one. The package's own are in benchmarks/suites."""

import dataclasses
from typing import Any

Shape = tuple[int, ...]

BACKENDS = ("tensorflow", "jax", "torch")
OURS = "fused"


@dataclasses.dataclass(frozen=True)
class Peer:
    name: str
    backends: tuple[str, ...] = BACKENDS
    package: str | None = None  # That of a peer which is no Keras 3. Such a peer runs only once.
    is_rival: bool = True  # False for another way to use this package, or for a limit.


STOCK = Peer("stock")


@dataclasses.dataclass(frozen=True)
class Case:
    kind: str  # A kind of layer, or "model".
    shape: Shape
    options: dict[str, Any] = dataclasses.field(default_factory=dict)
    title: str = ""

    @property
    def label(self) -> str:
        words = [key if value is True else str(value) for key, value in self.options.items()]
        return " ".join([*([self.title] if self.title else words), "x".join(map(str, self.shape))])


@dataclasses.dataclass(frozen=True)
class Suite:
    title: str
    peers: tuple[Peer, ...]
    cases: list[Case]
    backends: tuple[str, ...] = BACKENDS
    memory: bool = False  # Whether to count TensorFlow's peak memory too.
    package: str = "keras"  # Its cases cannot run without this one.
    module: str = "benchmarks.suites.steps"  # Its `step` makes the function that is timed.

    def label(self, case: Case) -> str:
        mixed = len({other.kind for other in self.cases}) > 1
        return f"{case.kind} {case.label}" if mixed else case.label
