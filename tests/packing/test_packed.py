"""Packed layers compute, and train, as their twins do."""

import pickle

import keras
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from keras import layers, ops

import keras_fusednorm as kf
from keras_fusednorm import engines
from keras_fusednorm.packing.layout import GATES, Layout, cudnn_rnn_fields
from tests.frameworks import keep_float64
from tests.helpers import (
    array,
    assert_close,
    assert_same,
    canonical,
    dtype_of,
    joined,
    normal,
    scramble,
    wide,
    with_gradients,
)

KINDS = {
    "lstm": (kf.PackedLSTM, layers.LSTM, {}),
    "gru": (kf.PackedGRU, layers.GRU, {}),
    "rnn_tanh": (kf.PackedSimpleRNN, layers.SimpleRNN, {}),
    "rnn_relu": (kf.PackedSimpleRNN, layers.SimpleRNN, {"activation": "relu"}),
}
MASK = np.array([[1, 1, 1, 1, 1], [1, 1, 0, 0, 0], [0, 0, 1, 0, 1], [0, 0, 0, 0, 0]], bool)


def pair(mode, units=3, depth=1, both=False, inputs=2, sequences=True, **common):
    """A packed layer, and stock layers with the same weights that were built apart from it."""
    packed_class, stock_class, options = KINDS[mode]
    packed = packed_class(units, depth, both, sequences, True, **options, **common)
    packed.build((None, None, inputs))
    stack = []
    for level in range(depth):
        whole = sequences or level < depth - 1
        layer = stock_class(units, return_sequences=whole, return_state=True, **options, **common)
        layer = layers.Bidirectional(layer, **common) if both else layer
        layer.build((None, None, units * (1 + both) if level else inputs))
        stack.append(scramble(layer, level))
    values = [weight for layer in stack for weight in layer.get_weights()]
    packed.set_canonical_weights(dict(zip(packed.canonical_weights(), values)))
    return packed, stack


def compare(packed, stack, shape, mask=None, run=lambda f: f(), tolerance=2e-5):
    """The outputs, the final states, and the gradients of x, the initial states and the weights."""
    dtype, count = packed.compute_dtype, len(packed.compute_output_shape(shape)) - 1
    inputs = [
        normal(shape, dtype),
        *(normal((shape[0], packed.units), dtype, i) for i in range(count)),
    ]

    def stock(x, *states):
        finals, each = [], count // len(stack)
        for level, layer in enumerate(stack):
            x, *final = layer(x, initial_state=list(states[level * each :][:each]), mask=mask)
            finals += final
        return joined([x, *finals])

    expected = with_gradients(stock, inputs, [w for layer in stack for w in layer.weights])
    *actual, dbuffer = run(
        lambda: with_gradients(
            lambda x, *states: joined(packed(x, initial_state=list(states), mask=mask)),
            inputs,
            [packed.buffer],
        )
    )
    by_name = packed.buffer.buffer_layout.unpack(dbuffer)
    assert_close(
        [*actual, *(by_name[name] for name in packed.canonical_weights())], expected, tolerance
    )


@pytest.mark.parametrize("mode", KINDS)
@pytest.mark.parametrize(
    ("depth", "both", "sequences"),
    [(1, False, True), (2, False, False), (1, True, False), (2, True, True)],
)
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.matrix
def test_outputs_states_and_gradients(mode, depth, both, sequences, masked):
    packed, stack = pair(mode, 3, depth, both, sequences=sequences)
    compare(packed, stack, (4, 5, 2), ops.convert_to_tensor(MASK) if masked else None)


@pytest.mark.parametrize("mode", KINDS)
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.matrix
def test_on_every_engine(bn_engine, run, mode, masked):
    packed, stack = pair(mode, 3, 2, True)
    if not engines.covers(bn_engine, packed.op_name):
        pytest.skip("this engine has no recurrent kernel here")
    packed.engine = bn_engine
    compare(packed, stack, (4, 5, 2), ops.convert_to_tensor(MASK) if masked else None, run)


