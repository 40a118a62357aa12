"""Training goes on from a checkpoint as if it had not stopped, between packed and stock layers."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, optimizers

import keras_fusednorm as kf
from tests.backend.tensorflow.test_checkpoints import OURS, STOCK, TWINS, X, compiled, train
from tests.helpers import assert_close, assert_same, canonical, scramble, stack


class Halving(optimizers.schedules.LearningRateSchedule):
    """It is not registered, and has no config."""

    def __call__(self, step):
        return 0.01 * 0.5 ** tf.cast(step, "float32")


class Scale(layers.Layer):
    def build(self, shape):
        self.first, self.second, self.third = (
            self.add_weight((shape[-1],), "ones", name=name)
            for name in ("first", "second", "third")
        )

    def call(self, x):
        return (x * self.first + self.second) * self.third


class PackedScale(kf.SaveableLayer):
    """Its buffer has another order than the twin, and leaves out a weight that trains."""

    def stock_twin(self):
        return Scale()

    def layout(self, shape):
        return [kf.Field("third", shape[-1:]), kf.Field("first", shape[-1:], blocks=(1, 0))]

    def call(self, x):
        weights = self.unpack()
        return (x * weights["first"] + self.second) * weights["third"]


PACKED = {name: pair for name, pair in TWINS.items() if "fused" not in name}
PACKED["own"] = PackedScale, Scale
OPTIMIZERS = {
    "adam": lambda: optimizers.Adam(0.01, epsilon=1e-3, amsgrad=True),
    "sgd": lambda: optimizers.SGD(0.1),
    "nadam": lambda: optimizers.Nadam(0.01, epsilon=1e-3, use_ema=True),
    "adagrad": lambda: optimizers.Adagrad(0.1),
    "ftrl": lambda: optimizers.Ftrl(0.1),
    "accumulating": lambda: optimizers.SGD(0.1, 0.9, gradient_accumulation_steps=3),
    "schedule": lambda: optimizers.RMSprop(Halving(), momentum=0.5, epsilon=1e-3),
    "wrapped": lambda: optimizers.LossScaleOptimizer(
        kf.GradientNormalization("adamw", threshold=9)
    ),
}
both = pytest.mark.parametrize("built", [True, False], ids=["built", "unbuilt"])
pairings = pytest.mark.parametrize(
    ("writer", "reader"), [(OURS, STOCK), (STOCK, OURS), (OURS, OURS)]
)


def network(name, kind, seed=0, optimizer="adam"):
    model = stack((5, 4), layers.Dense(4), PACKED[name][kind](), layers.Dense(4))
    return compiled(scramble(model, seed), OPTIMIZERS[optimizer]())


def restored(target, source, folder, built):
    if built:
        target.optimizer.build(target.trainable_variables)
    manager = tf.train.CheckpointManager(tf.train.Checkpoint(model=source), folder, 1)
    return tf.train.Checkpoint(model=target).restore(manager.save())


@pytest.mark.matrix
@pytest.mark.parametrize("name", PACKED)
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pairings
@both
def test_training_goes_on(name, optimizer, writer, reader, built, tmp_path):
    source, target = network(name, writer, 1, optimizer), network(name, reader, 2, optimizer)
    train(source, 2)
    status = restored(target, source, tmp_path, built)
    assert_close(train(target, 2), train(source, 2), 1e-4)
    status.assert_consumed()


@pytest.mark.parametrize("name", ["lstm", "gru_bi", "lstm_2_bi", "packed_bn", "own"])
def test_the_file_is_the_twins(name, tmp_path):
    models, readers = [network(name, kind) for kind in (OURS, STOCK)], []
    models[STOCK].set_weights(canonical(models[OURS]))
    for kind, model in enumerate(models):
        train(model, 1)
        path = tf.train.Checkpoint(model=model).write(f"{tmp_path}/{kind}")
        readers.append(tf.train.load_checkpoint(path))
    ours, stock = readers
    assert ours.get_variable_to_shape_map() == stock.get_variable_to_shape_map()
    keys = [key for key in ours.get_variable_to_shape_map() if key.endswith("VARIABLE_VALUE")]
    assert_close([*map(ours.get_tensor, keys)], [*map(stock.get_tensor, keys)], 1e-4)


@pairings
@both
def test_an_optimizer_beside_the_model_that_is_built_in_a_graph(writer, reader, built, tmp_path):
    def run(kind, seed):
        model, optimizer = stack((5, 4), PACKED["lstm"][kind]()), OPTIMIZERS["adagrad"]()

        @tf.function
        def step():
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean((model(X) - X) ** 2)
            optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)

        return tf.train.Checkpoint(optimizer=optimizer, net=scramble(model, seed)), step

    (source, first), (target, second) = run(writer, 1), run(reader, 2)
    first()
    if built:
        second()
    status = target.restore(source.save(f"{tmp_path}/c"))
    first(), second()
    assert_close(canonical(target.net), canonical(source.net))
    status.assert_consumed()


@pairings
def test_a_model_that_is_built_and_compiled_after_the_restore(writer, reader, tmp_path):
    class Net(keras.Model):
        def __init__(self, kind):
            super().__init__()
            self.recurrent = PACKED["lstm"][kind]()

        def call(self, x):
            return self.recurrent(x)

    source, target = compiled(Net(writer)), Net(reader)
    source.train_on_batch(X, X)
    if reader == STOCK:
        target(X)  # Keras's own LSTM cannot be built after a restore.
    status = restored(target, source, tmp_path, built=False)
    target(X)
    for model in (source, compiled(target)):
        model.train_on_batch(X, -X)
    assert_close(target(X), source(X))
    status.assert_consumed()


@both
@pytest.mark.parametrize("is_async", [False, True])
def test_dropout_resumes_bit_for_bit_and_stock_does_not_mind(built, is_async, tmp_path):
    source, target, stock = (
        compiled(stack((5, 4), kind(4, recurrent_dropout=0.5, return_sequences=True)))
        for kind in (kf.PackedLSTM, kf.PackedLSTM, layers.LSTM)
    )
    train(source, 2)
    checkpoint = tf.train.Checkpoint(model=source)
    path = checkpoint.save(f"{tmp_path}/c", tf.train.CheckpointOptions(enable_async=is_async))
    expected = train(source, 2)
    checkpoint.sync()
    for model in (target, stock) if built else ():
        model.optimizer.build(model.trainable_weights)
    statuses = [tf.train.Checkpoint(model=model).restore(path) for model in (target, stock)]
    assert_same(train(target, 2), expected)
    train(stock, 1)
    path = tf.train.Checkpoint(model=stock).save(f"{tmp_path}/stock")
    for status in (*statuses, tf.train.Checkpoint(model=target).restore(path)):
        status.assert_consumed()


@both
def test_slots_without_a_canonical_form_stay_flat(built, tmp_path):
    """Adafactor keeps a matrix's rows and columns, and a buffer has neither."""
    source, target, stock = (network("lstm", kind, 1) for kind in (OURS, OURS, STOCK))
    for model in (source, target, stock):
        model.compile("adafactor", "mse")
    train(source, 2), train(stock, 1)
    status = restored(target, source, tmp_path, built)
    assert_same(train(target, 2), train(source, 2))
    status.assert_consumed()

    (target := network("lstm", OURS)).compile("adafactor", "mse")
    with pytest.raises(kf.CheckpointError, match="load_weights"):
        restored(target, stock, tmp_path / "stock", built)
        train(target, 1)


def test_flat_slots_are_refused_beside_a_stock_layer(tmp_path):
    source, target = (
        stack((5, 4), kf.FusedBatchNormalization(), PACKED["lstm"][kind]())
        for kind in (OURS, STOCK)
    )
    for model in (source, target):
        model.compile("adafactor", "mse")
    train(source, 1)
    before = target.get_weights()
    with pytest.raises(kf.CheckpointError, match="optimizer"):
        restored(target, source, tmp_path, built=False)
    assert_same(target.get_weights(), before)


def test_a_compiled_model_still_exports(tmp_path):
    train(model := network("lstm", OURS), 1)
    tf.saved_model.save(model, tmp_path)
    served = tf.saved_model.load(tmp_path).signatures["serving_default"](tf.constant(X))
    np.testing.assert_allclose(*served.values(), model(X), atol=1e-5)
