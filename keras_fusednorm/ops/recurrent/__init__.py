"""One direction of a recurrent layer on tensors, with Keras's rules for masks."""

from collections.abc import Sequence
from typing import Any

from keras import ops

from keras_fusednorm.backend import Tensor, backend
from keras_fusednorm.engines.base import Engine
from keras_fusednorm.ops import arguments
from keras_fusednorm.ops.recurrent.op import Recurrence


@backend.untraced
def recurrent(
    engine: Engine,
    op: Recurrence,
    x: Tensor,
    weights: Sequence[Any],
    states: Sequence[Any] | None,
    mask: Tensor | None,
    *,
    zero_output_for_mask: bool,
    unrolled: bool = False,
) -> tuple[Tensor, Tensor | None, list[Tensor]]:
    """The last step's output, every step's in x's order of time if wanted, and the last states.

    `weights` are the kernel, the recurrent kernel, and the bias or None. A masked step's output
    repeats the one before it, or is zero with `zero_output_for_mask`.
    """
    dtype = arguments.dtype_of(x)
    working = dtype if backend.site(x).on_gpu else arguments.at_least_float32(dtype)
    given = {
        "x": x,
        **dict(zip(("kernel", "recurrent_kernel", "bias"), weights)),
        **dict(zip(("h0", "c0"), states or ())),
    }
    inputs = {name: arguments.as_tensor(t, working) for name, t in given.items() if t is not None}
    features = inputs["kernel"].shape[1 if op.cudnn_layout else 0]
    inputs["x"] = backend.with_sizes(inputs["x"], {2: features})
    for name in inputs.keys() & {"h0", "c0"}:
        inputs[name] = _for_each_sample(inputs[name], x, [op.units])
    if mask is not None:
        inputs["mask"] = mask = _check_mask(mask, x)
        inputs["x"] = _or_zero(mask, inputs["x"])  # Padding may hold NaN.

    results = engine.run(op, inputs)
    states = [arguments.as_tensor(results[name], dtype) for name in op.states]
    last, y = states[0], arguments.as_tensor(results["y"], dtype) if op.sequences else None
    if mask is not None and (
        zero_output_for_mask or unrolled or not backend.masked_step_gives_state
    ):
        if not zero_output_for_mask:  # There is nothing to repeat before the first unmasked step.
            steps = ops.cast(ops.flip(mask, 1) if op.reverse else mask, "int32")
            mask = ops.cumsum(steps, 1) > 0
            mask = ops.flip(mask, 1) if op.reverse else mask
        last, y = (
            _or_zero(mask[:, 0 if op.reverse else -1], last),
            None if y is None else _or_zero(mask, y),
        )
    return last, y, states


def _check_mask(mask: Tensor, x: Tensor) -> Tensor:
    mask = arguments.as_tensor(mask, "bool")
    mask = ops.squeeze(mask, -1) if tuple(mask.shape[2:]) == (1,) else mask
    mask = _for_each_sample(mask, x, [ops.shape(x)[1]]) if len(mask.shape) == 2 else mask
    arguments.check_shape("mask", mask.shape, x.shape[:2], "(batch, time)")
    return mask


def _for_each_sample(tensor: Tensor, x: Tensor, rest: list[Any]) -> Tensor:
    """One state, or one mask, may stand for the whole batch."""
    batch = tensor.shape[0]
    if batch is None or (batch == 1 and x.shape[0] != 1):
        return ops.broadcast_to(tensor, [ops.shape(x)[0], *rest])
    return tensor


def _or_zero(mask: Tensor, values: Tensor) -> Tensor:
    return ops.where(mask[..., None], values, ops.zeros((), arguments.dtype_of(values)))
