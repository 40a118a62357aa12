"""What a file holds, in one form for every format. Values are read only when asked for."""

import dataclasses
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

Shape = tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Stored:
    """A weight in Keras 3's form, and the tensors of the file that it comes from."""

    keys: tuple[str, ...]
    shape: Shape
    read: Callable[[], np.ndarray]


def derive(shape: Shape, convert: Callable[..., Any], *sources: Stored) -> Stored:
    keys = tuple(key for source in sources for key in source.keys)
    return Stored(keys, shape, lambda: np.asarray(convert(*(source.read() for source in sources))))


class Cell(NamedTuple):
    kind: str  # The name of the Keras layer.
    inputs: int
    units: int


@dataclasses.dataclass
class SavedLayer:
    """The weights of one layer, or of one cell of a recurrent layer."""

    path: str
    scope: str  # The model, variable scope or stack of cells that it is part of.
    weights: dict[str, Stored]  # By name; or by position, "0", "1", where the file has no names.
    name: str = ""
    # Layers of one series are listed in their model's order. Nothing orders two series.
    series: str = ""
    recurrent: bool = False
    backward: bool = False
    conversion: str = ""  # What was done to its values, for the report.
    # Where only the model can tell: the cell that it is, if it is not a dense layer.
    as_cell: "SavedLayer | None" = None

    @property
    def opaque(self) -> bool:
        return list(self.weights) == ["opaque_kernel"]

    def cell(self) -> Cell | None:
        """Its sizes, if it is a cell of one of the three standard kinds."""
        shapes = [weight.shape for weight in self.weights.values()]
        if not self.recurrent or [len(shape) for shape in shapes[:2]] != [2, 2]:
            return None
        units, width = shapes[1]
        kind = {4 * units: "LSTM", 3 * units: "GRU", units: "SimpleRNN"}.get(width)
        return Cell(kind, shapes[0][0], units) if kind else None

    def describe(self) -> str:
        return describe(
            {role: weight.shape for role, weight in self.weights.items()}, self.backward
        )


@dataclasses.dataclass
class SavedOptimizer:
    """A Keras 3 optimizer's state."""

    variables: list[Stored]
    name: str = ""  # HDF5 files record it.
    slots: tuple[str, ...] = ()  # Object checkpoints record its attributes,
    trained: list[Stored] | None = None  # and the variables that it trained.


@dataclasses.dataclass
class Contents:
    format: str
    layers: list[SavedLayer]
    keys: list[str]  # Every tensor in the file.
    optimizers: list[SavedOptimizer] = dataclasses.field(default_factory=list)
    has_old_optimizer: bool = False  # From TensorFlow 1 or Keras 2, whose state does not carry.
    model_config: str | None = None


def describe(shapes: dict[str, Shape], backward: bool = False) -> str:
    parts = [str(shape) if role.isdigit() else f"{role} {shape}" for role, shape in shapes.items()]
    return ("backward " if backward else "") + ", ".join(parts)


def natural_order(text: str) -> list[list[Any]]:
    """A sort key that puts "conv" before "conv_2", and that before "conv_10"."""
    return [
        [int(run) if i % 2 else run for i, run in enumerate(re.split(r"([0-9]+)", part))]
        for part in text.split("/")
    ]


def without_numbers(text: str) -> str:
    return re.sub(r"_?[0-9]+", "", text)


def parent(path: str) -> str:
    return path.rpartition("/")[0]


def leaf(path: str) -> str:
    return path.rpartition("/")[2]
