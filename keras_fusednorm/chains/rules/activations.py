"""An activation joins whatever kernel comes before or after it."""

import math
from collections.abc import Callable
from typing import Any

import keras
from keras import layers

from keras_fusednorm.backend.notes import Shown
from keras_fusednorm.chains.known import Known, one_of
from keras_fusednorm.chains.rule import Call, Declined, Rule, require
from keras_fusednorm.chains.steps import Chain, Step
from keras_fusednorm.ops import activations
from keras_fusednorm.ops.activations import LINEAR, Activation
from keras_fusednorm.training.step import noted_softmax

# What `keras.ops` and `keras.activations` leave in a graph. These classes have no public names.
_FUNCTIONS: dict[str, Callable[[Any], Activation | None]] = {
    "Relu": lambda op: Activation("relu", math.inf),
    "Relu6": lambda op: Activation("relu", 6.0),
    "ReLU": lambda op: activations.rectifier(op.negative_slope, op.max_value, op.threshold),
    "LeakyRelu": lambda op: activations.leaky(op.negative_slope),
    "Silu": lambda op: Activation("silu", 1.0),
    "HardSilu": lambda op: Activation("hard_silu"),
    "Gelu": lambda op: Activation("gelu", float(op.approximate)),
}


class ActivationRule(Rule):
    known = Known(
        (layers.Activation, layers.ReLU, layers.LeakyReLU, layers.PReLU, layers.ELU),
        # `as_kernel` tells which of their values a kernel computes.
        options=("activation", "max_value", "negative_slope", "threshold", "alpha", "shared_axes"),
    )
    functions = tuple(_FUNCTIONS)
    has_kernel = False

    def apply(self, call: Call) -> Chain:
        operation = call.operation
        if isinstance(operation, keras.Layer):
            activation = activations.as_kernel(operation)
        else:
            name = operation.name if isinstance(operation, Shown) else type(operation).__name__
            activation = _FUNCTIONS[name](operation)
        if activation is None:
            raise Declined("no kernel computes that activation")
        require(activation != LINEAR)
        call.require_plain_inputs()
        return call.x.then(activation_step(call, activation))


class SoftmaxRule(Rule):
    """The framework computes it. The loss's kernel then starts again from its input."""

    known = Known((layers.Softmax,), settings={"axis": one_of(-1)})
    has_kernel = False

    def apply(self, call: Call) -> Chain:
        call.require_plain_inputs()
        require(call.training)
        return Chain(call.planner.function(noted_softmax, [call.x.slot()]))


def activation_step(call: Call, activation: Activation) -> Step:
    return Step(
        visit=call.visit,
        kind="activation",
        word=activation.word,
        settings={"activation": activation},
        alone=call.alone,
    )
