"""`fuse`: a copy of a model in which stock normalization layers have become fused ones."""

import dataclasses
import math
import types
import warnings
from collections.abc import Callable
from typing import Any

import keras
from keras import KerasTensor, layers

from keras_fusednorm import engines
from keras_fusednorm.layers.batch_normalization import FusedBatchNormalization
from keras_fusednorm.layers.common import HasEngine
from keras_fusednorm.layers.group_normalization import FusedGroupNormalization
from keras_fusednorm.layers.layer_normalization import (
    FusedLayerNormalization,
    FusedRMSNormalization,
)
from keras_fusednorm.layers.placeholder import Unmasked
from keras_fusednorm.ops.activations import Activation
from keras_fusednorm.rewrites import kinds, matcher, sharing
from keras_fusednorm.rewrites.graph import Graph, Step, walk
from keras_fusednorm.rewrites.matcher import NormChain
from keras_fusednorm.rewrites.rewriter import Rewriter
from keras_fusednorm.rewrites.survey import Survey

FUSED = {
    layers.BatchNormalization: FusedBatchNormalization,
    layers.GroupNormalization: FusedGroupNormalization,
    layers.LayerNormalization: FusedLayerNormalization,
    layers.RMSNormalization: FusedRMSNormalization,
}
# Past this many Adds in a graph, those of one shape are tried together, so that time stays linear.
_TRIALS = 12
_MOVES = "absorbing the Add would move layers, and checkpoints would not interchange"


def fuse(model: keras.Model, engine: str = "auto") -> keras.Model:
    """Makes a new model, on the same variables, whose normalization layers are fused ones.

    In Sequential and Functional models, nested ones too, each layer also absorbs the Add and the
    activation beside it where that is exact. In subclassed models and custom layers it only takes
    the stock layer's place. Checkpoints interchange with the original's, and freezing either model
    freezes both. `explain` tells what was done.

    Args:
        model: A built model.
        engine: "auto", or the name of an engine.

    Returns:
        The new model. It is not compiled.
    """
    fused = _Fuser(model, engines.check_name(engine)).run()
    left = [
        p
        for p, layer in walk(fused)
        if isinstance(layer, tuple(FUSED)) and not isinstance(layer, HasEngine)
    ]
    if left:
        message = f"`fuse` left {', '.join(left)} as found. `explain(model)` tells why."
        warnings.warn(message, stacklevel=2)
    return fused


def plan(graph: Graph, survey: Survey) -> list[NormChain]:
    """One chain for each norm, such that no layer with weights changes its position."""
    candidates = [
        c
        for c in matcher.Matcher(graph, survey, in_place=False).candidates()
        if _fuses(c.norm.operation)
    ]
    rivals = matcher.rivals(candidates)
    if not rivals:
        return candidates
    weighted = [s.operation.name for s in graph.steps if getattr(s.operation, "weights", None)]
    original = graph.positions(graph.steps)

    def keeps_order(chains: list[NormChain]) -> bool:
        steps = _rewire(graph, chains, lambda chain: chain.norm.operation, _named_like)
        try:
            moved = graph.positions(steps)
        except KeyError:  # Two norms would wait for each other.
            return False
        return all(moved.get(name) == original[name] for name in weighted)

    chosen = [chains[0] for chains in rivals]
    if not keeps_order(chosen):
        chosen = []
        for group in _alike(graph, rivals)[:_TRIALS]:
            options = ([chains[i] for chains in group] for i in range(min(len(group[0]), 2)))
            chosen += next((option for option in options if keeps_order(chosen + option)), [])
    return matcher.settled(candidates, chosen, _MOVES)


