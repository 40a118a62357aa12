"""The step of a convolution, a dense or a pooling layer. It applies other steps on either side."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import keras
from keras import ops

from keras_fusednorm.backend import backend
from keras_fusednorm.chains.rule import Call, Value, require
from keras_fusednorm.chains.steps import Chain, KernelStep, Step, Steps, count_in_order, merged
from keras_fusednorm.engines.base import Use
from keras_fusednorm.ops import activations
from keras_fusednorm.ops.windows.settings import MOMENTS, Stage, Window, Windowed
from keras_fusednorm.plans.plan import NO_BATCH, Outline, Shape, Slot
from keras_fusednorm.plans.planner import Planner
from keras_fusednorm.training import step as training_step


@dataclasses.dataclass(eq=False, kw_only=True)
class WindowStep(KernelStep):
    shape: Shape
    channel_axis: int
    is_image: bool = True  # Whether the op takes images. A dense layer's takes any rank.

    def can_write(self, kinds: Any) -> bool:
        return super().can_write(kinds) and kinds[0] != "residual"  # The op adds it to a norm.

    def accepts(self, step: Step) -> bool:
        is_same_engine = getattr(step, "engine", self.engine).name == self.engine.name
        return is_same_engine and step.channel_axis in (None, self.channel_axis)

    def reading(self, call: Call, x: Value, weights: Mapping[str, Slot]) -> Chain:
        """Its chain, in which it applies as many of the steps that wait in x as it can."""
        chain = x.take()
        kinds = [step.kind if self.accepts(step) else "" for step in reversed(chain.steps)]
        start = len(chain.steps) - count_in_order(reversed(self.op.reads), kinds)
        first = chain.steps[0] if start == 1 else None
        if isinstance(first, WindowStep) and first._hands_on(chain.steps[1:], call.training):
            source, before = first._run_alone(call.planner, chain.source, chain.steps[1:])
        else:
            start = max(start, chain.on_kernels) if start else 0
            before = chain.steps[start:]
            source = chain.finish(call.planner, start) if before else x.slot()
        inputs = {**weights, **merged(before, "inputs", "in_")}
        return Chain(source, (dataclasses.replace(self, before=before, inputs=inputs),))

    def plan(self, planner: Planner, x: Slot, following: Steps) -> tuple[Slot, Steps]:
        kinds = [step.kind if self.accepts(step) else "" for step in following]
        count = count_in_order(self.op.writes, kinds)
        if kinds[1:2] == ["residual"]:
            # A norm that measures takes a pass of its own anyway. An unknown size might broadcast.
            measures = any(map(_measures, (*self.before, following[0])))
            count = 0 if count < 2 or measures or None in self.shape[1:] else count
        if count == 0:
            return self._run_alone(planner, x, following)
        return self._run(planner, x, following[:count])["y"], following[count:]

    def measure(self, planner: Planner, x: Slot) -> Chain:
        """Its plain result, with the mean and the variance that a batch norm would need."""
        results = self._run(planner, x, (), measures=True)
        return Chain(results.pop("y"), moments=(self.channel_axis, results))

    def _can_measure_for(self, following: Steps) -> bool:
        is_wanted = bool(following) and getattr(following[0], "wants_moments", False)
        return is_wanted and self.accepts(following[0]) and "batch_norm" in self.op.writes

    def _hands_on(self, following: Steps, training: bool | None) -> bool:
        """Whether the next kernel had better apply these, which this one could apply as it writes.

        A norm that measures cannot start before all is written. A lone rectifier's gradient needs
        no pass of its own in the kernel that reads it.
        """
        activation = following[0].settings.get("activation") if following else None
        is_rectifier = activation is not None and activation.kind in ("relu", "leaky_relu")
        return self._can_measure_for(following) or (is_rectifier and training is not False)

    def _run_alone(self, planner: Planner, x: Slot, following: Steps) -> tuple[Slot, Steps]:
        if not self._can_measure_for(following):
            return self._run(planner, x, ())["y"], following
        measured = self.measure(planner, x)
        norm: Any = following[0]
        return measured.source, (norm.with_moments_of(measured), *following[1:])

    def _run(
        self, planner: Planner, x: Slot, after: Steps, measures: bool = False
    ) -> dict[str, Slot]:
        inputs = {"x": self._as_operand(planner, x), **self.inputs}
        inputs |= merged(after, "inputs", "out_")
        if residual := inputs.get("out_residual"):
            pair = inputs["x"], self._as_operand(planner, residual)
            if x.outline.shape[0] is None and residual.batch is not x.batch:
                pair = planner.pair(backend.broadcast_batches, *pair)
            inputs["x"], inputs["out_residual"] = pair

        shape = self._operand_shape(self.shape)
        read = merged(self.before, "settings")
        op = dataclasses.replace(
            self.op.padded(read.pop("padding", ())),
            before=Stage.of("in_", len(shape) - 1, **read),
            after=Stage.of("out_", len(shape) - 1, **merged(after, "settings")),
            measures=measures,
        )
        outputs = {"y": x.like(shape)}
        outputs |= {name: Slot(Outline(shape[-1:]), NO_BATCH) for name in MOMENTS if measures}
        sides = [(step, "in_") for step in self.before] + [(step, "out_") for step in after]
        moving = tuple((step.visit.operation, side) for step, side in sides if _moves(step))
        planner.op(self.engine, op, inputs, outputs, (*self.before, self, *after), moving=moving)
        return outputs | {"y": self._as_result(planner, outputs["y"])}

    def _operand_shape(self, shape: Shape) -> Shape:
        return images_shape(shape, self.channel_axis) if self.is_image else shape

    def _as_operand(self, planner: Planner, x: Slot) -> Slot:
        batch, *sizes = shape = x.outline.shape
        if self.channel_axis != len(shape) - 1:
            moved = x.like((batch, *sizes[1:], sizes[0]))
            x = planner.function(
                functools.partial(ops.moveaxis, source=1, destination=-1), [x], moved
            )
        return planner.reshape(x, (-1, 1, -2, -3)) if self.is_image and len(shape) == 3 else x

    def _as_result(self, planner: Planner, y: Slot) -> Slot:
        if len(y.outline.shape) > len(self.shape):
            y = planner.reshape(y, (-1, -3, -4))
        if self.channel_axis == len(self.shape) - 1:
            return y
        move = functools.partial(ops.moveaxis, source=-1, destination=1)
        return planner.function(move, [y], y.like(self.shape, is_contiguous=False))


def _measures(step: Step) -> bool:
    return bool(getattr(step.settings.get("norm"), "measured", False))


def _moves(step: Step) -> bool:
    return getattr(step.settings.get("norm"), "momentum", None) is not None


def images_shape(shape: Shape, channel_axis: int) -> Shape:
    """With the channels last. A sequence is an image of one row."""
    batch, *sizes = shape
    channels = sizes.pop(channel_axis - 1)
    return batch, *[1] * (2 - len(sizes)), *sizes, channels


def windows_of(layer: Any, size: Shape, dilation: Shape) -> dict[str, Any]:
    """The op's fields for its windows, from the arguments of a Keras layer."""
    windows = [Window(*pair) for pair in zip(layer.strides, dilation)]
    if layer.padding == "causal":
        windows = [windows[0]._replace(before=dilation[0] * (size[0] - 1))]
    fields = dict(zip(("columns", "rows", "slices"), windows[::-1]))
    return {"rows": Window(), **fields, "same": layer.padding == "same"}


