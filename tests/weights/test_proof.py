"""`load_weights(model, module, example=)` runs both, and refuses the port if they differ."""

import dataclasses

import keras
import numpy as np
import pytest
from keras import layers, ops

import keras_fusednorm as kf
from tests.helpers import array, assert_close, assert_same, stack

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional
IMAGES, TOKENS = array((2, 8, 8, 3)), array((3, 5, 8))


class Module(nn.Module):
    def __init__(self, forward, **parts):
        super().__init__()
        self.function = forward
        for name, part in parts.items():
            self.add_module(name, part)
        trained(self)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def trained(module):
    """Fresh norms are all alike, so that a swap of two would change nothing."""
    generator = torch.Generator().manual_seed(0)
    for name, value in module.state_dict().items():
        if value.is_floating_point():
            value.uniform_(*((0.5, 1.5) if "var" in name else (-0.5, 0.5)), generator=generator)
    return module


def graph(x, function):
    inputs = keras.tree.map_structure(lambda x: keras.Input(x.shape[1:], dtype=x.dtype), x)
    return keras.Model(inputs, function(inputs))


def norm(**options):
    return layers.BatchNormalization(**{"epsilon": 1e-5, **options})


def convnet():
    parts = [nn.Conv2d(3, 4, 3, 2, 1), nn.BatchNorm2d(4), nn.ReLU(True), nn.Conv2d(4, 4, 3, 1, 1)]
    return trained(nn.Sequential(*parts, nn.Tanh(), nn.Flatten(), nn.Dropout(), nn.Linear(64, 5)))


def port(**changes):
    parts = {
        "pad": layers.ZeroPadding2D(1),
        "first": layers.Conv2D(4, 3, 2, name="first"),
        "norm": norm(name="norm"),
        "relu": layers.ReLU(name="relu"),
        "second": layers.Conv2D(4, 3, padding="same", activation="tanh", name="second"),
        "flatten": layers.Flatten(),
        "head": layers.Dense(5, name="head"),
    }
    return stack((8, 8, 3), *filter(None, (parts | changes).values()))


@pytest.mark.parametrize("prepare", [lambda model: model, kf.accelerate, kf.fuse])
def test_a_right_port_is_proved(prepare):
    module, model = convnet(), prepare(port())
    module[1].eval()
    state, seed = [x.clone() for x in module.state_dict().values()], torch.get_rng_state()
    report = kf.load_weights(model, module, example=IMAGES)
    assert report.proved and report.error < 1e-5 and "is proved" in repr(report)
    assert [part.training for part in module][:3] == [True, False, True]
    assert all(map(torch.equal, state, module.state_dict().values()))
    assert torch.equal(seed, torch.get_rng_state())
    assert not any(part._forward_hooks or part._forward_pre_hooks for part in module.modules())
    other = array((3, 8, 8, 3), 1)
    assert_close(model(other), module.eval()(torch.tensor(other).permute(0, 3, 1, 2)).detach())


WRONG = {
    "padding": (
        lambda: {"pad": None, "first": layers.Conv2D(4, 3, 2, "same", name="first")},
        "first layer that differs is 'first'.*differs by",
    ),
    "epsilon": (
        lambda: {"norm": norm(name="norm", epsilon=0.1)},
        "(?s)first layer that differs is 'norm'.*epsilon is 1e-05",
    ),
    "between": (
        lambda: {"relu": layers.ELU(name="elu")},
        "between layer 'norm' and layer 'second', where the model has 'elu'",
    ),
    "own activation": (
        lambda: {"second": layers.Conv2D(4, 3, padding="same", activation="relu", name="second")},
        "first layer that differs is 'second'",
    ),
    "at the end": (
        lambda: {"end": layers.Softmax(name="softmax")},
        "between layer 'head' and the output, where the model has 'softmax'",
    ),
}


@pytest.mark.parametrize("name", WRONG)
@pytest.mark.parametrize("example", [IMAGES, np.zeros_like(IMAGES)], ids=["random", "zeros"])
def test_a_wrong_port_is_refused_and_the_place_is_named(name, example):
    changes, words = WRONG[name]
    before = (model := port(**changes())).get_weights()
    with pytest.raises(kf.CheckpointError, match=words):
        kf.load_weights(model, convnet(), example=example, accept=("epsilon", "setting"))
    assert_same(model.get_weights(), before)


def test_without_a_run_the_report_says_what_is_open():
    report = kf.load_weights(port(), convnet().state_dict(), accept="guess")
    assert not report.proved and "example=" in report.unchecked and report.unchecked in repr(report)
    with pytest.raises(TypeError, match="module itself"):
        kf.load_weights(port(), convnet().state_dict(), example=IMAGES)


