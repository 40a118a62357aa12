"""Stock recurrent layers beside packed ones: reading their arguments, and running their code."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import keras
from keras import layers

from keras_fusednorm import _keras_internals as internals
from keras_fusednorm.backend import Tensor
from keras_fusednorm.ops.arguments import as_tensor

_CELLS = {
    layers.LSTM: layers.LSTMCell,
    layers.GRU: layers.GRUCell,
    layers.SimpleRNN: layers.SimpleRNNCell,
}
ROLES = ("kernel", "recurrent_kernel", "bias")


class Shell:
    """One of a twin's layers without any weights. Each call lends it a packed layer's."""

    def __init__(self, layer: keras.Layer, built: keras.Layer, seeds: Any) -> None:
        self._layer, self.parts = layer, directions(layer)
        for part, original in zip(self.parts, directions(built)):
            internals.set_untracked(part, built=True, stateful=False, states=original.states)
            internals.set_untracked(part.cell, built=True, seed_generator=seeds)
        internals.set_untracked(layer, built=True, stateful=False)

    def call(
        self,
        settings: Mapping[str, Any],
        weights: Sequence[Sequence[Tensor | None]],
        x: Tensor,
        states: list[Tensor] | None,
        mask: Tensor | None,
        training: bool | None,
    ) -> Sequence[Tensor]:
        # The weights go to copies, since other threads may be calling this layer too.
        parts = []
        for original, tensors in zip(self.parts, weights):
            part, cell = internals.alias_of(original), internals.alias_of(original.cell)
            lent = (None if t is None else as_tensor(t, part.compute_dtype) for t in tensors)
            internals.set_untracked(cell, dropout=settings["dropout"], **dict(zip(ROLES, lent)))
            internals.set_untracked(
                part,
                cell=cell,
                return_sequences=settings["return_sequences"],
                zero_output_for_mask=settings["zero_output_for_mask"],
            )
            parts.append(part)
        layer = parts[0]
        if len(parts) == 2:
            layer = internals.alias_of(self._layer)
            internals.set_untracked(
                layer,
                forward_layer=parts[0],
                backward_layer=parts[1],
                return_sequences=settings["return_sequences"],
            )
        return layer.call(x, initial_state=states, mask=mask, training=training)


def directions(layer: keras.Layer) -> list[keras.Layer]:
    both = isinstance(layer, layers.Bidirectional)
    return [layer.forward_layer, layer.backward_layer] if both else [layer]


def states(stock: keras.Layer) -> Iterator[keras.Variable]:
    for layer in stock.layers if isinstance(stock, keras.Sequential) else [stock]:
        for part in directions(layer):
            yield from keras.tree.flatten(getattr(part, "states", None) or [])


def packed_config(stock: keras.Layer, stock_class: type, names: Iterable[str]) -> dict[str, Any]:
    """`stock` is an RNN, a `Bidirectional`, an RNN of stacked cells, or a `Sequential` of those.

    `names` are the arguments to read beside those that every kind has.
    """

    def require(condition: Any, rule: str) -> None:
        if not condition:
            raise NotImplementedError(
                f"{stock.name!r} has no packed form: cuDNN's layout needs {rule}. "
                "Keep it as a stock layer."
            )

    stack = list(stock.layers) if isinstance(stock, keras.Sequential) else [stock]
    ends = (stack[0], stack[-1])
    require(not any(type(layer) is layers.Dropout for layer in ends), "dropout between layers only")
    bidirectional = isinstance(stack[0], layers.Bidirectional)
    found: list[dict[str, Any]] = []  # Each cell's arguments.
    rates: list[list[float]] = [[]]  # The dropout before each level.
    for layer in stack:
        if type(layer) is layers.Dropout:
            require(layer.noise_shape is None, "dropout without a `noise_shape`")
            rates[-1].append(layer.rate)
            continue
        require(isinstance(layer, layers.Bidirectional) == bidirectional, "all layers alike")
        require(not bidirectional or layer.merge_mode == "concat", "merge_mode='concat'")
        for backward, part in enumerate(directions(layer)):
            require(
                type(part) in (stock_class, layers.RNN),
                f"{_CELLS[stock_class].__name__}s, not a {type(part).__name__}",
            )
            require(
                not bidirectional or part.go_backwards == backward, "the forward direction first"
            )
            inner = part.cell.cells if type(part.cell) is layers.StackedRNNCells else [part.cell]
            require(len(inner) == 1 or not bidirectional, "directions that merge after each layer")
            require(
                len(inner) == 1 or not part.go_backwards, "go_backwards=False for stacked cells"
            )
            for cell in inner:
                require(type(cell) is _CELLS[stock_class], f"{_CELLS[stock_class].__name__}s")
                found.append(_arguments(part, cell, bidirectional, names))
                if backward:
                    require(
                        cell.dropout == layer.forward_layer.cell.dropout, "both directions alike"
                    )
                else:
                    rates[-1] += [cell.dropout] * bool(cell.dropout)
                    rates.append([])
        inside = {layer, *directions(layer)} - {stock}
        require(
            not any(part.activity_regularizer for part in inside),
            "an `activity_regularizer` on the whole alone",
        )
        require({part.compute_dtype for part in inside} <= {stock.compute_dtype}, "one dtype")

    require(
        all(cell["units"] == found[0]["units"] for cell in found),
        "the same number of units in every layer",
    )
    for name, value in found[0].items():
        require(all(cell[name] == value for cell in found), f"the same `{name}` in every layer")
    require(found[0].get("reset_after", True), "reset_after=True")
    first, *between = rates[:-1]
    require(all(r == between[0] and len(r) < 2 for r in between), "one dropout rate between layers")
    return found[0] | {
        "num_layers": len(rates) - 1,
        "bidirectional": bidirectional,
        "reverse_every_layer": found[0]["go_backwards"] and len(between) > 0,
        "return_sequences": stack[-1].return_sequences,
        "return_state": stack[-1].return_state,
        "input_dropout": sum(first),
        "dropout": sum(between[0]) if between else 0.0,
        "seed": getattr(directions(stack[0])[0].cell, "seed", None),
    }


def _arguments(
    layer: keras.Layer, cell: keras.Layer, both: bool, names: Iterable[str]
) -> dict[str, Any]:
    config = {"use_cudnn": getattr(layer, "use_cudnn", "auto"), **cell.get_config()}
    found = {name: config[name] for name in ("units", "use_bias", "recurrent_dropout", *names)}
    found |= {name: getattr(cell, name) for name in config if name.endswith("activation")}
    return found | {
        "stateful": layer.stateful,
        "unroll": layer.unroll,
        "go_backwards": layer.go_backwards and not both,
        "zero_output_for_mask": layer.zero_output_for_mask and not both,
    }
