"""Files that one kind of layer writes, and another kind restores."""

import h5py
import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import keras_fusednorm as kf
from tests.helpers import assert_close, assert_same, canonical, normal, scramble

X = np.random.default_rng(0).normal(size=(6, 5, 4)).astype("float32")
SEQUENCES = {"return_sequences": True}


def both(layer):
    return layers.Bidirectional(layer(2, **SEQUENCES))


# Ours, and its stock twin. All keep the shape, so that a swap of two layers would load.
TWINS = {
    "fused_bn": (kf.FusedBatchNormalization, layers.BatchNormalization),
    "fused_gn": (lambda: kf.FusedGroupNormalization(2), lambda: layers.GroupNormalization(2)),
    "packed_bn": (kf.PackedBatchNormalization, layers.BatchNormalization),
    "packed_bn_no_gamma": (
        lambda: kf.PackedBatchNormalization(scale=False),
        lambda: layers.BatchNormalization(scale=False),
    ),
    "lstm": (lambda: kf.PackedLSTM(4, **SEQUENCES), lambda: layers.LSTM(4, **SEQUENCES)),
    "rnn": (lambda: kf.PackedSimpleRNN(4, **SEQUENCES), lambda: layers.SimpleRNN(4, **SEQUENCES)),
    "gru_bi": (lambda: kf.PackedGRU(2, 1, True, True), lambda: both(layers.GRU)),
    "gru_2": (
        lambda: kf.PackedGRU(4, 2, **SEQUENCES),
        lambda: keras.Sequential([layers.GRU(4, **SEQUENCES) for _ in range(2)]),
    ),
    "lstm_2_bi": (
        lambda: kf.PackedLSTM(2, 2, True, True),
        lambda: keras.Sequential([both(layers.LSTM) for _ in range(2)]),
    ),
}
OURS, STOCK = 0, 1

every_twin = pytest.mark.parametrize("name", TWINS)
both_ways = pytest.mark.parametrize("writer", [OURS, STOCK], ids=["ours_to_stock", "stock_to_ours"])


def mixed(name, kind, seed=None):
    """A model of both kinds of layer, the given kind first."""
    x = inputs = keras.Input((5, 4))
    for layer in (TWINS[name][kind](), layers.Dense(4), TWINS[name][1 - kind]()):
        x = layer(x)
    model = keras.Model(inputs, x)
    return model if seed is None else scramble(model, seed)


def train(model, steps, optimizer=None):
    optimizer = optimizer or model.optimizer
    for _ in range(steps):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((model(X, training=True) - X[::-1]) ** 2)
        optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
    return canonical(model)


def compiled(model, optimizer=None):
    model.compile(optimizer or keras.optimizers.Adam(0.01, epsilon=1e-3), "mse")
    return model


@every_twin
@both_ways
def test_checkpoint_manager(name, writer, tmp_path):
    source, target = mixed(name, writer, seed=1), mixed(name, 1 - writer)
    path = tf.train.CheckpointManager(tf.train.Checkpoint(model=source), tmp_path, 1).save()
    checkpoint = tf.train.Checkpoint(model=target)
    checkpoint.restore(path).assert_consumed()
    assert_same(canonical(target), canonical(source))
    assert_close(target(X), source(X))
    assert tf.train.list_variables(checkpoint.save(f"{tmp_path}/other")) == tf.train.list_variables(
        path
    )


@every_twin
@both_ways
@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.matrix
def test_restore_before_build(name, writer, traced, tmp_path):
    source, target = TWINS[name][writer](), TWINS[name][1 - writer]()
    source(X)
    path = tf.train.Checkpoint(layer=scramble(source)).save(f"{tmp_path}/c")
    status = tf.train.Checkpoint(layer=target).restore(path)
    assert_close((tf.function(target) if traced and writer == STOCK else target)(X), source(X))
    status.assert_consumed()


@pytest.mark.parametrize("name", ["packed_bn", "lstm", "lstm_2_bi"])
@pytest.mark.parametrize("how", ["eager", "function", "async"])
def test_a_save_holds_the_current_values(name, how, tmp_path):
    packed, stock = (make() for make in TWINS[name])
    packed(X), stock(X)
    checkpoint, prefix = tf.train.Checkpoint(layer=packed), f"{tmp_path}/c"
    options = tf.train.CheckpointOptions(enable_async=how == "async")
    checkpoint.save_counter.assign(0)

    def write():
        checkpoint.write(prefix, options)

    save = tf.function(write) if how == "function" else write
    for seed in range(3):
        expected = canonical(scramble(packed, seed))
        save()
        scramble(packed, 9)
        checkpoint.sync()
        tf.train.Checkpoint(layer=stock).restore(prefix).assert_consumed()
        assert_same(stock.get_weights(), expected)


