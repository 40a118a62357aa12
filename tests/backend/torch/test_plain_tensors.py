"""A kernel sees only tensors that have memory of their own."""

import pytest
import torch
from keras import layers
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

import keras_fusednorm as kf
from tests.helpers import assert_close, normal, scramble, stack

NORMS = [layers.BatchNormalization, layers.LayerNormalization, lambda: layers.GroupNormalization(2)]


@pytest.mark.parametrize("norm", NORMS)
def test_a_gradient_penalty_under_an_l1_loss(native, norm):
    """The second derivative of `abs` is a tensor of zeros that has no memory."""
    model, x = scramble(stack((8,), layers.Dense(8), norm())), normal((4, 8)).requires_grad_()

    def penalty():
        (dx,) = torch.autograd.grad(model(x, training=True).abs().mean(), x, create_graph=True)
        return torch.autograd.grad(dx.square().sum(), x)[0]

    expected = penalty()
    kf.accelerate(model)
    assert_close(penalty(), expected)


@pytest.mark.parametrize("norm", NORMS)
def test_make_fx_records_the_computation(native, norm):
    model, x = kf.accelerate(scramble(stack((8,), norm()))), normal((4, 8))
    assert_close(make_fx(lambda x: model(x))(normal((4, 8), seed=1))(x), model(x))


def test_fake_tensors(native):
    with FakeTensorMode(allow_non_fake_inputs=True):
        assert kf.ops.layer_norm(torch.empty(4, 8)).shape == (4, 8)


def test_a_packed_layer_exports_to_onnx_only_with_a_fixed_length(tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    free, fixed = (stack((steps, 4), kf.PackedLSTM(4)) for steps in (None, 9))
    x, path = normal((2, 9, 4)), tmp_path / "net.onnx"
    free(x), fixed(x)
    with pytest.raises(ValueError, match="fixed number of steps"):
        free.export(path, format="onnx", verbose=False)
    fixed.export(path, format="onnx", verbose=False)
    session = onnxruntime.InferenceSession(path)
    assert_close(session.run(None, {session.get_inputs()[0].name: x.numpy()})[0], fixed(x))
