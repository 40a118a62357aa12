"""`accelerate` makes a model faster, and changes nothing else about it."""

import copy
import pickle
import zipfile

import keras
import numpy as np
import pytest
from keras import layers, ops

import keras_fusednorm as kf
from keras_fusednorm.walking import walk
from tests.frameworks import BACKEND
from tests.helpers import array, assert_close, assert_same, normal, scramble
from tests.models import assert_accelerates, engines_of, functional, rows_of, step_of

pytestmark = pytest.mark.usefixtures("native")
X, Y = array((8, 6, 6, 3)), array((8, 2), seed=1)


def base():
    def body(x):
        x = layers.Conv2D(4, 1, use_bias=False, name="conv")(x)
        y = layers.ReLU(6.0, name="relu")(layers.BatchNormalization(momentum=0.5, name="norm")(x))
        y = layers.DepthwiseConv2D(3, padding="same", use_bias=False, name="depthwise")(y)
        y = layers.Add(name="add")([x, layers.GroupNormalization(2, name="group")(y)])
        y = layers.Activation("swish")(y)
        return layers.LayerNormalization(name="last")(layers.Add(name="sum")([y, x]))

    return functional(body, X.shape[1:])


def network():
    head = [layers.Reshape((6, 24)), layers.GRU(3), layers.BatchNormalization(), layers.Dense(2)]
    return scramble(keras.Sequential([keras.Input(X.shape[1:]), base(), *head]))


def fitted(model, **options):
    model.fit(X, Y, batch_size=4, epochs=2, shuffle=False, verbose=0, **options)
    return [
        np.array(model.evaluate(X, Y, verbose=0)),
        model.predict(X, verbose=0),
        *model.get_weights(),
    ]


def test_training_goes_on_with_the_optimizer_that_was_compiled(ran):
    models = [network(), network()]
    for model in models:
        model.compile(keras.optimizers.SGD(0.05, momentum=0.9), "mse")
        model.train_on_batch(X[:4], Y[:4])
    optimizer = models[0].optimizer
    assert kf.accelerate(models[0]).optimizer is optimizer and not ran
    assert_close(*map(fitted, models), 1e-4)
    assert {op for _, op in ran} == {
        "depthwise_conv",
        "group_norm",
        "layer_norm",
        "gru",
        "batch_norm",
    }
    assert {engine for engine, _ in ran} == engines_of(models[0]) == {"native"}


def test_each_chain_is_one_op(ran):
    model = base()
    assert_accelerates(model, normal(X.shape))
    assert [op for _, op in ran] == ["depthwise_conv", "group_norm", "layer_norm"]
    assert [row.fused for row in kf.explain(model).rows] == [
        "no",  # The dense convolution is too small to gain.
        "batch norm + relu6",
        "batch norm + relu6 + depthwise",
        "group norm + residual + silu",
        "residual + layer norm",
    ]
    assert kf.explain(model).splitlines()[0].endswith("kernels. Layers: 4 native, 1 stock.")


@pytest.mark.parametrize(
    "part",
    [lambda m: m, lambda m: m.layers[0], lambda m: m.layers[0].get_layer("norm")],
    ids=["whole", "base", "layer"],
)
@pytest.mark.parametrize("before", [True, False])
@pytest.mark.matrix
def test_freezing_and_thawing(part, before):
    stock, fast, x = network(), network(), normal(X.shape)
    part(fast).trainable = not before
    kf.accelerate(fast)
    for trainable in (False, True):
        part(stock).trainable = part(fast).trainable = trainable
        assert_close(step_of(fast, x, True), step_of(stock, x, True), 1e-4)


def test_settings_are_read_when_the_model_runs():
    stock, fast, x = base(), kf.accelerate(base()), normal(X.shape)
    for model in (stock, fast):
        model.get_layer("norm").epsilon, model.get_layer("relu").threshold = 0.5, 0.3
        model.get_layer("add").activity_regularizer = keras.regularizers.L2()
    assert_close([fast(x), *fast.losses], [stock(x), *stock.losses])


@pytest.mark.parametrize("name", ["norm", "relu", "depthwise", "group", "add", "sum"])
def test_every_inner_value_keeps_its_meaning(ran, name):
    stock, fast, x = base(), kf.accelerate(base()), normal(X.shape)
    expected, probe = (
        keras.Model(m.input, [m.get_layer(name).output, m.output]) for m in (stock, fast)
    )
    assert_same(probe(x), expected(x))
    assert not ran and engines_of(probe) == {"stock"}
    assert_close(kf.accelerate(probe)(x), expected(x))
    assert ran and engines_of(probe) == {"native"}