def test_settings_are_read_from_the_module():
    module = nn.Sequential(nn.Conv2d(3, 4, 3, dilation=2), nn.BatchNorm2d(4, eps=1e-3))
    right, wrong = (
        stack((8, 8, 3), layers.Conv2D(4, 3, dilation_rate=rate), layers.BatchNormalization())
        for rate in (2, 1)
    )
    assert not kf.load_weights(right, module).proved
    with pytest.raises(kf.CheckpointError, match="dilation_rate is \\(2, 2\\)"):
        kf.load_weights(wrong, module)


@pytest.mark.parametrize("batch_first", [True, False])
@pytest.mark.parametrize("heads", [2, 4])
def test_an_encoder_and_its_heads(batch_first, heads):
    def encoder(x):
        x = layers.LayerNormalization(epsilon=1e-5)(
            x + layers.MultiHeadAttention(heads, 8 // heads)(x, x)
        )
        return layers.LayerNormalization(epsilon=1e-5)(
            x + layers.Dense(8)(layers.Dense(8, "relu")(x))
        )

    module = trained(nn.TransformerEncoderLayer(8, 2, 8, batch_first=batch_first))
    if heads == 2:
        assert kf.load_weights(graph(TOKENS, encoder), module, example=TOKENS).proved
    else:
        with pytest.raises(kf.CheckpointError, match=r"(?s)'multi_head.*number of heads is 2"):
            kf.load_weights(graph(TOKENS, encoder), module, example=TOKENS)


@pytest.mark.parametrize("shortcut_first", [True, False])
def test_the_run_settles_what_names_leave_open(shortcut_first):
    """The module makes its parts in one order and runs them in another, and so does the model."""

    def forward(m, x):
        return m.z(m.c(F.relu(m.y(m.b(x))))) + m.x(m.a(F.relu(x)))

    convolutions = {name: nn.Conv2d(3, 3, 3, padding=1) for name in "abc"}
    module = Module(forward, **convolutions, **{name: nn.BatchNorm2d(3) for name in "xzy"})

    def unit(x):
        return norm()(layers.Conv2D(3, 3)(layers.ZeroPadding2D(1)(x)))

    def block(x):
        if shortcut_first:
            return unit(ops.relu(x)) + unit(ops.relu(unit(x)))
        return unit(ops.relu(unit(x))) + unit(ops.relu(x))

    with pytest.raises(kf.CheckpointError):
        kf.load_weights(graph(IMAGES, block), module.state_dict())
    report = kf.load_weights(graph(IMAGES, block), module, example=IMAGES)
    assert report.proved and not report.guesses


@pytest.mark.parametrize("permutes", [True, False])
def test_the_run_settles_how_an_image_is_flattened(permutes):
    class Net(keras.Model):
        def __init__(self):
            super().__init__()
            self.conv, self.fc = layers.Conv2D(4, 3), layers.Dense(2)

        def call(self, x):
            return self.fc(ops.reshape(self.conv(x), (-1, 144)))

    def forward(m, x):
        return m.fc((m.conv(x).permute(0, 2, 3, 1) if permutes else m.conv(x)).flatten(1))

    (model := Net())(IMAGES)
    module = Module(forward, conv=nn.Conv2d(3, 4, 3), fc=nn.Linear(144, 2))
    assert kf.load_weights(model, module, example=IMAGES).proved


@dataclasses.dataclass
class Outputs:
    loss: None
    first: torch.Tensor
    second: torch.Tensor


@pytest.mark.parametrize("pack", [lambda a, b: (a, b), lambda a, b: Outputs(None, a, b)])
@pytest.mark.parametrize("as_dict", [False, True])
def test_several_inputs_and_outputs(pack, as_dict):
    def forward(m, image, ids):
        joined = torch.cat([m.conv(image).mean((2, 3)), m.table(ids).sum(1)], 1)
        return pack(m.a(joined), m.b(joined))

    def network(inputs):
        image = layers.GlobalAveragePooling2D()(layers.Conv2D(4, 3)(inputs[0]))
        joined = ops.concatenate([image, ops.sum(layers.Embedding(9, 4)(inputs[1]), 1)], 1)
        outputs = layers.Dense(2)(joined), layers.Dense(2)(joined)
        return dict(zip(("first", "second"), outputs)) if as_dict else list(outputs)

    heads = {name: nn.Linear(8, 2) for name in "ba"}
    module = Module(forward, conv=nn.Conv2d(3, 4, 3), table=nn.Embedding(9, 4), **heads)
    example = [IMAGES, np.array([[1, 2, 3], [4, 0, 0]], "int32")]
    model = graph(example, network)
    assert kf.load_weights(model, module, example=example).proved
    first = model.layers[-2]
    assert_same([first.kernel], [module.a.weight.detach().T])


@pytest.mark.parametrize("batch_first", [True, False])
@pytest.mark.parametrize("packed", [True, False])
def test_a_recurrent_stack(batch_first, packed):
    module = nn.LSTM(8, 4, 2, batch_first=batch_first)
    levels = [layers.LSTM(4, return_sequences=True), layers.LSTM(4)]
    function = kf.PackedLSTM(4, 2, return_state=True) if packed else keras.Sequential(levels)
    assert kf.load_weights(graph(TOKENS, function), module, example=TOKENS).proved


@pytest.mark.parametrize("head", [True, False])
def test_a_new_head_is_proved_up_to_that_head(head):
    def changes(**others):
        new = layers.Dense(3, name="new") if head else None
        return {"flatten": layers.GlobalMaxPooling2D(), "head": new, **others}

    report = kf.load_weights(port(**changes()), convnet(), strict=False, example=IMAGES)
    assert report.proved and len(report.missing) == 2 * head
    assert "does not compute 'global_max_pooling2d" in report.unchecked
    with pytest.raises(kf.CheckpointError, match="between layer 'norm' and layer 'second'"):
        wrong = port(**changes(relu=layers.ELU()))
        kf.load_weights(wrong, convnet(), strict=False, example=IMAGES)


@pytest.mark.parametrize("gate_first", [True, False])
def test_layers_that_read_the_same_and_a_module_that_never_runs(gate_first):
    def gated(x):
        gate, value = [layers.Dense(4)(x), layers.Dense(4)(x)][:: 1 if gate_first else -1]
        return ops.silu(gate) * value

    parts = {name: nn.Linear(8, 4) for name in ("auxiliary", "value", "gate")}
    module = Module(lambda m, x: F.silu(m.gate(x)) * m.value(x), **parts)
    report = kf.load_weights(graph(TOKENS, gated), module, strict=False, example=TOKENS.tolist())
    assert report.proved and report.left_over == ["auxiliary.weight", "auxiliary.bias"]


def test_nothing_is_proved_behind_a_new_stem():
    model = port(first=layers.Conv2D(4, 5, 2, name="first"), pad=layers.ZeroPadding2D(2))
    report = kf.load_weights(model, convnet(), strict=False, example=IMAGES, names={"3": "second"})
    assert not report.proved and "Nothing was proved" in repr(report)


def test_a_zero_gain_does_not_hide_a_wrong_branch():
    module = Module(
        lambda m, x: x + m.n(m.b(F.relu(m.a(x)))),
        a=nn.Linear(8, 8),
        b=nn.Linear(8, 8),
        n=nn.LayerNorm(8),
    )
    module.n.weight.data.zero_()
    branch = [layers.Dense(8, "tanh", name="a"), layers.Dense(8, name="b")]
    branch.append(layers.LayerNormalization(epsilon=1e-5))
    model = graph(TOKENS, lambda x: x + keras.Sequential(branch)(x))
    with pytest.raises(kf.CheckpointError, match="b: the outputs agree, but"):
        kf.load_weights(model, module, example=TOKENS)


def test_padding_that_agrees_only_for_the_examples_size_stays_in_doubt():
    model = stack((None, None, 3), layers.Conv2D(4, 3, 2, "same"))
    with pytest.raises(kf.CheckpointError, match="padding"):
        kf.load_weights(model, nn.Conv2d(3, 4, 3, 2, 1), example=array((2, 7, 7, 3)))


def test_an_example_that_the_module_cannot_take():
    with pytest.raises(kf.CheckpointError, match="does not run on `example`"):
        kf.load_weights(port(), convnet(), example=array((2, 8, 8, 5)))


def test_a_hugging_face_model_with_named_inputs_and_a_square_in_by_out_matrix():
    transformers = pytest.importorskip("transformers")
    sizes = {"n_embd": 8, "n_layer": 1, "n_head": 2, "n_inner": 8, "vocab_size": 11}
    module = trained(transformers.GPT2Model(transformers.GPT2Config(n_positions=5, **sizes)))
    example = {"position_ids": np.arange(5)[None], "input_ids": np.array([[3, 1, 4, 1, 5]])}

    def normalized(x):
        return layers.LayerNormalization(epsilon=1e-5)(x)

    def gpt(inputs):
        x = layers.Embedding(11, 8)(inputs["input_ids"])
        x += layers.Embedding(5, 8)(inputs["position_ids"])
        x += layers.MultiHeadAttention(2, 4)(h := normalized(x), h, use_causal_mask=True)
        hidden = ops.gelu(layers.Dense(8)(normalized(x)), approximate=True)
        return {"last_hidden_state": normalized(x + layers.Dense(8)(hidden))}

    assert kf.load_weights(graph(example, gpt), module, example=example).error < 1e-5