@pytest.mark.parametrize("mode", KINDS)
def test_by_finite_differences(mode):
    keep_float64()
    kind, _, options = KINDS[mode]  # JAX cannot draw an orthogonal matrix in Keras's float64 mode.
    packed = kind(2, 1, True, True, True, recurrent_initializer="zeros", dtype="float64", **options)
    packed.build((4, 5, 2))
    scramble(packed)
    worst = kf.testing.check_gradients(
        packed, normal((4, 5, 2), "float64"), max_elements=12, mask=ops.convert_to_tensor(MASK)
    )
    assert worst.error < 1e-6


@pytest.mark.parametrize(
    ("policy", "tolerance"), [("mixed_float16", 1e-2), ("mixed_bfloat16", 6e-2)]
)
@pytest.mark.parametrize("mode", ["lstm", "gru"])
def test_mixed_precision(mode, policy, tolerance):
    """The twin rounds every step's state to half precision, which sets the tolerance."""
    keras.config.set_dtype_policy(policy)
    packed, stack = pair(mode)
    assert packed.buffer.dtype == "float32"
    compare(packed, stack, (4, 5, 2), tolerance=tolerance)


@pytest.mark.parametrize(
    "optimizer",
    [lambda: keras.optimizers.SGD(0.1, 0.9), lambda: keras.optimizers.Adam(0.01)],
    ids=["sgd", "adam"],
)
@pytest.mark.parametrize("mode", ["lstm", "gru", "rnn_tanh", "batch_norm"])
@pytest.mark.matrix
def test_weights_after_training(mode, optimizer):
    packed = kf.PackedBatchNormalization() if mode == "batch_norm" else KINDS[mode][0](3, 2, True)
    packed.build((None, 5, 4))
    scramble(packed)  # The spare bias too.
    ids, trained = np.random.default_rng(0).integers(0, 6, (8, 5)), []
    for layer in (packed.to_stock(), packed):
        embedding = layers.Embedding(6, 4, keras.initializers.RandomNormal(0, 1, 1), mask_zero=True)
        model = keras.Sequential([keras.Input((5,), dtype="int32"), embedding, layer])
        model.compile(optimizer(), "mse")
        for _ in range(4):
            model.train_on_batch(ids, array((8, *model.output_shape[1:])))
        trained.append(canonical(model))
    assert_close(*trained)


@given(st.sampled_from(list(GATES)), *[st.integers(1, 4)] * 3, st.integers(1, 2))
def test_the_layout_is_cudnns(mode, units, depth, inputs, directions):
    """Against docs/formats.md, read element by element."""
    widths = [inputs] * directions + [directions * units] * (directions * (depth - 1))
    layout = Layout(cudnn_rnn_fields(mode, units, [(str(i), w) for i, w in enumerate(widths)]))
    rows = GATES[mode] * units
    assert layout.size == rows * directions * (
        (inputs + units + 2) + (depth - 1) * (directions * units + units + 2)
    )

    buffer = np.random.default_rng(0).normal(size=layout.size)
    stream, weights = iter(buffer), layout.unpack(buffer)
    order = np.r_[units : 2 * units, :units, 2 * units : rows] if mode == "gru" else np.arange(rows)

    def take(*shape):
        return np.fromiter(stream, float, np.prod(shape)).reshape(shape)[order]

    for i, width in enumerate(widths):
        assert_same(
            [weights[f"{i}/kernel"], weights[f"{i}/recurrent_kernel"]],
            [take(rows, width).T, take(rows, units).T],
        )
    for i in range(len(widths)):
        both = np.stack([take(rows), take(rows)])
        assert_same([weights[f"{i}/bias"]], [both if mode == "gru" else both.sum(0)])
    assert_same(
        list(layout.unpack(layout.pack(weights, "float64")).values()), list(weights.values())
    )


