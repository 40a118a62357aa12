"""The fused layers beside the stock ones."""

import contextlib
import inspect
import pickle

import keras
import numpy as np
import pytest
from keras import layers, ops

import keras_fusednorm as kf
from keras_fusednorm.cli import demo
from tests.frameworks import BACKEND, keep_float64
from tests.helpers import (
    TOLERANCE,
    array,
    assert_close,
    assert_same,
    dtype_of,
    normal,
    scramble,
    tensor,
    with_gradients,
)
from tests.models import engines_of


def built(shape, *made):
    for layer in made:
        layer.build(shape)
        scramble(layer)
    return made


def step(layer, x, after=ops.copy, **kwargs):
    """The output, the gradients, and the weights afterwards."""
    results = with_gradients(lambda x: after(layer(x, **kwargs)), [x], layer.trainable_weights)
    return [*results, *map(ops.copy, layer.weights)]


@pytest.mark.parametrize(
    ("shape", "axis"),
    [
        ((9, 4), -1),
        ((4, 3, 5), 1),
        ((4, 4, 4, 4), 2),
        ((4, 4, 4, 4), -3),
        ((3, 2, 4, 2, 3), 1),
        ((3, 8), 0),
    ],
)
def test_any_rank_and_axis(bn_engine, shape, axis):
    stock, fused = built(
        shape, layers.BatchNormalization(axis), kf.FusedBatchNormalization(axis, engine=bn_engine)
    )
    assert_close(
        step(fused, normal(shape), training=True), step(stock, normal(shape), training=True)
    )


@pytest.mark.parametrize("mode", ["training", "inference", "frozen"])
@pytest.mark.parametrize("activation", [None, "relu", "swish", "gelu", "mish"])
@pytest.mark.matrix
def test_modes(bn_engine, run, mode, activation):
    x, residual = normal((6, 5, 3)), normal((6, 5, 3), seed=1)
    fused = kf.FusedBatchNormalization(momentum=0.7, activation=activation, engine=bn_engine)
    stock, fused = built(x.shape, layers.BatchNormalization(momentum=0.7), fused)
    stock.trainable = fused.trainable = mode != "frozen"
    training = mode != "inference"
    expected = step(
        stock, x, lambda z: keras.activations.get(activation)(z + residual), training=training
    )
    assert_close(run(lambda: step(fused, x, training=training, residual=residual)), expected)


OPTIONS = [
    {"center": False},
    {"scale": False},
    {"center": False, "scale": False, "epsilon": 0.5},
    {"gamma_initializer": "zeros", "moving_mean_initializer": "ones"},
    {"gamma_regularizer": "l2", "beta_regularizer": "l1", "activity_regularizer": "l2"},
    {"gamma_constraint": keras.constraints.MaxNorm(0.5), "beta_constraint": "non_neg"},
]
if BACKEND == "tensorflow":
    OPTIONS.append({"synchronized": True})
if "renorm" in inspect.signature(layers.BatchNormalization.__init__).parameters:
    OPTIONS.append({"renorm": True})


@pytest.mark.parametrize("options", OPTIONS, ids=lambda options: "-".join(options))
@pytest.mark.parametrize("kind", [kf.FusedBatchNormalization, kf.PackedBatchNormalization])
@pytest.mark.matrix
def test_every_stock_argument_trains_alike(kind, options):
    x, y, results = array((16, 3)), array((16, 3), seed=1), []
    for norm in (layers.BatchNormalization, kind):
        model = keras.Sequential([keras.Input((3,))])
        model.add(
            layers.Dense(
                3, use_bias=False, kernel_initializer=keras.initializers.RandomNormal(0, 1, 1)
            )
        )
        model.add(norm(**options))
        model.compile(keras.optimizers.SGD(0.1), "mse")
        losses = model.fit(x, y, batch_size=8, epochs=2, shuffle=False, verbose=0).history["loss"]
        results.append([np.array(losses), model.predict(x, verbose=0)])
    assert_close(*results)


@pytest.mark.parametrize("policy", ["float64", "mixed_float16", "mixed_bfloat16"])
def test_dtype_policies(engine, policy):
    keep_float64(policy == "float64")
    fused = kf.FusedBatchNormalization(dtype=policy, engine=engine)
    x = normal((8, 4, 5), fused.compute_dtype)
    stock, fused = built(x.shape, layers.BatchNormalization(dtype=policy), fused)
    actual, expected = step(fused, x, training=True), step(stock, x, training=True)
    assert [t.dtype for t in actual] == [t.dtype for t in expected]
    # Some releases of Keras compute a float64 layer in float32.
    assert_close(actual, expected, max(TOLERANCE[fused.compute_dtype], TOLERANCE["float32"]))


