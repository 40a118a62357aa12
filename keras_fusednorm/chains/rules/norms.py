"""Batch and group norm begin a chain. Their kernel adds a residual, and applies an activation."""

from typing import Any

import keras
from keras import layers

from keras_fusednorm.backend import Tensors, backend
from keras_fusednorm.chains import binding, report
from keras_fusednorm.chains.known import Known, is_number, one_of
from keras_fusednorm.chains.norm_call import NormCall
from keras_fusednorm.chains.pending import Pending, Value
from keras_fusednorm.chains.report import Part
from keras_fusednorm.chains.rule import Call, Declined, Result, Rule, engine_name
from keras_fusednorm.engines.base import Engine
from keras_fusednorm.layers import calls
from keras_fusednorm.layers.common import HasEngine
from keras_fusednorm.ops import activations, arguments
from keras_fusednorm.ops.activations import LINEAR
from keras_fusednorm.ops.norm.op import Norm

_AFFINE = {"center": "beta", "scale": "gamma"}
_FUSED_OPTIONS = ("activation", "broadcast_residual", "lock_gamma_beta", "swish_scale")


class BatchNorm(Rule):
    known = Known(
        (layers.BatchNormalization,),
        methods=("call", "_moments"),
        settings={"epsilon": is_number, "momentum": is_number, "renorm": one_of(False)},
        options=("axis", "synchronized", "renorm_clipping", "renorm_momentum", *_FUSED_OPTIONS),
        weights=_AFFINE,
    )

    def op_of(self, layer: keras.Layer) -> str:
        return "batch_norm"

    def apply(self, call: Call) -> Result:
        layer = call.operation
        measures = bool(call.training and layer.trainable)
        engine = call.engine(
            "batch_norm", trains=measures and call.training is True, splits=not measures
        )
        if engine is None:
            return Declined()
        mask = call.options.get("mask")
        is_pooled = mask is not None or (measures and layer.synchronized and backend.replicas() > 1)
        if not is_pooled and _can_wait(call):
            dtype = arguments.at_least_float32(call.x.dtype)
            op, tensors = calls.batch_norm_op(layer, call.training, len(call.x.shape), dtype)
            return _begin(call, engine, op, tensors, "batch norm")
        if isinstance(layer, HasEngine):
            return Declined()
        part = Part(layer, "batch norm", leads=True)
        report.ran([part], engine.name)
        report.note([part], "with a mask it runs by itself" * (mask is not None))
        name = engine_name(layer, call.choices.engine)
        return calls.batch_norm(layer, name, call.x.tensor(), call.training, binding.finished(mask))


class GroupNorm(Rule):
    known = Known(
        (layers.GroupNormalization,),
        methods=("call", "_reshape_into_groups", "_apply_normalization"),
        settings={"epsilon": is_number},
        options=("axis", "groups", *_FUSED_OPTIONS),
        weights=_AFFINE,
    )

    def op_of(self, layer: keras.Layer) -> str:
        return "group_norm"

    def why_stock(self, layer: keras.Layer) -> str | None:
        is_odd = layer.axis != -1 and layer.axis < 1 and not isinstance(layer, HasEngine)
        return super().why_stock(layer) or (
            "the stock layer forms other groups along that `axis`" if is_odd else None
        )

    def apply(self, call: Call) -> Result:
        layer, engine = call.operation, call.engine("group_norm")
        if engine is None or call.options.get("mask") is not None:
            return Declined()
        if _can_wait(call):
            axis = layer.axis % len(call.x.shape)
            groups = arguments.check_groups(layer.groups, call.x.shape[axis] or 0)
            weights = {"gamma": layer.gamma, "beta": layer.beta}
            tensors = arguments.tensors(weights, arguments.at_least_float32(call.x.dtype))
            return _begin(
                call, engine, Norm(axis, groups, float(layer.epsilon)), tensors, "group norm"
            )
        if isinstance(layer, HasEngine):
            return Declined()
        report.ran([Part(layer, "group norm", leads=True)], engine.name)
        return calls.group_norm(layer, call.choices.engine, call.x.tensor(), True)


def _can_wait(call: Call) -> bool:
    layer, shape = call.operation, call.x.shape
    spec = layer.input_spec
    fits = len(shape) == spec.ndim and all(shape[axis] == size for axis, size in spec.axes.items())
    if not fits or not call.is_in_own_dtype() or call.x.has_mask:
        return False
    residual = call.options.get("residual")
    takes_residual = residual is None or (
        isinstance(residual, Value)
        and residual.is_dense_float
        and (residual.shape, residual.dtype) == (shape, call.x.dtype)
    )
    return takes_residual and _own_activation(layer)[1] is keras.activations.linear


def _own_activation(layer: Any) -> tuple[activations.Activation, Any]:
    is_stock = not isinstance(layer, HasEngine)
    if is_stock:
        return LINEAR, keras.activations.linear
    return activations.split(layer.activation, getattr(layer, "swish_scale", 1.0))


def _begin(call: Call, engine: Engine, op: Norm, tensors: Tensors, word: str) -> Pending:
    layer, before = call.operation, call.x.pending
    follows_kernel = before.producer and before.is_open and not before.norm
    pending = call.x.take() if follows_kernel else Pending(call.x.tensor())
    norm = NormCall(layer, engine, op, tensors)
    pending = pending.then(Part(layer, word, leads=True), norm=norm)
    if call.x.measured and norm.wants_moments and op.axis == call.x.measured.axis:
        pending = pending.on(call.x.measured._replace(tensor=pending.source))
    if residual := call.options.get("residual"):
        layer.note_residual()
        pending = pending.then(Part(layer, "residual"), residual=residual.tensor())
    if (activation := _own_activation(layer)[0]) != LINEAR:
        pending = pending.then(Part(layer, activation.word), activation=activation)
    return pending