def test_dropout_lies_between_layers():
    x = normal((16, 5, 4))
    with pytest.raises(ValueError, match=r"input_dropout=0\.5"):
        kf.PackedLSTM(8, dropout=0.5)
    double = kf.PackedLSTM(8, 2, dropout=0.5, seed=1)
    assert not np.allclose(*(wide(double(x, training=True)) for _ in range(2)))
    assert_close(double(x), double.to_stock()(x))


@pytest.mark.parametrize("depth", [1, 3])
@pytest.mark.parametrize("mode", ["lstm", "gru"])
def test_from_stacked_cells(mode, depth):
    cell = {"lstm": layers.LSTMCell, "gru": layers.GRUCell}[mode]
    cells, x = [cell(3) for _ in range(depth)], normal((2, 5, 4))
    stock = layers.RNN(layers.StackedRNNCells(cells))
    stock.build(x.shape)
    packed = KINDS[mode][0].from_stock(scramble(stock))
    assert packed.num_layers == depth
    # On JAX, Keras cannot run a stack of one cell.
    assert_close(packed(x), (stock if depth > 1 else layers.RNN(cells[0]))(x))


def test_to_stock_and_back():
    for packed in (
        kf.PackedSimpleRNN(3, 2, True, activation="relu", dropout=0.2),
        kf.PackedBatchNormalization(axis=1, center=False),
    ):
        packed(normal((2, 5, 4)))
        stock = scramble(packed).to_stock()
        assert type(stock).__module__.startswith("keras.")
        again = type(packed).from_stock(stock)
        assert again.get_config() == packed.get_config()
        assert_same(canonical(again), stock.get_weights())


def stack_of(*last):
    return keras.Sequential([layers.GRU(3, return_sequences=True), *last])


@pytest.mark.parametrize(
    ("stock", "rule"),
    [
        (lambda: layers.GRU(3, reset_after=False), "reset_after=True"),
        (lambda: keras.Sequential([layers.GRU(3), layers.Dropout(0.5)]), "between layers"),
        (lambda: stack_of(layers.GRU(3, use_bias=False)), "same `use_bias`"),
        (lambda: stack_of(layers.GRU(3, kernel_regularizer="l2")), "same `kernel_regularizer`"),
        (lambda: stack_of(layers.GRU(3, activity_regularizer="l2")), "`activity_regularizer`"),
        (lambda: stack_of(layers.GRU(3, trainable=False)), "frozen"),
        (lambda: stack_of(layers.Dropout(0.1), layers.GRU(3, dropout=0.1)), "one dropout rate"),
        (
            lambda: layers.RNN([layers.GRUCell(3), layers.GRUCell(3)], go_backwards=True),
            "go_backwards",
        ),
        (lambda: layers.LSTM(3), "GRUCell"),
        (lambda: layers.Bidirectional(layers.GRU(3), "sum"), "concat"),
        (lambda: layers.RNN([layers.GRUCell(3), layers.GRUCell(4)]), "same number of units"),
    ],
)
def test_what_has_no_packed_form(stock, rule):
    layer = stock()
    layer(normal((2, 5, 4)))
    with pytest.raises(NotImplementedError, match=f"{rule}.*stock layer"):
        kf.PackedGRU.from_stock(layer)


def test_bad_input():
    layer, x = kf.PackedLSTM(3, 2), normal((2, 5, 4))
    with pytest.raises(ValueError, match="no weights yet"):
        layer.canonical_weights()
    with pytest.raises(ValueError, match="flat list of 4"):
        layer(x, initial_state=[ops.zeros((2, 3))] * 2)
    with pytest.raises(ValueError, match="`sequences` must have shape"):
        layer(normal((2, 5, 3)))
    with pytest.raises(ValueError, match="`units`"):
        kf.PackedGRU(0)
    before = layer.buffer.numpy()
    zeros = {name: 0 * value for name, value in layer.canonical_weights().items()}
    with pytest.raises(ValueError, match="layers/1/cell/bias"):
        layer.set_canonical_weights({**zeros, "layers/1/cell/bias": np.zeros(3)})
    with pytest.raises(ValueError, match="Unknown: \\['extra'\\]"):
        layer.set_canonical_weights({**zeros, "extra": 0})
    assert_same([layer.buffer], [before])