@pytest.mark.parametrize(
    "options",
    [
        {"groups": 2},
        {"groups": -1},
        {"groups": 1, "scale": False},
        {"groups": 2, "axis": 1, "center": False},
        {"groups": 2, "axis": 2},
    ],
    ids=str,
)
@pytest.mark.matrix
def test_group_norm_is_the_stock_layer(engine, run, options):
    x = normal((3, 4, 6, 8))
    fused = kf.FusedGroupNormalization(activation="swish", engine=engine, **options)
    stock, fused = built(x.shape, layers.GroupNormalization(**options), fused)
    assert_close(run(lambda: step(fused, x)), step(stock, x, keras.activations.swish))
    assert_close(run(lambda: fused(x)), keras.activations.swish(stock(x)))  # No tape: plain ops.


def test_a_mask_reaches_the_layer_beside_a_residual():
    outputs = []
    for fused in (False, True):
        ids, extra = keras.Input((4,), dtype="int32"), keras.Input((4, 2))
        x = layers.Embedding(
            5, 2, mask_zero=True, embeddings_initializer=keras.initializers.RandomNormal(seed=1)
        )(ids)
        y = (
            kf.FusedBatchNormalization()(x, residual=extra)
            if fused
            else layers.BatchNormalization()(x) + extra
        )
        model = keras.Model([ids, extra], y)
        outputs.append(
            model(
                [ops.convert_to_tensor([[1, 2, 0, 0], [3, 4, 1, 0]]), normal((2, 4, 2))],
                training=True,
            )
        )
    assert_close(*outputs)


def test_a_whole_network_matches_stock(bn_engine):
    stock, x = demo.network("residual", (12, 12), 3), normal((4, 12, 12), std=100)
    scramble(stock)
    fused = kf.fuse(stock, bn_engine)
    assert engines_of(fused) == {bn_engine}
    actual, expected = (
        with_gradients(lambda x, m=m: m(x, training=True), [x], m.trainable_weights)
        for m in (fused, stock)
    )
    assert_close(actual, expected, 1e-4)


@pytest.mark.parametrize("kind", [kf.FusedBatchNormalization, kf.PackedBatchNormalization])
def test_locked_gamma_and_beta(kind, tmp_path):
    model = keras.Sequential(
        [keras.Input((1,)), kind(momentum=0.5, epsilon=0, lock_gamma_beta=(2, 0.5))]
    )
    model.trainable = True
    assert model.trainable_weights == []
    model.save(tmp_path / "m.keras")
    model = keras.saving.load_model(tmp_path / "m.keras")
    assert model.trainable_weights == []
    assert_close(model(tensor([[2.0], [6.0]]), training=True), np.array([[-1.5], [2.5]]))
    assert_close(model.layers[0].get_weights()[-2:], [np.array([2.0]), np.array([2.5])])


PUBLIC_LAYERS = {
    "FusedBatchNormalization": {
        "axis": 1,
        "activation": layers.LeakyReLU(0.1),
        "engine": "reference",
    },
    "FusedGroupNormalization": {"groups": 2, "activation": "swish", "swish_scale": 2.0},
    "FusedLayerNormalization": {"axis": [1, 2], "center": False},
    "FusedRMSNormalization": {"epsilon": 0.1},
    "LocalResponseNormalization": {"size": 2, "alpha": 0.5, "average": True},
    "PackedBatchNormalization": {"activation": "relu6", "scale": False},
    "PackedLSTM": {"units": 3, "num_layers": 2, "bidirectional": True, "dropout": 0.1},
    "PackedGRU": {"units": 3, "bidirectional": True, "return_sequences": True},
    "PackedSimpleRNN": {"units": 3, "activation": "relu"},
}


def test_every_public_layer_is_listed():
    public = {
        n
        for n in kf.__all__
        if isinstance(getattr(kf, n), type) and issubclass(getattr(kf, n), keras.Layer)
    }
    assert public - {"SaveableLayer"} == set(PUBLIC_LAYERS)


