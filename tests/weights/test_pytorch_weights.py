"""State dicts in and out, with `torch.nn` as the oracle."""

import json
import os

import keras
import numpy as np
import pytest
import safetensors.numpy
from keras import layers

import keras_fusednorm as kf
from tests.helpers import array, assert_close, assert_same, scramble, stack
from tests.loading import refused

torch = pytest.importorskip("torch")
nn = torch.nn
NORM = {"epsilon": 1e-5}
BATCH = {"epsilon": 1e-5, "momentum": 0.9}


def random_values(module):
    generator = torch.Generator().manual_seed(0)
    for value in module.state_dict().values():
        if value.is_floating_point():
            value.copy_(torch.rand(value.shape, generator=generator) * 0.6 + 0.1)
            value.mul_(
                1 if value.ndim == 1 else torch.randn(value.shape, generator=generator).sign()
            )
    return module.eval()


def tensors(state):
    return {key: torch.from_numpy(value) for key, value in state.items()}


def separable():
    module = nn.Sequential()
    module.add_module("depthwise", nn.Conv2d(4, 8, 3, groups=4, bias=False))
    module.add_module("pointwise", nn.Conv2d(8, 5, 1))
    return module


def both_ways(kind, **options):
    return [layers.Bidirectional(kind(4, return_sequences=True, **options)) for _ in range(2)]


DEEP = {"num_layers": 2, "bidirectional": True, "batch_first": True}
# The rank of the input, the module, and the layers that compute the same.
CASES = {
    "square dense": (2, lambda: nn.Linear(4, 4), lambda: [layers.Dense(4)]),
    "einsum": (
        2,
        lambda: nn.Linear(4, 6),
        lambda: [layers.EinsumDense("ab,bcd->acd", (2, 3), bias_axes="cd"), layers.Reshape((6,))],
    ),
    "conv 1": (3, lambda: nn.Conv1d(4, 4, 4), lambda: [layers.Conv1D(4, 4)]),
    "grouped conv 2": (
        4,
        lambda: nn.Conv2d(4, 6, (3, 2), groups=2),
        lambda: [layers.Conv2D(6, (3, 2), groups=2)],
    ),
    "conv 3": (
        5,
        lambda: nn.Conv3d(4, 2, 2, bias=False),
        lambda: [layers.Conv3D(2, 2, use_bias=False)],
    ),
    "depthwise 1": (
        3,
        lambda: nn.Conv1d(4, 8, 3, groups=4),
        lambda: [layers.DepthwiseConv1D(3, depth_multiplier=2)],
    ),
    "depthwise 2": (
        4,
        lambda: nn.Conv2d(4, 12, 3, groups=4),
        lambda: [layers.DepthwiseConv2D(3, depth_multiplier=3)],
    ),
    "separable": (4, separable, lambda: [layers.SeparableConv2D(5, 3, depth_multiplier=2)]),
    "transposed 1": (
        3,
        lambda: nn.ConvTranspose1d(4, 4, 3),
        lambda: [layers.Conv1DTranspose(4, 3)],
    ),
    "transposed 2": (
        4,
        lambda: nn.ConvTranspose2d(4, 3, 3, 2),
        lambda: [layers.Conv2DTranspose(3, 3, 2)],
    ),
    "prelu": (4, lambda: nn.PReLU(4), lambda: [layers.PReLU(shared_axes=[1, 2])]),
    "batch norm": (4, lambda: nn.BatchNorm2d(4), lambda: [layers.BatchNormalization(**BATCH)]),
    "fused batch norm": (
        3,
        lambda: nn.BatchNorm1d(4, affine=False),
        lambda: [kf.FusedBatchNormalization(scale=False, center=False, **BATCH)],
    ),
    "packed batch norm": (
        2,
        lambda: nn.BatchNorm1d(4),
        lambda: [kf.PackedBatchNormalization(**BATCH)],
    ),
    "group norm": (4, lambda: nn.GroupNorm(2, 4), lambda: [kf.FusedGroupNormalization(2, **NORM)]),
    "layer norm": (
        2,
        lambda: nn.LayerNorm(4, bias=False),
        lambda: [layers.LayerNormalization(center=False, **NORM)],
    ),
    "rms norm": (2, lambda: nn.RMSNorm(4, 1e-5), lambda: [kf.FusedRMSNormalization(**NORM)]),
    "lstm": (3, lambda: nn.LSTM(4, 4, **DEEP), lambda: both_ways(layers.LSTM)),
    "gru": (3, lambda: nn.GRU(4, 4, **DEEP), lambda: both_ways(layers.GRU)),
    "gru without bias": (
        3,
        lambda: nn.GRU(4, 4, bias=False, **DEEP),
        lambda: both_ways(layers.GRU, use_bias=False),
    ),
    "packed lstm": (
        3,
        lambda: nn.LSTM(4, 4, 3, batch_first=True),
        lambda: [kf.PackedLSTM(4, 3, False, True)],
    ),
    "packed gru": (3, lambda: nn.GRU(4, 4, **DEEP), lambda: [kf.PackedGRU(4, 2, True, True)]),
    "packed rnn": (3, lambda: nn.RNN(4, 4, **DEEP), lambda: [kf.PackedSimpleRNN(4, 2, True, True)]),
}