STOCK_OPTIONS = [
    {"go_backwards": True, "return_sequences": True},
    {"go_backwards": True},
    {"stateful": True},
    {"use_bias": False},
    {"unroll": True, "return_sequences": True},
    {"zero_output_for_mask": True, "return_sequences": True},
    {"activation": "softsign"},
    {"kernel_regularizer": "l2", "recurrent_regularizer": "l1", "bias_regularizer": "l2"},
    {"activity_regularizer": "l2"},
    {
        "kernel_constraint": "non_neg",
        "recurrent_constraint": "unit_norm",
        "bias_constraint": "non_neg",
    },
]


@pytest.mark.parametrize("options", STOCK_OPTIONS, ids=lambda options: "-".join(options))
@pytest.mark.parametrize("mode", ["lstm", "gru", "rnn_tanh"])
@pytest.mark.matrix
def test_every_stock_argument_trains_alike(mode, options):
    kind, stock_class, _ = KINDS[mode]
    stock, x = stock_class(3, **options), array((4, 5, 2)) * MASK[:, :, None]
    stock.build(x.shape)
    # `SimpleRNN` takes this argument, and then forgets it.
    stock.activity_regularizer = keras.regularizers.get(options.get("activity_regularizer"))
    packed, results = kind.from_stock(scramble(stock)), []
    assert packed.get_config() == kind(3, name=stock.name, **options).get_config()
    stock.supports_masking = True  # A packed layer hands its mask on to the loss.
    for layer in (stock, packed):
        model = keras.Sequential([keras.Input(batch_shape=x.shape), layers.Masking(), layer])
        model.compile(keras.optimizers.SGD(0.1), "mse")
        losses = [model.train_on_batch(x, array(model.output_shape)) for _ in range(2)]
        results.append([np.array(losses), model(x), model(x), *canonical(model)])
    assert_close(*results)
    kind.from_config(packed.get_config()).build(x.shape)


def test_initializers_act_on_each_canonical_weight():
    layer = kf.PackedLSTM(
        2, 2, kernel_initializer="ones", bias_initializer="ones", unit_forget_bias=False
    )
    layer.build((None, 5, 3))
    weights = layer.canonical_weights()
    assert all((w == 1).all() == ("recurrent" not in name) for name, w in weights.items())
    assert not np.allclose(*(weights[f"layers/{i}/cell/recurrent_kernel"] for i in range(2)))


def test_a_stateful_stack_carries_its_states():
    layer, x = kf.PackedLSTM(3, 2, return_sequences=True, stateful=True), normal((2, 6, 4))
    whole = layer(x)
    layer.reset_state()
    assert_close(ops.concatenate([layer(x[:, :2]), layer(x[:, 2:])], 1), whole)
    assert_close(layer.to_stock()(x), layer(x))


@pytest.mark.parametrize("rate", ["input_dropout", "recurrent_dropout"])
def test_the_stock_layers_dropout(rate):
    layer, x = kf.PackedSimpleRNN(8, **{rate: 0.5}), normal((16, 5, 4))
    assert not np.allclose(wide(layer(x, training=True)), wide(layer(x)))
    assert_close(layer(x), layer.to_stock()(x))
    assert kf.PackedSimpleRNN.from_stock(layer.to_stock()).get_config()[rate] == 0.5


def test_what_the_layout_cannot_hold_is_refused_by_name():
    with pytest.raises(ValueError, match="reset_after"):
        kf.PackedGRU(3, reset_after=False)
    with pytest.raises(ValueError, match="go_backwards"):
        kf.PackedGRU(3, bidirectional=True, go_backwards=True)
    with pytest.raises(ValueError, match="unit_forget_bias"):
        kf.PackedGRU(3, unit_forget_bias=True)
    with pytest.raises(ValueError, match=r"'mine'.*fixed batch size"):
        kf.PackedGRU(3, 2, stateful=True, name="mine").build((None, 5, 4))


