"""Which layer feeds which. A live model and a file's config are both described by `Call`s."""

import collections
import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import keras
from keras import layers

from keras_fusednorm import _keras_internals as internals

# The kinds of call that are no layer. Nothing is known of what Python code does.
INPUT, OUTPUT, CODE = "<input>", "<output>", "<code>"
WRAPPERS = ("TimeDistributed", "SpectralNormalization")
# At inference these hand on what they are given.
NO_EFFECT = frozenset({
    "Identity", "Dropout", "SpatialDropout1D", "SpatialDropout2D", "SpatialDropout3D",
    "AlphaDropout", "GaussianDropout", "GaussianNoise", "ActivityRegularization",
})  # fmt: skip
Sizes = tuple[int | None, ...]  # With the batch. Empty if not even the rank is known.


@dataclasses.dataclass(eq=False)
class Call:
    kind: str  # The name of its class.
    operation: Any = None  # In a live model, the layer or the `keras.ops` operation.
    config: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # In a file.
    is_old: bool = False  # Whether Keras 1 or 2 computed it.
    input_shape: Sizes = ()
    shape: Sizes = ()
    place: int = 0  # A live model's call comes after all those that feed it.
    sources: list["Call"] = dataclasses.field(default_factory=list, repr=False)
    readers: list["Call"] = dataclasses.field(default_factory=list, repr=False)
    residual: "Call | None" = dataclasses.field(default=None, repr=False)  # One of the sources.

    def get(self, setting: str, default: Any = None) -> Any:
        if self.operation is None:
            return self.config.get(setting, default)
        return getattr(self.operation, setting, default)

    def read(self, source: "Call") -> None:
        self.sources.append(source)
        source.readers.append(self)


class Wiring:
    """A live model's calls, with nested models laid out flat."""

    def __init__(self, model: keras.Layer) -> None:
        self.calls: list[Call] = []
        self._by_layer: dict[int, list[Call]] = collections.defaultdict(list)
        self._alone(model, INPUT, OUTPUT)

    def calls_of(self, layer: keras.Layer) -> list[Call]:
        return self._by_layer.get(id(layer), [])

    def in_a_row(self, lineages: Sequence[Sequence[keras.Layer]]) -> bool:
        """Whether each of these feeds the next. A lineage is a layer, after those around it."""
        return all(itertools.starmap(self._feeds, itertools.pairwise(lineages)))

    def _feeds(self, first: Sequence[keras.Layer], second: Sequence[keras.Layer]) -> bool:
        pairs = zip(first, second)
        shared = [ours for ours, _ in itertools.takewhile(lambda pair: pair[0] is pair[1], pairs)]
        if len(shared) == len(first) or any(isinstance(layer, layers.RNN) for layer in shared):
            return True  # They are cells of one stack.
        starts, ends = (
            next(filter(None, map(self.calls_of, lineage[len(shared) :])), [])
            for lineage in (first, second)
        )
        if not starts or not ends:
            return False
        pending, seen = [starts[0]], set()
        while pending:
            for reader in pending.pop().readers:
                if reader not in seen and reader.place <= ends[0].place:
                    seen.add(reader)
                    pending.append(reader)
        return ends[0] in seen

    def _add(self, kind: str, sources: Sequence[Call] = (), **facts: Any) -> Call:
        call = Call(kind, place=len(self.calls), **facts)
        for source in sources:
            call.read(source)
        self.calls.append(call)
        return call

    def _alone(self, layer: keras.Layer, before: str, after: str) -> None:
        """Adds a layer that stands in no graph."""
        graph = _graph_of(layer)
        shapes = [tuple(x.shape) for x in graph.inputs] if graph else [_built_for(layer)]
        sources = [self._add(before, shape=shape) for shape in shapes]
        for result in self._apply(layer, sources, shapes[0], ()):
            self._add(after, [result])

    def _apply(self, step: Any, sources: list[Call], given: Sizes, shape: Sizes) -> list[Call]:
        kind = type(step).__name__
        if kind in WRAPPERS:
            if kind == "TimeDistributed":  # Its layer sees one step at a time.
                given, shape = given[:1] + given[2:], shape[:1] + shape[2:]
            results = self._apply(step.layer, sources, given, shape)
            self._by_layer[id(step)] += self.calls_of(step.layer)[-1:]
            return results
        if (graph := _graph_of(step)) and len(sources) >= len(graph.inputs):
            return self._through(graph, sources)
        if isinstance(step, keras.Sequential):
            for layer in step.layers:
                sources = self._apply(layer, sources, _built_for(layer), ())
            return sources
        call = self._add(kind, sources, operation=step, input_shape=given, shape=shape)
        if isinstance(step, keras.Layer):
            is_new = not self.calls_of(step)
            self._by_layer[id(step)].append(call)
            for child in internals.sublayers(step) if is_new else ():
                self._alone(child, CODE, CODE)
        return [call]

    def _through(self, graph: keras.Model, sources: list[Call]) -> list[Call]:
        makers = {id(tensor): source for tensor, source in zip(graph.inputs, sources)}
        for node in internals.nodes(graph):
            tensors, outputs = node.input_tensors, node.outputs
            given = [makers[id(tensor)] for tensor in tensors]
            results = self._apply(node.operation, given, *map(_first_shape, (tensors, outputs)))
            if id(residual := node.arguments.kwargs.get("residual")) in makers:
                results[0].residual = makers[id(residual)]
            makers.update(zip(map(id, outputs), itertools.cycle(results)))
        return [makers[id(tensor)] for tensor in graph.outputs]


def _graph_of(layer: Any) -> keras.Model | None:
    if not isinstance(layer, keras.Model) or not type(layer).call.__module__.startswith("keras."):
        return None
    if isinstance(layer, keras.Sequential):
        return internals.functional_of(layer)
    return layer if isinstance(layer, keras.Function) else None


def _first_shape(tensors: Sequence[Any]) -> Sizes:
    return tuple(getattr(tensors[0], "shape", ())) if tensors else ()


def _built_for(layer: keras.Layer) -> Sizes:
    shape = next(iter(internals.build_shapes(layer).values()), None)
    is_one = isinstance(shape, list | tuple) and all(isinstance(n, int | None) for n in shape)
    return tuple(shape) if is_one else ()  # type: ignore[arg-type]
