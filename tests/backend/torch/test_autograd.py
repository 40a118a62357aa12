"""Everything that PyTorch can do with a module, beside the stock layers."""

import keras
import numpy as np
import pytest
import torch

import keras_fusednorm as kf
from keras_fusednorm.backend import Site, backend
from tests.helpers import array, assert_close, normal, scramble, with_gradients
from tests.models import step_of
from tests.pairs import SHAPE, STACKS, pair

X = torch.tensor(array(SHAPE))
X[0, 3:] = 0


def grad(f):
    def gradient(x):
        x = x if x.requires_grad else x.clone().requires_grad_()
        return torch.autograd.grad((f(x).sin() * X).sum(), x, create_graph=True)[0]

    return gradient


def forward_mode(f):
    def tangent(x):
        with torch.autograd.forward_ad.dual_level():
            y = f(torch.autograd.forward_ad.make_dual(x, X.flip(0)))
            return torch.autograd.forward_ad.unpack_dual(y).tangent

    return tangent


def strided(f):
    def step(x):
        x = x.permute(2, 0, 1).contiguous().permute(1, 2, 0).requires_grad_()
        return torch.autograd.grad(f(x), x, X[:1].expand(SHAPE))[0]

    return step


TRANSFORMS = {
    "strided": strided,
    "double backward": lambda f: grad(grad(f)),
    "forward mode": forward_mode,
    "batched jacobian": lambda f: (
        lambda x: torch.autograd.functional.jacobian(f, x, vectorize=True)
    ),
    "func.grad": lambda f: torch.func.grad(lambda x: (f(x).sin() * X).sum()),
    "checkpoint": lambda f: strided(
        lambda x: torch.utils.checkpoint.checkpoint(f, x, use_reentrant=False)
    ),
    "inference mode": lambda f: torch.inference_mode()(f),
}


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("name", STACKS)
@pytest.mark.matrix
def test_transforms(native, name, transform):
    assert_close(*(TRANSFORMS[transform](f)(X) for f in pair(name)), 1e-4)


def test_known_higher_derivatives(engine):
    x = torch.tensor([0.0, 1, 3], requires_grad=True)
    (first,) = torch.autograd.grad(
        kf.ops.batch_norm(x[:, None], engine=engine).y[0, 0], x, create_graph=True
    )
    expected = [
        np.array([0.2292036, -0.3434622, 0.1142585]),
        np.array([0.1963340, -0.1797768, -0.0165572]),
    ]
    assert_close([first, torch.autograd.grad(first[0], x)[0]], expected)


def network(name):
    return scramble(keras.Sequential([keras.Input(SHAPE[1:]), *STACKS[name]()]))


COMPILED = {
    "fused": lambda: kf.FusedBatchNormalization(activation="relu"),
    "layer": lambda: kf.FusedLayerNormalization(),
    "packed": lambda: kf.PackedGRU(3),
    "accelerated": lambda: kf.accelerate(network("chain")),
}


traceable = pytest.mark.skipif(
    keras.version().startswith("3.12.") and torch.__version__ < "2.7",
    reason="this PyTorch cannot trace this Keras's `Layer.__call__`",
)


@traceable
@pytest.mark.parametrize("name", COMPILED)
def test_compile_keeps_the_kernels_in_one_graph(native, name):
    layer, graphs = COMPILED[name](), []
    layer(X)

    def record(graph, inputs):
        graphs.append("".join(module.code for module in graph.modules()))
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch.compiler.reset()
    compiled = torch.compile(lambda x: layer(x, training=True), backend=record, fullgraph=True)
    expected = with_gradients(lambda x: layer(x, training=True), [X], layer.trainable_weights)
    assert_close(with_gradients(compiled, [X], layer.trainable_weights), expected)
    assert "fusednorm.kernel" in graphs[0]


@pytest.mark.slow
def test_fit_with_jit_compile(native):
    def trained(model, jit):
        model.compile(keras.optimizers.SGD(0.1), "mse", jit_compile=jit)
        model.fit(
            array((10, 5, 4)), array((10, 5, 4), seed=1), batch_size=4, shuffle=False, verbose=0
        )
        return model.get_weights()

    torch.compiler.reset()
    assert_close(
        trained(kf.accelerate(network("chain")), True), trained(network("chain"), False), 1e-4
    )


@pytest.mark.parametrize("name", COMPILED)
def test_keras_infers_shapes_on_meta_tensors(native, name):
    class Wrapper(keras.Layer):
        def __init__(self):
            super().__init__()
            self.inner = COMPILED[name]()

        def call(self, x):
            return self.inner(x, training=True)

    x = keras.Input(SHAPE[1:])
    model = keras.Model(x, Wrapper()(x))
    assert model.output_shape[1:] == model(X).shape[1:] and torch.isfinite(model(X)).all()


@traceable
def test_an_export_holds_nothing_of_ours(native):
    model = kf.accelerate(network("chain"))
    exported = torch.export.export(model, (X,))
    assert "fusednorm" not in exported.graph_module.code
    assert_close(exported.module()(X), model(X))


def test_a_forward_hook_sees_its_layers_own_output(native):
    models, seen = [kf.accelerate(network("chain")), network("chain")], []
    for model in models:
        model.layers[0].register_forward_hook(lambda _, __, output: seen.append(output))
        model(X)
    assert_close(*seen)


def test_statistics_may_be_updated_before_the_backward_pass(native):
    def step(model):
        return with_gradients(
            lambda x: model(x) + model(x + 1, training=True), [X], model.trainable_weights
        )

    assert_close(step(kf.accelerate(network("chain"))), step(network("chain")), 1e-4)


@pytest.mark.parametrize(
    ("name", "kernel"),
    [
        ("batch", "batch_norm"),
        ("frozen", "batch_norm"),
        ("group", "group_norm"),
        ("layer", "layer_norm"),
        ("rms", "rms_norm"),
        ("lstm", "lstm"),
        ("gru", "gru"),
        ("chain", "batch_norm"),
    ],
)
def test_a_gpu_gets_the_vendors_kernel(ran, monkeypatch, name, kernel):
    """No GPU runs here, but the same calls run on a CPU."""
    expected = step_of(network(name), normal(SHAPE), True)
    monkeypatch.setattr(backend, "site", lambda x=None: Site(on_gpu=True), raising=False)
    with torch.profiler.profile() as profile:
        actual = step_of(kf.accelerate(network(name)), normal(SHAPE), True)
    assert_close(actual, expected, 1e-4)
    assert {engine for engine, _ in ran} == {"cudnn"} and not ran.kernels
    assert {f"aten::{kernel}", f"aten::native_{kernel}"} & {
        event.name for event in profile.events()
    }


def test_no_kernel_is_handed_another_devices_memory(native):
    with pytest.raises(RuntimeError, match="meta"):  # PyTorch's own, from the plain formulas.
        kf.ops.layer_norm(X, torch.ones(4, device="meta"))
