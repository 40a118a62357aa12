"""A state dict records no settings, so these look at the model alone."""

from collections.abc import Iterator

import keras
from keras import layers

from keras_fusednorm.weights.checks import activations, padding
from keras_fusednorm.weights.doubts import Doubt
from keras_fusednorm.weights.targets import Target
from keras_fusednorm.weights.wiring import Call, Wiring

_DEFAULT_EPSILONS = {
    layers.BatchNormalization: 1e-3,
    layers.LayerNormalization: 1e-3,
    layers.GroupNormalization: 1e-3,
    layers.RMSNormalization: 1e-6,
}


def doubts(loaded: list[Target], wiring: Wiring, is_whole: bool) -> Iterator[Doubt]:
    """Of defaults that differ. With `is_whole`, the layers after the last loaded one count too."""
    own = {call for target in loaded for call in wiring.calls_of(target.layer)}
    end = len(wiring.calls) if is_whole else max((call.place for call in own), default=0)
    for call in wiring.calls:
        has_weights = bool(getattr(call.operation, "weights", None)) if call not in own else True
        if call in own or (call.place < end and not has_weights):
            yield from _of_epsilon(call)
            yield from _of_padding(call)
            yield from _of_slope(call)


def without_module(targets: list[Target]) -> Iterator[Doubt]:
    """Of what no module of `torch.nn` computes. It holds for a load and for an export alike."""
    for target in targets:
        if getattr(target.layer, "rms_scaling", False):
            text = "no PyTorch module computes rms_scaling. Use `RMSNormalization`."
            yield Doubt("setting", target.label, text)
        if not target.recurrent:
            continue
        if target.reverses:
            text = "no PyTorch module reads backwards only. Reverse the input instead."
            yield Doubt("setting", target.label, text)
        has_gates = hasattr(target.layer, "recurrent_activation")
        allowed = {"activation": ("tanh",) if has_gates else ("tanh", "relu")}
        allowed |= {"recurrent_activation": ("sigmoid",)} if has_gates else {}
        for setting, choices in allowed.items():
            name = activations.name_of(getattr(target.layer, setting, choices[0]))
            if name not in choices:
                text = f"its {setting} is {name}, and PyTorch's is {' or '.join(choices)}."
                yield Doubt("activation", target.label, text)


def remarks(loaded: list[Target]) -> Iterator[Doubt]:
    """Of what changes no output, and so is only reported."""
    for target in loaded:
        if "moving_mean" in target.weights and getattr(target.layer, "momentum", None) == 0.99:
            text = (
                "momentum is Keras's default, 0.99. PyTorch's default of 0.1 is momentum=0.9 here."
            )
            yield Doubt("setting", target.label, text)


def _of_epsilon(call: Call) -> Iterator[Doubt]:
    for kind, default in _DEFAULT_EPSILONS.items():
        if isinstance(call.operation, kind) and call.get("epsilon") == default:
            usual = "the dtype's own, 1.2e-7" if kind is layers.RMSNormalization else "1e-5"
            text = (
                f"epsilon is Keras's default, {default:g}. The file does not record PyTorch's, "
                f"which by default is {usual}. Give the layer the module's."
            )
            yield Doubt("epsilon", call.operation.name, text)


def _of_slope(call: Call) -> Iterator[Doubt]:
    is_default = call.kind == "LeakyReLU" and call.get("negative_slope") == 0.3
    if is_default or call.get("activation") is keras.activations.leaky_relu:
        text = (
            "its leaky ReLU has Keras's default slope, and PyTorch's is 0.01. Use a `LeakyReLU` "
            "layer with the module's."
        )
        yield Doubt("activation", call.operation.name, text)


def _of_padding(call: Call) -> Iterator[Doubt]:
    axes = padding.axes_of(call, call.input_shape)
    if call.get("padding") != "same" or all(_pads_as_pytorch(call, axis) for axis in axes):
        return
    if "AveragePool" in call.kind:
        text = "PyTorch counts the padding in an average by default, and Keras does not."
    else:
        text = 'padding="same" may fall unevenly here, and PyTorch pads both sides alike.'
    cure = "Crop the output" if "Transpose" in call.kind else "Pad the input"
    advice = f'{cure} with a layer of its own, and use padding="valid".'
    yield Doubt("padding", call.operation.name, f"{text} {advice}")


def _pads_as_pytorch(call: Call, axis: padding.Axis) -> bool:
    """Whether "same" along this axis is known to be what a module with these sizes does."""
    if "Transpose" in call.kind:
        cropped = max(axis.span - axis.stride, 0)
        return call.get("output_padding") is None and cropped % 2 == 0
    sides = padding.same_in_keras(axis)
    if "AveragePool" in call.kind:
        return sides == (0, 0)
    is_pytorchs_same = axis.stride == 1 and "Conv" in call.kind
    return is_pytorchs_same or (sides is not None and sides[0] == sides[1])
