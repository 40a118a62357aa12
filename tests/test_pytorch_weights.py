"""State dicts in and out, with `torch.nn` as the oracle."""

import json
import os

import numpy as np
import pytest
import safetensors.numpy
from keras import layers

import keras_fusednorm as kf
from tests.helpers import array, assert_close, assert_same, scramble, stack
from tests.loading import no_doubts, refused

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

    with no_doubts():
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
    with no_doubts():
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


def test_the_report_warns_of_what_a_state_dict_cannot_say():
    net = nn.Sequential(nn.Conv2d(1, 2, 3, 2, 1), nn.BatchNorm2d(2), nn.Flatten(), nn.Linear(8, 8))
    parts = [
        layers.Conv2D(2, 3, 2, "same"),
        layers.BatchNormalization(),
        layers.Flatten(),
        layers.Dense(8),
    ]
    with pytest.warns(kf.LoadWarning):
        report = kf.load_weights(stack((4, 4, 1), *parts), net.state_dict())
    assert all(word in str(report) for word in ("epsilon", "momentum", "same", "flatten", "square"))
    assert len(report.warnings) == 4 and not report.guesses