def test_nothing_of_ours_is_saved_or_copied(ran, tmp_path):
    model = network()
    model.compile("adam", "mse")
    config = keras.saving.serialize_keras_object(model)
    assert keras.saving.serialize_keras_object(kf.accelerate(model)) == config
    model.save(tmp_path / "m.keras")
    with zipfile.ZipFile(tmp_path / "m.keras") as archive:
        assert not any(b"fusednorm" in archive.read(name).lower() for name in archive.namelist())
    assert b"fusednorm" not in pickle.dumps(model)
    for other in (
        keras.saving.load_model(tmp_path / "m.keras"),
        copy.deepcopy(model),
        keras.models.clone_model(model),
    ):
        other(X)
        assert not ran and engines_of(other) == {"stock"}


def test_twice_is_harmless_and_it_can_be_undone(ran):
    def state():
        return [
            (type(layer), set(vars(layer)), dict(vars(type(layer)))) for _, layer in walk(model)
        ]

    model = network()
    model.compile("sgd", "mse")
    expected, before = model.predict(X, verbose=0), state()
    assert_close(kf.accelerate(kf.accelerate(model)).predict(X, verbose=0), expected)
    assert ran
    ran.clear()
    assert kf.accelerate(model, enabled=False) is model and state() == before
    assert_same([model.predict(X, verbose=0)], [expected])
    assert not ran and engines_of(model) == {"stock"}


def test_models_that_share_a_base_go_their_own_ways(ran):
    shared = base()
    first, second = (keras.Sequential([keras.Input(X.shape[1:]), shared]) for _ in range(2))

    def is_fast(model):
        ran.clear()
        model(X)
        assert engines_of(model) == {"native" if ran else "stock"}
        return bool(ran)

    kf.accelerate(first)
    assert (is_fast(first), is_fast(second)) == (True, False)
    kf.accelerate(second), kf.accelerate(first, enabled=False)
    assert (is_fast(first), is_fast(second)) == (False, True)
    kf.accelerate(shared)
    assert is_fast(first)


class Block(keras.Layer):
    def build(self, shape):
        self.held = {"norms": [layers.LayerNormalization(), (layers.RMSNormalization(),)]}

    def call(self, x):
        first, (second,) = self.held["norms"]
        return second(first(x) + x)


class Net(keras.Model):
    def __init__(self):
        super().__init__()
        self.block, self.tail = (
            Block(),
            keras.Sequential([layers.BatchNormalization(), layers.ReLU()]),
        )

    def call(self, x):
        return self.tail(self.block(x))


@pytest.mark.parametrize("built", [True, False])
def test_layers_that_python_code_calls(ran, built):
    stock, fast, x = Net(), Net(), normal((4, 3))
    for model in (stock, fast)[: 1 + built]:
        model(x)
    kf.accelerate(fast)(x)
    ran.clear()
    assert_close(step_of(scramble(fast), x, True), step_of(scramble(stock), x, True))
    assert [op for _, op in ran] == ["layer_norm", "rms_norm", "batch_norm"]
    assert [row.fused for row in kf.explain(fast).rows] == [
        "layer norm",
        "residual + " * (BACKEND == "tensorflow") + "RMS norm",  # It shows the `+`.
        "batch norm + relu",
    ]


def test_a_model_with_no_call_of_its_own(ran):
    class Gan(keras.Model):
        def __init__(self):
            super().__init__()
            self.generator = base()

    gan = kf.accelerate(Gan())
    assert_close(gan.generator(X), base()(X))
    assert len(ran) == 3 and engines_of(gan) == {"native"}


def test_a_sequential_model_may_go_on_growing(ran):
    model = kf.accelerate(keras.Sequential([keras.Input((3,)), layers.BatchNormalization()]))
    model.add(layers.ReLU()), model.add(layers.LayerNormalization())
    model(normal((4, 3)))
    assert len(ran) == 2 and [row.fused for row in kf.explain(model).rows] == [
        "batch norm + relu",
        "layer norm",
    ]


