"""`fuse`, `unfuse`, `fold` and `explain`."""

import importlib

import keras
import numpy as np
import pytest
from keras import activations, layers, ops
from keras.layers import Activation, Add, LeakyReLU, ReLU

import keras_fusednorm as kf
from keras_fusednorm._keras_internals import is_rematerialized
from keras_fusednorm.walking import walk
from tests.frameworks import BACKEND
from tests.helpers import (
    assert_close,
    assert_same,
    normal,
    scramble,
    with_gradients,
)
from tests.models import all_stock, engines_of, functional, rows_of, step_of


def bn(**options):
    return layers.BatchNormalization(**options)


def norms_in(model):
    return [layer for _, layer in walk(model) if isinstance(layer, layers.BatchNormalization)]


def assert_equivalent(new, old, tmp_path=None):
    """The same variables in the same order, the same function, and files that interchange."""
    assert [id(w) for w in new.weights] == [id(w) for w in old.weights]
    assert [id(w) for w in new.trainable_weights] == [id(w) for w in old.trainable_weights]
    x = normal((8, *old.input_shape[1:]), std=4)
    for training in (False, True):
        results = [
            with_gradients(
                lambda x, m=m, t=training: sum(keras.tree.flatten(m(x, training=t))),
                [x],
                m.trainable_weights,
            )
            for m in (new, old)
        ]
        assert_close(*results, 1e-4)
    if tmp_path:
        values = old.get_weights()
        new.save_weights(tmp_path / "a.weights.h5")
        if BACKEND == "tensorflow":
            checkpoint = importlib.import_module("tensorflow").train.Checkpoint
            path = checkpoint(model=new).save(f"{tmp_path}/c")
            checkpoint(model=scramble(old, 5)).restore(path).assert_consumed()
            assert_same(old.get_weights(), values)
        scramble(old, 6).load_weights(tmp_path / "a.weights.h5")
        assert_same(old.get_weights(), values)


def twice(layer, combine):
    return lambda x: combine(layer(x), layer(x))


def shared_relu(x):
    relu = ReLU()
    return relu(bn()(relu(bn()(x))))


# A graph, and what is computed together with each of its normalization layers.
GRAPHS = {
    "ReLU": (lambda x: ReLU()(bn()(x)), ["relu"]),
    "name": (lambda x: Activation("relu")(bn()(x)), ["relu"]),
    "function": (lambda x: Activation(activations.relu)(bn()(x)), ["relu"]),
    "ops.relu": (lambda x: ops.relu(bn()(x)), ["relu"]),
    "activations.relu": (lambda x: activations.relu(bn()(x), max_value=6.0), ["relu6"]),
    "ops.silu": (lambda x: ops.silu(bn()(x)), ["silu"]),
    "ops.leaky_relu": (lambda x: ops.leaky_relu(bn()(x), 0.4), ["leaky_relu(0.4)"]),
    "swish": (lambda x: Activation("swish")(bn()(x)), ["silu"]),
    "hard_swish": (lambda x: Activation("hard_swish")(bn()(x)), ["hard_silu"]),
    "mish": (lambda x: Activation("mish")(bn()(x)), [""]),
    "ReLU(6)": (lambda x: ReLU(6.0)(bn()(x)), ["relu6"]),
    "ReLU(3)": (lambda x: ReLU(3.0)(bn()(x)), ["relu(3)"]),
    "threshold": (lambda x: ReLU(threshold=1.0)(bn()(x)), [""]),
    "slope": (lambda x: ReLU(negative_slope=0.1)(bn()(x)), ["leaky_relu(0.1)"]),
    "slope and cap": (lambda x: ReLU(2.0, 0.1)(bn()(x)), [""]),
    "leaky_relu": (lambda x: Activation("leaky_relu")(bn()(x)), ["leaky_relu(0.2)"]),
    "LeakyReLU": (lambda x: LeakyReLU()(bn()(x)), ["leaky_relu(0.3)"]),
    "residual": (lambda x: ReLU()(Add()([x, bn()(x)])), ["residual + relu"]),
    "plus": (lambda x: bn()(x) + x, ["residual"]),
    "two norms": (lambda x: ReLU()(Add()([bn()(x), bn()(x)])), ["", "residual + relu"]),
    "second consumer": (lambda x: Add()([ReLU()(b := bn()(x)), b]), [""]),
    "also an output": (lambda x: [b := bn()(x), ReLU()(b)], [""]),
    "sum read twice": (lambda x: ReLU()(s := Add()([bn()(x), x])) * s, ["residual"]),
    "own residual": (lambda x: ReLU()(Add()([b := bn()(x), b])), [""]),
    "three addends": (lambda x: ReLU()(Add()([bn()(x), bn()(x), x])), ["", ""]),
    "broadcast": (lambda x: Add()([bn()(x), layers.Dense(1)(x)]), [""]),
    "shared norm": (lambda x: twice(bn(), lambda a, b: Add()([ReLU()(a), b]))(x), ["residual"]),
    "shared relu": (shared_relu, ["relu", "relu"]),
    "frozen call": (lambda x: ReLU()(bn()(x, training=False)), ["relu"]),
    "nested": (lambda x: keras.Sequential([layers.Dense(3), bn(), ReLU()])(x), ["relu"]),
    "group residual": (lambda x: ReLU()(layers.GroupNormalization(1)(x) + x), ["residual + relu"]),
    "post-norm": (
        lambda x: layers.LayerNormalization()(Add()([x, layers.Dense(3)(x)])),
        ["layer norm"],
    ),
    "pre-norm": (
        lambda x: layers.Dense(3)(layers.RMSNormalization()(s := layers.Dense(3)(x) + x)) + s,
        ["RMS norm"],
    ),
    "group": (lambda x: Activation("swish")(layers.GroupNormalization(1)(x)), ["silu"]),
}


