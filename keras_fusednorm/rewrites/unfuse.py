"""`unfuse`: fused layers become stock ones again."""

import dataclasses
import warnings
from typing import Any

import keras
from keras import KerasTensor, layers

from keras_fusednorm import _keras_internals as internals
from keras_fusednorm.layers import calls
from keras_fusednorm.layers.packed_batch_normalization import PackedBatchNormalization
from keras_fusednorm.layers.packed_rnn import PackedRNN
from keras_fusednorm.layers.placeholder import Unmasked
from keras_fusednorm.ops import activations
from keras_fusednorm.packing.saveable import SaveableLayer
from keras_fusednorm.rewrites import masks, sharing
from keras_fusednorm.rewrites.fuse import FUSED
from keras_fusednorm.rewrites.graph import Graph, Step
from keras_fusednorm.rewrites.rewriter import Rewriter
from keras_fusednorm.walking import walk

_STOCK = {fused: stock for stock, fused in FUSED.items()}
_TRIALS = 12


def unfuse(model: keras.Model) -> keras.Model:
    """Makes a new model, on the same variables, with stock layers in place of the fused ones.

    A layer with its own activation or residual gets new layers beside it, which take the place of
    any placeholders that an earlier `fuse` left. Packed layers stay, since a stock layer cannot
    share a buffer.

    Args:
        model: A built model.

    Returns:
        The new model. It is not compiled.
    """
    return _warn_if_any_left(_Unfuser(model, unpack=False).run(), tuple(_STOCK), SaveableLayer)


def to_stock(model: keras.Model, wire_masks: bool = False) -> keras.Model:
    """As `unfuse`, and each packed layer becomes its twin, with a copy of its weights.

    With `wire_masks`, a recurrent twin that gets a mask is spelled out, so that a saved model hands
    the mask on too. That gives up the twin's names in checkpoints.
    """
    stock = _Unfuser(model, unpack=True, wire_masks=wire_masks).run()
    return _warn_if_any_left(stock, (*_STOCK, SaveableLayer), ())


def _warn_if_any_left(model: keras.Model, ours: tuple[type, ...], but: Any) -> keras.Model:
    if left := [
        p for p, layer in walk(model) if isinstance(layer, ours) and not isinstance(layer, but)
    ]:
        warnings.warn(
            f"{', '.join(left)} could not be made stock. No stock layers compute a subclass, an "
            "activation or a residual that is used from Python code, a residual beside a mask from "
            "another model, or an RMS norm over inner axes.",
            stacklevel=3,
        )
    return model


