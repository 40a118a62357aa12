"""The gates in Keras's own ops, which the framework differentiates."""

from keras_fusednorm.backend import Tensors
from keras_fusednorm.backend.base import Names
from keras_fusednorm.engines.base import Op, Style
from keras_fusednorm.ops.recurrent.formulas import lstm_cell


def forward(op: Op, tensors: Tensors, wanted: Names, style: Style) -> Tensors:
    return dict(zip(("y", "next_c"), lstm_cell(tensors["x"] + tensors["recurrent"], tensors["c"])))
