"""The optimizer's kernel, against the stock optimizer over many steps."""

import copy
import pickle

import keras
import numpy as np
import pytest
from keras import layers, ops, optimizers

import keras_fusednorm as kf
from tests import frameworks
from tests.frameworks import BACKEND
from tests.helpers import array, assert_close, assert_same, python, scramble, stack, wide

pytestmark = pytest.mark.usefixtures("native")
STEPS = 100


def decaying(optimizer):
    optimizer.exclude_from_weight_decay(var_names=["bias"])
    return optimizer


OPTIMIZERS = {
    "sgd": lambda: optimizers.SGD(0.01),
    "momentum": lambda: optimizers.SGD(0.01, 0.9, weight_decay=0.1),
    "nesterov": lambda: optimizers.SGD(0.01, 0.9, nesterov=True),
    "adam": lambda: optimizers.Adam(0.01),
    "amsgrad": lambda: optimizers.Adam(0.01, 0.8, 0.9, 1e-3, amsgrad=True),
    "adamw": lambda: decaying(optimizers.AdamW(0.01, weight_decay=0.5)),
    "rmsprop": lambda: optimizers.RMSprop(0.001, epsilon=1e-4),
    "centered": lambda: optimizers.RMSprop(0.001, 0.8, 0.5, 1e-3, centered=True),
    "schedule": lambda: optimizers.AdamW(
        optimizers.schedules.CosineDecay(0.01, 80), 0.5, epsilon=1e-5
    ),
    "clipnorm": lambda: optimizers.Adam(0.01, clipnorm=0.05),
    "global_clipnorm": lambda: optimizers.Adam(0.01, global_clipnorm=0.1),
    "clipvalue": lambda: optimizers.SGD(0.1, clipvalue=0.01),
    "accumulation": lambda: optimizers.AdamW(0.01, 0.5, gradient_accumulation_steps=3),
    "ema": lambda: optimizers.Adam(0.01, use_ema=True, ema_overwrite_frequency=7),
    "loss_scale_factor": lambda: optimizers.Adam(0.01, loss_scale_factor=64.0),
    "loss_scaling": lambda: optimizers.LossScaleOptimizer(optimizers.Adam(0.01), 8.0, 30),
}


def network(**options):
    ids = keras.Input((6,), dtype="int32")
    x = layers.Flatten()(layers.Embedding(700, 13, **options)(ids))
    x = layers.Dense(67, "tanh", kernel_constraint=keras.constraints.MaxNorm(2.0))(x)
    return scramble(keras.Model(ids, layers.Dense(2)(x)))


def data(steps=STEPS):
    """Padding makes one row come many times in a batch, and most rows come in none."""
    ids = np.random.default_rng(0).integers(0, 650, (4 * steps, 6), "int32")
    ids[::2, 4:] = 0
    return ids, array((4 * steps, 2))


def fitted(model, optimizer, steps=STEPS):
    model.compile(optimizer, "mse")
    model.fit(*data(steps), 4, shuffle=False, verbose=0)
    return [*model.weights, *optimizer.variables]


def assert_each_close(ours, stock, tolerance=2e-4):
    assert len(ours) == len(stock)
    for actual, expected in zip(ours, stock):
        assert_close(actual, expected, tolerance)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_hundred_steps(name, ran):
    if (name, BACKEND) == ("loss_scale_factor", "tensorflow"):
        pytest.skip("the stock optimizer cannot scale an embedding's gradient")
    stock = fitted(network(), OPTIMIZERS[name]())
    assert_each_close(fitted(kf.accelerate(network()), OPTIMIZERS[name]()), stock)
    assert "update" in ran.kernels


def test_an_embeddings_gradient_is_never_dense(monkeypatch):
    seen, call = [], kf.backend.backend.call_kernel

    def watched(name, inputs, *rest):
        seen.append({key: tuple(x.shape) for key, x in inputs.items()})
        return call(name, inputs, *rest)

    monkeypatch.setattr(kf.backend.backend, "call_kernel", watched, raising=False)
    fitted(kf.accelerate(network(mask_zero=True)), optimizers.Adam(), 1)
    assert "rows0" in seen[-1] and seen[-1]["gradient0"][0] != 700


