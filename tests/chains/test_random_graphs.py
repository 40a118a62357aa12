"""Random models compute the same under every rewrite. Each commit draws new ones."""

import warnings

import keras
import numpy as np
import pytest
from hypothesis import Phase, given, seed, settings
from hypothesis import strategies as st
from keras import layers, ops

import keras_fusednorm as kf
from tests.frameworks import BACKEND, fastest
from tests.helpers import assert_close, normal, scramble
from tests.models import step_of

TOKENS = np.array([[4, 2, 0, 0], [1, 3, 2, 0], [2, 2, 1, 4], [3, 0, 0, 0]])
LAYERS = {
    "dense": lambda: layers.Dense(4),
    "depthwise": lambda: layers.DepthwiseConv1D(3, padding="same"),
    "convolution": lambda: layers.Conv1D(4, 3, padding="same"),
    "pooling": lambda: layers.AveragePooling1D(3, 1, "same"),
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
FEW = settings(max_examples=6 if BACKEND == "jax" else 14, phases=[Phase.generate])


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
def test_every_rewrite(native, fresh_seed, tmp_path):
    check = given(st.just(tmp_path), RECIPES, st.booleans())(check_every_rewrite)
    seed(fresh_seed)(FEW(check))()


def check_every_rewrite(folder, recipe, masked):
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
    for copy in (*copies, kf.accelerate(model, "native")):
        assert [id(w) for w in copy.weights] == [id(w) for w in model.weights]
        for training, results in expected.items():
            assert_close(step_of(copy, x, training), results, 2e-4)

    if {"nest", "again"} <= {kind for kind, *_ in recipe}:
        return  # Keras cannot reload a layer that a model shares with one nested in it.
    path = folder / "m.keras"
    fused.save(path)
    assert_close(keras.saving.load_model(path)(x), model(x), 1e-4)


# ---- Images, in a graph and in Python code


def padded_depthwise():
    return [layers.ZeroPadding2D(((2, 0), (1, 1))), layers.DepthwiseConv2D(3, use_bias=False)]


def batch_norm():
    return layers.BatchNormalization(momentum=0.5, epsilon=0.1)


class SelfAttention(keras.Layer):
    def build(self, shape):
        self.attention = layers.MultiHeadAttention(2, 3)
        self.attention.build(shape, shape)

    def call(self, x):
        return self.attention(x, x, use_causal_mask=True)


# Each gives the operations of one step, which keeps the image's shape.
IMAGE_STEPS = {
    "convolution": lambda: [layers.Conv2D(4, 3, padding="same")],
    "pointwise": lambda: [layers.Conv2D(4, 1, use_bias=False)],
    "depthwise": lambda: [layers.DepthwiseConv2D(3, padding="same")],
    "separable": lambda: [layers.SeparableConv2D(4, 3, padding="same")],
    "padded": padded_depthwise,
    "batch": lambda: [batch_norm()],
    "unit": lambda: [batch_norm(), layers.ReLU(6.0), *padded_depthwise(), batch_norm()],
    "frozen": lambda: [layers.BatchNormalization(trainable=False)],
    "fused": lambda: [kf.FusedBatchNormalization(epsilon=0.1, activation="swish")],
    "group": lambda: [layers.GroupNormalization(2, epsilon=0.1)],
    "layer": lambda: [layers.LayerNormalization(epsilon=0.1)],
    "transposed": lambda: [layers.MaxPooling2D((1, 2)), layers.Conv2DTranspose(4, (1, 2), (1, 2))],
    "max": lambda: [layers.MaxPooling2D(3, 1, "same")],
    "average": lambda: [layers.ZeroPadding2D(1), layers.AveragePooling2D(3, 1)],
    "dense": lambda: [layers.Dense(4, "gelu")],
    "attention": lambda: [layers.Reshape((30, 4)), SelfAttention(), layers.Reshape((5, 6, 4))],
    "relu": lambda: [layers.ReLU()],
    "ops.relu": lambda: [ops.relu],
    "ops.silu": lambda: [ops.silu],
}
# The op that a step has to reach.
OPS = {
    **dict.fromkeys(("convolution", "pointwise", "separable", "transposed"), "convolution"),
    **dict.fromkeys(("depthwise", "padded", "unit"), "depthwise_conv"),
    **dict.fromkeys(("max", "average"), "pooling"),
    "dense": "dense",
    "attention": "attention",
}
MERGES = {"add": layers.Add, "plus": lambda: lambda pair: pair[0] + pair[1]}
IMAGE_RECIPES = st.lists(
    st.tuples(st.sampled_from([*IMAGE_STEPS, *MERGES, *MERGES, "batch"]), st.integers(0, 5)),
    min_size=4,
    max_size=9,
)


class Program(keras.Layer):
    def __init__(self, recipe):
        super().__init__()
        self.recipe = tuple(recipe)
        self.steps = [
            [MERGES[kind]()] if kind in MERGES else IMAGE_STEPS[kind]() for kind, _ in recipe
        ]

    def build(self, shape):
        self.call(keras.KerasTensor(shape))

    def call(self, x, training=None):
        values = [x]
        for (kind, back), operations in zip(self.recipe, self.steps):
            value = values[-1]
            if kind in MERGES:
                value = [value, values[-1 - back % len(values)]][:: 1 if back % 2 else -1]
            for operation in operations:
                value = operation(value)
            values.append(value)
        return values[-1] + ops.tanh(values[len(values) // 2])


def test_images_both_ways(native, ran, fresh_seed):
    seed(fresh_seed)(FEW(given(st.just(ran), IMAGE_RECIPES)(check_both_ways)))()


def test_every_kind_of_step_in_one_model(native, ran):
    check_both_ways(ran, [(kind, 0) for kind in OPS])


def check_both_ways(ran, recipe):
    inputs, program = keras.Input((5, 6, 4)), Program([("pointwise", 0), *recipe])
    in_code = scramble(keras.Model(inputs, program(inputs)))
    as_graph = keras.Model(inputs, program.call(inputs))
    x = normal((3, 5, 6, 4))
    for model in (in_code, as_graph):
        expected = step_of(model, x, True)
        kf.accelerate(model, "native")  # These layers are too small for "auto".
        ran.clear()
        with kf.kernels():  # Only this lets TensorFlow chain in Python code outside `fit`.
            assert_close(step_of(model, x, True, run=fastest), expected, 2e-4)
        assert {("native", OPS[kind]) for kind, _ in recipe if kind in OPS} <= set(ran)
        kf.accelerate(model, enabled=False)
