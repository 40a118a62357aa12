"""Each step of a convolutional LSTM is two convolutions, and one pass over its gates."""

import dataclasses

import keras
from keras import layers, ops

from keras_fusednorm import _keras_internals as internals
from keras_fusednorm.backend import Tensor, backend
from keras_fusednorm.chains import binding
from keras_fusednorm.chains.known import Known, is_number, one_of
from keras_fusednorm.chains.rule import Call, Rule, require
from keras_fusednorm.chains.steps import Chain
from keras_fusednorm.chains.windowed import images_shape, windows_of
from keras_fusednorm.engines.base import Use
from keras_fusednorm.ops import arguments, windows
from keras_fusednorm.ops.conv.op import Conv
from keras_fusednorm.ops.lstm_gates.op import LstmGates
from keras_fusednorm.ops.windows.settings import Window

_SETTINGS = {
    "padding": one_of("valid", "same"),
    "data_format": one_of("channels_last"),
    "activation": one_of(keras.activations.tanh),
    "recurrent_activation": one_of(keras.activations.sigmoid),
    "dropout": is_number,
    "recurrent_dropout": is_number,
}
_OPTIONS = ("rank", "filters", "kernel_size", "strides", "dilation_rate", "unit_forget_bias")
_CELL = Known(
    (internals.ConvLSTMCell,) if internals.ConvLSTMCell else (),
    methods=("call", "input_conv", "recurrent_conv"),
    settings=_SETTINGS,
    options=_OPTIONS,
    weights={"use_bias": "bias"},
)


class ConvLstmRule(Rule):
    known = Known(
        (layers.ConvLSTM1D, layers.ConvLSTM2D),
        methods=("inner_loop",),
        options=(
            *_SETTINGS, *_OPTIONS, "use_bias", "return_sequences", "return_state", "go_backwards",
            "stateful", "unroll",
        ),
    )  # fmt: skip
    method = "inner_loop"

    def why_stock(self, layer: keras.Layer) -> str | None:
        if why := super().why_stock(layer) or _CELL.why_not(layer.cell):
            return why
        is_looked_at = internals.is_more_than_its_call(layer.cell)
        return "its cell's own outputs are looked at" if is_looked_at else None

    def apply(self, call: Call) -> Chain:
        layer, cell, shape = call.operation, call.operation.cell, call.x.shape
        states, rank = keras.tree.flatten(call.options["initial_state"]), len(shape) - 1
        require(keras.tree.flatten(call.options.get("mask"))[0] is None, "it is given a mask")
        require(not (call.training and (cell.dropout or cell.recurrent_dropout)), "it has dropout")
        require(call.is_in_own_dtype and shape[1] != 0, "it computes in another dtype")
        require(None not in shape[2:], "the size of its images is not known")
        winograd = call.circumstances.choices.winograd
        geometry = windows_of(cell, cell.kernel_size, cell.dilation_rate)
        of_input = Conv(**geometry, winograd=winograd, is_trainable=layer.trainable)
        of_state = dataclasses.replace(of_input, rows=Window(), columns=Window(), same=True)
        images = images_shape((shape[0], *shape[2:]), rank - 1)
        kernel = (1, *cell.recurrent_kernel.shape)[-4:]
        engine = call.engine(of_state, Use(call.x.dtype, images, kernel, has_steps=True))
        sizes = of_input.output_shape(images, kernel)[-rank + 1 : -1]
        shapes = [state.shape for state in states]
        if layer.stateful and not any(shapes):  # TensorFlow hands over the variables themselves.
            shapes = [(shape[0], *state.shape[1:]) for state in layer.states]
        fits = all(each == (shape[0], *sizes, cell.filters) for each in shapes)
        require(fits, "its input broadcasts against its states")
        dtype, working = call.x.dtype, arguments.at_least_float32(call.x.dtype)

        def compute(x: Tensor, states: list[Tensor]) -> tuple[Tensor, Tensor, list[Tensor]]:
            kernel, recurrent_kernel = (
                ops.reshape(arguments.as_tensor(each, working), (1, *each.shape)[-4:])
                for each in (cell.kernel, cell.recurrent_kernel)
            )
            bias = arguments.tensors({"bias": cell.bias}, working)

            def step(states: list[Tensor], slices: list[Tensor]) -> list[Tensor]:
                h, c = states
                from_x = engine.run(of_input, {"x": slices[0], "kernel": kernel, **bias})["y"]
                from_h = engine.run(of_state, {"x": h, "kernel": recurrent_kernel})["y"]
                results = engine.run(LstmGates(), {"x": from_x, "recurrent": from_h, "c": c})
                return [results["y"], results["next_c"]]

            x = ops.swapaxes(arguments.as_tensor(x, working), 0, 1)
            x = ops.expand_dims(x, 2) if rank == 3 else x
            states = [
                windows.as_images(arguments.as_tensor(each, working), "channels_last")
                for each in states
            ]
            if layer.stateful:  # The layer overwrites them, and the backward pass reads them later.
                states = [ops.copy(each) for each in states]
            y, states = backend.scan(step, states, [ops.flip(x, 0) if layer.go_backwards else x])
            states = [
                arguments.as_tensor(windows.like_input(s, rank, "channels_last"), dtype)
                for s in states
            ]
            if not layer.return_sequences:
                return states[0], states[0], states
            y = ops.swapaxes(ops.squeeze(y, 2) if rank == 3 else y, 0, 1)
            return states[0], arguments.as_tensor(y, dtype), states

        function, slots = binding.deferred(compute, (call.x, states), {})
        return call.by_function(function, slots, engine, "convolutions + gates")
