"""A Functional or Sequential model as a list of steps, which can be edited and built again."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
from keras import KerasTensor, tree

from keras_fusednorm import _keras_internals as internals


@dataclasses.dataclass(frozen=True, eq=False)
class Step:
    """One call. Its symbolic tensors only name values: a rebuilt model gets new ones."""

    operation: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    outputs: list[KerasTensor]
    node: Any = None  # Keras's own record of it.

    @functools.cached_property
    def inputs(self) -> list[KerasTensor]:
        return [t for t in tree.flatten([self.args, self.kwargs]) if isinstance(t, KerasTensor)]

    def by(self, operation: Any) -> "Step":
        return dataclasses.replace(self, operation=operation)


class Graph:
    def __init__(self, model: keras.Model) -> None:
        self.model = model
        self.sequential = isinstance(model, keras.Sequential)
        functional = internals.functional_of(model) if self.sequential else model
        if functional is None:  # A Sequential model that Keras could not trace.
            values = [KerasTensor((None,)) for _ in range(len(model.layers) + 1)]
            self.inputs, self.outputs = values[0], values[-1]
            self.steps = [
                Step(layer, (x,), {}, [y]) for layer, x, y in zip(model.layers, values, values[1:])
            ]
        else:
            self.inputs, self.outputs = (
                internals.inputs_of(functional),
                internals.outputs_of(functional),
            )
            self.steps = [
                Step(
                    n.operation,
                    tuple(n.arguments.args),
                    dict(n.arguments.kwargs),
                    list(n.outputs),
                    n,
                )
                for n in internals.nodes(functional)
            ]
        self._writers = {id(tensor): step for step in self.steps for tensor in step.outputs}
        self._readers: dict[int, list[Step | None]] = collections.defaultdict(list)
        for step in self.steps:
            for tensor in step.inputs:
                self._readers[id(tensor)].append(step)
        for tensor in tree.flatten(self.outputs):
            self._readers[id(tensor)].append(None)

    @staticmethod
    def describes(layer: Any) -> bool:
        """Whether a layer's `call` is nothing but a graph of layers."""
        if isinstance(layer, keras.Sequential):
            return type(layer).call is keras.Sequential.call
        is_graph = isinstance(layer, keras.Model) and isinstance(layer, keras.Function)
        return is_graph and type(layer).call.__module__.startswith("keras.")

    def readers(self, step: Step) -> list[Step | None]:
        """Each use of a step's result. None stands for the model's own output."""
        return [reader for tensor in step.outputs for reader in self._readers[id(tensor)]]

    def sole_reader(self, step: Step) -> Step | None:
        readers = self.readers(step)
        return readers[0] if len(readers) == 1 else None

    def writer(self, tensor: KerasTensor) -> Step | None:
        return self._writers.get(id(tensor))

    def build(self, steps: Sequence[Step]) -> tuple[keras.Model, dict[int, KerasTensor]]:
        """The model, and its tensor for the `id` of each of this graph's."""
        if self.sequential and all(isinstance(step.operation, keras.Layer) for step in steps):
            layers = [*internals.input_layer_of(self.model), *(step.operation for step in steps)]
            return keras.Sequential(layers, name=self.model.name), {}
        values = self._run(steps, self.inputs, lambda op, args, kwargs, _: op(*args, **kwargs))
        return keras.Model(self.inputs, _filled(self.outputs, values), name=self.model.name), values

    def positions(self, steps: Sequence[Step]) -> dict[str, int]:
        """Where Keras would put each operation, by name, in a model built from these steps.

        Checkpoints find a layer by this position. It is found out on weightless operations, which
        is quick and leaves no trace on the real layers.
        """
        if self.sequential:
            return {step.operation.name: index for index, step in enumerate(steps)}
        blanks: dict[str, _Blank] = {}

        def call(operation: Any, args: Any, kwargs: Any, outputs: int) -> Any:
            if operation.name not in blanks:
                blanks[operation.name] = _Blank(name=operation.name)
            tensors = [t for t in tree.flatten([args, kwargs]) if isinstance(t, KerasTensor)]
            return blanks[operation.name].symbolic_call(tensors, outputs)

        inputs = tree.map_structure(lambda _: keras.Input((1,), name=f"_{id(_)}"), self.inputs)
        function = keras.Function(inputs, _filled(self.outputs, self._run(steps, inputs, call)))
        return {operation.name: index for index, operation in enumerate(function.operations)}

    def _run(self, steps: Sequence[Step], inputs: Any, call: Callable[..., Any]) -> dict[int, Any]:
        values = {id(old): new for old, new in zip(tree.flatten(self.inputs), tree.flatten(inputs))}
        for step in _in_dependency_order(steps, set(values)):
            args, kwargs = _filled((step.args, step.kwargs), values)
            results = call(step.operation, args, kwargs, len(step.outputs))
            values.update(zip(map(id, step.outputs), tree.flatten(results)))
        return values


def _filled(structure: Any, values: dict[int, Any]) -> Any:
    return tree.map_structure(
        lambda t: values[id(t)] if isinstance(t, KerasTensor) else t, structure
    )


def _in_dependency_order(steps: Sequence[Step], known: set[int]) -> Iterator[Step]:
    """The steps in their own order, but each put off until its inputs exist."""
    waiting: dict[int, list[Step]] = collections.defaultdict(list)
    pending = list(reversed(steps))
    while pending:
        step = pending.pop()
        if missing := [id(tensor) for tensor in step.inputs if id(tensor) not in known]:
            waiting[missing[0]].append(step)
            continue
        yield step
        for tensor in step.outputs:
            known.add(id(tensor))
            pending += reversed(waiting.pop(id(tensor), []))


class _Blank(keras.Operation):
    def compute_output_spec(self, tensors: Any, outputs: int) -> list[KerasTensor]:
        return [KerasTensor((None, 1)) for _ in range(outputs)]
