"""Whole networks train as stock, and `explain` tells which kernels their steps call."""

import collections
import gc

import keras
import numpy as np
import pytest

import keras_fusednorm as kf
from benchmarks.suites import networks
from keras_fusednorm import engines
from tests.frameworks import BACKEND, differentiating_float64_padding, fastest, keep_float64
from tests.helpers import array, assert_close, tensor
from tests.models import step_of

pytestmark = pytest.mark.usefixtures("native", "optimizing_compiler")


def mobilenet():
    keras.utils.set_random_seed(0)
    model = keras.applications.MobileNetV2(
        (64, 64, 3), alpha=0.35, weights=None, classes=5, classifier_activation=None
    )
    model.compile(keras.optimizers.SGD(1e-4), "mse", jit_compile=BACKEND == "jax")
    return model


@pytest.mark.slow
@pytest.mark.everywhere
def test_mobilenet_has_the_stock_gradients_and_takes_the_stock_steps():
    """In float64, since in float32 some of its many ReLUs would fall on the other side of 0."""
    keep_float64()
    keras.config.set_dtype_policy("float64")
    stock, fast = mobilenet(), kf.accelerate(mobilenet())
    x, y = tensor(array((4, 64, 64, 3)), "float64"), tensor(array((4, 5), 1), "float64")

    def changes(model):
        before = model.get_weights()
        losses = [model.train_on_batch(x, y) for _ in range(3)]
        return [np.array(losses), *(new - old for new, old in zip(model.get_weights(), before))]

    with differentiating_float64_padding():
        assert_close(step_of(fast, x, True, fastest), step_of(stock, x, True, fastest), 1e-7)
        assert_close(changes(fast), changes(stock), 1e-6)


def words_of(op):
    """What one op computes, as `explain` would say it."""
    if op.name == "batch_norm":
        activation = [op.activation.word] * (op.activation.kind != "linear")
        return ["batch norm", *["residual"] * op.has_residual, *activation]
    before, after = (words_of(stage.norm) if stage.norm else [] for stage in (op.before, op.after))
    return [*before, op.word, *after, *["batch norm's statistics"] * op.measures]


@pytest.mark.parametrize("functional", [True, False], ids=["functional", "subclassed"])
def test_explain_tells_the_ops_of_a_real_step(functional, monkeypatch):
    """Counted in the backward pass, since a graph drops the forward passes that nobody reads."""
    native, chains = engines.select("native", engines.Request("batch_norm", "float32")), []
    backward = native.backward

    def watched(op, *arguments):
        chains.append(" + ".join(words_of(op)))
        return backward(op, *arguments)

    monkeypatch.setattr(native, "backward", watched)
    model = kf.accelerate(networks.inverted_residual((6, 6, 3), functional), "native")

    def loss(y_true, y_pred):
        # On PyTorch a norm's backward pass runs by itself while its output is alive, since a
        # gradient may be asked for there. Keras 3.12 leaves outputs to the garbage collector.
        gc.collect()
        return keras.losses.mean_squared_error(y_true, y_pred)

    model.compile("sgd", loss, jit_compile=BACKEND == "jax")
    model.train_on_batch(x := array((2, 6, 6, 3)), array((2, 10)))

    # Each convolution has a row, and so has each norm, with its own side of a convolution's chain.
    rows = kf.explain(model, example=x).rows
    convolutions = [row.fused for row in rows if "conv" in row.layer.rpartition("/")[2]]
    assert (len(convolutions), len(rows), rows[-1].fused) == (13, 27, "dense")
    alone = [words for words in chains if "convolution" not in words and "depthwise" not in words]
    assert sorted(chains) == sorted(convolutions + alone)
    assert not collections.Counter(alone) - collections.Counter(row.fused for row in rows)
    # In Python code a convolution reads through the first norm before an Add asks for its tensor.
    norms = sum(words.split(" + ").count("batch norm") for words in chains)
    assert norms == (13 if functional else 14)