def test_what_cannot_be_accelerated_runs_as_stock(ran):
    class Doubled(layers.LayerNormalization):
        def call(self, x):
            return 2 * super().call(x)

    class Defaults(layers.LayerNormalization):
        def __init__(self):
            super().__init__(epsilon=0.5)

    patched = layers.BatchNormalization()
    stack = [Doubled(), Defaults(), patched, layers.ReLU()]
    model = scramble(keras.Sequential([keras.Input((3,)), *stack]))
    patched.call = lambda inputs, training=None, mask=None: inputs + 1
    assert_accelerates(model, normal((4, 3)), training=False)
    rows = kf.explain(model).rows
    assert [row.engine for row in rows] == ["stock", "native", "stock"] and len(ran) == 1
    assert "subclass" in rows[0].note and "replaced" in rows[2].note


def test_rematerialized_layers(ran):
    with keras.RematScope(mode="full"):
        stack = [
            layers.Dense(4),
            layers.GroupNormalization(2),
            layers.ReLU(),
            layers.LayerNormalization(),
        ]
    model = scramble(keras.Sequential([keras.Input((3,)), *stack]))
    assert_accelerates(model, normal((4, 3)))
    assert {op for _, op in ran} == {"group_norm", "layer_norm"}


def test_bad_input():
    for function in (kf.accelerate, kf.explain):
        with pytest.raises(TypeError, match=r"Keras model or layer.*load_model"):
            function("model.keras")
    with pytest.raises(ValueError, match="`engine`"):
        kf.accelerate(base(), engine="gpu")


class OnePlus(keras.Layer):
    def __init__(self, eps=1e-5, doubled=False):
        super().__init__()
        self.eps, self.doubled = eps, doubled

    def build(self, shape):
        self.gain = self.add_weight(shape[-1:], "zeros", name="gain")

    def call(self, x):
        y = x * ops.rsqrt(ops.mean(x * x, -1, keepdims=True) + self.eps) * (1 + self.gain)
        return y * (1 + self.doubled)


def test_a_class_can_be_declared_an_rms_norm(ran):
    class Mine(OnePlus):
        pass

    for wrong, message in [
        ({"epsilon": "eps", "offset": 1}, "vector named `scale`"),
        ({"scale": "gain", "offset": 1}, "no attribute `epsilon`"),
        ({"scale": "gain", "epsilon": "eps"}, "differs by"),
        ({"scale": "gain", "epsilon": 1e-6, "offset": 1}, "differs by"),
    ]:
        with pytest.raises(ValueError, match=message):
            kf.declare_rms_norm(Mine, **wrong)
    assert kf.declare_rms_norm(Mine, "gain", "eps", offset=1) is Mine

    model = functional(lambda x: Mine(doubled=True)(Mine(0.1)(x + layers.Dense(3)(x))))
    assert_accelerates(model, normal((4, 3)))
    first, second = rows_of(model)
    assert (first.fused, first.engine, second.engine) == ("residual + RMS norm", "native", "stock")
    assert "differs by" in second.note and ran.count(("native", "rms_norm")) == 1


@pytest.mark.slow
@pytest.mark.matrix
@pytest.mark.parametrize(
    "name",
    ["MobileNetV2", "MobileNetV3Small", "EfficientNetB0", "ResNet50", "ConvNeXtTiny", "Xception"],
)
def test_applications(name):
    size = 71 if name == "Xception" else 32
    options = {"input_shape": (size, size, 3), "classes": 3, "classifier_activation": None}
    model, x = (
        getattr(keras.applications, name)(weights=None, **options),
        normal((2, size, size, 3), std=50),
    )
    # Fresh weights let the signal die away, so the moving statistics are first set to the batch's.
    for _, layer in walk(model):
        if isinstance(layer, layers.BatchNormalization):
            layer.momentum, layer.epsilon = 0.0, 0.1
    model(normal((8, size, size, 3), seed=1, std=50), training=True)
    expected = model(x)
    assert_close(kf.accelerate(model)(x), expected, 1e-3)
    assert engines_of(model) == {"native"}


def test_a_shared_norm_moves_its_averages_for_each_call():
    norm = layers.BatchNormalization(momentum=0.5)
    model = functional(lambda x: layers.ReLU()(norm(2 * x)) * layers.ReLU()(norm(x + 3)))
    assert_accelerates(model, normal((6, 3)))
