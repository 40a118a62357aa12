"""Batch and group norm begin a chain. Their kernel adds a residual, and applies an activation."""

import dataclasses
import functools
from typing import Any

import keras
from keras import layers

from keras_fusednorm.backend import Tensor, backend
from keras_fusednorm.chains import binding
from keras_fusednorm.chains.known import Known, is_number, one_of
from keras_fusednorm.chains.rule import Call, Rule, Value, require
from keras_fusednorm.chains.rules import merging
from keras_fusednorm.chains.rules.activations import activation_step
from keras_fusednorm.chains.steps import Chain, KernelStep, Steps, count_in_order, merged
from keras_fusednorm.engines.base import Engine
from keras_fusednorm.layers import calls
from keras_fusednorm.layers.common import HasEngine
from keras_fusednorm.ops import activations, arguments
from keras_fusednorm.ops.activations import LINEAR
from keras_fusednorm.ops.norm.op import Norm
from keras_fusednorm.ops.windows.settings import MOMENTS
from keras_fusednorm.plans.plan import NO_BATCH, Action, Outline, Slot
from keras_fusednorm.plans.planner import Planner

_AFFINE = {"center": "beta", "scale": "gamma"}
_FUSED_OPTIONS = ("activation", "broadcast_residual", "lock_gamma_beta", "swish_scale")


@dataclasses.dataclass(eq=False, kw_only=True)
class NormStep(KernelStep):
    """Its op has neither a residual nor an activation. Those are steps of their own."""

    @property
    def wants_moments(self) -> bool:
        return self.kind == "batch_norm" and self.op.measured and "mean" not in self.inputs

    def with_moments_of(self, x: Chain) -> "NormStep":
        """It takes x's mean and variance from the kernel that has made x, if that has them."""
        if not (self.wants_moments and x.moments and x.moments[0] == self.channel_axis):
            return self
        return dataclasses.replace(self, inputs={**self.inputs, **x.moments[1]})

    def repeatable(self, planner: Planner, x: Slot) -> "NormStep":
        """Measures x and moves the averages now. What is left can run any number of times."""
        if self.op.momentum is None:
            return self
        given = arguments.only(dict(self.inputs), *self.op.constants)
        op, engine, layer = self.op, self.engine, self.visit.operation

        def measure(x: Tensor, *tensors: Tensor) -> list[Tensor]:
            inputs = {"x": keras.ops.stop_gradient(x), **dict(zip(given, tensors))}
            results = engine.forward(op, inputs, ("statistics", *op.reports))
            calls.update_moving_statistics(layer, results)
            return [results["statistics"][row] for row in range(len(MOMENTS))]

        moments = {name: Slot(Outline(), NO_BATCH) for name in MOMENTS}
        planner.actions.append(Action(measure, (x, *given.values()), (*moments.values(),)))
        inputs = arguments.only(dict(self.inputs), "gamma", "beta") | moments
        still = op.but(momentum=None)
        return dataclasses.replace(self, op=still, settings={"norm": still}, inputs=inputs)

    def plan(
        self, planner: Planner, x: Slot, following: Steps, is_lazy: bool = False
    ) -> tuple[Slot, Steps]:
        count = count_in_order(self.op.writes, (step.kind for step in following))
        steps = (self, *following[:count])
        inputs = {"x": x, **merged(steps, "inputs")}
        if (residual := inputs.get("residual")) and planner.may_broadcast(x, residual):
            inputs["x"], inputs["residual"] = planner.pair(backend.broadcast_together, x, residual)
        op = self.op.but(**merged(steps[1:], "settings"))
        moving = () if op.momentum is None else ((self.visit.operation, ""),)
        planner.op(
            self.engine, op, inputs, {"y": (y := x.like())}, steps, moving=moving, is_lazy=is_lazy
        )
        return y, following[count:]


