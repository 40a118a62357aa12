"""The rules of Keras's SGD, Adam and RMSprop, for a trace that runs where no kernel can.

The slots are:

    SGD      first: the momentum
    Adam     first, second: the two moments;  third: the largest second one so far, for `amsgrad`
    RMSprop  first: the momentum;  second: the mean square;  third: the mean, for `centered`
"""

from typing import Any

from keras import ops

from keras_fusednorm.backend import Tensor, Tensors
from keras_fusednorm.backend.base import Names
from keras_fusednorm.engines.base import Style


def forward(op: Any, tensors: Tensors, wanted: Names, style: Style) -> Tensors:
    results: Tensors = {}
    rate = tensors["learning_rate"]
    for number, weight_decay in enumerate(op.weight_decays):
        names = ("weight", "first", "second", "third", "gradient", "rows")
        own = {name: tensors[f"{name}{number}"] for name in names if f"{name}{number}" in tensors}
        weight, gradient = own["weight"], own.pop("gradient")
        if (rows := own.pop("rows", None)) is not None:
            rows = ops.where(rows < 0, rows + weight.shape[0], rows)
            gradient = ops.segment_sum(gradient, rows, weight.shape[0])
        step = _step(op, own, gradient, rate, tensors["iterations"])
        own["weight"] = (weight - weight * weight_decay * rate if weight_decay else weight) - step
        results |= {f"{name}{number}": value for name, value in own.items()}
    return results


def _step(op: Any, slots: Tensors, g: Tensor, rate: Tensor, iterations: Tensor) -> Tensor:
    """What to subtract from the weight. It moves the slots."""
    if op.kind == "adam":
        m = slots["first"] = slots["first"] + (g - slots["first"]) * (1 - op.momentum)
        v = slots["second"] = slots["second"] + (g * g - slots["second"]) * (1 - op.decay)
        if "third" in slots:
            v = slots["third"] = ops.maximum(slots["third"], v)
        count = ops.cast(iterations + 1, "float32")
        size = rate * ops.sqrt(1 - op.decay**count) / (1 - op.momentum**count)
        return m * size / (ops.sqrt(v) + op.epsilon)
    step = g * rate
    if op.kind == "sgd":
        if "first" not in slots:
            return step
        m = slots["first"] = slots["first"] * op.momentum - step
        return step - m * op.momentum if op.nesterov else -m
    variance = slots["second"] = slots["second"] * op.decay + g * g * (1 - op.decay)
    if "third" in slots:
        mean = slots["third"] = slots["third"] * op.decay + g * (1 - op.decay)
        variance = variance - mean * mean
    step = step / ops.sqrt(variance + op.epsilon)
    if "first" in slots:
        step = slots["first"] = slots["first"] * op.momentum + step
    return step