class Tied(keras.Model):
    """It reads one table twice by rows, and perhaps once as a whole."""

    def __init__(self, reads_all, **options):
        super().__init__()
        self.table, self.reads_all = layers.Embedding(700, 2, **options), reads_all
        self(np.zeros((1, 6), "int32"))

    def call(self, ids):
        y = ops.sum(self.table(ids[:, :3]) * self.table(ids[:, 3:]), 1)
        return y @ self.table.embeddings[:2] if self.reads_all else y


@pytest.mark.parametrize(
    "make",
    [
        lambda: Tied(False),
        lambda: Tied(True),
        lambda: network(embeddings_regularizer="l2"),
        lambda: network(embeddings_constraint="unit_norm"),
        lambda: network(lora_rank=2),
    ],
    ids=["twice", "tied", "regularized", "constrained", "lora"],
)
def test_a_table_with_other_readers(make):
    stock = fitted(scramble(make()), optimizers.Adam(0.01), 10)
    assert_each_close(fitted(kf.accelerate(scramble(make())), optimizers.Adam(0.01), 10), stock)


def test_either_call_may_come_first_and_it_can_be_undone(ran):
    model, (x, y) = network(), data(1)
    model.compile("adam", "mse")
    model.train_on_batch(x, y)
    kf.accelerate(model).train_on_batch(x, y)
    assert "update" in ran.kernels
    ran.kernels.clear()
    kf.accelerate(model, enabled=False).train_on_batch(x, y)
    assert not ran.kernels
    stock = network()
    stock.compile("adam", "mse")
    for _ in range(3):
        stock.train_on_batch(x, y)
    assert_each_close(model.weights, stock.weights)


@pytest.mark.skipif(BACKEND == "torch", reason="torch/ starts processes for that")
def test_on_two_devices(monkeypatch):
    def weights(prepare, key):
        if BACKEND == "jax":
            spread = keras.distribution.DataParallel(devices=keras.distribution.list_devices("cpu"))
        else:
            from tensorflow import distribute

            # Two strategies in one process would number their all-reduces alike, and collide.
            monkeypatch.setattr(distribute.MirroredStrategy, "_collective_key_base", key)
            spread = distribute.MirroredStrategy(["CPU:0", "CPU:1"])
        with spread.scope():
            model = prepare(scramble(stack((6,), layers.Dense(67, "tanh"), layers.Dense(2))))
            return list(map(wide, fitted(model, optimizers.AdamW(0.01, 0.5), 5)))

    assert_each_close(weights(kf.accelerate, 2000), weights(lambda model: model, 3000))


@frameworks.only_on("tensorflow")
def test_a_table_that_was_read_before_keeps_its_values():
    model = kf.accelerate(network())
    fitted(model, optimizers.Adam(0.1), 1)
    before = model.weights[0].value.read_value()
    expected = wide(before)
    model.train_on_batch(*data(1))
    assert_same([before], [expected])
    assert not np.array_equal(wide(model.weights[0]), expected)


def test_a_subclass_stays_stock(ran):
    class Mine(optimizers.Adam):
        pass

    fitted(kf.accelerate(network()), Mine(), 1)
    assert "update" not in ran.kernels


def test_gradient_normalization_comes_first():
    def weights(prepare):
        normalizing = kf.GradientNormalization(optimizers.Adam(0.01))
        return fitted(prepare(network()), normalizing, 20)

    assert_each_close(weights(kf.accelerate), weights(lambda model: model))


def own_loop(optimizer, run=frameworks.eager):
    variables = [keras.Variable(array(shape, 1)) for shape in ((5000, 3), (7,), ())]
    optimizer.build(variables)
    before = ops.convert_to_tensor(variables[0]) + 0
    for step in range(5):
        gradients = [ops.array(array(variable.shape, step)) for variable in variables]
        run(lambda gradients=gradients: optimizer.apply(gradients, variables) and None)
    return [before, *variables, *optimizer.variables]


