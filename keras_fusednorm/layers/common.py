"""What the fused layers share: their `engine` and `activation` arguments, and rematerialization."""

import functools
import inspect
import re
from collections.abc import Callable
from typing import Any

import keras

from keras_fusednorm import _keras_internals as internals
from keras_fusednorm import engines
from keras_fusednorm.backend import Tensor, backend
from keras_fusednorm.ops import arguments
from keras_fusednorm.packing.naming import LayerClass


def documented_as(base: type) -> Callable[[LayerClass], LayerClass]:
    """Adds a base class's `Args:` to the docstring of a class that has the same constructor."""

    def extend(cls: LayerClass) -> LayerClass:
        if found := re.search(r"^Args:\n(    .*\n?)+", inspect.getdoc(base) or "", re.MULTILINE):
            cls.__doc__ = f"{inspect.getdoc(cls)}\n\n{found[0]}"
        return cls

    return extend


class HasEngine:
    """A layer with an `engine`, and with call arguments that its stock counterpart may lack."""

    engine: str
    op_name: str

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "engine": self.engine}  # type: ignore[misc]

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        """A saved model never depends on the engine that wrote it."""
        name = config.get("engine", "auto")
        usable = not engines.why_missing(name) and not (name == "native" and engines.on_gpu())
        usable = usable and engines.covers(name, cls.op_name)
        return cls(**(config if usable else {**config, "engine": "auto"}))

    def rematerialized_call(self, layer_call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """TensorFlow recomputes only functions of positional tensors, so others are bound first."""
        names = [name for name, value in kwargs.items() if _is_float_tensor(value)]
        count = len(args)

        def positional(*tensors: Any) -> Any:
            return layer_call(*tensors[:count], **kwargs | dict(zip(names, tensors[count:])))

        tensors = (*args, *(kwargs[name] for name in names))
        wrapped = super().rematerialized_call(positional, *tensors[:count])  # type: ignore[misc]
        return functools.wraps(layer_call)(lambda *_, **__: wrapped(*tensors))


class TakesResidual:
    """A batch or group norm that adds a residual and applies an activation."""

    took_residual = False  # For `unfuse`, which cannot see into Python code.
    broadcast_residual: bool
    activation: Any
    compute_dtype: str

    def compute_output_shape(self, input_shape: Any) -> Any:
        return input_shape

    def compute_mask(self, inputs: Any, previous_mask: Any) -> Any:
        return previous_mask

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),  # type: ignore[misc]
            "activation": _serialize_activation(self.activation),
            "broadcast_residual": self.broadcast_residual,
        }

    def note_residual(self) -> None:
        if not self.took_residual:
            internals.set_untracked(self, took_residual=True)

    def _output_spec(self, inputs: Any, residual: Any) -> keras.KerasTensor:
        if residual is not None:
            self.note_residual()
            if not self.broadcast_residual:
                arguments.check_shape("residual", residual.shape, inputs.shape, "the input's own")
        return keras.KerasTensor(inputs.shape, self.compute_dtype)

    def _addends(self, inputs: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor | None]:
        if residual is None:
            return inputs, None
        self.note_residual()
        return (
            backend.broadcast_together(inputs, residual)
            if self.broadcast_residual
            else (inputs, residual)
        )

    def _build_activation(self, shape: Any) -> None:
        if isinstance(self.activation, keras.Layer) and not self.activation.built:
            self.activation.build(shape)
            self.activation.built = True


def _serialize_activation(activation: Any) -> Any:
    if activation is keras.activations.linear:
        return None
    if isinstance(activation, keras.Layer):
        return keras.saving.serialize_keras_object(activation)
    return keras.activations.serialize(activation)


def _is_float_tensor(value: Any) -> bool:
    return bool(keras.ops.is_tensor(value)) and arguments.dtype_of(value) in arguments.FLOATS