class BatchNormRule(Rule):
    known = Known(
        (layers.BatchNormalization,),
        methods=("call", "_moments"),
        settings={"epsilon": is_number, "momentum": is_number, "renorm": one_of(False)},
        options=("axis", "synchronized", "renorm_clipping", "renorm_momentum", *_FUSED_OPTIONS),
        weights=_AFFINE,
    )

    def apply(self, call: Call) -> Chain:
        layer, training, mask = call.operation, call.training, call.options.get("mask")
        require(call.x.shape, "its input has no axes")
        op = calls.batch_norm_op(layer, training, len(call.x.shape))
        engine = call.engine(op, trains=op.measured)
        is_pooled = mask is not None or (
            op.measured and layer.synchronized and backend.replicas() > 1
        )
        if not is_pooled and _can_wait(call):
            prefix = "moving_" if op.measured else ""
            moments = {f"{prefix}mean": "moving_mean", f"{prefix}variance": "moving_variance"}
            return _begin(call, engine, op, call.weights(gamma="gamma", beta="beta", **moments))
        require(not isinstance(layer, HasEngine))
        compute = functools.partial(calls.batch_norm, layer, call.engine_name)
        function, slots = binding.deferred(compute, (call.x, training, mask), {})
        return call.by_function(function, slots, engine, op.word)


class GroupNormRule(Rule):
    known = Known(
        (layers.GroupNormalization,),
        methods=("call", "_reshape_into_groups", "_apply_normalization"),
        settings={"epsilon": is_number},
        options=("axis", "groups", *_FUSED_OPTIONS),
        weights=_AFFINE,
    )

    def why_stock(self, layer: keras.Layer) -> str | None:
        is_odd = layer.axis != -1 and layer.axis < 1 and not isinstance(layer, HasEngine)
        return super().why_stock(layer) or (
            "the stock layer forms other groups along that `axis`" if is_odd else None
        )

    def apply(self, call: Call) -> Chain:
        layer, shape = call.operation, call.x.shape
        require(call.options.get("mask") is None, "it is given a mask")
        op = Norm(1, 1, float(layer.epsilon))
        engine = call.engine(op)
        if _can_wait(call):
            axis = layer.axis % len(shape)
            op = op.but(axis=axis, groups=arguments.check_groups(layer.groups, shape[axis] or 0))
            return _begin(call, engine, op, call.weights(gamma="gamma", beta="beta"))
        require(not isinstance(layer, HasEngine))
        compute = functools.partial(calls.group_norm, layer, call.engine_name, training=True)
        return call.by_function(compute, [call.x.slot()], engine, op.word)


def _can_wait(call: Call) -> bool:
    layer, shape = call.operation, call.x.shape
    spec = layer.input_spec
    fits = len(shape) == spec.ndim and all(shape[axis] == size for axis, size in spec.axes.items())
    if not fits or not call.is_in_own_dtype or call.x.has_mask:
        return False
    residual = call.options.get("residual")
    takes_residual = residual is None or (
        isinstance(residual, Value) and (residual.shape, residual.dtype) == (shape, call.x.dtype)
    )
    return takes_residual and _own_activation(layer)[1] is keras.activations.linear


def _own_activation(layer: Any) -> tuple[activations.Activation, Any]:
    is_stock = not isinstance(layer, HasEngine)
    if is_stock:
        return LINEAR, keras.activations.linear
    return activations.split(layer.activation, getattr(layer, "swish_scale", 1.0))


def _begin(call: Call, engine: Engine, op: Norm, weights: dict[str, Slot]) -> Chain:
    step = NormStep(
        visit=call.visit, kind=op.name, word=op.word, settings={"norm": op}, inputs=weights,
        channel_axis=op.axis, engine=engine, op=op,
    )  # fmt: skip
    chain = call.x.then(step.with_moments_of(call.x.chain))
    if residual := call.options.get("residual"):
        call.operation.note_residual()
        chain = chain.then(merging.residual_step(call, residual.slot()))
    if (activation := _own_activation(call.operation)[0]) != LINEAR:
        chain = chain.then(activation_step(call, activation))
    return chain