class _Unfuser(Rewriter):
    def __init__(self, model: keras.Model, unpack: bool, wire_masks: bool = False) -> None:
        super().__init__(model)
        self._unpack, self._wire_masks = unpack, wire_masks
        self._cores: dict[int, keras.Layer] = {}

    def changes(self, layer: keras.Layer) -> bool:
        return self._is_norm(layer) or (self._unpack and isinstance(layer, SaveableLayer))

    def swap(self, layer: keras.Layer) -> keras.Layer | None:
        if not self._is_norm(layer):
            return layer if isinstance(layer, PackedBatchNormalization) else layer.to_stock()
        # Python code may be passing it a residual, which a stock layer would refuse.
        linear = getattr(layer, "activation", keras.activations.linear) is keras.activations.linear
        adds = getattr(layer, "took_residual", False) or getattr(layer, "took_pre_add", False)
        if linear and not adds:
            return self._core(layer)
        return layer if isinstance(layer, SaveableLayer) else None

    def edit(self, graph: Graph) -> list[Step]:
        self._names = {step.operation.name for step in graph.steps}
        replaced: dict[int, list[Step]] = {}
        for step in graph.steps:
            layer = step.operation
            if self._is_norm(layer):
                expand = (
                    self._add_first if layer.op_name in ("layer_norm", "rms_norm") else self._expand
                )
                replaced |= expand(graph, step)
            elif self._unpack and isinstance(layer, PackedRNN):
                replaced[id(step)] = [self._unpacked(step)]
        steps = [
            new
            for step in graph.steps
            for new in (
                replaced[id(step)]
                if id(step) in replaced
                else [step.by(self.rewritten(step.operation))]
            )
        ]
        return _restore_order(graph, steps)

    def _is_norm(self, layer: Any) -> bool:
        if type(layer) in _STOCK:
            return layer.op_name != "rms_norm" or not layer.built or calls.is_over_last_axes(layer)
        return self._unpack and type(layer) is PackedBatchNormalization

    def _core(self, layer: keras.Layer) -> keras.Layer:
        """The stock layer that normalizes, without the residual and the activation."""
        if id(layer) not in self._cores:
            if isinstance(layer, SaveableLayer):
                self._cores[id(layer)] = layer.to_stock()
            else:
                config = {
                    k: v for k, v in layer.get_config().items() if k not in sharing.OUR_ARGUMENTS
                }
                stock = _STOCK[type(layer)](**{**config, "trainable": True})
                self._cores[id(layer)] = self.adopt(sharing.build_on(stock, layer), layer)
        return self._cores[id(layer)]

    def _expand(self, graph: Graph, step: Step) -> dict[int, list[Step]]:
        """The stock steps for one fused step. They take over the placeholders that follow it."""
        layer, residual = step.operation, step.kwargs.get("residual")
        own = ("residual", "training") if layer.op_name == "group_norm" else ("residual",)
        kwargs = {key: value for key, value in step.kwargs.items() if key not in own}
        expanded, end = [Step(self._core(layer), step.args, kwargs, step.outputs)], step
        replaced = {id(step): expanded}
        for kind, config in _followers(layer, residual is not None):
            after = graph.sole_reader(end)
            placeholder = after.operation if after and self._is_placeholder(after) else None
            if after and placeholder:
                end, replaced[id(after)] = after, []
            value = KerasTensor((None,))
            expanded[-1] = dataclasses.replace(expanded[-1], outputs=[value])
            name = (
                placeholder.name
                if placeholder
                else self._fresh(f"{layer.name}_{kind.__name__.lower()}")
            )
            follower: Any = kind(**{**config, "name": name, "dtype": layer.dtype_policy})
            if kind is layers.Add and type(placeholder) is not Unmasked and self._masked(step):
                if not masks.are_known(step, self.survey):
                    return {}
                follower = masks.Macro(name, masks.add_keeping_last_mask)
            elif type(placeholder) is Unmasked:
                function = masks.add if kind is layers.Add else _as_op(layer.activation)
                follower = masks.Macro(name, function) if function else follower
            elif kind is type(layer.activation) and layer.activation.weights:  # PReLU, say.
                follower = self.rewritten(layer.activation)
            argument = [residual, value] if kind is layers.Add else value
            expanded.append(Step(follower, (argument,), {}, end.outputs))
        if not isinstance(layer, SaveableLayer):
            self._move_regularizer(layer, expanded)
        self.stands_for(self._core(layer), layer)
        return replaced

    def _add_first(self, graph: Graph, step: Step) -> dict[int, list[Step]]:
        layer, x, pre_add = step.operation, step.inputs[0], step.kwargs.get("pre_add")
        if len(step.args) > 1:
            pre_add = step.args[1]
        returns_sum, before = len(step.outputs) > 1, graph.writer(x)
        total = step.outputs[1] if returns_sum else KerasTensor((None,))
        norm = Step(self._core(layer), (total,), {}, step.outputs[:1])
        if pre_add is None and not returns_sum:
            return {id(step): [dataclasses.replace(norm, args=(x,))]}
        if before and self._is_placeholder(before) and graph.readers(before) == [step, step]:
            add = layers.Add(name=before.operation.name, dtype=before.operation.dtype_policy)
            return {id(before): [Step(add, before.args, {}, [total])], id(step): [norm]}
        name = self._fresh(f"{layer.name}_add")
        if pre_add is None:
            first = Step(layers.Identity(name=name, dtype=layer.dtype_policy), (x,), {}, [total])
        elif not masks.are_known(step, self.survey):
            return {}
        elif self._masked(step) or x.shape != pre_add.shape:
            first = Step(
                masks.Macro(name, masks.add_keeping_last_mask), ([pre_add, x],), {}, [total]
            )
        else:
            first = Step(
                layers.Add(name=name, dtype=layer.dtype_policy), ([x, pre_add],), {}, [total]
            )
        return {id(step): [first, norm]}

    def _unpacked(self, step: Step) -> Step:
        layer, twin = step.operation, self.rewritten(step.operation)
        has_states = len(step.outputs) > 1 or step.kwargs.get("initial_state") is not None
        hands_on = layer.num_layers > 1 or layer.return_sequences
        masked = hands_on and (self._masked(step) or step.kwargs.get("mask") is not None)
        if self._wire_masks and masked and not masks.are_known(step, self.survey):
            raise NotImplementedError(
                f"{layer.name!r} gets its mask from another model, and its stock layers would lose "
                "that mask. Put the layer that makes the mask in the same model, or pass `mask=`."
            )
        if self._wire_masks and (masked or (has_states and layer.num_layers > 1)):
            return step.by(masks.Macro(layer.name, masks.Levels(layer, twin)))
        if layer.num_layers > 1 and has_states:
            raise NotImplementedError(
                f"{layer.name!r} takes or returns states, which its twin, a `Sequential`, cannot. "
                "Write the model with one stock layer per level, and use `load_weights`."
            )
        for level in twin.layers if layer.num_layers > 1 else [twin]:
            level.supports_masking = True
        return step.by(twin)

    def _move_regularizer(self, layer: keras.Layer, steps: list[Step]) -> None:
        """An activity regularizer saw the output after the activation."""
        if layer.activity_regularizer and len(steps) > 1:
            internals.set_untracked(self._core(layer), activity_regularizer=None)
            name, value = self._fresh(f"{layer.name}_regularized"), KerasTensor((None,))
            last = layers.Identity(
                name=name, dtype=layer.dtype_policy, activity_regularizer=layer.activity_regularizer
            )
            steps[-1:] = [
                dataclasses.replace(steps[-1], outputs=[value]),
                Step(last, (value,), {}, steps[-1].outputs),
            ]

    def _is_placeholder(self, step: Step | None) -> bool:
        operation: Any = step and step.operation
        plain = (
            type(operation) in (layers.Identity, Unmasked) and not operation.activity_regularizer
        )
        return plain and self.survey.uses[id(operation)] == 1

    def _masked(self, step: Step) -> bool:
        return any(map(self.survey.may_have_mask, step.inputs))

    def _fresh(self, name: str) -> str:
        while name in self._names:
            name += "_"
        self._names.add(name)
        return name