def test_a_loop_of_ones_own(ran):
    ours = own_loop(kf.accelerate(optimizers.AdamW(0.1, 0.5)))
    assert_each_close(ours, own_loop(optimizers.AdamW(0.1, 0.5)))
    assert "update" in ran.kernels


@frameworks.only_on("tensorflow")
@pytest.mark.parametrize("jit", [False, True])
def test_a_loop_in_ones_own_function(jit):
    import tensorflow as tf

    def run(step):
        tf.function(step, jit_compile=jit)()

    ours = own_loop(kf.accelerate(optimizers.AdamW(0.1, 0.5)), run)
    assert_each_close(ours, own_loop(optimizers.AdamW(0.1, 0.5)))


@pytest.mark.skipif(BACKEND == "torch", reason="a tensor is its variable's memory there")
def test_a_tensor_that_was_read_before_keeps_its_values():
    variable, optimizer = (
        keras.Variable(np.ones(9000, "float32")),
        kf.accelerate(optimizers.SGD(1.0)),
    )
    before = ops.reshape(variable.value, [9000])  # It shares the memory.
    optimizer.apply([ops.ones(9000)], [variable])
    assert (wide(before).min(), wide(variable).max()) == (1, 0)


@frameworks.only_on("jax")
def test_the_stateless_form_changes_no_variable():
    variable, optimizer = keras.Variable(np.ones(9, "float32")), kf.accelerate(optimizers.Adam(1.0))
    optimizer.build([variable])
    state = [each.value for each in optimizer.variables]
    (moved,), _ = optimizer.stateless_apply(state, [ops.ones(9)], [variable.value])
    assert wide(variable).min() == 1 and wide(moved).max() < 1e-3


def test_a_step_that_fails_has_written_nothing():
    variables = [keras.Variable(np.ones(shape, "float32")) for shape in (9000, 5)]
    optimizer = kf.accelerate(optimizers.Adam())
    with pytest.raises(Exception, match=r"(?i)shape|size|dimension"):
        optimizer.apply([ops.ones(9000), ops.ones(4)], variables)
    assert all(len(np.unique(wide(each))) == 1 for each in (*variables, *optimizer.variables))


@pytest.mark.parametrize("how", ["file", "deepcopy", "pickle"])
def test_a_copy_is_stock_and_goes_on_alike(how, tmp_path, ran):
    model = kf.accelerate(network())
    fitted(model, optimizers.Adam(0.01), 2)
    model.save(tmp_path / "m.keras")
    twin = {
        "file": lambda: keras.saving.load_model(tmp_path / "m.keras"),
        "deepcopy": lambda: copy.deepcopy(model),
        "pickle": lambda: pickle.loads(pickle.dumps(model)),
    }[how]()
    before = list(map(wide, model.optimizer.variables))
    ran.kernels.clear()
    twin.train_on_batch(*data(1))
    assert not ran.kernels
    assert_same(model.optimizer.variables, before)
    model.train_on_batch(*data(1))
    assert_each_close(model.weights, twin.weights)


@frameworks.only_on("torch")
def test_a_callback_sees_dense_gradients():
    def gradients(model):
        fitted(model, optimizers.SGD(0.0), 1)
        return [weight.value.grad for weight in model.trainable_weights]

    assert_close(gradients(kf.accelerate(network())), gradients(network()))


@frameworks.only_on("tensorflow")
@pytest.mark.slow
def test_copies_of_a_variable_that_is_being_read_are_freed():
    code = """
        import resource, keras, numpy as np
        import keras_fusednorm as kf

        variable = keras.Variable(np.ones(1 << 22, "float32"))
        optimizer = kf.accelerate(keras.optimizers.SGD())
        gradient, peaks = keras.ops.ones(1 << 22), []
        for _ in range(60):
            held = variable.value.read_value()
            optimizer.apply([gradient], [variable])
            peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10)
        print(peaks[-1] - peaks[9])
    """
    assert int(python(code).stdout) < 100