@pytest.mark.parametrize("name", PUBLIC_LAYERS)
@pytest.mark.parametrize("policy", ["float32", "mixed_float16"])
@pytest.mark.matrix
def test_layer_contract(name, policy, tmp_path):
    keras.config.set_dtype_policy(policy)
    kind, x = getattr(kf, name), array((4, 5, 6))
    model = keras.Sequential([keras.Input((5, 6)), layers.Dense(6), kind(**PUBLIC_LAYERS[name])])
    layer = model.layers[-1]
    assert isinstance(layer, kind)
    y = model(x)
    assert (tuple(y.shape[1:]), dtype_of(y)) == (model.output_shape[1:], layer.compute_dtype)
    assert kind.from_config(layer.get_config()).get_config() == layer.get_config()
    model.summary(print_fn=lambda line: None, expand_nested=True)

    model.compile("adam", "mse")
    before = [weight.numpy() for weight in (*layer.trainable_weights, model.layers[0].kernel)]
    for _ in range(3 if policy == "float32" else 12):  # Loss scaling skips the first few.
        model.train_on_batch(x, array((4, *y.shape[1:]), seed=1))
    for old, weight in zip(before, (*layer.trainable_weights, model.layers[0].kernel)):
        assert not np.array_equal(old, weight.numpy()), weight.path
    model.save(tmp_path / "m.keras")
    for copy in (keras.saving.load_model(tmp_path / "m.keras"), pickle.loads(pickle.dumps(model))):
        assert isinstance(copy.layers[1], kind)
        assert_same([copy(x), *copy.optimizer.variables], [model(x), *model.optimizer.variables])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: kf.FusedBatchNormalization(axis=4)(ops.ones((2, 3))), "`axis` must name"),
        (lambda: kf.FusedBatchNormalization()(keras.Input((None,))), "known size"),
        (lambda: kf.FusedBatchNormalization(engine="fast"), "'native', 'xla'"),
        (lambda: kf.FusedBatchNormalization(activation="rleu"), "rleu"),
        (lambda: kf.FusedBatchNormalization(epsilon=-1), "epsilon"),
        (lambda: kf.FusedBatchNormalization(lock_gamma_beta=2), "pair"),
        (
            lambda: kf.FusedBatchNormalization()(ops.ones((2, 3)), residual=ops.ones((1, 3))),
            "`residual` must have shape",
        ),
        (
            lambda: kf.FusedBatchNormalization()(keras.Input((3,)), residual=keras.Input((4,))),
            "`residual` must have shape",
        ),
        (
            lambda: kf.FusedBatchNormalization()(
                ops.ones((2, 3)), training=True, mask=ops.ones(5, "bool")
            ),
            "`mask` must broadcast",
        ),
        (lambda: built((2, 3), kf.FusedBatchNormalization())[0](ops.ones((2, 2, 3))), "ndim"),
        (lambda: kf.FusedGroupNormalization(4)(ops.ones((2, 6))), "Try groups=2"),
        (lambda: kf.FusedGroupNormalization(1, axis=0)(ops.ones((2, 6))), "batch axis"),
        (lambda: kf.FusedGroupNormalization(activation="relu", swish_scale=2), "swish_scale"),
        (lambda: kf.LocalResponseNormalization(size=0), "`size`"),
        (lambda: kf.LocalResponseNormalization(k=-1), "`k`"),
        (lambda: kf.ops.batch_norm(ops.ones((2, 3)), ops.ones(4)), "`gamma` must have shape"),
        (lambda: kf.ops.batch_norm(ops.ones((2, 3)), mean=ops.ones(3)), "both"),
        (lambda: kf.ops.batch_norm(ops.ones((2, 3), "int32")), "Cast it"),
    ],
)
def test_bad_input(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()


def test_axis_as_keras_2_wrote_it():
    stock, fused = built((4, 2, 2, 3), layers.BatchNormalization(), kf.FusedBatchNormalization([3]))
    assert_close(fused(normal((4, 2, 2, 3))), stock(normal((4, 2, 2, 3))))
    with pytest.raises(ValueError, match="one axis"):
        kf.FusedBatchNormalization([1, 3])


@pytest.mark.parametrize("name", PUBLIC_LAYERS)
def test_rematerialization(name):
    if BACKEND == "jax" and "Batch" in name:
        pytest.skip("on JAX, Keras cannot rematerialize a layer that assigns to its variables")

    def trained(scope):
        with scope:
            layer = getattr(kf, name)(
                **{**PUBLIC_LAYERS[name], **({"dropout": 0} if "LSTM" in name else {})}
            )
        x = keras.Input((5, 6))
        second = {"FusedGroupNormalization": "residual", "FusedRMSNormalization": "pre_add"}
        hidden = layers.Dense(6, use_bias=False)(x)
        y = layer(hidden, **{second[name]: hidden} if name in second else {})
        model = scramble(keras.Model(x, y))
        model.compile("sgd", "mse")
        model.train_on_batch(array((4, 5, 6)), array((4, *model.output_shape[1:])))
        return model.trainable_weights

    assert_close(trained(keras.RematScope(mode="full")), trained(contextlib.nullcontext()))
