"""The timed work as Keras models: stock, or with this package."""

import importlib
from collections.abc import Callable
from typing import Any

import numpy as np

from keras_fusednorm import layers as ours
from keras_fusednorm.chains.accelerate import accelerate
from keras_fusednorm.cli import models
from keras_fusednorm.cli.bench import gradients, networks
from keras_fusednorm.cli.bench.suites import DEPTH, RECURRENT, Case
from keras_fusednorm.rewrites.fuse import fuse


def step(contender: str, backend: str, case: Case) -> Callable[[], Any]:
    keras: Any = importlib.import_module("tf_keras" if contender == "keras2" else "keras")
    keras.mixed_precision.set_global_policy(case.options.get("policy", "float32"))
    model = (
        whole_model(keras, contender, case)
        if case.kind == "model"
        else _stack(keras, contender, case)
    )
    has_stock_layers = contender == "fused" and case.kind in ("model", "depthwise")
    if has_stock_layers or contender in ("accelerate", "functional"):
        accelerate(model)

    shapes = case.options.get("shapes", [case.input_shape])
    dtypes = [x.dtype for x in getattr(model, "inputs", None) or ()] or ["float32"] * len(shapes)
    xs = [gradients.random(backend, shape, dtype) for shape, dtype in zip(shapes, dtypes)]
    x = keras.tree.pack_sequence_as(model.input, xs) if len(xs) > 1 else xs[0]
    if case.options.get("inference"):
        return gradients.inference(backend, model, x, case.options["inference"])
    if case.kind != "model":
        jit = contender == "stock-jit"
        return gradients.backward(backend, model, x, case.options.get("eager", False), jit)
    if "path" in case.options:
        y, loss = keras.tree.map_structure(keras.ops.zeros_like, model(x)), "mse"
    elif case.options["name"] == "U-Net":
        y, loss = keras.ops.ones((*case.shape[:3], 1)), "binary_crossentropy"
    else:
        y = keras.ops.convert_to_tensor(np.arange(case.shape[0], dtype="int32") % 10)
        loss = "sparse_categorical_crossentropy"
    model.compile(keras.optimizers.SGD(1e-4), loss)
    return gradients.training(backend, model, x, y)


def _stack(keras: Any, contender: str, case: Case) -> Any:
    dtype = keras.mixed_precision.global_policy().compute_dtype
    y = x = keras.Input(case.input_shape[1:], dtype=dtype)
    for _ in range(1 if case.kind in RECURRENT else DEPTH):
        fused = contender.startswith("fused") and case.kind != "depthwise"
        y = (
            _fused(case, contender.partition("-")[2] or "auto", y)
            if fused
            else _stock(keras, case, y)
        )
    model = keras.Model(x, y)
    model.trainable = not case.options.get("frozen")
    return model


def _fused(case: Case, engine: str, x: Any) -> Any:
    axis = 1 if case.options.get("channels_first") else -1
    if case.kind in RECURRENT:
        return getattr(ours, f"Packed{case.kind.upper()}")(case.shape[3], return_sequences=True)(x)
    if case.kind == "batch_norm":
        layer = ours.FusedBatchNormalization(axis, activation="relu", engine=engine)
        return layer(x, residual=x) if case.options.get("residual") else layer(x)
    kind, options = {
        "group_norm": (ours.FusedGroupNormalization, {"activation": "swish"}),
        "layer_norm": (ours.FusedLayerNormalization, {}),
        "rms_norm": (ours.FusedRMSNormalization, {}),
        "lrn": (ours.LocalResponseNormalization, {}),
    }[case.kind]
    return kind(engine=engine, **options)(x)


def _stock(keras: Any, case: Case, x: Any) -> Any:
    layers = keras.layers
    if case.kind in RECURRENT:
        return getattr(layers, case.kind.upper())(case.shape[3], return_sequences=True)(x)
    if case.kind == "batch_norm":
        y = layers.BatchNormalization(1 if case.options.get("channels_first") else -1)(x)
        return layers.ReLU()(y + x if case.options.get("residual") else y)
    if case.kind == "group_norm":
        return layers.Activation("swish")(layers.GroupNormalization()(x))
    if case.kind == "depthwise":
        y = layers.DepthwiseConv2D(case.window, padding="same", use_bias=False)(x)
        return layers.ReLU(6.0)(layers.BatchNormalization()(y))
    if case.kind == "lrn":
        import tensorflow as tf

        return layers.Lambda(lambda x: tf.nn.lrn(x, 2, bias=2.0, alpha=1e-4, beta=0.75))(x)
    return (layers.LayerNormalization if case.kind == "layer_norm" else layers.RMSNormalization)()(
        x
    )


def whole_model(keras: Any, contender: str, case: Case) -> Any:
    if "path" in case.options:
        return models.uncompiled(*(case.options[key] for key in ("path", "imports", "accept")))
    if (name := case.options["name"]) in networks.GRAPHS:
        model = networks.GRAPHS[name](case.shape[1:])
    elif name == "inverted_residual":
        model = networks.inverted_residual(case.shape[1:], contender == "functional")
    else:
        model = getattr(keras.applications, name)(
            weights=None, input_shape=case.shape[1:], classes=10
        )
    if contender == "no-norm":
        norms = keras.layers.BatchNormalization | keras.layers.LayerNormalization

        def skip(layer: Any, *args: Any, **kwargs: Any) -> Any:
            return args[0] if isinstance(layer, norms) else layer(*args, **kwargs)

        return keras.models.clone_model(model, call_function=skip)
    return fuse(model) if contender == "fuse" else model