@pytest.mark.parametrize("name", GRAPHS)
def test_patterns(name, tmp_path):
    body, expected = GRAPHS[name]
    model = functional(body)
    fused = kf.fuse(model)
    assert [row.fused.partition(" + ")[2] for row in rows_of(fused)] == expected
    assert all_stock(model)
    assert_equivalent(fused, model, tmp_path)

    fused.save(tmp_path / "m.keras")
    restored = kf.unfuse(keras.saving.load_model(tmp_path / "m.keras"))
    assert all_stock(restored)
    assert_close(restored(normal((4, 3))), model(normal((4, 3))))
    assert_equivalent(kf.unfuse(fused), model, tmp_path)


def test_fusing_less_keeps_equal_branches_apart(tmp_path):
    model = functional(
        lambda x: (
            Add()([layers.Dense(3)(layers.Dense(3)(x)), bn()(layers.Dense(3)(x))][::-1])
            * layers.Dense(3)(layers.Dense(3)(x))
        )
    )
    assert_equivalent(kf.fuse(model), model, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "absorbed"),
    [("ResNet50", 49), ("MobileNetV2", 45), ("EfficientNetB0", 33), ("MobileNetV3Small", 29)],
)
def test_applications(name, absorbed):
    model = getattr(keras.applications, name)(
        weights=None, input_shape=(32, 32, 3), classes=3, classifier_activation=None
    )
    fused = kf.fuse(model)
    assert [layer.name for layer in fused.layers if layer.weights] == [
        layer.name for layer in model.layers if layer.weights
    ]
    norms = {layer.name for layer in fused.layers if isinstance(layer, kf.FusedBatchNormalization)}
    assert sum("+" in row.fused for row in rows_of(fused) if row.layer in norms) == absorbed
    x = normal((2, 32, 32, 3), std=50)
    assert_close(fused(x), model(x), 1e-4)


def test_a_frozen_nested_model_stays_frozen_and_can_thaw():
    inner = keras.Sequential([keras.Input((3,)), bn(), ReLU()])
    inner.trainable = False
    model = functional(inner)
    fused = kf.fuse(model)
    assert fused.trainable_weights == [] and not fused.layers[1].trainable
    assert_equivalent(fused, model)
    fused.layers[1].trainable = True
    assert len(fused.trainable_weights) == 2


def test_masks_and_named_inputs_survive():
    ids = keras.Input((4,), dtype="int32", name="ids")
    x = layers.Embedding(5, 3, mask_zero=True)(ids)
    y = layers.GRU(2)(ReLU()(Add()([bn()(ReLU()(bn()(x))), x])))
    model = scramble(keras.Model({"ids": ids}, {"y": y}))
    data = {"ids": ops.convert_to_tensor([[1, 2, 0, 0], [3, 4, 1, 0]])}
    assert_close(kf.fuse(model)(data, training=True)["y"], model(data, training=True)["y"])


def test_dtypes_survive():
    keras.config.set_dtype_policy("mixed_float16")
    model = functional(lambda x: Activation("relu", dtype="float32")(bn()(ReLU()(bn()(x)))))
    keras.config.set_dtype_policy("float32")
    fused = kf.fuse(model)
    assert [layer.compute_dtype for layer in fused.layers] == [
        layer.compute_dtype for layer in model.layers
    ]
    assert "another dtype" in kf.explain(fused)


