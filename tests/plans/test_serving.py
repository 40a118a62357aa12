"""Without gradients, a run of kernels is one call, and its weights are rearranged only once."""

import concurrent.futures
import gc

import keras
import numpy as np
import pytest
from keras import layers, ops

import keras_fusednorm as kf
from keras_fusednorm.backend import backend, library
from tests import frameworks
from tests.backend.test_native import attempt
from tests.frameworks import BACKEND
from tests.helpers import array, assert_close, scramble, stack, wide

pytestmark = pytest.mark.usefixtures("native")
X = array((1, 12, 40))


def network(seed=0):
    parts = [
        layers.Conv1D(64, 3, padding="same"),
        layers.BatchNormalization(),
        layers.ReLU(),
        layers.Dense(48, "gelu"),
        layers.LayerNormalization(),
    ]
    return scramble(stack((None, 40), *parts), seed)


def kept_bytes():
    for _ in range(2):  # JAX's caches let go of a function only once the model has gone.
        gc.collect()
    return library.get().functions.fusednorm_kept_bytes()


def warm_model():
    """It has answered often enough to keep its weights."""
    before, model = kept_bytes(), kf.accelerate(network(), "native")
    for _ in range(3):
        model.predict_on_batch(X)
    assert kept_bytes() > before
    return model


def test_a_run_of_kernels_is_one_call(ran):
    assert_close(kf.accelerate(network(), "native").predict_on_batch(X), network()(X))
    assert set(ran.kernels) == {"program"}


def by_fit(model, folder):
    model.compile(keras.optimizers.SGD(1.0), "mse")
    model.fit(X, array((1, 12, 48)), verbose=0)


def by_loading(model, folder):
    network(1).save_weights(folder / "other.weights.h5")
    model.load_weights(folder / "other.weights.h5")


def by_restoring(model, folder):
    from tensorflow import train

    train.Checkpoint(model).restore(train.Checkpoint(network(1)).save(folder / "other"))


def by_donating(kernel):
    import jax

    kernel.assign(jax.jit(lambda values: -values, donate_argnums=0)(kernel.value))


def on_kernels(write):
    return lambda model, _: [write(w) for w in model.weights if w.name == "kernel"]


def only_on(name, write):
    return pytest.param(write, marks=frameworks.only_on(name))


WRITES = {
    "fit": by_fit,
    "assign": on_kernels(lambda kernel: kernel.assign(-kernel)),
    "assign_add": on_kernels(lambda kernel: kernel.assign_add(array(kernel.shape))),
    "set_weights": lambda model, _: model.set_weights(network(1).get_weights()),
    "load_weights": by_loading,
    "restore": only_on("tensorflow", by_restoring),
    "tf assign_sub": only_on("tensorflow", on_kernels(lambda k: k.value.assign_sub(k * 3))),
    "tf slice": only_on("tensorflow", on_kernels(lambda k: k.value[0].assign(k[1]))),
    "tf scatter": only_on(
        "tensorflow", on_kernels(lambda k: k.value.scatter_nd_add([[0]], 3 * k[1:2]))
    ),
    "donation": only_on("jax", on_kernels(by_donating)),
    "torch data": only_on("torch", on_kernels(lambda k: k.value.data.neg_())),
    "torch numpy": only_on("torch", on_kernels(lambda k: k.value.detach().numpy()[0].fill(1))),
    "torch state": only_on("torch", lambda m, _: [v.mul_(2) for v in m.state_dict().values()]),
}


@pytest.mark.parametrize("write", WRITES.values(), ids=list(WRITES))
def test_no_weight_is_stale(write, tmp_path):
    model, stock = warm_model(), network()
    before = model.predict_on_batch(X)
    write(model, tmp_path)
    stock.set_weights(model.get_weights())
    assert np.abs(wide(stock(X)) - before).max() > 0.01
    for _ in range(3):
        assert_close(model.predict_on_batch(X), stock(X), 1e-4)


@frameworks.only_on("torch")
def test_a_write_through_an_array_that_was_taken_beforehand():
    model, stock = kf.accelerate(network(), "native"), network()
    shared = model.weights[0].value.detach().numpy()
    for _ in range(4):
        model.predict_on_batch(X)
        shared += 0.1
    stock.set_weights(model.get_weights())
    assert_close(model.predict_on_batch(X), stock(X))


def test_the_kept_copies_are_freed_with_the_model():
    before = kept_bytes()
    warm_model()
    assert kept_bytes() == before


def test_threads_predict_at_once_and_lengths_change():
    model, stock = warm_model(), network()
    requests = [array((1, 1 + 7 * index % 5 * 9, 40), index) for index in range(40)]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(model.predict_on_batch, requests))
    assert_close(answers, [stock(x) for x in requests])


@pytest.mark.skipif(BACKEND == "jax", reason="each call would be compiled")
def test_a_malformed_program_raises_or_runs_but_never_crashes(monkeypatch):
    calls, original = [], backend.call_kernel
    with monkeypatch.context() as patch:
        patch.setattr(backend, "call_kernel", lambda *c: calls.append(c) or original(*c), False)
        with frameworks.no_gradients():
            kf.accelerate(network(), "native")(X)
    name, inputs, outputs, settings, lines = calls[-1]
    assert attempt(name, inputs, outputs, settings, lines)
    for key, tensor in inputs.items():
        longer = inputs | {key: ops.concatenate([tensor] * 2, -1)}
        assert not attempt(name, longer, outputs, settings, lines), key
    outcomes = [
        attempt(name, inputs, outputs, settings, lines[:place] + lines[place + length :])
        for place in range(0, len(lines), 7)
        for length in (1, 40)
    ]
    assert False in outcomes
