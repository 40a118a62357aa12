"""Finds the chains of steps in a graph that one op can compute, in time linear in the graph."""

import dataclasses
import functools
from collections.abc import Iterator

import keras
from keras import layers

from keras_fusednorm import _keras_internals as internals
from keras_fusednorm.layers.common import HasEngine
from keras_fusednorm.rewrites import kinds
from keras_fusednorm.rewrites.graph import Graph, Step
from keras_fusednorm.rewrites.survey import Survey


@dataclasses.dataclass(frozen=True, eq=False)
class NormChain:
    """A batch or group norm with the Add and the activation after it, or an Add and a row norm."""

    norm: Step
    add: Step | None = None
    activation: Step | None = None
    note: str = ""  # Why it absorbs no more.

    @property
    def adds_first(self) -> bool:
        return kinds.op_of(self.norm.operation) in kinds.ROW_NORMS

    @property
    def absorbed(self) -> list[Step]:
        return [step for step in (self.add, self.activation) if step]

    @property
    def steps(self) -> list[Step]:
        return [*self.absorbed, self.norm] if self.adds_first else [self.norm, *self.absorbed]

    @property
    def residual(self) -> keras.KerasTensor:
        assert self.add is not None
        return next(t for t in self.add.inputs if t is not self.norm.outputs[0])


@dataclasses.dataclass(frozen=True, eq=False)
class ConvolutionChain:
    """A depthwise convolution. On each side there may be a batch norm's chain, or an activation."""

    before: NormChain | Step | None
    padding: Step | None
    convolution: Step
    after: NormChain | Step | None

    @property
    def parts(self) -> list[NormChain | Step]:
        return [part for part in (self.before, self.padding, self.convolution, self.after) if part]

    @functools.cached_property
    def steps(self) -> list[Step]:
        return [
            step
            for part in self.parts
            for step in ([part] if isinstance(part, Step) else part.steps)
        ]


Chain = NormChain | ConvolutionChain


class Matcher:
    """With `in_place`, a chain is run in its steps' stead, and decides as it runs whether it can.
    Otherwise it becomes a layer, which must be right for every call."""

    def __init__(self, graph: Graph, survey: Survey, in_place: bool) -> None:
        self._graph, self._survey, self._in_place = graph, survey, in_place

    def chains(self) -> list[Chain]:
        """Chains that share no step: one for each norm and each convolution that has a kernel."""
        norms = settled(self.candidates())
        by_step = {id(step): chain for chain in norms for step in chain.steps}
        taken: set[int] = set()
        convolutions = list(self._convolutions(by_step, taken))
        return [*convolutions, *(chain for chain in norms if id(chain) not in taken)]

    def candidates(self) -> list[NormChain]:
        """The longest chain for each norm. Several may want one Add."""
        found = []
        for step in self._graph.steps:
            name = kinds.op_of(step.operation)
            if name in ("batch_norm", "group_norm", *kinds.ROW_NORMS) and self._covers(
                step.operation
            ):
                note = self._why_alone(step)
                grow = self._grow_back if name in kinds.ROW_NORMS else self._grow
                found.append(NormChain(step, note=note or "") if note is not None else grow(step))
        return found

    def _covers(self, layer: keras.Layer) -> bool:
        return not self._in_place if isinstance(layer, HasEngine) else not kinds.why_stock(layer)

    def _why_alone(self, norm: Step) -> str | None:
        layer = norm.operation
        if getattr(layer, "activation", keras.activations.linear) is not keras.activations.linear:
            return ""
        # A batch norm's uses have to update its statistics in their own order.
        ordered = isinstance(layer, layers.BatchNormalization)
        if self._survey.uses[id(layer)] > 1 and (ordered or not self._in_place):
            return "the layer is shared, so it cannot take one use's activation"
        if self._in_place and len(norm.inputs) > 1:
            return "it is given a mask"
        return why_separate(layer, layer)

    def _grow(self, norm: Step) -> NormChain:
        chain = NormChain(norm)
        while True:
            readers = self._graph.readers(chain.add or norm)
            wanted = [
                r
                for r in readers
                if r and (kinds.is_add(r.operation) or kinds.is_activation(r.operation))
            ]
            if not wanted:
                return chain
            step = wanted[0]
            obstacle = "the value has a second consumer" if len(readers) > 1 else None
            if obstacle := obstacle or self._why_not(step, chain):
                return dataclasses.replace(chain, note=f"{step.operation.name} is left: {obstacle}")
            if not kinds.is_add(step.operation):
                return dataclasses.replace(chain, activation=step)
            chain = dataclasses.replace(chain, add=step)

    def _grow_back(self, norm: Step) -> NormChain:
        add = self._graph.writer(norm.inputs[0])
        if add is None or not kinds.is_add(add.operation):
            return NormChain(norm)
        if obstacle := self._why_not(add, NormChain(norm)):
            return NormChain(norm, note=f"{add.operation.name} is left: {obstacle}")
        return NormChain(norm, add)

    def _why_not(self, step: Step, chain: NormChain) -> str | None:
        operation = step.operation
        if self._survey.uses[id(operation)] > 1 and not self._in_place:
            return "it is shared"
        if obstacle := why_separate(operation, chain.norm.operation):
            return obstacle
        if not kinds.is_add(operation):
            return None if kinds.activation_of(operation) else "no kernel computes that activation"

        takes_one = any(chain.norm.kwargs.get(name) is not None for name in ("residual", "pre_add"))
        if (
            chain.add
            or takes_one
            or len(step.inputs) != 2
            or len(keras.tree.flatten(step.args)) > 2
        ):
            return "a kernel takes one residual"
        first, second = step.inputs
        if first.shape != second.shape:
            return "it broadcasts"
        cast = isinstance(operation, keras.Layer) and (self._in_place or not chain.adds_first)
        if not cast and {first.dtype, second.dtype} != {chain.norm.operation.compute_dtype}:
            return "it mixes dtypes"
        merges = isinstance(operation, keras.Layer) or chain.adds_first
        if merges and not self._in_place and any(map(self._survey.may_have_mask, step.inputs)):
            return "it merges masks"
        return None

    def _convolutions(
        self, norms: dict[int, NormChain], taken: set[int]
    ) -> Iterator[ConvolutionChain]:
        for step in self._graph.steps:
            layer = step.operation
            if kinds.op_of(layer) != kinds.CONVOLUTION or kinds.why_stock(layer):
                continue
            if why_separate(layer, layer):
                yield ConvolutionChain(None, None, step, None)
                continue
            padding = self._feeder(step)
            if padding and not pads(padding.operation, layer):
                padding = None
            before = self._feeder(padding or step) if multiplier_of(layer) == 1 else None
            ends_here = (
                isinstance(layer, kinds.SEPARABLE)
                or layer.activation is not keras.activations.linear
            )
            after = None if ends_here else self._graph.sole_reader(step)
            yield ConvolutionChain(
                self._stage(before, layer, norms, taken),
                padding,
                step,
                self._stage(after, layer, norms, taken),
            )

    def _feeder(self, step: Step) -> Step | None:
        """The step before this one, if nothing else reads it."""
        writer = self._graph.writer(step.inputs[0])
        return writer if writer and self._graph.sole_reader(writer) is step else None

    def _stage(
        self, step: Step | None, layer: keras.Layer, norms: dict[int, NormChain], taken: set[int]
    ) -> NormChain | Step | None:
        part = norms.get(id(step), step)
        if part is None or id(part) in taken:
            return None
        if isinstance(part, NormChain):
            norm = part.norm.operation
            fits = (
                not part.add and not self._why_alone(part.norm) and normalizes_channels(norm, layer)
            )
        else:
            fits = bool(kinds.activation_of(part.operation))
        if not fits or why_separate(
            (part if isinstance(part, Step) else part.norm).operation, layer
        ):
            return None
        taken.add(id(part))
        return part