def test_weights_can_be_read_and_assigned_to_by_name():
    norm, rnn = kf.PackedBatchNormalization(), kf.PackedGRU(2)
    norm.build((None, 3)), rnn.build((None, 5, 3))
    norm.beta.assign(np.float32([1, 2, 3]))
    norm.gamma.assign_add(norm.beta)
    assert_same(
        [norm.buffer, norm.gamma * 2, norm.beta.numpy()], [[2, 3, 4, 1, 2, 3], [4, 6, 8], [1, 2, 3]]
    )
    assert_same([rnn.cell.kernel], [rnn.canonical_weights()["cell/kernel"]])
    assert kf.PackedBatchNormalization(scale=False).gamma is None


@pytest.mark.parametrize(
    ("layer", "name", "value"),
    [
        (kf.PackedBatchNormalization, "momentum", 0.5),
        (lambda: kf.PackedLSTM(2), "return_sequences", True),
    ],
)
def test_a_changed_setting_acts_and_is_saved(layer, name, value):
    layer, x = layer(), normal((4, 5, 3))
    layer(x)
    setattr(layer, name, value)
    twin = layer.to_stock()
    assert layer.get_config()[name] == getattr(twin, name) == value
    with kf.kernels(False):
        assert_close(
            [layer(x, training=True), *canonical(layer)], [twin(x, training=True), *canonical(twin)]
        )


@pytest.mark.parametrize(
    "make", [kf.PackedBatchNormalization, lambda **options: kf.PackedGRU(3, 2, **options)]
)
def test_a_map_of_dtype_policies(make):
    policies = keras.dtype_policies.DTypePolicyMap()
    policies["mine"] = keras.DTypePolicy("mixed_bfloat16")
    layer = make(dtype=policies, name="mine")
    assert (dtype_of(layer(normal((2, 5, 3)))), layer.buffer.dtype) == ("bfloat16", "float32")
    assert layer.to_stock().compute_dtype == "bfloat16"


@pytest.mark.parametrize("mode", ["lstm", "gru"])
def test_files_interchange_with_the_twins(mode, tmp_path):
    packed = scramble(
        keras.Sequential(
            [keras.Input((5, 4)), KINDS[mode][0](3, 2, True), kf.PackedBatchNormalization()]
        )
    )
    stock = keras.Sequential([keras.Input((5, 4)), *(layer.to_stock() for layer in packed.layers)])
    for seed, (source, target) in enumerate([(packed, stock), (stock, packed)]):
        scramble(source, seed + 1).save_weights(tmp_path / "m.weights.h5")
        target.load_weights(tmp_path / "m.weights.h5")
        assert_same(canonical(target), canonical(source))


@pytest.mark.parametrize(
    ("make", "cure"),
    [
        (lambda: kf.PackedLSTM(4, dropout=0.5), "input_dropout"),
        (lambda: kf.PackedGRU(4, 2, go_backwards=True), "bidirectional=True"),
        (lambda: layers.Bidirectional(kf.PackedLSTM(4, 2)), "bidirectional=True"),
    ],
)
def test_what_would_mislead_is_refused(make, cure):
    with pytest.raises((ValueError, NotImplementedError), match=cure):
        make()(normal((2, 5, 3)))


@pytest.mark.parametrize("options", [{"num_layers": 2}, {"bidirectional": True}], ids=str)
def test_a_built_layer_pickles(options):
    layer, x = kf.PackedGRU(4, **options), normal((2, 5, 3))
    expected = layer(x)
    assert_close(pickle.loads(pickle.dumps(layer))(x), expected)


def test_an_activation_may_be_a_plain_function():
    def squashed(x):
        return x / (1 + abs(x))

    layer, x = kf.PackedLSTM(4, 2, activation=squashed), normal((2, 5, 3))
    y, stock = (
        layer(x),
        keras.Sequential([layers.LSTM(4, "softsign", return_sequences=s) for s in (True, False)]),
    )
    stock.build(x.shape)
    stock.set_weights(list(layer.canonical_weights().values()))
    assert_close(y, stock(x))