@every_twin
@both_ways
def test_weights_h5(name, writer, tmp_path):
    source, target = mixed(name, writer, seed=1), mixed(name, 1 - writer)
    source.save_weights(tmp_path / "a.weights.h5")
    target.load_weights(tmp_path / "a.weights.h5")
    assert_same(canonical(target), canonical(source))


@pytest.mark.parametrize("name", ["fused_bn", "fused_gn"])
@both_ways
@pytest.mark.parametrize("format", ["checkpoint", "h5"])
def test_fused_and_stock_share_optimizer_state(name, writer, format, tmp_path):
    source, target = compiled(mixed(name, writer, seed=1)), compiled(mixed(name, 1 - writer))
    train(source, 2)
    if format == "h5":
        source.save_weights(tmp_path / "a.weights.h5")
        target.optimizer.build(target.trainable_weights)
        target.load_weights(tmp_path / "a.weights.h5")
    else:
        status = tf.train.Checkpoint(model=target).restore(
            tf.train.Checkpoint(model=source).save(f"{tmp_path}/c")
        )
        target.optimizer.build(target.trainable_weights)
        status.assert_consumed()
    assert_same(target.optimizer.variables, source.optimizer.variables)


@pytest.mark.parametrize("name", ["packed_bn", "lstm", "gru_2"])
@pytest.mark.parametrize("how", ["built", "unbuilt", "async", "h5", "keras", "load_weights"])
@pytest.mark.matrix
def test_packed_resumes_bit_for_bit(name, how, tmp_path):
    source, target = compiled(mixed(name, OURS, seed=1)), compiled(mixed(name, OURS))
    train(source, 2)
    if how in ("built", "async", "h5"):
        target.optimizer.build(target.trainable_weights)
    if how == "keras":
        source.save(tmp_path / "m.keras")
        target = keras.saving.load_model(tmp_path / "m.keras")
    elif how == "h5":
        source.save_weights(tmp_path / "a.weights.h5")
        target.load_weights(tmp_path / "a.weights.h5")
    else:
        checkpoint = tf.train.Checkpoint(model=source)
        path = checkpoint.save(
            f"{tmp_path}/c", tf.train.CheckpointOptions(enable_async=how == "async")
        )
        checkpoint.sync()
        if how == "load_weights":
            kf.load_weights(target, path)
        else:
            tf.train.Checkpoint(model=target).restore(path)
    assert_same(train(target, 2), train(source, 2))


def save(model, format, folder, **others):
    if format == "checkpoint":
        return tf.train.Checkpoint(model=model, **others).save(f"{folder}/c")
    path = folder / {"h5": "a.weights.h5", "keras": "a.keras"}[format]
    (model.save if format == "keras" else model.save_weights)(path)
    return path


@every_twin
@both_ways
@pytest.mark.parametrize("format", ["checkpoint", "h5"])
@pytest.mark.matrix
def test_load_weights_carries_the_optimizer(name, writer, format, tmp_path):
    source, target = compiled(mixed(name, writer, seed=1)), compiled(mixed(name, 1 - writer))
    train(source, 2)
    report = kf.load_weights(target, save(source, format, tmp_path))
    assert report.optimizer == "carried over"
    assert_close(train(target, 2), train(source, 2))


@pytest.mark.parametrize(
    "make",
    [
        lambda: keras.optimizers.SGD(0.1),
        lambda: keras.optimizers.RMSprop(0.01, momentum=0.5, centered=True),
        lambda: keras.optimizers.Nadam(0.01, use_ema=True),
        lambda: keras.optimizers.LossScaleOptimizer(
            kf.GradientNormalization("adamw", threshold=0.1)
        ),
    ],
    ids=["sgd", "rmsprop", "nadam", "wrapped"],
)
@pytest.mark.parametrize("format", ["checkpoint", "keras"])
def test_other_optimizers_are_carried(make, format, tmp_path):
    source, target = (
        compiled(mixed("lstm", OURS, seed=1), make()),
        compiled(mixed("lstm", STOCK), make()),
    )
    train(source, 2)
    assert kf.load_weights(target, save(source, format, tmp_path)).optimizer == "carried over"
    assert_close(train(target, 2), train(source, 2))


def test_a_separate_optimizer_is_carried(tmp_path):
    source, target = mixed("gru_bi", OURS, seed=1), mixed("gru_bi", STOCK)
    first, second = keras.optimizers.Adam(), keras.optimizers.Adam()
    train(source, 2, first)
    kf.load_weights(target, save(source, "checkpoint", tmp_path, opt=first), optimizer=second)
    assert_close(train(target, 2, second), train(source, 2, first))


@pytest.mark.parametrize("format", ["checkpoint", "h5"])
@pytest.mark.parametrize(
    ("theirs", "ours"), [("adam", "lamb"), ("adam", "adadelta"), ("adafactor", "adafactor")]
)
def test_state_that_cannot_be_carried_is_reported(format, theirs, ours, tmp_path):
    if ours == "lamb":
        ours = keras.optimizers.Lamb()  # Keras 3.12 does not know it by name.
    source, target = (
        compiled(mixed("lstm", OURS, seed=1), theirs),
        compiled(mixed("lstm", STOCK), ours),
    )
    train(source, 1)
    with pytest.warns(kf.OptimizerStateWarning, match="not carried"):
        kf.load_weights(target, save(source, format, tmp_path))
    assert_same(canonical(target), canonical(source))


