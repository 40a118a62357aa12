"""Recurrent layers whose weights lie in one buffer, in cuDNN's layout."""

import numbers
from collections.abc import Sequence
from typing import Any

import keras
from keras import constraints, initializers, ops, regularizers

from keras_fusednorm import _keras_internals as internals
from keras_fusednorm import engines
from keras_fusednorm.backend import Tensor, backend
from keras_fusednorm.layers import calls, stock_rnn
from keras_fusednorm.layers.common import HasEngine, documented_as
from keras_fusednorm.ops import activations, arguments
from keras_fusednorm.ops.recurrent import recurrent
from keras_fusednorm.ops.recurrent.op import Recurrence
from keras_fusednorm.packing.layout import Field, cudnn_rnn_fields
from keras_fusednorm.packing.naming import saved_as
from keras_fusednorm.packing.saveable import SaveableLayer, policy_of

# The stock arguments that are objects, by the module that reads and writes them.
_OBJECTS = {
    f"{weight}_{kind}": module
    for weight in ("kernel", "recurrent", "bias")
    for kind, module in (
        ("initializer", initializers),
        ("regularizer", regularizers),
        ("constraint", constraints),
    )
}
_ACTIVATIONS = ("activation", "recurrent_activation")
_OURS = (
    "units", "num_layers", "bidirectional", "return_sequences", "return_state", "dropout",
    "input_dropout", "seed", "reverse_every_layer",
)  # fmt: skip