@pytest.mark.parametrize("name", CASES)
def test_there_and_back(name):
    rank, make, parts = CASES[name]
    x, module = array((2, *[5] * (rank - 2), 4)), random_values(make())
    model = stack(x.shape[1:], *parts())

    def run(module):
        if isinstance(module, nn.RNNBase):
            return module(torch.tensor(x))[0].detach().numpy()
        return module(torch.tensor(x).movedim(-1, 1)).movedim(1, -1).detach().numpy()

    kf.load_weights(model, module.state_dict())
    assert_close(model(x), run(module))
    other = nn.ModuleDict({"part": make()}).eval()
    names = {"part": [layer.name for layer in model.layers if layer.weights]}
    other.load_state_dict(tensors(kf.to_state_dict(model, names)), strict=True)
    assert_close(run(other["part"]), run(module))


def text_model():
    parts = [layers.Embedding(9, 3, name="words"), kf.PackedGRU(3, 2, name="rnn")]
    return stack(
        (5,),
        *parts,
        stack((3,), layers.Dense(3, name="a"), layers.Dense(3, name="b")),
        dtype="int32",
    )


def test_convert_writes_what_a_module_of_the_same_names_loads(cli, tmp_path):
    model, ids = scramble(text_model()), np.arange(10).reshape(2, 5) % 9
    model.layers[-1].name = "head"
    model.save(tmp_path / "m.keras")
    cli("convert", tmp_path / "m.keras", tmp_path / "m.safetensors")
    head = nn.ModuleDict({"b": nn.Linear(3, 3), "a": nn.Linear(3, 3)})
    net = nn.ModuleDict(
        {"words": nn.Embedding(9, 3), "rnn": nn.GRU(3, 3, 2, batch_first=True), "head": head}
    )
    net.load_state_dict(
        tensors(safetensors.numpy.load_file(tmp_path / "m.safetensors")), strict=True
    )
    expected = head["b"](head["a"](net["rnn"](net["words"](torch.tensor(ids)))[0][:, -1]))
    assert_close(model(ids), expected.detach().numpy())


@pytest.mark.parametrize(
    "how", ["plain", "legacy", "wrapped", "parallel", "bfloat16", "safetensors", "shards"]
)
def test_files_as_people_save_them(how, tmp_path):
    from safetensors.torch import save_file

    block = nn.ModuleDict({"b": nn.Linear(3, 3), "a": nn.Linear(3, 3)})
    state = random_values(nn.ModuleDict({"block": block})).bfloat16().float().state_dict()
    path, half = (
        tmp_path / "pytorch_model.bin",
        {key: value.bfloat16() for key, value in state.items()},
    )
    adam = torch.optim.Adam(block.parameters())
    if how == "safetensors":
        save_file(half, path := tmp_path / "model.safetensors")
    elif how == "shards":
        places = {key: f"model-0000{i}-of-00004.safetensors" for i, key in enumerate(state)}
        for key, file in places.items():
            save_file({key: state[key]}, tmp_path / file)
        (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
        path = tmp_path
    else:
        saved = {
            "wrapped": {
                "epoch": 3,
                "loss": torch.ones(()),
                "state_dict": state,
                "optimizer": adam.state_dict(),
            },
            "parallel": {f"module.{key}": value for key, value in state.items()},
            "bfloat16": half,
        }.get(how, state)
        torch.save(saved, path, _use_new_zipfile_serialization=how != "legacy")
    model = stack((3,), layers.Dense(3, name="block_a"), layers.Dense(3, name="block_b"))
    assert kf.load_weights(model, path).format == "pytorch"
    assert_same(
        [layer.kernel for layer in model.layers],
        [state[f"block.{n}.weight"].numpy().T for n in "ab"],
    )


def test_no_code_runs(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"weight": Payload()}, tmp_path / "m.pt")
    refused(stack((3,), layers.Dense(3)), tmp_path / "m.pt", "running its code")
    assert not (tmp_path / "ran").exists()


