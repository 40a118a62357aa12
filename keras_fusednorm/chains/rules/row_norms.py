"""Layer and RMS norm take in the sum before them, and the dropout on one of its terms."""

import dataclasses
import functools

import keras
from keras import layers

from keras_fusednorm import _keras_internals as internals
from keras_fusednorm.backend import backend
from keras_fusednorm.chains import declared
from keras_fusednorm.chains.known import Known, is_number, optional
from keras_fusednorm.chains.rule import Call, Rule, require
from keras_fusednorm.chains.steps import Chain, KernelStep
from keras_fusednorm.engines.base import Engine
from keras_fusednorm.layers import calls
from keras_fusednorm.layers.common import HasEngine
from keras_fusednorm.ops import arguments
from keras_fusednorm.ops.row_norm.op import RowNorm
from keras_fusednorm.plans.plan import Slot

_AFFINE = {"gamma": "gamma", "beta": "beta"}


class RowNormRule(Rule):
    known = Known(
        (layers.LayerNormalization, layers.RMSNormalization),
        settings={"epsilon": optional(is_number)},
        options=("axis", "center", "scale", "rms_scaling"),
    )

    def covers(self, layer: keras.Layer) -> bool:
        return super().covers(layer) and not declared.declaration_of(layer)

    def why_stock(self, layer: keras.Layer) -> str | None:
        if (why := super().why_stock(layer)) or isinstance(layer, HasEngine):
            return why
        if isinstance(layer, layers.RMSNormalization) and not calls.is_over_last_axes(layer):
            return "over inner axes the stock layer lays its scale along the last ones"
        return None

    def apply(self, call: Call) -> Chain:
        layer, is_rms = call.operation, isinstance(call.operation, layers.RMSNormalization)
        given = [value for name, value in call.options.items() if name != "mask"]
        require(all(value in (None, False) for value in given), "it is given more arguments")
        kind = "rms" if is_rms else "scaled" if layer.rms_scaling else "layer"
        names = {"rms": {"gamma": "scale"}, "scaled": {"gamma": "gamma"}}.get(kind, _AFFINE)
        axes, shape = [layer.axis] if isinstance(layer.axis, int) else layer.axis, call.x.shape
        first = len(shape) - len(axes)
        op = RowNorm(kind, first, float(layer.epsilon or 0))
        engine = call.engine(op)
        are_last = first >= 0 and sorted(a % len(shape) for a in axes) == [
            *range(first, len(shape))
        ]
        if are_last and all(shape[first:]) and call.is_in_own_dtype and layer.epsilon is not None:
            return _normalized(call, engine, op, call.weights(**names))
        compute = calls.rms_norm if is_rms else calls.layer_norm
        function = functools.partial(compute, layer, call.engine_name, training=True)
        return call.by_function(function, [call.x.slot()], engine, op.word)


class DeclaredNormRule(Rule):
    """Any class may be declared, so this rule is asked about every layer."""

    def covers(self, layer: keras.Layer) -> bool:
        return declared.declaration_of(layer) is not None

    def why_stock(self, layer: keras.Layer) -> str | None:
        if replaced := internals.methods_set_on(layer):
            return f"its `{replaced[0]}` has been replaced"
        problem = declared.problem_of(layer)
        return problem and f"it is declared an RMS norm, but {problem}"

    def apply(self, call: Call) -> Chain:
        declaration, shape = declared.declaration_of(call.operation), call.x.shape
        assert declaration is not None
        require(not call.options, "it is given more arguments")
        width = getattr(call.operation, declaration.scale).shape
        require(shape[-1:] == tuple(width), "the width of its input is not known")
        require(call.is_in_own_dtype, "it computes in another dtype")
        op = RowNorm("rms", len(shape) - 1, declaration.epsilon_of(call.operation))
        engine, gamma = call.engine(op), call.weights(gamma=declaration.scale)["gamma"]
        if offset := declaration.offset:
            gamma = call.planner.function(lambda scale: scale + offset, [gamma], gamma.like())
        return _normalized(call, engine, op, {"gamma": gamma})


def _normalized(call: Call, engine: Engine, op: RowNorm, weights: dict[str, Slot]) -> Chain:
    planner, chain = call.planner, call.x.chain
    own = KernelStep(visit=call.visit, word=op.word, engine=engine, op=op)
    if len(chain.steps) != 1 or chain.steps[0].kind not in op.reads:
        x = call.x.slot()
        planner.op(engine, op, {"x": x, **weights}, {"y": (y := x.like())}, [own])
        return Chain(y)

    (addition,) = chain.steps
    inputs = {"x": chain.source, "pre_add": addition.inputs["residual"]}
    inputs |= arguments.only(dict(addition.inputs), "kept")
    for name in list(inputs)[1:] if planner.may_broadcast(inputs["x"], inputs["pre_add"]) else ():
        inputs["x"], inputs[name] = planner.pair(
            backend.broadcast_together, inputs["x"], inputs[name]
        )
    # Other readers share the sum that it writes. It also stands in for both addends afterwards.
    is_shared = call.x.is_shared or bool(chain.handed_out)
    gives_sum = is_shared or backend.keeps_every_input
    rate = addition.settings.get("rate", 0.0)
    op = dataclasses.replace(op, has_pre_add=True, return_sum=gives_sum, rate=rate)
    outputs = {name: chain.source.like() for name in (("y", "sum") if is_shared else ("y",))}
    planner.op(engine, op, inputs | weights, outputs, [addition, own])
    if is_shared:
        call.x.replace(outputs["sum"])
    return Chain(outputs["y"])