def _followers(layer: keras.Layer, has_residual: bool) -> list[tuple[Any, dict[str, Any]]]:
    """The class and the config of each stock layer that has to come after the normalization."""
    activation, scale = layer.activation, getattr(layer, "swish_scale", 1.0)
    followers: list[tuple[Any, dict[str, Any]]] = [(layers.Add, {})] if has_residual else []
    if isinstance(activation, keras.Layer):
        return [*followers, (type(activation), activation.get_config())]
    if activation is keras.activations.linear:
        return followers
    if scale == 0:
        return [*followers, (layers.Rescaling, {"scale": 0.5})]
    apply = (layers.Activation, {"activation": activation})
    if scale != 1:  # z * sigmoid(s * z) = swish(s * z) / s
        return [
            *followers,
            (layers.Rescaling, {"scale": scale}),
            apply,
            (layers.Rescaling, {"scale": 1 / scale}),
        ]
    return [*followers, apply]


def _as_op(activation: Any) -> Any:
    fused = activations.as_kernel(activation)
    return fused and (lambda z: activations.apply(fused, z, exact=False))


def _restore_order(graph: Graph, steps: list[Step]) -> list[Step]:
    """Turns the new Adds' operands the way round that leaves most layers in their positions."""
    known = {id(step.args[0]) for step in graph.steps if step.args}
    adds = [
        i
        for i, s in enumerate(steps)
        if masks.is_plain_add(s.operation) and s.args and id(s.args[0]) not in known
    ]
    if not adds or len(steps) != len(graph.steps):
        return steps
    wanted = graph.positions(graph.steps)
    weighted = [s.operation.name for s in graph.steps if getattr(s.operation, "weights", None)]

    def moved(candidate: list[Step]) -> int:
        positions = graph.positions(candidate)
        return sum(positions[name] != wanted[name] for name in weighted)

    least = moved(steps)
    # Where there are many, those with the same kind of layer on the other side turn together.
    groups: dict[Any, list[int]] = {}
    for index in adds:
        other = graph.writer(steps[index].args[0][0])
        groups.setdefault(
            index if len(adds) <= _TRIALS else type(other and other.operation), []
        ).append(index)
    for group in list(groups.values())[: _TRIALS if least else 0]:
        turned = list(steps)
        for index in group:
            turned[index] = dataclasses.replace(steps[index], args=(steps[index].args[0][::-1],))
        if least and (count := moved(turned)) < least:
            steps, least = turned, count
    return steps