def rivals(candidates: list[NormChain]) -> list[list[NormChain]]:
    """For each Add, the chains that want it, with the likeliest first."""
    by_add: dict[int, list[NormChain]] = {}
    for chain in candidates:
        if chain.add is not None:
            by_add.setdefault(id(chain.add), []).append(chain)
    # The last operand's branch is the one that Keras orders last.
    return [
        sorted(
            chains,
            key=lambda c: (
                c.adds_first,
                c.add is not None and c.add.inputs[0] is c.norm.outputs[0],
            ),
        )
        for chains in by_add.values()
    ]


def settled(
    candidates: list[NormChain], chosen: list[NormChain] | None = None, why_none: str = ""
) -> list[NormChain]:
    """The chains once each Add has gone to the one that is `chosen`, by default the likeliest."""
    chosen = [chains[0] for chains in rivals(candidates)] if chosen is None else chosen
    winners = {id(chain.add): chain for chain in chosen}

    def outcome(chain: NormChain) -> NormChain:
        winner = winners.get(id(chain.add))
        if chain.add is None or winner is chain:
            return chain
        return NormChain(
            chain.norm, note=f"{winner.norm.operation.name} absorbs the Add" if winner else why_none
        )

    return [outcome(chain) for chain in candidates]


def why_separate(operation: object, beside: keras.Layer) -> str | None:
    """Why an operation has to be called by itself, whatever it computes."""
    if getattr(operation, "activity_regularizer", None):
        return "an activity regularizer must see its own output"
    if isinstance(operation, keras.Layer) and operation.compute_dtype != beside.compute_dtype:
        return "it computes in another dtype"
    if internals.is_rematerialized(operation) and operation is not beside:
        return "it is rematerialized"
    if isinstance(operation, keras.Layer) and internals.is_watched(operation):
        return "a hook looks at it"
    return None


def multiplier_of(convolution: keras.Layer) -> int:
    return int(
        getattr(convolution, "depth_multiplier", None) or convolution.filters // convolution.groups
    )


def pads(operation: object, convolution: keras.Layer) -> bool:
    kind = layers.ZeroPadding1D if convolution.rank == 1 else layers.ZeroPadding2D
    same_format = getattr(operation, "data_format", None) == convolution.data_format
    return type(operation) is kind and same_format and not why_separate(operation, convolution)


def normalizes_channels(norm: keras.Layer, convolution: keras.Layer) -> bool:
    rank = convolution.rank + 2
    channels = 1 if convolution.data_format == "channels_first" else rank - 1
    return isinstance(norm, layers.BatchNormalization) and norm.axis % rank == channels
