"""The timed work as Keras models: stock, or with this package."""

import importlib
from collections.abc import Callable
from typing import Any

from benchmarks.suites import (
    DEPTH,
    RECURRENT,
    batches,
    input_shape,
    networks,
    token_networks,
    window,
)
from keras_fusednorm import layers as ours
from keras_fusednorm.chains.accelerate import accelerate
from keras_fusednorm.cli.bench import gradients
from keras_fusednorm.cli.bench.cases import Case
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

    if case.kind == "model":
        x = keras.ops.array(batches.inputs(case))
    else:
        x = gradients.random(backend, input_shape(case), model.inputs[0].dtype)
    if case.options.get("inference"):
        return gradients.inference(backend, model, x, case.options["inference"])
    if case.kind != "model":
        jit = contender == "stock-jit"
        return gradients.backward(backend, model, x, case.options.get("eager", False), jit)
    name, y = case.options["name"], batches.targets(case)
    kind = "SparseCategoricalCrossentropy" if y.dtype == "int32" else "BinaryCrossentropy"
    loss = getattr(keras.losses, kind)(
        from_logits=name in (*token_networks.GRAPHS, "scan", "frames")
    )
    optimizer = keras.optimizers.AdamW if name == "fine-tuning" else keras.optimizers.Adam
    model.compile(optimizer(1e-4), loss)
    return gradients.training(backend, model, x, keras.ops.array(y))


def _stack(keras: Any, contender: str, case: Case) -> Any:
    dtype = keras.mixed_precision.global_policy().compute_dtype
    y = x = keras.Input(input_shape(case)[1:], dtype=dtype)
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
        y = layers.DepthwiseConv2D(window(case), padding="same", use_bias=False)(x)
        return layers.ReLU(6.0)(layers.BatchNormalization()(y))
    if case.kind == "lrn":
        import tensorflow as tf

        return layers.Lambda(lambda x: tf.nn.lrn(x, 2, bias=2.0, alpha=1e-4, beta=0.75))(x)
    return (layers.LayerNormalization if case.kind == "layer_norm" else layers.RMSNormalization)()(
        x
    )


def whole_model(keras: Any, contender: str, case: Case) -> Any:
    name, graphs = case.options["name"], networks.GRAPHS | token_networks.GRAPHS
    if name in graphs:
        model = graphs[name](case.shape[1:])
    elif name.startswith("inverted_residual"):
        by_ops = name.endswith("by_ops") and contender != "functional"
        model = networks.inverted_residual(case.shape[1:], contender == "functional", by_ops)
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