class Block(keras.Layer):
    def __init__(self):
        super().__init__()
        self.norms = [bn(), layers.GroupNormalization(1)]

    def call(self, x, training=False):
        return self.norms[1](ops.relu(self.norms[0](x, training=training)))


class Doubled(layers.BatchNormalization):
    def call(self, x, training=None):
        return 2 * super().call(x, training=training)


class Net(keras.Model):
    input_shape = (None, 3)

    def __init__(self):
        super().__init__()
        self.gain = self.add_weight((), "ones", name="gain")
        self.norm, self.block, self.custom = bn(), Block(), Doubled(name="custom")
        self.tail = keras.Sequential([layers.Dense(3), bn(), ReLU()])

    def call(self, x):
        return self.gain * self.tail(self.custom(self.block(ops.tanh(self.norm(x)))))


def test_a_subclassed_model(tmp_path):
    model = Net()
    model.compile("sgd", "mse")
    model.fit(normal((4, 3)), normal((4, 3)), verbose=0)
    with pytest.warns(UserWarning, match="left custom"):
        fused = kf.fuse(scramble(model))
    assert isinstance(fused, Net) and type(model.norm) is layers.BatchNormalization
    assert [row.fused for row in rows_of(fused)] == [
        "batch norm",
        "batch norm + relu",
        "group norm",
        "no",
        "batch norm + relu",
    ]
    assert "subclass" in kf.explain(fused)
    assert_equivalent(fused, model)
    fused.save_weights(tmp_path / "a.weights.h5")
    fused.compile("sgd", "mse")
    assert np.isfinite(fused.train_on_batch(normal((4, 3)), normal((4, 3))))
    assert_equivalent(kf.unfuse(fused), model)


def test_a_functional_subclass_keeps_its_methods():
    class Custom(keras.Model):
        def greeting(self):
            return self.word

    x = keras.Input((3,))
    model = Custom(x, ReLU()(bn()(x)))
    model.word = "hello"
    assert kf.fuse(model).greeting() == "hello"


def test_unfuse_layers_that_were_written_fused():
    def body(x):
        y = kf.FusedBatchNormalization(activation="gelu", lock_gamma_beta=True)(
            layers.Dense(3)(x), residual=x
        )
        return kf.FusedGroupNormalization(1, activation="swish", swish_scale=1.7)(y)

    model = functional(body)
    assert all_stock(kf.unfuse(model))
    assert_equivalent(kf.unfuse(model), model)


def test_bad_input():
    with pytest.raises(ValueError, match="no variables yet"):
        kf.fuse(keras.Sequential([bn()]))
    with pytest.raises(ValueError, match="`engine`"):
        kf.fuse(functional(bn()), engine="gpu")
    with pytest.raises(TypeError, match="Keras model"):
        kf.fold("model.keras")


def test_explain_says_why_not():
    assert "second consumer" in kf.explain(kf.fuse(functional(GRAPHS["second consumer"][0])))
    assert "`accelerate` gives it a kernel" in kf.explain(functional(GRAPHS["ReLU"][0]))


PRODUCERS = {
    "dense": (lambda: layers.Dense(5, use_bias=False), (4, 6)),
    "conv1d": (lambda: layers.Conv1D(4, 2, dilation_rate=2), (6, 4)),
    "conv2d": (lambda: layers.Conv2D(4, 3, padding="same", groups=2), (5, 5, 4)),
    "conv3d": (lambda: layers.Conv3D(2, 2), (3, 3, 3, 2)),
    "depthwise": (lambda: layers.DepthwiseConv2D(2, depth_multiplier=3), (4, 4, 2)),
    "separable": (
        lambda: layers.SeparableConv2D(4, 2, depth_multiplier=2, use_bias=False),
        (4, 4, 2),
    ),
    "transposed": (lambda: layers.Conv2DTranspose(3, 3, strides=2), (3, 3, 3)),
}


@pytest.mark.parametrize("name", PRODUCERS)
@pytest.mark.parametrize("norm", ["stock", "fused", "packed"])
@pytest.mark.matrix
def test_fold(name, norm):
    make, shape = PRODUCERS[name]
    after = {
        "stock": lambda: [bn(scale=False), ReLU()],
        "fused": lambda: [kf.FusedBatchNormalization(activation="swish")],
        "packed": lambda: [kf.PackedBatchNormalization(activation="relu", center=False)],
    }[norm]()
    model = scramble(keras.Sequential([keras.Input(shape), make(), *after, layers.Dense(2)]))
    x, before = normal((2, *shape)), model.get_weights()
    expected, folded = model(x), kf.fold(model)
    assert all_stock(folded) and not norms_in(folded)
    assert_same(model.get_weights(), before)
    scramble(model, 1)
    assert_close(folded(x), expected)


