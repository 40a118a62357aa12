"""PyTorch flattens an image with its channels first, and Keras with its channels last.

So the weights that meet a flattened image lie in another order. This follows each tensor through
the model, knowing how its elements correspond to those of PyTorch's, to find those weights.
"""

import dataclasses
import enum
import functools
import math
from collections.abc import Iterator
from typing import Literal

import numpy as np
from keras import layers

from keras_fusednorm.weights.checks import activations
from keras_fusednorm.weights.contents import derive, grouped
from keras_fusednorm.weights.doubts import Doubt
from keras_fusednorm.weights.pairing import Pair
from keras_fusednorm.weights.targets import Target
from keras_fusednorm.weights.wiring import CODE, INPUT, NO_EFFECT, Call, Sizes, Wiring

Flatten = Literal["channels_first", "channels_last"] | None


class Layout(enum.Enum):
    SAME = enum.auto()  # PyTorch's tensor has the same axes.
    IMAGE = enum.auto()  # PyTorch's has its channels first.
    MAYBE_IMAGE = enum.auto()
    LOST = enum.auto()  # The last axis may be in another order, which the graph does not tell.


# An array stands for a flattened image: for each place on Keras's last axis, the one on PyTorch's.
_State = Layout | np.ndarray
_RESHAPES = ("Flatten", "Reshape")
_SUMS = ("Add", "Subtract", "Multiply", "Average", "Maximum", "Minimum", "Divide", "TrueDivide")
_PER_FEATURE = ("BatchNormalization", "LayerNormalization", "RMSNormalization", "PReLU")
_MIXERS = (
    layers.Dense, layers.EinsumDense, layers.Embedding, layers.MultiHeadAttention,
    layers.GroupQueryAttention,
)  # fmt: skip
_UNCLEAR = (
    "the graph does not tell whether PyTorch has the channels of this image first. Say so with "
    'flatten="channels_first" or flatten="channels_last".'
)
_OUT_OF_REACH = (
    "it may meet an image that PyTorch flattens in another order, and the graph does not "
    'tell which. Put a `Permute` before the reshaping, or pass flatten="channels_last".'
)


@dataclasses.dataclass
class Orders:
    """For one layer: where each of Keras's inputs and outputs lies among PyTorch's."""

    inputs: np.ndarray | None = None
    outputs: np.ndarray | None = None
    over_image: bool = False  # Whether its weights have the axes of a whole image.
    doubt: str = ""

    def to_keras(self, role: str, value: np.ndarray) -> np.ndarray:
        if self.inputs is not None and role == "kernel":
            value = value[self.inputs]
        return value if self.outputs is None else value[..., self.outputs]

    def to_pytorch(self, role: str, value: np.ndarray) -> np.ndarray:
        inputs, outputs = (
            None if each is None else np.argsort(each) for each in (self.inputs, self.outputs)
        )
        return Orders(inputs, outputs).to_keras(role, value)


def check(flatten: Flatten) -> None:
    if flatten not in (None, "channels_first", "channels_last"):
        raise ValueError(
            f'`flatten` must be None, "channels_first" or "channels_last". Received: {flatten!r}.'
        )


def plan(targets: list[Target], wiring: Wiring, flatten: Flatten) -> dict[Target, Orders]:
    """Only for the layers that meet a flattened or a whole image. It marks the latter."""
    check(flatten)
    if flatten == "channels_last":
        return {}
    by_call = _Tracer(wiring, assumes_images=flatten == "channels_first").orders
    found: dict[Target, Orders] = {}
    for group in grouped(targets, lambda target: id(_caller(target))).values():
        calls = wiring.calls_of(_caller(group[0]))
        if not (each := [by_call[call] for call in calls if call in by_call]):
            continue
        orders = each[0]
        if len(each) < len(calls) or not all(np.array_equal(o.inputs, orders.inputs) for o in each):  # type: ignore[arg-type]
            orders = Orders(doubt=_OUT_OF_REACH)
        # Of a stack of cells, only the first in each direction reads the input.
        found |= {cells[0]: orders for cells in grouped(group, lambda t: t.backward).values()}
    for target, orders in found.items():
        target.over_image = orders.over_image
    return found


def applied(orders: dict[Target, Orders], pairs: list[Pair]) -> list[Pair]:
    return [_reordered(pair, orders.get(pair.target, Orders())) for pair in pairs]


def _reordered(pair: Pair, orders: Orders) -> Pair:
    if orders.inputs is None and orders.outputs is None:
        return pair
    sources = {
        weight: derive(weight.shape, functools.partial(orders.to_keras, role), pair.sources[weight])
        for role, weight in pair.target.weights.items()
    }
    how = "reordered, since PyTorch flattens an image with its channels first"
    return dataclasses.replace(pair, sources=sources, conversions=[*pair.conversions, how])