@pytest.mark.parametrize("kind", [kf.FusedBatchNormalization, kf.PackedBatchNormalization])
@pytest.mark.parametrize("format", ["checkpoint", "h5"])
def test_other_channel_counts_are_refused(kind, format, tmp_path):
    path = save(
        keras.Sequential([keras.Input((3,)), layers.BatchNormalization()]), format, tmp_path
    )
    target = keras.Sequential([keras.Input((4,)), kind()])
    with pytest.raises(ValueError, match="shape"):
        target.load_weights(path) if format == "h5" else tf.train.Checkpoint(model=target).restore(
            path
        )


def stacked_cells(depth):
    cells = [layers.LSTMCell(4) for _ in range(depth)]
    return keras.Sequential([keras.Input((5, 4)), layers.RNN(layers.StackedRNNCells(cells))])


@pytest.mark.parametrize("depth", [1, 3])
def test_stacked_cells(depth, tmp_path):
    stock = scramble(stacked_cells(depth))
    packed = keras.Sequential([keras.Input((5, 4)), kf.PackedLSTM(4, depth)])
    with pytest.raises(ValueError, match="load_weights"):
        packed.load_weights(save(stock, "h5", tmp_path))
    kf.load_weights(packed, tmp_path / "a.weights.h5")
    assert_close(packed(X), stock(X))
    kf.load_weights(stock, save(scramble(packed, 2), "checkpoint", tmp_path))
    assert_close(stock(X), packed(X))
    with pytest.raises(kf.CheckpointError, match=r"StackedRNNCells.*\.weights\.h5"):
        kf.load_weights(packed, save(stock, "checkpoint", tmp_path))


def test_subclasses_keep_the_stock_name_and_their_own_identity(tmp_path):
    @keras.saving.register_keras_serializable("tests")
    class Registered(kf.FusedBatchNormalization):
        pass

    class Unregistered(kf.PackedBatchNormalization):
        pass

    kinds = [Registered, layers.BatchNormalization, Unregistered]
    model = scramble(keras.Sequential([keras.Input((4,)), *(kind() for kind in kinds)]))
    stock = keras.Sequential([keras.Input((4,)), *(layers.BatchNormalization() for _ in kinds)])
    stock.load_weights(save(model, "h5", tmp_path))
    assert_same(canonical(stock), canonical(model))
    loaded = keras.saving.load_model(save(model, "keras", tmp_path))
    assert all(isinstance(layer, kind) for layer, kind in zip(loaded.layers, kinds))


class Subclassed(keras.Model):
    def __init__(self, kind):
        super().__init__()
        self.encoder, self.norm = TWINS["lstm_2_bi"][kind](), TWINS["packed_bn"][kind]()

    def call(self, x):
        return self.norm(self.encoder(x))


@both_ways
@pytest.mark.parametrize("how", ["checkpoint", "h5", "before_build", "load_weights"])
def test_in_a_subclassed_model(writer, how, tmp_path):
    source, target = Subclassed(writer), Subclassed(1 - writer)
    source(X)
    path = save(scramble(source), "h5" if how in ("h5", "load_weights") else "checkpoint", tmp_path)
    if how == "before_build" and writer == OURS:
        how = "checkpoint"  # What stock layers do in that case is not ours to test.
    if how != "before_build":
        target(X)
    if how == "load_weights":
        kf.load_weights(target, path)
    elif how == "h5":
        target.load_weights(path)
    else:
        tf.train.Checkpoint(model=target).restore(path)
    assert_close(target(X), source(X))


def test_h5_files_hold_the_same_datasets(tmp_path):
    def datasets(model):
        found = {}
        with h5py.File(save(model, "h5", tmp_path)) as file:
            file.visititems(
                lambda key, item: found.update({key: item.shape} if hasattr(item, "shape") else {})
            )
        return found

    assert datasets(mixed("lstm_2_bi", OURS)) == datasets(mixed("lstm_2_bi", STOCK))


def test_a_twin_that_checkpoints_cannot_hold_refuses_to_be_saved(tmp_path):
    class Stacked(kf.SaveableLayer):
        def stock_twin(self):
            return layers.RNN(layers.StackedRNNCells([layers.SimpleRNNCell(2)]))

        def layout(self, input_shape):
            return [kf.Field("cell/cells/0/kernel", (4, 2))]

    layer = Stacked()
    layer.build(normal((1, 5, 4)).shape)
    with pytest.raises(NotImplementedError, match=r"weights\.h5"):
        tf.train.Checkpoint(layer=layer).save(f"{tmp_path}/c")
    assert not list(tmp_path.iterdir())
