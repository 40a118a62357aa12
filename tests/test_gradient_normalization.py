import keras
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from keras import layers, ops

import keras_fusednorm as kf
from keras_fusednorm.gradient_normalization import MODES
from tests.helpers import (
    array,
    assert_close,
    assert_same,
    canonical,
    normal,
    scramble,
    tensor,
    wide,
    with_gradients,
)

X, Y = np.random.default_rng(0).normal(0, 3, (2, 8, 3)).astype("float32")


def dense_model():
    return scramble(keras.Sequential([keras.Input((3,)), layers.Dense(4), layers.Dense(3)]))


def gradients_of(loss, variables):
    return with_gradients(loss, [], variables, dy=1.0)[1:]


def formula(gradients, mode, threshold):
    """For layers of two parameters each."""
    gradients, results = [wide(g) for g in gradients], []
    for index, gradient in enumerate(gradients):
        scope = gradients[index - index % 2 :][:2] if mode.endswith("layer") else [gradient]
        norm = np.sqrt(sum((g**2).sum() for g in scope))
        if mode == "clip_elementwise":
            results.append(gradient.clip(-threshold, threshold))
        elif mode.startswith("clip"):
            results.append(gradient * threshold / norm if norm > threshold else gradient)
        else:
            results.append(gradient / norm if norm else gradient)
    return results


@given(
    st.sampled_from(MODES),
    st.floats(0.01, 10),
    st.lists(st.sampled_from([0, 1e-25, 0.1, 1, 1e25]), min_size=4, max_size=4),
)
def test_the_five_modes(mode, threshold, scales):
    variables = dense_model().trainable_variables
    gradients = [
        normal(v.shape, seed=i, std=scale) for i, (v, scale) in enumerate(zip(variables, scales))
    ]
    assert_close(
        kf.normalize_gradients(gradients, variables, mode, threshold),
        formula(gradients, mode, threshold),
    )


def test_small_gradients_are_left_exactly_as_they_are():
    variables = dense_model().trainable_variables
    gradients = [normal(v.shape, std=0.01) for v in variables[:3]]
    *results, absent = kf.normalize_gradients([*gradients, None], variables)
    assert absent is None
    assert_same(results, gradients)


WRAPPINGS = {
    "plain": lambda mode: kf.GradientNormalization(keras.optimizers.SGD(1.0), mode, 0.5),
    "dynamic_scale": lambda mode: keras.optimizers.LossScaleOptimizer(WRAPPINGS["plain"](mode)),
    "static_scale": lambda mode: kf.GradientNormalization(
        keras.optimizers.SGD(1.0, loss_scale_factor=64.0), mode, 0.5
    ),
}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("wrapping", WRAPPINGS)
@pytest.mark.matrix
def test_in_fit(mode, wrapping):
    model = dense_model()
    steps = formula(
        gradients_of(lambda: ops.mean((model(X) - tensor(Y)) ** 2), model.trainable_variables),
        mode,
        0.5,
    )
    expected = [weight - step for weight, step in zip(model.get_weights(), steps)]
    model.compile(WRAPPINGS[wrapping](mode), "mse")
    model.fit(X, Y, verbose=0)
    assert_close(model.get_weights(), expected)


def test_it_survives_save_and_load(tmp_path):
    model = dense_model()
    model.compile(kf.GradientNormalization("adam", "renormalize_l2_per_layer"), "mse")
    model.fit(X, Y, verbose=0, callbacks=[keras.callbacks.LearningRateScheduler(lambda _: 0.05)])
    model.save(tmp_path / "m.keras")
    loaded = keras.saving.load_model(tmp_path / "m.keras")
    assert (loaded.optimizer.mode, wide(loaded.optimizer.iterations)) == (
        "renormalize_l2_per_layer",
        1,
    )
    for each in (model, loaded):
        each.train_on_batch(X, Y)
    assert_same(loaded.get_weights(), model.get_weights())