def window_step(call: Call, op: Windowed, shape: Shape, kernel: Shape = ()) -> WindowStep:
    """For an input of this shape. It declines what the op cannot do, or does more slowly."""
    layer, is_image = call.operation, len(kernel) != 2
    is_first = is_image and layer.data_format == "channels_first"
    axis = 1 if is_first else len(shape) - 1
    given = images_shape(shape, axis) if is_image else shape
    has_steps = bool(call.x.chain.steps) or own_activation(call)[0] != activations.LINEAR
    has_steps |= call.circumstances.may_meet(keras.layers.BatchNormalization)
    trains = call.training is not False
    engine = call.engine(op, Use(call.x.dtype, given, kernel, is_first, has_steps, trains))
    require(call.is_in_own_dtype, "it computes in another dtype")
    batch, *sizes, channels = op.output_shape(given, kernel)
    sizes = sizes[len(given) - len(shape) :]
    result = (batch, channels, *sizes) if is_first else (batch, *sizes, channels)
    require(all(size is None or size > 0 for size in (*shape, *result)), "its output is empty")
    return WindowStep(
        visit=call.visit, word=op.word, engine=engine, op=op, shape=result, channel_axis=axis,
        is_image=is_image,
    )  # fmt: skip


def own_activation(call: Call) -> tuple[activations.Activation, activations.Function]:
    """The part of the layer's `activation` that a kernel applies, and the part after it."""
    function = activations.get(getattr(call.operation, "activation", None))
    if isinstance(function, keras.Layer) and function.compute_dtype != call.x.dtype:
        return activations.LINEAR, function
    return activations.split(function)


def activated(call: Call, chain: Chain) -> Chain:
    """With the layer's own activation."""
    fused, last = own_activation(call)
    if last is not keras.activations.linear:
        last = training_step.noted_softmax if last is keras.activations.softmax else last
        x = chain.finish(call.planner)
        return Chain(call.planner.function(last, [x], None, call.operation))
    if fused == activations.LINEAR:
        return chain
    alone = activations.get(call.operation.activation)
    return chain.then(
        Step(visit=call.visit, kind="activation", settings={"activation": fused}, alone=alone)
    )