class PackedRNN(HasEngine, SaveableLayer):
    """The base of `PackedLSTM`, `PackedGRU` and `PackedSimpleRNN`.

    The twin of one layer is the stock layer, or `Bidirectional` around it. The twin of several is
    a `Sequential` of those. An argument that the stock layer has too applies to each of them, and
    an initializer, a regularizer or a constraint to each of their weights of that name.

    Args:
        units: The width of each direction's state.
        num_layers: How many layers are stacked.
        bidirectional: Whether each layer reads both ways, and concatenates forward first.
        return_sequences: Whether to return every step's output, or the last alone.
        return_state: Whether to return the final states after the output.
        dropout: The share of the outputs between layers that training drops, as in cuDNN. It needs
            more than one layer.
        input_dropout: The stock layer's `dropout`, for the first layer's inputs.
        recurrent_dropout: As for the stock layer. No kernel computes it.
        seed: For all the dropout.
        activation: As for the stock layer. The kernels compute tanh, and a simple RNN's relu.
        use_bias: Whether the buffer has biases.
        kernel_initializer: As for the stock layer.
        recurrent_initializer: Likewise.
        bias_initializer: Likewise.
        kernel_regularizer: Likewise.
        recurrent_regularizer: Likewise.
        bias_regularizer: Likewise.
        kernel_constraint: Likewise.
        recurrent_constraint: Likewise.
        bias_constraint: Likewise.
        go_backwards: Likewise. It cannot go with `bidirectional`.
        reverse_every_layer: A stack takes `go_backwards` only with this. Each of its layers then
            reverses time again, as stock layers with `go_backwards` in a row do.
        stateful: Likewise. See `states` and `reset_state`.
        unroll: Likewise. It matters only where no kernel runs.
        zero_output_for_mask: Likewise.
        engine: "auto", "native", "xla", "reference", or on PyTorch "cudnn".
        **kwargs: Those of `keras.Layer`, and those that only one stock layer has:
            `recurrent_activation` and `use_cudnn` (LSTM and GRU), `unit_forget_bias` (LSTM), and
            `reset_after` (GRU), which must be true.
    """

    op_name: str
    stock_class: type[keras.layers.RNN]
    particular: dict[str, Any]  # The arguments that only this kind has, with their defaults.

    def __init__(
        self,
        units: int,
        num_layers: int = 1,
        bidirectional: bool = False,
        return_sequences: bool = False,
        return_state: bool = False,
        dropout: float = 0.0,
        *,
        input_dropout: float = 0.0,
        recurrent_dropout: float = 0.0,
        seed: int | None = None,
        activation: Any = "tanh",
        use_bias: bool = True,
        kernel_initializer: Any = "glorot_uniform",
        recurrent_initializer: Any = "orthogonal",
        bias_initializer: Any = "zeros",
        kernel_regularizer: Any = None,
        recurrent_regularizer: Any = None,
        bias_regularizer: Any = None,
        kernel_constraint: Any = None,
        recurrent_constraint: Any = None,
        bias_constraint: Any = None,
        go_backwards: bool = False,
        reverse_every_layer: bool = False,
        stateful: bool = False,
        unroll: bool = False,
        zero_output_for_mask: bool = False,
        engine: str = "auto",
        **kwargs: Any,
    ) -> None:
        given = locals()
        particular = {name: kwargs.pop(name, default) for name, default in self.particular.items()}
        super().__init__(**kwargs)
        for name in ("units", "num_layers"):
            if not isinstance(given[name], numbers.Integral) or given[name] < 1:
                raise ValueError(
                    f"`{name}` must be a positive integer. Received: {name}={given[name]!r}."
                )
        for name in ("dropout", "input_dropout", "recurrent_dropout"):
            if not 0 <= arguments.check_number(name, given[name]) < 1:
                raise ValueError(
                    f"`{name}` must be at least 0 and below 1. Received: {given[name]}."
                )
        self.units, self.num_layers = int(units), int(num_layers)
        self.bidirectional = bool(bidirectional)
        self.return_sequences, self.return_state = return_sequences, return_state
        self.dropout, self.input_dropout = float(dropout), float(input_dropout)
        self.recurrent_dropout, self.seed = float(recurrent_dropout), seed
        self.activation, self.use_bias = activations.get(activation), use_bias
        self.go_backwards, self.stateful, self.unroll = go_backwards, stateful, unroll
        self.reverse_every_layer = bool(reverse_every_layer)
        self.zero_output_for_mask = zero_output_for_mask
        self.engine = engines.check_name(engine)
        for name, module in _OBJECTS.items():
            setattr(self, name, module.get(given[name]))
        for name, value in particular.items():
            setattr(self, name, activations.get(value) if name in _ACTIVATIONS else value)
        self._check_combination()
        drops = dropout or input_dropout or recurrent_dropout
        self.seed_generator = keras.random.SeedGenerator(seed) if drops else None
        self.supports_masking = True
        # On a GPU the stock layers keep XLA away, since it would replace cuDNN with a loop.
        with internals.outside_scopes(), backend.eagerly():
            parts = stock_rnn.directions(self._level(0))
        self.supports_jit = all(part.supports_jit for part in parts)

    @property
    def mode(self) -> str:
        """cuDNN's name for this kind of layer."""
        relu = self.activation is keras.activations.relu
        return self.op_name if self.op_name != "rnn" else "rnn_relu" if relu else "rnn_tanh"

    @property
    def states(self) -> list[keras.Variable] | None:
        """A stateful layer's states, in the order of `initial_state`."""
        if not (self.stateful and "_shells" in vars(self)):
            return None
        return [state for shell in self._shells() for part in shell.parts for state in part.states]

    def reset_state(self) -> None:
        """Sets a stateful layer's states to zero."""
        for state in self.states or ():
            state.assign(ops.zeros(state.shape, state.dtype))

    def reset_states(self) -> None:
        """The older name of `reset_state`."""
        self.reset_state()

    def get_initial_state(self, batch_size: Any) -> list[Tensor]:
        return [ops.zeros((batch_size, self.units), self.compute_dtype)] * self._state_count()

    def stock_twin(self) -> keras.Layer:
        if self.num_layers == 1:
            return self._level(0, self.name, self.return_state)
        levels = [self._level(index, f"{self.name}_{index}") for index in range(self.num_layers)]
        for level in levels[:-1]:  # Keras 3.16's recurrent layers would not hand the mask on.
            level.supports_masking = True
        return keras.Sequential(levels, name=self.name)

    def layout(self, input_shape: tuple[int | None, ...]) -> list[Field]:
        if len(input_shape) != 3 or not input_shape[-1]:
            raise ValueError(
                f"Layer {self.name!r} needs `sequences` of shape (batch, time, features), with a "
                f"known number of features. Received: {input_shape}."
            )
        if self.stateful and input_shape[0] is None:
            raise ValueError(
                f"Layer {self.name!r} is stateful, so it needs a fixed batch size. Received: shape "
                f"{input_shape}. Give the model an `Input(batch_shape=...)`."
            )
        widths = [input_shape[-1]] + [self._output_width()] * (self.num_layers - 1)
        cells = [(path, width) for i, width in enumerate(widths) for path in self._cells(i)]
        return cudnn_rnn_fields(self.mode, self.units, cells, self.use_bias)

    def build(self, sequences_shape: Any) -> None:
        super().build(sequences_shape)
        if self.seed_generator is not None:
            backend.checkpoint_seed(self.buffer, self.seed_generator.state)

    def call(
        self,
        sequences: Tensor,
        initial_state: Sequence[Tensor] | Tensor | None = None,
        mask: Tensor | None = None,
        training: bool | None = None,
    ) -> Any:
        """Runs the stack.

        Args:
            sequences: A tensor of shape (batch, time, features).
            initial_state: A flat list, layer by layer, forward before backward, h before c. Each
                has shape (batch, units).
            mask: Booleans of shape (batch, time). Where it is false, the state stays as it is.
            training: Whether to apply dropout.

        Returns:
            The output, and with `return_state` the final states, in the order of `initial_state`.
        """
        x = arguments.as_tensor(sequences, self.compute_dtype)
        batch = self._input_shape[0] if self.stateful else None
        arguments.check_shape(
            "sequences", x.shape, (batch, None, self._input_shape[-1]), "(batch, time, features)"
        )
        if self._input_shape[1] is None and backend.unrolls_loops():
            raise ValueError(
                f"Layer {self.name!r} was built for sequences of any length, but this export would "
                "record one length only. Give the model an `Input` with a fixed number of steps."
            )
        if mask is None and initial_state is not None:  # Keras fills it in only for a lone tensor.
            mask = internals.mask_of(sequences)
        mask = None if mask is None else keras.tree.flatten(mask)[0]
        given, each = self._initial_states(initial_state, x), self._state_count() // self.num_layers

        request = engines.request_for(self.op_name, x, training=training is True, derived=False)
        engine = engines.select(self.engine, request)
        # An export holds what the twin's would, and a GPU reaches cuDNN as the twin does.
        as_stock = (
            request.plain or (request.on_gpu and engine is engines.PLAIN) or self.why_no_kernel()
        )
        weights = self.buffer.buffer_layout.unpack(
            arguments.as_tensor(self.buffer), as_stored=not as_stock
        )
        final: list[Tensor] = []
        for index, shell in enumerate(self._shells()):
            if index and training and self.dropout:
                x = keras.random.dropout(x, self.dropout, seed=self.seed_generator)
            cells = [
                [weights.get(f"{cell}/{role}") for role in stock_rnn.ROLES]
                for cell in self._cells(index)
            ]
            states = given and given[index * each : (index + 1) * each]
            if as_stock:
                x, *states = shell.call(
                    self._level_settings(index), cells, x, states, mask, training
                )
            else:
                x, *states = self._run_level(engine, index, cells, x, states, mask, training)
            final += states
        for variable, state in zip(self.states or (), final):
            variable.assign(arguments.as_tensor(state, variable.dtype))
        return (x, *final) if self.return_state else x

    def why_no_kernel(self) -> str | None:
        """Which of its options no kernel computes, so that the stock code runs on its weights."""
        return (
            calls.why_no_recurrent_kernel(self._shells()[0].parts[0].cell) if self.built else None
        )

    def compute_output_shape(self, sequences_shape: Any) -> Any:
        batch, steps, _ = sequences_shape
        shape = (batch, *([steps] if self.return_sequences else []), self._output_width())
        return (shape, *[(batch, self.units)] * self._state_count()) if self.return_state else shape

    def compute_mask(self, sequences: Any, previous_mask: Any) -> Any:
        mask = keras.tree.flatten(previous_mask)[0] if self.return_sequences else None
        return [mask] + [None] * self._state_count() if self.return_state else mask

    def get_config(self) -> dict[str, Any]:
        config = {name: getattr(self, name) for name in _OURS}
        config |= {name: keras.activations.serialize(f) for name, f in self._activations().items()}
        return {**super().get_config(), **self._stock_arguments(), **config}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        if "reverse_every_layer" not in config:
            config = _from_release_0_2(config)
        return super().from_config(config)

    @classmethod
    def config_from_stock(cls, layer: keras.Layer) -> dict[str, Any]:
        particular = [name for name in cls.particular if name not in _ACTIVATIONS]
        return stock_rnn.packed_config(layer, cls.stock_class, (*_OBJECTS, *particular))

    @classmethod
    def from_stock(cls, layer: keras.Layer) -> Any:
        packed = super().from_stock(layer)
        for ours, theirs in zip(packed.states or (), stock_rnn.states(layer)):
            ours.assign(theirs)
        return packed

    def to_stock(self) -> keras.Layer:
        """Makes the twin.

        Returns:
            The twin, with a copy of the weights. A `Sequential` twin takes and returns no states.
        """
        twin = super().to_stock()
        for ours, theirs in zip(self.states or (), stock_rnn.states(twin)):
            theirs.assign(ours)
        return twin

    @classmethod
    def _input_shape_of(cls, layer: keras.Layer) -> tuple[int | None, ...]:
        batch = next((state.shape[0] for state in stock_rnn.states(layer)), None)
        return batch, None, layer.weights[0].shape[0]

    def _stand_in_for(self, twin: keras.Layer, weights: Any) -> None:
        super()._stand_in_for(twin, weights)
        levels = twin.layers if self.num_layers > 1 else [twin]
        shells = [
            stock_rnn.Shell(self._level(index, self.name, True), level, self.seed_generator)
            for index, level in enumerate(levels)
        ]
        internals.set_untracked(
            self, _shells=lambda: shells
        )  # A function, which Keras does not save.

    def _run_level(
        self,
        engine: engines.Engine,
        index: int,
        cells: list[list[Tensor]],
        x: Tensor,
        states: list[Tensor] | None,
        mask: Tensor | None,
        training: bool | None,
    ) -> list[Tensor]:
        settings, outputs, final = self._level_settings(index), [], []
        whole, each = settings["return_sequences"], 2 if self.op_name == "lstm" else 1
        for direction, weights in enumerate(cells):
            dropped = x
            if training and settings["dropout"]:  # As in Keras, one pattern serves every step.
                pattern = ops.ones_like(x[:, :1])
                dropped = x * keras.random.dropout(
                    pattern, settings["dropout"], seed=self.seed_generator
                )
            op = Recurrence(
                self.mode, self.units, bool(direction or self.go_backwards), whole, True
            )
            last, y, own = recurrent(
                engine, op, dropped, weights, states and states[direction * each :][:each], mask,
                zero_output_for_mask=settings["zero_output_for_mask"], unrolled=self.unroll,
            )  # fmt: skip
            outputs.append(last if not whole else ops.flip(y, 1) if self.go_backwards else y)
            final += own
        return [ops.concatenate(outputs, -1) if self.bidirectional else outputs[0], *final]

    def _level_settings(self, index: int) -> dict[str, Any]:
        """What differs between the levels, or may be changed on a built layer."""
        whole = bool(self.return_sequences or index < self.num_layers - 1)
        return {
            "return_sequences": whole,
            "zero_output_for_mask": whole if self.bidirectional else self.zero_output_for_mask,
            "dropout": 0.0 if index else self.input_dropout,
        }

    def _level(
        self, index: int, name: str | None = None, return_state: bool = False
    ) -> keras.Layer:
        """One of the twin's layers, not built."""
        common = {"name": name or self.name, "dtype": policy_of(self)}
        config = self._stock_arguments() | self._level_settings(index) | common
        if index:  # A Dropout layer would shift the names.
            config["dropout"] = self.dropout
        layer = self.stock_class.from_config(
            config | {"units": self.units, "return_state": return_state}
        )
        if self.bidirectional:
            layer = keras.layers.Bidirectional(layer, **common)
        # A function of the user's would not survive a config, so these are set afterwards.
        for part in stock_rnn.directions(layer):
            for argument, function in self._activations().items():
                setattr(part.cell, argument, function)
        return layer

    def _activations(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _ACTIVATIONS if hasattr(self, name)}

    def _stock_arguments(self) -> dict[str, Any]:
        """As a config, so that each level draws its own initial values."""
        plain = (
            "use_bias",
            "recurrent_dropout",
            "go_backwards",
            "stateful",
            "unroll",
            "zero_output_for_mask",
        )
        particular = [name for name in self.particular if name not in _ACTIVATIONS]
        config = {name: getattr(self, name) for name in (*plain, *particular)}
        return config | {
            name: module.serialize(getattr(self, name)) for name, module in _OBJECTS.items()
        }

    def _check_combination(self) -> None:
        if not getattr(self, "reset_after", True):
            raise ValueError(
                "cuDNN's layout holds only a GRU with `reset_after=True`. Use `keras.layers.GRU`."
            )
        if self.go_backwards and self.bidirectional:
            raise ValueError("A bidirectional layer reads both ways. Leave `go_backwards` off.")
        if self.go_backwards and self.num_layers > 1 and not self.reverse_every_layer:
            raise ValueError(
                "With `go_backwards`, and so inside `Bidirectional`, each layer of a stack would "
                "reverse time again. To read both ways, pass `bidirectional=True`. To read "
                "backwards, reverse the input. If every layer is to reverse time, pass "
                "`reverse_every_layer=True`."
            )
        if self.dropout and self.num_layers == 1:
            raise ValueError(
                "`dropout` applies between layers, so with `num_layers=1` it would drop nothing. "
                f"Pass `input_dropout={self.dropout}`, which is the stock layer's `dropout`."
            )

    def _cells(self, layer: int) -> list[str]:
        prefix = f"layers/{layer}/" if self.num_layers > 1 else ""
        directions = ["forward_layer/", "backward_layer/"] if self.bidirectional else [""]
        return [f"{prefix}{direction}cell" for direction in directions]

    def _output_width(self) -> int:
        return self.units * (1 + self.bidirectional)

    def _state_count(self) -> int:
        return self.num_layers * (1 + self.bidirectional) * (2 if self.op_name == "lstm" else 1)

    def _initial_states(self, initial_state: Any, x: Tensor) -> list[Tensor] | None:
        if initial_state is None:  # Copies, since they are assigned to before the backward pass.
            return self.states and [
                ops.copy(arguments.as_tensor(s, self.compute_dtype)) for s in self.states
            ]
        states = [
            arguments.as_tensor(s, self.compute_dtype) for s in keras.tree.flatten(initial_state)
        ]
        if len(states) != self._state_count():
            raise ValueError(
                f"`initial_state` must be a flat list of {self._state_count()} tensors: layer by "
                f"layer, forward before backward, h before c. Received: {len(states)}."
            )
        for state in states:
            expected = (x.shape[0], self.units)
            arguments.check_shape("initial_state", state.shape, expected, "(batch, units), each")
        return states