@pytest.mark.parametrize(
    ("body", "left"),
    [
        (lambda x: ReLU()(Add()([x, bn()(layers.Dense(3)(x))])), 0),
        (lambda x: keras.Sequential([layers.Dense(3), bn()])(x), 0),
        (lambda x: bn()(layers.Dense(3, "relu")(x)), 1),
        (lambda x: bn()(d := layers.Dense(3)(x)) + d, 1),
        (lambda x: twice(layers.Dense(3), lambda a, b: bn()(a) + b)(x), 1),
        (lambda x: bn(axis=1)(layers.Dense(3)(x)), 1),
        (lambda x: bn()(layers.Dense(3)(x), training=True), 1),
    ],
)
def test_fold_only_where_it_is_exact(body, left):
    model = functional(body, (3, 3))
    folded = kf.fold(kf.fuse(model))
    assert all_stock(folded) and len(norms_in(folded)) == left
    assert_close(folded(normal((4, 3, 3))), model(normal((4, 3, 3))))


TOKENS = np.array([[4, 2, 0, 0], [1, 3, 2, 0]])


def backbone():
    return functional(
        lambda x: ReLU()(bn(name="norm")(layers.Conv2D(3, 3, name="conv")(x))), (6, 6, 2)
    )


@pytest.mark.parametrize(
    "rewrite", [kf.fuse, lambda model: kf.unfuse(kf.fuse(model))], ids=["fuse", "unfuse"]
)
@pytest.mark.parametrize("through", ["original", "copy"])
def test_settings_reach_both_models(rewrite, through, tmp_path):
    model = keras.Sequential([keras.Input((6, 6, 2)), backbone(), layers.Dense(1)])
    copy, x = rewrite(model), normal((4, 6, 6, 2), mean=3)
    base = (model if through == "original" else copy).layers[0]
    for trainable in (False, True):
        base.trainable, base.get_layer("norm").momentum = trainable, 0.5
        assert (
            len(copy.trainable_weights) == len(model.trainable_weights) == (6 if trainable else 2)
        )
        assert_close(step_of(copy, x, True), step_of(model, x, True), 1e-4)
        copy.save(tmp_path / "m.keras")
        assert len(keras.saving.load_model(tmp_path / "m.keras").trainable_weights) == len(
            model.trainable_weights
        )


def test_a_probe_of_a_fused_model_is_fused(native):
    base = backbone()
    model = keras.Model(base.input, layers.Dense(2)(layers.Conv2D(3, 1, name="last")(base.output)))
    fused, x = kf.fuse(model), normal((2, 6, 6, 2))
    probes = [keras.Model(m.input, [m.get_layer("last").output, m.output]) for m in (fused, model)]
    assert [engines_of(probe) for probe in probes] == [{"native"}, {"stock"}]
    assert_close(*(probe(x) for probe in probes))


def embedded(ids):
    return layers.Embedding(5, 3, mask_zero=True)(ids)


def nested(body):
    return lambda x: functional(body, x.shape[1:])(x)


MASKED = {
    "an op drops it": lambda x: ops.relu(bn()(x)),
    "a plus drops it": lambda x: ReLU()(bn()(x) + x),
    "an add merges it": lambda x: Add()([bn()(x), layers.Conv1D(3, 1)(x)]),
    "in a nested model": nested(lambda x: Add()([bn()(x), layers.Dense(3)(x)])),
    "from a nested model": lambda x: Add()([bn()(nested(layers.Dense(3))(x)), x]),
    "before a layer norm": lambda x: layers.LayerNormalization()(x + layers.Dense(3)(x)),
    "beside a residual": lambda x: kf.FusedBatchNormalization()(x, residual=layers.Conv1D(3, 1)(x)),
    "beside pre_add": lambda x: kf.FusedLayerNormalization()(x, pre_add=layers.Dense(3)(x)),
    "through a packed stack": lambda x: kf.PackedLSTM(2, 2, return_sequences=True)(x),
    "through both directions": lambda x: kf.PackedGRU(2, 2, True, True, True)(x)[0],
}


