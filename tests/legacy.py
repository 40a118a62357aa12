"""The checkpoints in data/legacy, and models to load them into."""

import json

import keras
import numpy as np
import pytest
from keras import layers

import keras_fusednorm as kf
from tests.helpers import DATA, wide

FOLDER = DATA / "legacy"
NAMES = sorted(path.parent.name for path in FOLDER.glob("*/case.json"))
_RNN = {"lstm": "LSTM", "gru": "GRU", "rnn_tanh": "SimpleRNN", "rnn_relu": "SimpleRNN"}


class Case:
    def __init__(self, name):
        self.facts = json.loads((FOLDER / name / "case.json").read_text())
        self.path, self.io = FOLDER / name / self.facts["path"], np.load(FOLDER / name / "io.npz")
        self.forget_bias = 0.0 if name.startswith("tf18_object_lstm") else None  # It names no cell.
        if self.path.suffix != ".h5":
            pytest.importorskip("tensorflow")

    def model(self, kind="stock", named=True, **changes):
        spec = {**self.facts["architecture"], **changes}
        if spec["family"] == "convnet":
            norm = getattr(kf, f"{kind.title()}BatchNormalization", layers.BatchNormalization)
            stack = [
                (
                    norm
                    if entry["class"] == "BatchNormalization"
                    else getattr(layers, entry["class"])
                )(name=entry["name"] if named else None, **entry["config"])
                for entry in spec["layers"]
            ]
            return keras.Sequential([keras.Input(spec["input_shape"]), *stack])
        name, units, both = _RNN[spec["mode"]], spec["units"], spec["bidirectional"]
        options = {"return_sequences": True} | (
            {"activation": "relu"} if spec["mode"] == "rnn_relu" else {}
        )
        if kind == "packed":
            stack = [getattr(kf, f"Packed{name}")(units, spec["num_layers"], both, **options)]
        else:
            stack = [getattr(layers, name)(units, **options) for _ in range(spec["num_layers"])]
            stack = [layers.Bidirectional(layer) for layer in stack] if both else stack
        return keras.Sequential([keras.Input((None, spec["input_size"])), *stack])

    def check(self, model):
        np.testing.assert_allclose(wide(model(self.io["x"])), self.io["y"], atol=1e-5)
