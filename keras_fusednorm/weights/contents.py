"""What a file holds, in one form for every format. Values are read only when asked for."""

import collections
import dataclasses
import itertools
import re
from collections.abc import Callable, Iterable
from typing import Any, Literal, NamedTuple, TypeVar

import numpy as np

from keras_fusednorm.packing.layout import Layout
from keras_fusednorm.weights.wiring import Call

Shape = tuple[int, ...]
Names = tuple[str, ...]  # Of a layer and of those around it, outermost first.
# What a layer's place among its neighbours in a file stands for: their order in the model, the
# numbers in their names, the numbers that Keras gave them, the order in which they were made or in
# which they ran, or trainable layers before frozen ones.
Order = Literal["model", "numbers", "automatic", "creation", "run", "trainable"]
_Item = TypeVar("_Item")
_Key = TypeVar("_Key")
# Up to Keras 2 it was clip(x / 5 + 1 / 2, 0, 1). Keras 3 divides by 6.
OLD_HARD_SIGMOID, HARD_SIGMOID_RATIO = "hard_sigmoid of Keras 2", 6 / 5
_UPPER_CELL = re.compile(r"(^|/)(cells/(\w+_)?|cell-)[1-9]\d*$|multi_rnn_cell/cell_[1-9]")


@dataclasses.dataclass(frozen=True)
class Stored:
    """A weight in Keras 3's form, and the tensors of the file that it comes from."""

    keys: tuple[str, ...]
    shape: Shape
    read: Callable[[], np.ndarray]
    is_float: bool = True
    if_transposed: "Stored | None" = None  # What a transposed convolution takes in its place.
    part_of: tuple[Layout, str] | None = None  # If its one tensor is a buffer, where it lies there.
    is_alias: bool = False  # Whether the file has it under another name too.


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
    is_old: bool = False  # Whether it is from before Keras 3.
    kind: str = ""  # The name of its class, where the file shows it.
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)  # In Keras 3's words.
    call: Call | None = None  # Where it stands in the config's graph.
    position: int | None = None  # Among the config's layers.
    was_trainable: bool | None = None  # By the config.
    holder: str | None = None  # The scope around it, where `scope` is its own name.
    projection: str = ""  # Which part of PyTorch's attention it is.
    style: Any = None  # How that attention module spells its projections.
    is_parameter: bool = False  # Whether it is one parameter of a larger module.
    former_names: Names | None = None  # The file's own, where a function has renamed it.
    transposed: bool = False  # Whether PyTorch's module keeps its matrix as (in, out).
    guess: str = ""  # What had to be assumed to read it.
    problem: str = ""  # Why no layer can take it.
    is_alias: bool = False  # Whether it only repeats another's weights.
    module: str | None = None  # Its name in a PyTorch module that was given itself.

    def __post_init__(self) -> None:
        if (cell := self.cell()) and cell.kind == "GRU" and len(self.weights) == 3:
            self.settings["reset_after"] = len([*self.weights.values()][2].shape) == 2
        if self.recurrent and _UPPER_CELL.search(self.path):
            self.settings["reverses"] = False  # It reads its steps as the cell below gives them.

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
    by_path: dict[str, Stored] | None = None  # A state tree has each variable's path, and no order.


@dataclasses.dataclass
class Contents:
    format: str
    layers: list[SavedLayer]
    keys: list[str]  # Every tensor in the file.
    optimizers: list[SavedOptimizer] = dataclasses.field(default_factory=list)
    has_old_optimizer: bool = False  # From TensorFlow 1 or Keras 2, whose state does not carry.
    model_config: Any = None  # As JSON gave it.
    keras_version: tuple[int, ...] = ()  # Where the file shows it.
    is_tf_keras: bool = False  # TensorFlow's Keras had the version numbers of the other one.
    in_theano: bool = False
    notes: list[str] = dataclasses.field(default_factory=list)  # For the report.
    vocabularies: dict[str, bytes] = dataclasses.field(default_factory=dict)  # By a layer's path.

    @property
    def is_by_position(self) -> bool:
        """Whether each layer saved its own weights, under numbers."""
        return self.format in ("keras3-h5", "keras2-archive")

    @property
    def has_early_semantics(self) -> bool:
        """Whether it is from the Keras that ran on TensorFlow 1's own functions.

        There, a bidirectional layer repeated its last output at a masked step, where Keras 3 gives
        zeros, and bilinear upsampling had no half-pixel centres.
        """
        # TensorFlow's changed from 1.13 on, whose Keras was the first to call itself 2.2.4.
        return (0,) < self.keras_version < ((2, 2, 4) if self.is_tf_keras else (2, 4))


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


def shared_start(chains: Iterable[Names]) -> Names:
    columns = itertools.takewhile(lambda column: len(set(column)) == 1, zip(*chains))
    return tuple(column[0] for column in columns)


def joined(*names: str) -> str:
    """The one spelling of `a.b`, `a/b` and `a_b`."""
    return "_".join(part for name in names for part in split(name))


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


def version_of(text: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"[0-9]+", text)[:3]))