def test_what_does_not_fit_is_refused():
    state, dense = nn.Sequential(nn.Linear(3, 3)).state_dict(), stack((3,), layers.Dense(3))
    refused(dense, {"model": state, "ema": state}, "Several scopes")
    deep = nn.ModuleList([nn.ModuleDict({"fc": nn.Linear(3, 3)}) for _ in range(3)]).state_dict()
    refused(stack((3,), *(layers.Dense(3, name=f"{i}_fc") for i in "01")), deep, "more layers")
    refused(
        stack((5, 3), layers.GRU(3, reset_after=False)), nn.GRU(3, 3).state_dict(), "no conversion"
    )
    refused(stack((5, 3), layers.LSTM(3)), nn.LSTM(3, 3, proj_size=2).state_dict(), "projection")
    flat = {"rnn.flat": nn.utils.parameters_to_vector(nn.LSTM(3, 3, 2).parameters())}
    refused(stack((5, 3), kf.PackedLSTM(3, 2)), flat, "parameters_to_vector")
    with pytest.raises(NotImplementedError, match="reset_after=False"):
        kf.to_state_dict(stack((5, 3), layers.GRU(3, reset_after=False)))


def test_what_a_state_dict_cannot_say_is_refused_all_at_once():
    net = nn.Sequential(nn.Conv2d(1, 2, 3, 2, 1), nn.BatchNorm2d(2), nn.RMSNorm(2), nn.Linear(2, 8))
    model = stack(
        (4, 4, 1),
        layers.Conv2D(2, 3, 2, "same", name="conv"),
        layers.BatchNormalization(name="batch"),
        layers.AveragePooling2D(3, 1, "same", name="pool"),
        layers.RMSNormalization(name="rms"),
        layers.Dense(8),
    )
    message = refused(model, net.state_dict(), r"accept=\('epsilon', 'padding'\)$")
    assert all(f" {name}: " in message for name in ("conv", "batch", "pool", "rms"))
    assert "momentum" not in message
    refused(model, net.state_dict(), "unevenly", accept="epsilon")
    report = kf.load_weights(model, net.state_dict(), accept=("epsilon", "padding"))
    assert len(report.warnings) == 5 and "momentum" in report.warnings[-1]
    refused(model, net.state_dict(), "takes any of", ValueError, accept="everything")


@pytest.mark.parametrize(
    ("make", "kind"),
    [
        (lambda **o: layers.LSTM(3, **o), {"recurrent_activation": "hard_sigmoid"}),
        (lambda **o: kf.PackedGRU(3, **o), {"activation": "relu"}),
        (lambda **o: layers.SimpleRNN(3, **o), {"go_backwards": True}),
        (lambda **o: layers.LayerNormalization(center=False, **NORM, **o), {"rms_scaling": True}),
    ],
)
def test_what_no_module_computes_is_refused_both_ways(make, kind):
    state, model = (
        kf.to_state_dict(stack((5, 3), make(name="a"))),
        stack((5, 3), make(name="a", **kind)),
    )
    refused(model, state, "PyTorch")
    with pytest.raises(kf.CheckpointError, match="PyTorch"):
        kf.to_state_dict(model)
    assert kf.to_state_dict(model, accept=("activation", "setting")).keys() == state.keys()


REPARAMETRIZED = {
    "weight_norm": lambda m: nn.utils.parametrizations.weight_norm(m),
    "weight_norm on one axis": lambda m: nn.utils.weight_norm(m, dim=1),
    "weight_norm on all": lambda m: nn.utils.weight_norm(m, dim=None),
    "spectral_norm": lambda m: nn.utils.parametrizations.spectral_norm(m),
    "old spectral_norm": lambda m: nn.utils.spectral_norm(m),
    "pruned": lambda m: pytest.importorskip("torch.nn.utils.prune").l1_unstructured(m, "weight", 5),
}


@pytest.mark.parametrize("name", REPARAMETRIZED)
@pytest.mark.parametrize("kind", ["Conv1D", "Conv1DTranspose"])
def test_a_weight_that_pytorch_computes(name, kind):
    plain = (nn.Conv1d if kind == "Conv1D" else nn.ConvTranspose1d)(4, 4, 3)
    module, x = random_values(REPARAMETRIZED[name](plain)), array((2, 5, 4))
    kf.load_weights(model := stack((5, 4), getattr(layers, kind)(4, 3)), module.state_dict())
    assert_close(model(x), module(torch.tensor(x).mT).mT.detach().numpy())


class Gain(keras.Layer):
    def __init__(self, role, **kwargs):
        super().__init__(**kwargs)
        self.role = role

    def build(self, shape):
        self.vector = self.add_weight(shape[-1:], name=self.role)

    def call(self, x):
        return x * self.vector


