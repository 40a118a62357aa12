"""`fold`: for inference, batch norm disappears into the layer before it."""

import dataclasses
import types
import warnings
from typing import Any

import keras
import numpy as np
from keras import layers

from keras_fusednorm import _keras_internals as internals
from keras_fusednorm.layers.calls import DEPTHWISE, SEPARABLE
from keras_fusednorm.rewrites.graph import Graph, Step
from keras_fusednorm.rewrites.rewriter import Rewriter
from keras_fusednorm.rewrites.unfuse import to_stock

_PLAIN = (layers.Dense, layers.Conv1D, layers.Conv2D, layers.Conv3D)
_TRANSPOSED = (layers.Conv1DTranspose, layers.Conv2DTranspose, layers.Conv3DTranspose)


def fold(model: keras.Model) -> keras.Model:
    """Makes an inference model of stock layers, with its own copy of the weights.

    Each batch norm is folded into the convolution or dense layer before it, where that is exact:
    that layer has no activation, no other use and no other consumer, and the batch norm is over
    its channels and is never called in training mode. Any other batch norm stays.

    Args:
        model: A built model.

    Returns:
        The new model.
    """
    return _Folder(to_stock(model, wire_masks=True)).run()


class _Folder(Rewriter):
    def __init__(self, model: keras.Model) -> None:
        super().__init__(model)
        self._copies: dict[int, keras.Variable] = {}
        self._kept: set[int] = set()  # Batch norms that may be called in training mode.
        self._hidden: set[int] = set()  # Graphs that Python code calls, and builds anew on loading.
        self._trains = False
        self._look(model, hidden=False)

    def changes(self, layer: keras.Layer) -> bool:
        return bool(internals.own_weights(layer))

    def swap(self, layer: keras.Layer) -> None:
        return None

    def adopt(self, new: keras.Layer, old: keras.Layer) -> keras.Layer:
        return new

    def variable(self, variable: keras.Variable) -> keras.Variable:
        if id(variable) not in self._copies:
            self._copies[id(variable)] = internals.copy_of_variable(variable)
        return self._copies[id(variable)]

    def class_for(self, model: keras.Model) -> type:
        """A class whose config would build its batch norms again is saved as its graph instead."""
        kind = type(model)
        base = next(k for k in kind.__mro__ if k.__module__.startswith("keras."))
        if kind is base or id(model) in self._hidden:
            return kind
        members = {"__module__": base.__module__, "get_config": internals.graph_config(base)}
        return types.new_class(base.__name__, (kind,), exec_body=lambda body: body.update(members))

    def edit(self, graph: Graph) -> list[Step]:
        steps, folded, left = [], set(), []
        for step in graph.steps:
            norm = graph.sole_reader(step)
            alone = (
                norm and self.survey.uses[id(step.operation)] == 1 and id(norm) not in self._kept
            )
            folds = norm and alone and _folds(step.operation, norm.operation)
            if norm and folds and id(graph.model) not in self._hidden:
                merged = self.stands_for(_merge(step.operation, norm.operation), step.operation)
                steps.append(dataclasses.replace(step, operation=merged, outputs=norm.outputs))
                folded.add(id(norm))
            elif id(step) not in folded:
                steps.append(step.by(self.rewritten(step.operation)))
                left += [norm.operation.name] if norm and folds else []
        if left:
            warnings.warn(
                f"`fold` left {', '.join(left)}, since Python code calls {graph.model.name!r} and "
                "may train it or build it again. Fold that model by itself.",
                stacklevel=2,
            )
        return steps

    def _look(self, layer: keras.Layer, hidden: bool) -> None:
        """Once a call passes `training=True`, Keras may take that for every call after it too."""
        graph = self.survey.graphs.get(id(layer))
        if hidden and id(layer) in self._hidden:
            return
        self._hidden.update([id(layer)] * hidden)
        for child in [] if graph else internals.sublayers(layer):
            self._look(child, hidden=True)
        for step in graph.steps if graph else []:
            self._trains |= step.kwargs.get("training") not in (None, False)
            if isinstance(step.operation, keras.Layer):
                if (
                    self._trains and (step.operation.trainable or "training" in step.kwargs)
                ) or len(step.inputs) > 1:
                    self._kept.add(id(step))
                self._look(step.operation, hidden)


def _folds(layer: Any, norm: Any) -> bool:
    if type(layer) not in (*_PLAIN, *SEPARABLE, *DEPTHWISE, *_TRANSPOSED):
        return False
    if type(norm) is not layers.BatchNormalization or norm.compute_dtype != layer.compute_dtype:
        return False
    rank = norm.input_spec.ndim
    channels = 1 if getattr(layer, "data_format", None) == "channels_first" else rank - 1
    return (
        layer.activation is keras.activations.linear
        and layer.quantization_mode is None
        and not (layer.activity_regularizer or norm.activity_regularizer)
        and not (internals.is_watched(norm) or internals.is_rematerialized(norm))
        and norm.axis % rank == channels
    )


def _merge(layer: keras.Layer, norm: keras.Layer) -> keras.Layer:
    """scale * (W x + b - mean) + beta = (scale * W) x + scale * (b - mean) + beta"""

    def wide(weight: Any, default: float = 0.0) -> np.ndarray:
        value = default if weight is None else keras.ops.convert_to_numpy(weight)
        return np.asarray(value, "float64")

    scale = wide(norm.gamma, 1.0) / np.sqrt(wide(norm.moving_variance) + norm.epsilon)
    bias = scale * (wide(layer.bias) - wide(norm.moving_mean)) + wide(norm.beta)
    if isinstance(layer, SEPARABLE):
        kernels = [wide(layer.depthwise_kernel), wide(layer.pointwise_kernel) * scale]
    elif isinstance(layer, DEPTHWISE):  # (..., inputs, multiplier)
        kernels = [wide(layer.kernel) * scale.reshape(layer.kernel.shape[-2:])]
    elif isinstance(layer, _TRANSPOSED):  # (..., outputs, inputs)
        kernels = [wide(layer.kernel) * scale[:, None]]
    else:  # `kernel` includes any LoRA update.
        kernels = [wide(layer.kernel) * scale]
    config = {key: v for key, v in layer.get_config().items() if not key.startswith("lora_")}
    merged = type(layer).from_config({**config, "use_bias": True})
    merged.build_from_config(layer.get_build_config())
    merged.set_weights([*kernels, bias])
    return merged