class _Fuser(Rewriter):
    def __init__(self, model: keras.Model, engine: str) -> None:
        super().__init__(model)
        self._engine = engine

    def changes(self, layer: keras.Layer) -> bool:
        return _fuses(layer)

    def swap(self, layer: keras.Layer) -> keras.Layer:
        return self._fused(layer)

    def edit(self, graph: Graph) -> list[Step]:
        made: set[int] = set()

        def make_fused(chain: NormChain) -> keras.Layer:
            changes: dict[str, Any] = {}
            if chain.activation:
                changes["activation"] = _spell(
                    kinds.activation_of(chain.activation.operation), chain.norm.operation
                )
            if chain.add and not chain.adds_first and None in chain.residual.shape:
                changes["broadcast_residual"] = True
            layer = self.stands_for(
                self._fused(chain.norm.operation, **changes), chain.norm.operation
            )
            made.add(id(layer))
            return layer

        def make_placeholder(step: Step, chain: NormChain) -> keras.Layer:
            operation, is_layer = step.operation, isinstance(step.operation, keras.Layer)
            kind = layers.Identity if is_layer or chain.adds_first else Unmasked
            identity = kind(name=operation.name, trainable=getattr(operation, "trainable", True))
            identity.autocast = False
            identity.dtype_policy = operation.dtype_policy if is_layer else step.outputs[0].dtype
            made.add(id(identity))
            return identity

        chains = [chain for chain in plan(graph, self.survey) if chain.absorbed]
        steps = _rewire(graph, chains, make_fused, make_placeholder)
        return [s if id(s.operation) in made else s.by(self.rewritten(s.operation)) for s in steps]

    def _fused(self, layer: keras.Layer, **changes: Any) -> keras.Layer:
        kind: Any = FUSED.get(type(layer), type(layer))
        engine = self._engine if engines.covers(self._engine, kind.op_name) else "auto"
        config = {**layer.get_config(), "engine": engine, "trainable": True}
        if hasattr(layer, "activation"):
            config["activation"] = layer.activation
        return self.adopt(sharing.build_on(kind(**config | changes), layer), layer)


def _fuses(layer: keras.Layer) -> bool:
    if type(layer) not in FUSED:
        return type(layer) in FUSED.values()
    # A fused batch norm has the stock code for renorm. A layer that is not built has no axes yet.
    return type(layer) is layers.BatchNormalization or not layer.built or not kinds.why_stock(layer)


def _rewire(
    graph: Graph,
    chains: list[NormChain],
    make_fused: Callable[[NormChain], Any],
    make_placeholder: Callable[[Step, NormChain], Any],
) -> list[Step]:
    """The graph's steps with these chains fused. What is absorbed leaves a placeholder."""
    replaced = {}
    for chain in chains:
        step = chain.norm.by(make_fused(chain))
        if chain.add and chain.adds_first:  # The placeholder hands both addends on.
            addends = [KerasTensor((None,)), KerasTensor((None,))]
            replaced[id(chain.add)] = Step(
                make_placeholder(chain.add, chain), (chain.add.inputs,), {}, addends
            )
            shared = len(graph.readers(chain.add)) > 1
            kwargs = {"pre_add": addends[1], **({"return_sum": True} if shared else {})}
            outputs = step.outputs + chain.add.outputs * shared
            replaced[id(chain.norm)] = Step(step.operation, (addends[0],), kwargs, outputs)
            continue
        if chain.add:
            step = dataclasses.replace(step, kwargs={**step.kwargs, "residual": chain.residual})
        replaced[id(chain.norm)] = step
        for absorbed in chain.absorbed:
            step = Step(make_placeholder(absorbed, chain), (step.outputs[0],), {}, absorbed.outputs)
            replaced[id(absorbed)] = step
    return [replaced.get(id(step), step) for step in graph.steps]


def _alike(graph: Graph, rivals: list[list[NormChain]]) -> list[list[list[NormChain]]]:
    """The Adds in groups that lie alike in the graph, largest first."""
    if len(rivals) <= _TRIALS:
        return [[chains] for chains in rivals]
    depths: dict[int, int] = {}
    for step in reversed(graph.steps):
        depths[id(step)] = 1 + max((depths.get(id(r), 0) for r in graph.readers(step)), default=0)
    groups: dict[Any, list[list[NormChain]]] = {}
    for chains in rivals:
        add: Any = chains[0].add
        writers = [graph.writer(tensor) for tensor in add.inputs]
        shape = [(type(w.operation), min(depths[id(w)] - depths[id(add)], 3)) for w in writers if w]
        groups.setdefault((len(chains), chains[0].adds_first, *shape), []).append(chains)
    return sorted(groups.values(), key=len, reverse=True)


def _spell(kernel: Activation | None, layer: keras.Layer) -> Any:
    """The `activation` argument that means this kernel."""
    assert kernel is not None
    kind, parameter = kernel
    common = {"name": f"{layer.name}_activation", "dtype": layer.dtype_policy}
    if kind == "relu" and math.isfinite(parameter):
        return "relu6" if parameter == 6 else layers.ReLU(max_value=parameter, **common)
    if kind == "leaky_relu" and parameter != 0.2:
        return layers.LeakyReLU(parameter, **common)
    return kind


def _named_like(step: Step, chain: NormChain) -> Any:
    return types.SimpleNamespace(name=step.operation.name)
