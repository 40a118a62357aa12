"""A state dict is loaded only in the layouts that are known to be right."""

import json

import keras
import pytest
from keras import layers, ops

import keras_fusednorm as kf
from tests.helpers import array, assert_close, assert_same, stack
from tests.loading import refused
from tests.weights.test_proof import graph, trained

torch = pytest.importorskip("torch")
nn = torch.nn
VECTORS = array((2, 5))


def channels_last(module, x):
    x = torch.tensor(x)
    return module.eval()(x.permute(0, 3, 1, 2) if x.ndim == 4 else x).permute(0, 2, 3, 1).detach()


class Unflatten(layers.Layer):
    def call(self, x):
        return ops.reshape(x, (-1, 4, 4, 8))


class Generator(keras.Model):
    def __init__(self):
        super().__init__()
        self.dense, self.conv = layers.Dense(128), layers.Conv2D(3, 1)

    def call(self, x):
        return self.conv(ops.reshape(self.dense(x), (-1, 4, 4, 8)))


def generator(*between):
    return stack((5,), layers.Dense(128), *between, layers.Conv2D(3, 1))


GENERATORS = {
    "resizing": (
        [nn.Upsample(scale_factor=2)],
        lambda: generator(layers.Reshape((4, 4, 8)), layers.Resizing(8, 8, "nearest")),
    ),
    "group norm": (
        [nn.GroupNorm(2, 8)],
        lambda: generator(layers.Reshape((4, 4, 8)), layers.GroupNormalization(2, epsilon=1e-5)),
    ),
    "own layer": ([], lambda: generator(Unflatten())),
    "subclass": ([], Generator),
}


@pytest.mark.parametrize("name", GENERATORS)
def test_a_vector_that_becomes_an_image_out_of_sight(name):
    between, make = GENERATORS[name]
    parts = nn.Linear(5, 128), nn.Unflatten(1, (8, 4, 4)), *between, nn.Conv2d(8, 3, 1)
    module, model = trained(nn.Sequential(*parts)), make()
    model(VECTORS)
    refused(model, module.state_dict(), "flatten")
    kf.load_weights(model, module.state_dict(), flatten="channels_first")
    assert_close(model(VECTORS), channels_last(module, VECTORS))
    assert kf.load_weights(model, module, example=VECTORS).proved


def test_a_vector_that_becomes_a_sequence_stays_as_it_is():
    module = nn.Sequential(nn.Linear(5, 12), nn.Unflatten(1, (3, 4)), nn.Linear(4, 2))
    model = stack((5,), layers.Dense(12), layers.Reshape((3, 4)), layers.Dense(2))
    kf.load_weights(model, module.state_dict(), flatten="channels_first")
    assert_close(model(VECTORS), module(torch.tensor(VECTORS)).detach())


@pytest.mark.parametrize(
    ("size", "stride"), [(2, 1), (3, 1), (2, 2), (3, 2), (4, 2), (5, 2), (5, 3)]
)
@pytest.mark.parametrize("extra", [None, 0, 1])
def test_a_transposed_convolution_is_right_or_refused(size, stride, extra):
    if extra and stride == 1:
        pytest.skip("PyTorch has no such module")
    padding = (size - stride + 1) // 2 if extra is None else size // 2
    module = nn.ConvTranspose2d(3, 4, size, stride, padding, extra or 0)
    model = stack((6, 6, 3), layers.Conv2DTranspose(4, size, stride, "same", output_padding=extra))
    if extra is None and (size - stride) % 2 == 0:
        kf.load_weights(model, module.state_dict())
        assert_close(model(x := array((2, 6, 6, 3))), channels_last(module, x))
    else:
        refused(model, module.state_dict(), "padding")


@pytest.mark.parametrize(
    ("kind", "make"),
    [
        ("activation", layers.LeakyReLU),
        ("activation", lambda: layers.Activation("leaky_relu")),
        ("padding", lambda: layers.MaxPooling2D(2, 1, "same")),
        ("padding", lambda: layers.MaxPooling2D(3, 2, "same")),
        ("epsilon", lambda: layers.LayerNormalization(center=False, scale=False)),
    ],
)
def test_an_export_has_the_doubts_of_a_load(kind, make):
    model = stack((6, 6, 3), layers.Conv2D(2, 1), make(), layers.Conv2D(3, 1))
    with pytest.raises(kf.CheckpointError, match=f"- {kind}: "):
        kf.to_state_dict(model)
    refused(model, kf.to_state_dict(model, accept=kind), f"- {kind}: ")