def _from_release_0_2(config: dict[str, Any]) -> dict[str, Any]:
    """It saved two combinations that are now refused. They open, and compute what they did."""
    if config.get("num_layers", 1) == 1:
        return {**config, "dropout": 0.0}
    return {**config, "reverse_every_layer": bool(config.get("go_backwards"))}


@saved_as("LSTM")
@documented_as(PackedRNN)
class PackedLSTM(PackedRNN):
    """Stacked LSTMs in one cuDNN buffer. It takes the arguments of `PackedRNN`.

    Examples:
        >>> layer = PackedLSTM(4, num_layers=2)
        >>> tuple(layer(keras.ops.ones((1, 10, 3))).shape), tuple(layer.buffer.shape)
        ((1, 4), (304,))
    """

    op_name, stock_class = "lstm", keras.layers.LSTM
    particular = {"recurrent_activation": "sigmoid", "unit_forget_bias": True, "use_cudnn": "auto"}  # noqa: RUF012


@saved_as("GRU")
@documented_as(PackedRNN)
class PackedGRU(PackedRNN):
    """Stacked GRUs in one cuDNN buffer. It takes the arguments of `PackedRNN`."""

    op_name, stock_class = "gru", keras.layers.GRU
    particular = {"recurrent_activation": "sigmoid", "reset_after": True, "use_cudnn": "auto"}  # noqa: RUF012


@saved_as("SimpleRNN")
@documented_as(PackedRNN)
class PackedSimpleRNN(PackedRNN):
    """Stacked simple RNNs in one cuDNN buffer. It takes the arguments of `PackedRNN`."""

    op_name, stock_class = "rnn", keras.layers.SimpleRNN
    particular = {}  # noqa: RUF012