def doubts(orders: dict[Target, Orders], targets: list[Target]) -> Iterator[Doubt]:
    for target in targets:
        if target in orders and orders[target].doubt:
            yield Doubt("flatten", target.label, orders[target].doubt)


def _caller(target: Target) -> layers.Layer:
    """The layer that stands in the graph for this one."""
    return target.enclosing(layers.Bidirectional) or target.enclosing(layers.RNN) or target.layer


class _Tracer:
    def __init__(self, wiring: Wiring, assumes_images: bool) -> None:
        self.orders: dict[Call, Orders] = {}
        self._maybe_image = Layout.IMAGE if assumes_images else Layout.MAYBE_IMAGE
        self._has_windows = any(map(_slides, wiring.calls))
        self._states: dict[Call, _State] = {}
        self._doubts: dict[Call, str] = {}  # Why a call's result is `LOST`.
        self._channels = 0  # Of the last convolution, until a dense layer follows.
        for call in wiring.calls:
            self._states[call] = self._after(call)
            if isinstance(call.operation, _MIXERS) and len(call.input_shape) != 4:
                self._channels = 0
            elif _slides(call) and call.get("data_format") == "channels_last":
                self._channels = call.get("filters") or self._channels
        self._unflatten_in_code(wiring.calls)

    def _after(self, call: Call) -> _State:
        if call.kind in (INPUT, CODE) and not call.sources:
            return self._at_start(call)
        states = [self._states[source] for source in call.sources]
        state = states[0] if states else Layout.SAME
        if call.sources and call.sources[0] in self._doubts:
            self._doubts[call] = self._doubts[call.sources[0]]
        if call.kind in _SUMS or call.kind == "Concatenate":
            return _joined(call, states)
        if call.kind in _RESHAPES:
            return self._reshaped(call, state)
        if call.kind in ("Permute", "Transpose"):
            return self._permuted(call, state)
        if _is_elementwise(call) and call.kind not in _PER_FEATURE:
            return state
        if isinstance(state, np.ndarray) or state is Layout.LOST:
            return self._read_flat(call, state)
        if call.kind in _PER_FEATURE:
            return self._normalized(call, state)
        return self._read_whole(call, state)

    def _at_start(self, call: Call) -> _State:
        """Of the model's input, or of a tensor that Python code made."""
        if _is_spread(call.shape) and (len(call.shape) > 3 or call.kind == CODE):
            is_plain = sum(size != 1 for size in call.shape[1:]) < 3 and not self._has_windows
            return Layout.SAME if is_plain else self._maybe_image
        width = call.shape[-1] if len(call.shape) == 2 and call.kind == CODE else None
        if width and 1 < self._channels < width and width % self._channels == 0:
            return self._flattened(
                call, (None, width // self._channels, self._channels), self._maybe_image
            )
        return Layout.SAME

    def _flattened(self, call: Call, image: Sizes, state: _State) -> _State:
        if state is Layout.IMAGE and None not in image[1:]:
            return _order(image)
        self._doubts[call] = _UNCLEAR
        return Layout.LOST

    def _reshaped(self, call: Call, state: _State) -> _State:
        before, after = call.input_shape, call.shape
        if call.kind == "Flatten":
            after = (None, None)
        if isinstance(state, np.ndarray) or state is Layout.LOST:
            if len(after) == 2 == len(before) or before[-1:] == after[-1:]:
                return state
            is_undone = None not in after[1:] and after and np.array_equal(state, _order(after))  # type: ignore[arg-type]
            return Layout.IMAGE if is_undone else Layout.LOST
        if state is Layout.SAME:
            if (
                call.kind == "Flatten"
                and call.get("data_format") == "channels_first"
                and _is_spread(before)
            ):
                # Such a layer moves the channels to the end before it flattens.
                return self._flattened(call, (None, *before[2:], before[1]), Layout.IMAGE)
            if len(before) == 2 and _is_spread(after):
                return self._spread_out(call)
            return state
        if not _is_spread(before):
            return Layout.SAME if len(after) == 2 else state
        if len(after) == 2:
            return self._flattened(call, before, state)
        if not after or before[-1] == after[-1]:
            return state
        return Layout.SAME if (after[-1] or math.inf) < (before[-1] or 0) else Layout.LOST

    def _spread_out(self, call: Call) -> _State:
        """A vector gets several axes, and only what reads those tells which are PyTorch's."""
        readers = _readers(call)
        is_sequence = len(call.shape) == 3 and (
            not self._has_windows or all(map(_reads_tokens, readers))
        )
        if is_sequence or all(map(_has_pytorchs_axes, readers)):
            return Layout.SAME
        is_image = any(_slides(each) and not _has_pytorchs_axes(each) for each in readers)
        if (is_image and call.kind in _RESHAPES) or self._maybe_image is Layout.IMAGE:
            return self._unflattened(call)
        self._doubt_makers(call, _UNCLEAR)
        return Layout.MAYBE_IMAGE

    def _unflattened(self, reshape: Call) -> _State:
        """A vector becomes an image, so the layers that made it must make it in Keras's order."""
        path, call = [], reshape.sources[0]
        while len(call.readers) == 1 == len(call.sources) and (
            _is_elementwise(call) or call.kind == "Dense"
        ):
            path.append(call)
            if call.kind == "Dense":
                break
            call = call.sources[0]
        if call.kind == INPUT:
            return Layout.IMAGE
        if not path or path[-1].kind != "Dense" or None in reshape.shape[1:]:
            self._doubt_makers(reshape, _OUT_OF_REACH)
            return Layout.LOST
        for step in path:
            if step.kind == "Dense" or step.kind in _PER_FEATURE:
                self.orders.setdefault(step, Orders()).outputs = _order(reshape.shape)
        return Layout.IMAGE

    def _doubt_makers(self, call: Call, doubt: str) -> None:
        """Of the nearest layers with weights that feed this one."""
        pending, seen = list(call.sources), set()
        while pending:
            if getattr((source := pending.pop()).operation, "weights", None):
                self.orders.setdefault(source, Orders()).doubt = doubt
            elif source not in seen:
                seen.add(source)
                pending += source.sources

    def _unflatten_in_code(self, calls: list[Call]) -> None:
        """Python code hides the reshaping, so only the sizes show that a vector may be an image."""
        loose = [call for call in calls if any(source.kind == CODE for source in call.sources)]
        for window, before in _windows_after_vectors(loose):
            image = window.input_shape
            for dense in (call for call in before if call.kind == "Dense"):
                units, channels = dense.get("units"), image[-1] or math.inf
                is_exact = None not in image[1:] and units == math.prod(image[1:])  # type: ignore[arg-type]
                if is_exact and self._maybe_image is Layout.IMAGE:
                    self.orders.setdefault(dense, Orders()).outputs = _order(image)
                    norms = [call for call in before if call.kind in _PER_FEATURE]
                    for norm in (call for call in norms if call.input_shape[-1] == units):
                        self.orders[norm] = Orders(outputs=_order(image))
                elif units % channels == 0 and 1 < channels < units:
                    self.orders.setdefault(dense, Orders()).doubt = (
                        _UNCLEAR if is_exact else _OUT_OF_REACH
                    )

    def _permuted(self, call: Call, state: _State) -> _State:
        if state is Layout.IMAGE or state is Layout.MAYBE_IMAGE:
            rank = len(call.input_shape)
            dims = call.get("dims") or (call.get("axes") or ())[1:]
            # Whoever moves the channels has spelled out PyTorch's own order.
            return Layout.SAME if dims and dims[-1] % rank != rank - 1 else Layout.MAYBE_IMAGE
        return state if state is Layout.SAME else Layout.LOST

    def _read_flat(self, call: Call, state: _State) -> _State:
        is_cell = isinstance(call.operation, layers.RNN | layers.Bidirectional) or hasattr(
            call.operation, "num_layers"
        )
        is_last_axis = np.ravel(call.get("axis", -1)).tolist() in (
            [-1],
            [len(call.input_shape) - 1],
        )
        if isinstance(state, np.ndarray) and call.kind in _PER_FEATURE and is_last_axis:
            self.orders[call] = Orders(outputs=state)
            return state
        if isinstance(state, np.ndarray) and (call.kind == "Dense" or is_cell):
            self.orders[call] = Orders(inputs=state)
            return Layout.SAME
        if not getattr(call.operation, "weights", None):
            keeps_features = call.kind in ("RepeatVector", "UnitNormalization") or "1D" in call.kind
            return state if keeps_features else Layout.LOST
        self.orders[call] = Orders(doubt=self._doubts.get(call, _OUT_OF_REACH))
        return Layout.LOST if call.kind in _PER_FEATURE else self._read_whole(call, Layout.SAME)

    def _normalized(self, call: Call, state: _State) -> _State:
        rank = len(call.input_shape)
        axes = {axis % rank for axis in np.ravel(call.get("axis", -1))} if rank else set()
        if state is not Layout.SAME and len(axes) == rank - 1 > 1 and _is_spread(call.input_shape):
            is_image = state is Layout.IMAGE
            self.orders[call] = Orders(over_image=is_image, doubt="" if is_image else _UNCLEAR)
        elif (
            state is Layout.IMAGE
            and rank == 3
            and call.kind in ("LayerNormalization", "RMSNormalization")
        ):
            return self._maybe_image  # PyTorch's takes tokens, and they may have been turned back.
        return state

    def _read_whole(self, call: Call, state: _State) -> _State:
        rank = len(call.shape)
        if _slides(call):
            return Layout.SAME if call.get("data_format") == "channels_first" else Layout.IMAGE
        if _reads_tokens(call):
            return self._maybe_image if rank > 3 and state is not Layout.SAME else Layout.SAME
        if _spreads_in_code(call):
            return self._spread_out(call)
        if rank == 2:
            before = call.input_shape
            is_flat = _is_spread(before) and math.prod(n or 0 for n in before[1:]) == call.shape[1]
            if is_flat and state is not Layout.SAME:
                return self._flattened(call, before, self._maybe_image)
            return Layout.SAME
        if (
            state is Layout.SAME
            and rank > 2
            and self._has_windows
            and not hasattr(layers, call.kind)
        ):
            is_block = isinstance(call.operation, layers.Layer) and bool(call.operation.weights)
            return self._maybe_image if is_block else state
        return state


def _joined(call: Call, states: list[_State]) -> _State:
    if all(isinstance(state, Layout) for state in states):
        if len(set(states)) == 1:
            return states[0]
        if Layout.LOST in states:
            return Layout.LOST
        return (
            Layout.IMAGE if Layout.IMAGE in states and len(call.shape) > 3 else Layout.MAYBE_IMAGE
        )
    if call.kind != "Concatenate" or call.get("axis") not in (-1, len(call.shape) - 1):
        agree = all(np.array_equal(state, states[0]) for state in states)  # type: ignore[arg-type]
        return states[0] if agree else Layout.LOST
    parts, offset = [], 0
    for source, state in zip(call.sources, states):
        width = source.shape[-1] if source.shape else None
        if not isinstance(state, np.ndarray):
            if state is not Layout.SAME or width is None:
                return Layout.LOST
            state = np.arange(width)
        parts.append(offset + state)
        offset += len(state)
    return np.concatenate(parts) if offset == call.shape[-1] else Layout.LOST


def _order(image: Sizes) -> np.ndarray:
    pixels, channels = math.prod(image[1:-1]), image[-1] or 1  # type: ignore[arg-type]
    return np.arange(pixels * channels).reshape(channels, pixels).T.ravel()


def _is_spread(shape: Sizes) -> bool:
    """Whether it has several channels and several pixels. Otherwise the two orders are one."""
    return len(shape) > 2 and shape[-1] != 1 and any(size != 1 for size in shape[1:-1])


def _slides(call: Call) -> bool:
    is_local = call.kind.startswith(("UpSampling", "Cropping", "ZeroPadding", "Adaptive"))
    return bool(call.get("kernel_size") or call.get("pool_size") or is_local)


def _is_elementwise(call: Call) -> bool:
    if call.kind in NO_EFFECT or call.kind in _PER_FEATURE or call.kind in ("Rescaling", "Cast"):
        return True
    return activations.is_activation(call)


def _readers(call: Call) -> list[Call]:
    """The first calls after this one that mind the order of its elements."""
    found, pending, seen = [], list(call.readers), set()
    while pending:
        if (reader := pending.pop()) not in seen:
            seen.add(reader)
            if _is_elementwise(reader) or reader.kind in _SUMS:
                pending += reader.readers
            else:
                found.append(reader)
    return found


def _spreads_in_code(call: Call) -> bool:
    """Whether it is a layer of one's own that takes a vector, and gives as many values on axes."""
    is_code = call.kind == "Lambda" or not hasattr(layers, call.kind)
    size = math.prod(n or 0 for n in call.shape[1:])
    return is_code and _is_spread(call.shape) and call.input_shape[1:] == (size,)


def _reads_tokens(call: Call) -> bool:
    return isinstance(call.operation, _MIXERS) or call.get("return_sequences") is not None


def _has_pytorchs_axes(call: Call) -> bool:
    """Whoever moves the axes next, or keeps the channels first, has spelled out PyTorch's order."""
    return call.kind in ("Permute", "Transpose") or call.get("data_format") == "channels_first"


def _windows_after_vectors(calls: list[Call]) -> Iterator[tuple[Call, list[Call]]]:
    """Each layer on images that was made right after layers on vectors, with the last of those."""
    vectors: list[Call] = []
    for call in calls:
        if len(call.input_shape) == 2:
            vectors = [call] if call.kind == "Dense" else [*vectors, call]
        elif _slides(call) and call.input_shape:
            if not _has_pytorchs_axes(call):
                yield call, vectors
            vectors = []