def test_parameters_of_ones_own_go_in_and_out():
    keys = ["ls.gamma", "block.gamma_1", "block.gamma_2", "gain"]
    state = {key: array(4, seed) for seed, key in enumerate(keys)}
    model = stack(
        (4,), *(Gain("gamma", name=n) for n in ("gain", "block_gamma_2", "block_gamma_1", "ls"))
    )
    kf.load_weights(model, state)
    assert_same(model.get_weights(), list(state.values())[::-1])
    assert_same([kf.to_state_dict(model)[key] for key in keys], list(state.values()))


@pytest.mark.parametrize(
    "wrapper", ["module", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"]
)
def test_wrappers_are_seen_through_but_never_make_two_keys_one(wrapper):
    a, b = array((3, 3), 1), array((3, 3), 2)
    model = stack((3,), *(layers.Dense(3, use_bias=False, name=n) for n in ("x_a", "x_b")))
    kf.load_weights(model, {f"x.b.{wrapper}.weight": b, f"{wrapper}.x.{wrapper}.a.weight": a})
    assert_same(model.get_weights(), [a.T, b.T])
    one = stack((3,), layers.Dense(3, use_bias=False, name="fc"))
    twice = {"module.fc.weight": a, f"module.{wrapper}.fc.weight": b}
    refused(one, twice, f"left_over: '{wrapper}/fc'")
    kf.load_weights(one, twice, strict=False)
    assert_same(one.get_weights(), [a.T])


def test_names_as_a_function_and_back_out():
    net = random_values(
        nn.ModuleDict({"last": nn.Linear(3, 3), "body": nn.Sequential(nn.Linear(3, 3))})
    )
    model = stack(
        (3,), layers.Normalization(name="scaling"), *(layers.Dense(3, name=n) for n in "ab")
    )
    rename = {"body.0": "a", "last": "b"}.get
    with pytest.raises(ValueError, match="cannot be run backwards"):
        kf.to_state_dict(model, rename, skip="scaling")
    kf.load_weights(model, net.state_dict(), strict=False, names=rename)
    with pytest.raises(NotImplementedError, match=r"skip=\['scaling'\]"):
        kf.to_state_dict(model, rename)
    state = kf.to_state_dict(model, rename, skip="scaling")
    assert state.keys() == net.state_dict().keys()
    assert_same(
        [state[key] for key in net.state_dict()], [v.numpy() for v in net.state_dict().values()]
    )


def test_a_partial_load_fills_a_wrapped_backbone_and_keeps_its_dots():
    names = ("bn1", "layer1.0.bn1", "layer1.1.bn1")
    state = {
        f"{name}.{role}": np.abs(array(4, seed))
        for seed, name in enumerate(names)
        for role in ("weight", "bias", "running_mean", "running_var")
    }
    base = stack(
        (4,), *(layers.BatchNormalization(name=n.replace(".", "_"), **BATCH) for n in names)
    )
    model = stack((4,), base, layers.Dense(2, name="head"))
    report = kf.load_weights(model, state | {"fc.weight": array((9, 4))}, strict=False)
    assert report.missing == ["head/kernel", "head/bias"]
    assert_same(base.get_weights(), list(state.values()))
    assert kf.to_state_dict(model, {"": base.name}).keys() > state.keys()


def test_narrow_floats(tmp_path):
    from safetensors.torch import save_file

    state = {
        key: value.to(torch.float8_e4m3fn) for key, value in nn.Linear(4, 3).state_dict().items()
    }
    save_file(state, tmp_path / "m.safetensors")
    kf.load_weights(model := stack((4,), layers.Dense(3, dtype="bfloat16", name="fc")), tmp_path)
    back = tensors(kf.to_state_dict(model))
    assert all(torch.equal(back[f"fc.{key}"], value.float()) for key, value in state.items())
    refused(
        model, state | {"weight_scale": torch.ones(())}, "left_over: 'weight_scale'", strict=False
    )


def test_a_sound_file_that_is_not_read_is_not_called_damaged(tmp_path):
    net, model = nn.Linear(4, 3), stack((4,), layers.Dense(3))
    torch.jit.script(net).save(tmp_path / "script")
    torch.export.save(torch.export.export(net, (torch.ones(1, 4),)), tmp_path / "program.pt2")
    torch.save(net, tmp_path / "module")
    np.savez(tmp_path / "arrays.npz", np.ones(3))
    (tmp_path / "graph.onnx").write_bytes(b"\x08\x07\x12\x07pytorch")
    for file in tmp_path.iterdir():
        assert "damaged" not in refused(model, file, "state_dict|not a checkpoint").removeprefix(
            str(file)
        )