def test_a_square_matrix_beside_one_that_is_in_by_out():
    state = {"a.weight": array((5, 8)), "a.bias": array(8), "b.weight": array((8, 8))}
    model = stack((5,), layers.Dense(8, name="a"), layers.Dense(8, use_bias=False, name="b"))
    refused(model, state, "b: other matrices in the file are")


@pytest.mark.parametrize("owner", ["attn.", ""])
@pytest.mark.parametrize(
    "extra", [{"qkv.lora_A.weight": (2, 8)}, {"qkv.scale": (1,)}, {"q_bias": (8,)}]
)
def test_no_part_of_an_attention_module_is_dropped(owner, extra):
    def network(x):
        return layers.Dense(3)(layers.MultiHeadAttention(2, 4, use_bias=False, name="attn")(x, x))

    shapes = {"qkv.weight": (24, 8), "proj.weight": (8, 8)}
    state, model = (
        {owner + k: array(v) for k, v in shapes.items()},
        graph(array((1, 5, 8)), network),
    )
    kf.load_weights(model, state | {"fc.weight": array((7, 8))}, strict=False)
    state |= {owner + key: array(shape) for key, shape in extra.items()}
    refused(model, state, "part of a layer that was loaded", strict=False)


def test_a_joint_projection_with_fewer_key_heads_goes_both_ways():
    state = {"attn.qkv.weight": array((40, 24)), "attn.proj.weight": array((24, 24))}
    layer = layers.GroupQueryAttention(4, 6, 2, use_bias=False, name="attn")
    kf.load_weights(model := graph(array((1, 5, 24)), lambda x: layer(x, x)), state)
    assert_same([layer.get_weights()[2].reshape(24, 8)], [state["attn.qkv.weight"][32:].T])
    assert_same(list(kf.to_state_dict(model).values()), list(state.values()))


class TiedHead(layers.Layer):
    def __init__(self, table):
        super().__init__()
        self.table = table

    def call(self, x):
        return x @ ops.transpose(self.table.embeddings)


@pytest.mark.parametrize("strict", [True, False])
def test_a_tied_model_takes_only_a_head_that_is_its_embedding(strict):
    table = layers.Embedding(9, 4, name="wte")
    model = graph(array((1, 3)).astype("int32"), lambda x: TiedHead(table)(table(x)))
    state = {"model.wte.weight": array((9, 4))}
    kf.load_weights(model, state | {"head.weight": array((9, 4))}, strict=strict)
    refused(model, state | {"head.weight": array((9, 4), 1)}, "tied", strict=strict)


@pytest.mark.parametrize("has_head", [True, False])
@pytest.mark.parametrize("name", ["wte", None])
def test_tied_weights_that_safetensors_wrote_once(has_head, name, tmp_path):
    module = nn.ModuleDict({"wte": nn.Embedding(9, 4), "head": nn.Linear(4, 9, bias=False)})
    module["head"].weight = module["wte"].weight
    pytest.importorskip("safetensors.torch").save_model(module, path := tmp_path / "m.safetensors")
    head = [layers.Dense(9, use_bias=False, name="head")] * has_head
    model = stack((3,), layers.Embedding(9, 4, name=name), *head, dtype="int32")
    assert kf.load_weights(model, path).left_over == []
    table = module["wte"].weight.detach().numpy()
    assert_same(model.get_weights(), [table, table.T][: 1 + has_head])


@pytest.mark.parametrize("ending", ["bin", "safetensors"])
def test_a_shard_gives_only_what_its_index_asks_of_it(ending, tmp_path):
    save = torch.save if ending == "bin" else pytest.importorskip("safetensors.torch").save_file
    states = {f"{name}.{ending}": dict(nn.Linear(5, 3).state_dict()) for name in "ab"}
    for name, state in states.items():
        save(state, tmp_path / name)
    places, index = dict(zip(("bias", "weight"), states)), tmp_path / "model.index.json"
    index.write_text(json.dumps({"weight_map": places}))
    kf.load_weights(model := stack((5,), layers.Dense(3)), index)
    assert_same(
        model.get_weights(), [states[places["weight"]]["weight"].T, states[places["bias"]]["bias"]]
    )
    index.write_text(json.dumps({"weight_map": places | {"other.weight": places["bias"]}}))
    refused(model, index, "has no such tensor")
