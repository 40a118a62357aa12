"""Every rewrite of a random graph, with masks, sharing and nesting, computes the same."""

import warnings

import keras
import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from keras import layers, ops

import keras_fusednorm as kf
from tests.frameworks import BACKEND
from tests.helpers import assert_close, normal, scramble
from tests.models import step_of

TOKENS = np.array([[4, 2, 0, 0], [1, 3, 2, 0], [2, 2, 1, 4], [3, 0, 0, 0]])
LAYERS = {
    "dense": lambda: layers.Dense(4),
    "depthwise": lambda: layers.DepthwiseConv1D(3, padding="same"),
    "batch": lambda: layers.BatchNormalization(momentum=0.5, epsilon=0.1),
    "frozen": lambda: layers.BatchNormalization(trainable=False),
    "group": lambda: layers.GroupNormalization(2, epsilon=0.1),
    "layer": lambda: layers.LayerNormalization(epsilon=0.1),
    "rms": lambda: layers.RMSNormalization(epsilon=0.1),
    "swish": lambda: layers.Activation("swish"),
    "leaky": layers.LeakyReLU,
    "op": lambda: ops.silu,
}
KINDS = [*LAYERS, "batch", "batch", "swish", "add", "add", "plus", "again", "nest", "inference"]
RECIPES = st.lists(
    st.tuples(st.sampled_from(KINDS), st.integers(0, 4), st.integers(0, 6)), min_size=6, max_size=16
)


def grow(x, recipe, made):
    values = [x]
    for index, (kind, first, second) in enumerate(recipe):
        a, b = (values[-1 - min(back, len(values) - 1)] for back in (first // 4, second))
        if kind in ("add", "plus"):
            pair = [a, b][:: 1 if first % 2 else -1]
            values.append(layers.Add()(pair) if kind == "add" else pair[0] + pair[1])
        elif kind == "nest":
            inner = keras.Input(a.shape[1:])
            flat = [step for step in recipe[index + 1 :][: 2 + second] if step[0] != "nest"]
            made.append(keras.Model(inner, grow(layers.Dense(4)(inner), flat, made)))
            values.append(made[-1](a))
        elif kind == "inference":
            values.append(layers.BatchNormalization()(a, training=False))
        else:
            made.append(
                made[second % len(made)]
                if kind == "again" and made
                else LAYERS.get(kind, LAYERS["batch"])()
            )
            values.append(made[-1](a))
    return values[-1]


@pytest.mark.filterwarnings("ignore:Layer .* was passed an input with a mask")
@settings(max_examples=8 if BACKEND == "jax" else 20, phases=[Phase.generate])
@given(RECIPES, st.booleans())
def test_every_rewrite(tmp_path_factory, recipe, masked):
    inputs = keras.Input((4,), dtype="int32") if masked else keras.Input((4, 4))
    y = grow(
        layers.Embedding(5, 4, mask_zero=True)(inputs) if masked else layers.Dense(4)(inputs),
        recipe,
        [],
    )
    model = scramble(keras.Model(inputs, [y, layers.GlobalAveragePooling1D()(y)]))
    x = ops.convert_to_tensor(TOKENS) if masked else normal((4, 4, 4))
    expected = {training: step_of(model, x, training) for training in (True, False)}

    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*(`fuse` left|could not be made stock)")
        fused = kf.fuse(model)
        copies = [fused, kf.unfuse(fused)]
    assert_close(kf.fold(fused)(x), model(x), 1e-4)
    for copy in (*copies, kf.accelerate(model)):
        assert [id(w) for w in copy.weights] == [id(w) for w in model.weights]
        for training, results in expected.items():
            assert_close(step_of(copy, x, training), results, 2e-4)

    if {"nest", "again"} <= {kind for kind, *_ in recipe}:
        return  # Keras cannot reload a layer that a model shares with one nested in it.
    path = tmp_path_factory.mktemp("graph") / "m.keras"
    fused.save(path)
    assert_close(keras.saving.load_model(path)(x), model(x), 1e-4)
