"""Work that waits sees what the stock layer saw, and a copy of a layer has its own weights."""

import keras
import pytest
from keras import layers, ops

import keras_fusednorm as kf
from tests.frameworks import only_on, since_keras
from tests.helpers import array, assert_close, python, scramble, stack, with_gradients
from tests.models import functional

pytestmark = pytest.mark.usefixtures("native")
IMAGES, TOKENS = array((2, 6, 6, 8)), array((2, 6, 8))


class Code(keras.Model):
    def __init__(self, function, *parts):
        super().__init__()
        self.function, self.parts = function, list(parts)

    def call(self, x):
        return self.function(x, *self.parts)


def assert_as_stock(make, run):
    results = []
    for prepare in (lambda model: kf.accelerate(model, "native"), lambda model: model):
        keras.utils.set_random_seed(1)
        results.append(keras.tree.flatten(run(prepare(make()))))
    assert_close(*results, 1e-4)


def double(x):
    x *= 2.0
    return x


class Double(keras.Layer):
    def call(self, x):
        return double(x)


@only_on("torch")
@pytest.mark.parametrize(
    "sibling",
    [Double, lambda: layers.Lambda(double), lambda: layers.Activation(double)],
    ids=["layer", "lambda", "activation"],
)
@pytest.mark.parametrize(
    "first",
    [lambda: layers.Conv2D(8, 3, padding="same"), layers.BatchNormalization, layers.ReLU],
    ids=["conv", "norm", "relu"],
)
def test_a_sibling_that_changes_its_input_in_place(first, sibling):
    def body(x):
        x = layers.Conv2D(8, 1)(x)
        return layers.Concatenate()([first()(x), sibling()(x)])

    assert_as_stock(lambda: functional(body, IMAGES.shape[1:]), lambda m: m.predict(IMAGES))


@only_on("torch")
@pytest.mark.parametrize(
    ("make", "x"),
    [
        (lambda: layers.Conv2D(8, 3), IMAGES),
        (lambda: layers.DepthwiseConv2D(3), IMAGES),
    ],
    ids=["conv", "depthwise"],
)
@since_keras("3.16.0", "the stock model raises")
def test_a_spectrally_normalized_critic_sees_two_batches_before_one_backward_pass(make, x):
    def body(x):
        for _ in range(2):
            x = layers.LeakyReLU()(layers.SpectralNormalization(make())(x))
        return x

    def gradients(model):
        (model(x, training=True).mean() - model(-x, training=True).mean()).backward()
        return [weight.value.grad for weight in model.trainable_weights]

    assert_as_stock(lambda: functional(body, x.shape[1:]), gradients)


@only_on("torch")
def test_a_norms_result_can_be_handed_over_by_dlpack():
    import torch

    def body(x, norm, relu):
        h = norm(x)
        if h.is_meta:
            return h
        other = torch.from_dlpack(torch.utils.dlpack.to_dlpack(h))
        before = other.clone()
        other -= 1  # It is the same memory.
        return before + relu(h)

    def make():
        model = Code(body, layers.BatchNormalization(), layers.ReLU())
        model.parts[0].build(IMAGES.shape)
        return scramble(model)

    with torch.no_grad():
        assert_as_stock(make, lambda model: model(IMAGES))


@pytest.mark.parametrize("how", ["cond", "remat"])
def test_a_sum_that_is_normalized_inside_a_branch_and_read_after_it(how):
    def body(x, add, norm, add_again):
        h = add([x, 2 * x])
        if how == "cond":
            y = ops.cond(ops.sum(x * x) > 0, lambda: norm(h), lambda: ops.zeros_like(h))
        else:
            y = keras.remat(lambda z: norm(h) + z)(x)
        return add_again([h, y])

    def make():
        model = Code(body, layers.Add(), layers.LayerNormalization(), layers.Add())
        model.parts[1].build(TOKENS.shape)
        model(TOKENS)
        return model

    assert_as_stock(make, lambda model: model.predict(TOKENS, verbose=0))


@only_on("jax")
def test_an_export_with_a_free_height():
    import jax

    def export(model):
        (height,) = jax.export.symbolic_shape("h", constraints=["h>=4"])
        spec = jax.ShapeDtypeStruct((2, height, 6, 8), "float32")
        return jax.export.export(jax.jit(lambda x: model(x)))(spec).call(IMAGES)

    def make():
        return stack((None, 6, 8), layers.Conv2D(8, 3, padding="same"), layers.MaxPooling2D())

    assert_as_stock(make, export)


@only_on("jax")
def test_vmap_under_disable_jit():
    import jax

    def run(model):
        with jax.disable_jit():
            return jax.vmap(lambda x: model(x))(IMAGES[:, None])

    assert_as_stock(lambda: stack(IMAGES.shape[1:], layers.Conv2D(8, 3)), run)


@pytest.mark.parametrize(
    "attributes", [dict, dict.copy, lambda d: {**d}, lambda d: dict(d.items()), lambda d: d | {}]
)
def test_a_copy_of_a_layer_computes_with_its_own_weights(attributes):
    layer, other = (scramble(stack((6, 8), layers.Dense(4)), seed).layers[0] for seed in (0, 1))
    kf.accelerate(layer, "native")
    copy = object.__new__(type(layer))
    vars(copy).update(attributes(vars(layer)), _kernel=other.kernel, bias=other.bias)
    for call in (copy, copy.call):
        results = (with_gradients(f, [TOKENS], other.weights) for f in (call, other))
        assert_close(*results)


@pytest.mark.slow
@only_on("jax")
def test_a_training_step_in_nnx_mode_gets_its_gradients():
    pytest.importorskip("flax")
    code = """
        import jax, keras, numpy as np
        from flax import nnx
        import keras_fusednorm as kf

        x = np.random.default_rng(0).normal(size=(2, 16, 16, 16)).astype("float32")
        images = keras.Input(x.shape[1:])
        model = keras.Model(images, keras.layers.Conv2D(16, 3)(images))

        def gradients():
            tree, weights, rest = nnx.split(model, lambda _, v: getattr(v, "trainable", False), ...)
            loss = lambda weights: (nnx.merge(tree, weights, rest, copy=True)(x) ** 2).mean()
            return np.concatenate([g.ravel() for g in jax.tree.leaves(jax.grad(loss)(weights))])

        expected, y = gradients(), model.predict(x)
        kf.accelerate(model)
        assert abs(expected).max() > 1e-2
        np.testing.assert_allclose(gradients(), expected, atol=1e-5)
        np.testing.assert_allclose(model.predict(x), y, atol=1e-4)
    """
    python(code, KERAS_NNX_ENABLED="true")