@pytest.mark.matrix
@pytest.mark.parametrize("name", MASKED)
@pytest.mark.parametrize(
    "rewrite",
    [kf.fuse, kf.unfuse, kf.fold, lambda m: kf.unfuse(kf.fuse(m))],
    ids=["fuse", "unfuse", "fold", "back"],
)
def test_masks_mean_what_they_did(name, rewrite, tmp_path):
    def body(ids):
        y = MASKED[name](embedded(ids))
        return [y, layers.GlobalAveragePooling1D()(y)]

    model = functional(body, (4,), "int32")
    rewrite(model).save(tmp_path / "m.keras")
    for copy in (rewrite(model), keras.saving.load_model(tmp_path / "m.keras")):
        assert_close(copy(TOKENS), model(TOKENS))
        assert rewrite is not kf.fold or all_stock(copy)


def test_fold_leaves_what_is_called_in_training_mode():
    class Outer(keras.Model):
        def __init__(self):
            super().__init__()
            self.base = backbone()

        def call(self, x):
            return self.base(x, training=True)

    x, outer = normal((4, 6, 6, 2)), Outer()
    model = functional(lambda x: backbone()(x, training=True), (6, 6, 2))
    assert_close(kf.fold(model)(x), model(x))
    outer(x)
    with pytest.warns(UserWarning, match="left norm"):
        assert_close(kf.fold(outer)(x), outer(x))


@keras.saving.register_keras_serializable("tests")
class Backbone(keras.Model):
    """As keras_hub's are: a Functional model whose config is its constructor's arguments."""

    def __init__(self, width, **kwargs):
        x = keras.Input((3,))
        hidden = bn()(layers.Dense(width)(x))
        super().__init__(x, ReLU()(layers.Dense(2)(hidden)), **kwargs)
        self.width, self.pyramid = width, {"P1": hidden}

    def get_config(self):
        return {"width": self.width, "name": self.name}


@pytest.mark.parametrize("rewrite", [kf.fuse, kf.fold])
def test_a_model_whose_config_builds_it_anew(rewrite, tmp_path):
    model, x = functional(Backbone(4)), normal((2, 3))
    copy = rewrite(model)
    copy.save(tmp_path / "m.keras")
    assert_close(keras.saving.load_model(tmp_path / "m.keras")(x), model(x))
    inner, original = copy.layers[1], model.layers[1]
    assert isinstance(inner, Backbone) and inner.width == 4
    probe = keras.Model(inner.input, inner.pyramid["P1"])
    assert_close(probe(x), keras.Model(original.input, original.pyramid["P1"])(x))
    assert not any(type(layer) is layers.BatchNormalization for layer in probe.layers)


@pytest.mark.parametrize("rewrite", [kf.fuse, kf.fold])
def test_attributes_of_any_name_survive(rewrite):
    class Forecaster(keras.Model):
        def __init__(self):
            super().__init__()
            self.history_length, self.optimizer_steps, self._compile_note = 2, [3], 4
            self.norm, self.supports_jit = bn(), False

        def call(self, x):
            return (
                self.norm(x[:, -self.history_length :]) * self.optimizer_steps[0]
                + self._compile_note
            )

    model, x = Forecaster(), normal((3, 5))
    model(x)
    model.compile("sgd", "mse")
    copy = rewrite(scramble(model))
    assert not copy.compiled and not copy.supports_jit
    assert_close(copy(x), model(x))


def test_a_model_with_no_call_of_its_own(native):
    class Gan(keras.Model):
        def __init__(self):
            super().__init__()
            self.generator, self.critic = backbone(), backbone()

    assert [row.engine for row in rows_of(kf.fuse(Gan()))] == ["native"] * 2


def test_rematerialization_survives():
    with keras.RematScope(mode="full"):
        model = functional(lambda x: ReLU()(layers.GroupNormalization(1)(layers.Dense(3)(x))))
    fused = kf.fuse(model)
    assert all(map(is_rematerialized, fused.layers[1:])) and "rematerialized" in kf.explain(fused)


def test_a_probe_of_a_fused_norm_gives_the_norms_own_output():
    model, x = backbone(), normal((2, 6, 6, 2))
    probes = [keras.Model(m.input, m.get_layer("norm").output) for m in (kf.fuse(model), model)]
    assert ops.min(probes[1](x)) < 0
    assert_close(*(probe(x) for probe in probes))


def test_a_rewritten_sequential_model_runs_its_own_layers(native, ran):
    fused = kf.fuse(keras.Sequential([keras.Input((3,)), bn(), ReLU()]))
    ran.clear()
    kf.unfuse(fused)(normal((4, 3)), training=True)
    assert not ran
    fused(normal((4, 3)), training=True)
    assert ran == [("native", "batch_norm")]