@pytest.mark.parametrize("mode", MODES)
def test_a_packed_layer_behaves_as_its_twin(mode):
    packed = [kf.PackedBatchNormalization(), kf.PackedLSTM(2, 2, True)]
    x, trained = normal((4, 5, 3)), []
    for layer in packed:
        layer(x)
    for stack in ([layer.to_stock() for layer in packed], packed):
        model = keras.Sequential([keras.Input((5, 3)), *stack])
        optimizer = kf.GradientNormalization(keras.optimizers.SGD(0.5), mode, 0.01)
        variables = model.trainable_variables
        gradients = gradients_of(
            lambda model=model: ops.sum(model(x, training=True) ** 2), variables
        )
        assert wide(optimizer.apply_gradients(zip(gradients, variables))) == 1
        trained.append(canonical(model))
    assert_close(*trained)


def test_layers_of_one_name_stay_apart_and_sparse_gradients_count():
    tables = [layers.Embedding(3, 1, name="same") for _ in range(2)]

    def loss():
        return ops.sum(tables[0](np.array([1, 1])) + 0.1 * tables[1](np.array([0, 2])))

    loss()
    variables = [table.embeddings for table in tables]
    results = kf.normalize_gradients(gradients_of(loss, variables), variables)
    assert_close(results, [np.array([[0.0], [1], [0]]), np.array([[0.1], [0], [0.1]])])


def test_bad_input():
    with pytest.raises(ValueError, match="clip_l2_per_layer"):
        kf.GradientNormalization("sgd", "clip")
    with pytest.raises(ValueError, match="positive"):
        kf.GradientNormalization("sgd", threshold=0)
    with pytest.raises(ValueError, match="outermost"):
        kf.GradientNormalization(keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD()))


def trained(optimizer, layer=lambda: layers.Dense(16), **options):
    keras.utils.set_random_seed(1)
    model = keras.Sequential([keras.Input((16,)), layer()])
    model.compile(optimizer, "mse")
    model.fit(array((8, 16), std=30), array((8, 16), seed=1), epochs=2, verbose=0, **options)
    return model


@pytest.mark.parametrize("mode", ["clip_l2_per_layer", "clip_elementwise"])
def test_float8_scales_are_not_gradients(mode):
    def scales(optimizer):
        model = trained(optimizer, lambda: layers.Dense(16, dtype="float8_from_float32"))
        return [weight for weight in model.weights if weight.overwrite_with_gradient]

    wrapped = kf.GradientNormalization(keras.optimizers.SGD(0.0), mode, 0.01)
    assert_same(scales(wrapped), scales(keras.optimizers.SGD(0.0)))


INNER = {
    "accumulating": lambda: keras.optimizers.Adam(gradient_accumulation_steps=2),
    "clipping": lambda: keras.optimizers.SGD(0.01, global_clipnorm=0.1, weight_decay=0.1),
    "schedule": lambda: keras.optimizers.SGD(keras.optimizers.schedules.CosineDecay(1e-4, 3)),
    "averaging": lambda: keras.optimizers.SGD(1e-4, use_ema=True),
}


@pytest.mark.parametrize("name", INNER)
@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.matrix
def test_below_the_threshold_it_is_the_inner_optimizer(name, scaled):
    def weights(optimizer):
        optimizer = keras.optimizers.LossScaleOptimizer(optimizer) if scaled else optimizer
        swap = [keras.callbacks.SwapEMAWeights(swap_on_epoch=True)] * (name == "averaging")
        return trained(optimizer, callbacks=swap).get_weights()

    assert_close(
        weights(kf.GradientNormalization(INNER[name](), threshold=1e9)), weights(INNER[name]())
    )


def test_settings_and_state_are_the_inner_optimizers():
    old = trained(kf.GradientNormalization("adam")).optimizer
    new = kf.GradientNormalization(keras.optimizers.Adam(weight_decay=0.5))
    with pytest.raises(ValueError, match="no state yet"):
        new.set_weights([])
    new.build(keras.Sequential([keras.Input((16,)), layers.Dense(16)]).weights)
    with pytest.raises(ValueError, match="shapes"):
        new.set_weights([v.numpy() for v in old.inner_optimizer.variables])
    new.set_weights([v.numpy() for v in old.variables])
    assert_same(new.variables, old.variables)

    new.beta_1, new.clipvalue, new.threshold = 0.5, 2.0, 3.0
    inner = new.inner_optimizer
    assert (new.weight_decay, inner.beta_1, inner.clipvalue, new.threshold) == (0.5, 0.5, 2.0, 3.0)
