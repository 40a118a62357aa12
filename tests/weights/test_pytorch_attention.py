"""Attention in and out, with PyTorch's own modules as the oracle."""

import keras
import pytest
from keras import layers

import keras_fusednorm as kf
from tests.helpers import array, assert_close, assert_same, scramble
from tests.loading import refused
from tests.weights.test_pytorch_weights import random_values, tensors

torch = pytest.importorskip("torch")
nn = torch.nn
X, MEMORY = array((2, 5, 8)), array((2, 3, 8), 1)


def run(module, *arrays):
    with torch.no_grad():
        return keras.tree.flatten(module(*map(torch.tensor, arrays)))[0].numpy()


def assert_goes_back(model, state, names=None):
    back = kf.to_state_dict(model, names)
    assert back.keys() == state.keys()
    assert_same([back[key] for key in state], [value.numpy() for value in state.values()])


def self_attention(layer):
    return keras.Model(x := keras.Input((5, 8)), layer(x, x))


@pytest.mark.parametrize("options", [{}, {"bias": False}, {"kdim": 6, "vdim": 4}], ids=str)
def test_multihead_attention(options):
    net = nn.MultiheadAttention(8, 2, batch_first=True, **options).eval()
    key, value = (array((2, 3, size), size) for size in (net.kdim, net.vdim))

    def make():
        inputs = [keras.Input(x.shape[1:]) for x in (X, value, key)]
        layer = layers.MultiHeadAttention(2, 4, use_bias="bias" not in options, name="attn")
        return keras.Model(inputs, layer(*inputs))

    old, new = scramble(make()), make()
    net.load_state_dict(tensors(kf.to_state_dict(old, {"": "attn"})))
    assert_close(old([X, value, key]), run(net, X, key, value))
    kf.load_weights(new, net.state_dict())
    assert_same(new.get_weights(), old.get_weights())


def test_what_keras_attention_lacks_is_refused():
    state = nn.MultiheadAttention(8, 2, add_bias_kv=True).state_dict()
    refused(self_attention(layers.MultiHeadAttention(2, 4)), state, "bias_k", strict=False)


@pytest.mark.parametrize("decodes", [False, True])
def test_transformer_layers(decodes):
    kind = nn.TransformerDecoderLayer if decodes else nn.TransformerEncoderLayer
    net = random_values(nn.ModuleList([kind(8, 2, 16, batch_first=True) for _ in range(2)]))
    inputs = x, memory = [keras.Input((5, 8)), keras.Input((3, 8))]
    for i in range(2):
        norms = (layers.LayerNormalization(epsilon=1e-5, name=f"{i}_norm{n}") for n in "123")
        x = next(norms)(x + layers.MultiHeadAttention(2, 4, name=f"{i}_self_attn")(x, x))
        if decodes:
            cross = layers.MultiHeadAttention(2, 4, name=f"{i}_multihead_attn")
            x = next(norms)(x + cross(x, memory))
        hidden = layers.Dense(16, "relu", name=f"{i}_linear1")(x)
        x = next(norms)(x + layers.Dense(8, name=f"{i}_linear2")(hidden))
    model, rest = keras.Model(inputs[: 1 + decodes], x), [MEMORY] * decodes
    kf.load_weights(model, net.state_dict())
    assert_close(model([X, *rest]), run(net[1], run(net[0], X, *rest), *rest))
    assert_goes_back(model, net.state_dict())


def attend(query, key, value, output):
    q, k, v = (
        torch.tensor(run(m, X)).unflatten(-1, (-1, 4)).transpose(1, 2) for m in (query, key, value)
    )
    k, v = (each.repeat_interleave(2 // each.shape[1], 1) for each in (k, v))
    mixed = nn.functional.scaled_dot_product_attention(q, k, v)
    return run(output, mixed.transpose(1, 2).flatten(2).numpy())


def under(names, parts):
    return {
        f"attn.{name}.{role}": value
        for name, part in sorted(zip(names, parts), key=lambda pair: pair[0])
        for role, value in part.state_dict().items()
    }


@pytest.mark.parametrize(
    "names",
    [
        "q_proj k_proj v_proj o_proj",
        "q_lin k_lin v_lin out_lin",
        "self.query self.key self.value output.dense",
        "to_q to_k to_v to_out.0",
        "query key value attention_output",
    ],
)
@pytest.mark.parametrize("grouped", [False, True])
def test_separate_projections(names, grouped):
    parts = random_values(
        nn.ModuleList([nn.Linear(8, n) for n in (8, *[4 if grouped else 8] * 2, 8)])
    )
    layer = (
        layers.GroupQueryAttention(4, 2, 1, name="attn")
        if grouped
        else layers.MultiHeadAttention(2, 4, name="attn")
    )
    kf.load_weights(model := self_attention(layer), state := under(names.split(), parts))
    assert_close(model(X), attend(*parts))
    assert_goes_back(model, state)


def test_projections_under_unusual_names_are_refused_until_they_are_named():
    parts, names = random_values(nn.ModuleList([nn.Linear(8, 8) for _ in range(4)])), "dcba"
    model, state = self_attention(layers.MultiHeadAttention(2, 4, name="mha")), under(names, parts)
    refused(model, state, "no weights")
    roles = ("query", "key", "value", "attention_output")
    told = {f"attn.{name}": f"mha/{role}" for name, role in zip(names, roles)}
    for renaming in (told, told.get):
        kf.load_weights(scramble(model), state, names=renaming)
        assert_close(model(X), attend(*parts))
        assert_goes_back(model, state, renaming)


@pytest.mark.parametrize("names", [("qkv", "proj"), ("c_attn", "c_proj")])
def test_one_matrix_for_three_projections(names):
    joint, output = parts = random_values(nn.ModuleList([nn.Linear(8, 24), nn.Linear(8, 8)]))
    state = under(names, parts)
    if names[0] == "c_attn":  # GPT-2 keeps its matrices as (in, out).
        state = {key: value.t() for key, value in state.items()}
    kf.load_weights(model := self_attention(layers.MultiHeadAttention(2, 4, name="attn")), state)
    thirds = [lambda x, i=i: joint(x).chunk(3, -1)[i] for i in range(3)]
    assert_close(model(X), attend(*thirds, output))
    assert_goes_back(model, state)


def test_dense_layers_may_spell_out_an_attention_module():
    names = ["q_proj", "k_proj", "v_proj", "o_proj"]
    state = under(names, random_values(nn.ModuleList([nn.Linear(8, 8) for _ in names])))
    x = keras.Input((5, 8))
    model = keras.Model(x, [layers.Dense(8, name=f"attn_{name}")(x) for name in names])
    kf.load_weights(model, state)
    assert_goes_back(model, state)
