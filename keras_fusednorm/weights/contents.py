"""What a file holds, in one form for every format. Values are read only when asked for."""

import collections
import dataclasses
import re
from collections.abc import Callable, Iterable
from typing import Any, Literal, NamedTuple, TypeVar

import numpy as np

Shape = tuple[int, ...]
Names = tuple[str, ...]  # Of a layer and of those around it, outermost first.
# What a layer's place among its neighbours in a file stands for: their order in the model, the
# numbers in their names, the order in which they were made, or trainable layers before frozen ones.
Order = Literal["model", "numbers", "creation", "trainable"]
_Item = TypeVar("_Item")
_Key = TypeVar("_Key")
# Up to Keras 2 it was clip(x / 5 + 1 / 2, 0, 1). Keras 3 divides by 6.
OLD_HARD_SIGMOID, HARD_SIGMOID_RATIO = "hard_sigmoid of Keras 2", 6 / 5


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


@dataclasses.dataclass(eq=False)
class SavedLayer:
    """The weights of one layer, or of one cell of a recurrent layer."""

    path: str
    scope: str  # The model, variable scope or stack of cells that it is part of.
    weights: dict[str, Stored]  # By name; or by position, "0", "1", where the file has no names.
    names: Names = ()
    series: str = ""  # Layers of one series are listed in `order`. Nothing orders two series.
    recurrent: bool = False
    backward: bool = False
    conversion: str = ""  # What was done to its values, for the report.
    # Where only the model can tell: the cell that it is, if it is not a dense layer.
    as_cell: "SavedLayer | None" = None
    order: Order = "model"
    attributes: Names = ()  # The Python attributes that led to it.
    # In these, the arrangement of a kernel depends on the kind of layer that takes it.
    dialect: Literal["", "pytorch", "keras1"] = ""
    flipped: bool = False  # Theano convolves, where the others correlate.
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)  # From the model's config.
    problem: str = ""  # Why no layer can take it.

    def __post_init__(self) -> None:
        if (cell := self.cell()) and cell.kind == "GRU" and len(self.weights) == 3:
            self.settings["reset_after"] = len([*self.weights.values()][2].shape) == 2

    @property
    def name(self) -> str:
        return self.names[-1] if self.names else ""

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
        shapes = {role: weight.shape for role, weight in self.weights.items()}
        return describe(shapes, self.backward) + f" ({self.problem})" * bool(self.problem)


@dataclasses.dataclass
class SavedOptimizer:
    """A Keras 3 optimizer's state."""

    variables: list[Stored]
    name: str = ""  # HDF5 files record it.
    slots: tuple[str, ...] = ()  # Object checkpoints record its attributes,
    trained: list[Stored] | None = None  # the variables that it trained,
    scope: str = ""  # and its own variables' name scope, which by default names its class.


@dataclasses.dataclass
class Contents:
    format: str
    layers: list[SavedLayer]
    keys: list[str]  # Every tensor in the file.
    optimizers: list[SavedOptimizer] = dataclasses.field(default_factory=list)
    has_old_optimizer: bool = False  # From TensorFlow 1 or Keras 2, whose state does not carry.
    model_config: Any = None  # As JSON gave it.
    keras_version: int = 0  # The major one, where an HDF5 file shows it.
    notes: list[str] = dataclasses.field(default_factory=list)  # What had to be assumed.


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


def split(name: str) -> Names:
    return tuple(filter(None, re.split(r"[./]", name)))


def grouped(items: Iterable[_Item], key: Callable[[_Item], _Key]) -> dict[_Key, list[_Item]]:
    groups = collections.defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return dict(groups)


def listed(items: Iterable[str], shown: int = 8) -> str:
    items = list(items)
    return ", ".join(items[:shown]) + f" and {len(items) - shown} more" * (len(items) > shown)


def parent(path: str) -> str:
    return path.rpartition("/")[0]


def leaf(path: str) -> str:
    return path.rpartition("/")[2]
