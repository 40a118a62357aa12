"""Exported models hold standard ops only."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import keras_fusednorm as kf
from tests.helpers import assert_close, python, scramble

X = np.random.default_rng(0).normal(size=(2, 8, 8, 3)).astype("float32")


def every_layer(engine="auto", recurrent=True):
    x = inputs = keras.Input((8, 8, 3), batch_size=None if recurrent else 2)
    x = kf.FusedBatchNormalization(activation="relu", engine=engine)(
        layers.Conv2D(3, 1)(x), residual=x
    )
    x = kf.FusedGroupNormalization(2, activation="swish", engine=engine)(layers.Conv2D(4, 3)(x))
    x = kf.PackedBatchNormalization(engine=engine)(
        kf.LocalResponseNormalization(3, alpha=0.3, engine=engine)(x)
    )
    if recurrent:
        x = kf.PackedGRU(2, 1, True)(
            kf.PackedLSTM(3, 2, return_sequences=True)(layers.Reshape((6, 24))(x))
        )
    model = scramble(keras.Model(inputs, x))
    model.compile("sgd", "mse")
    model.train_on_batch(X, np.zeros((2, *model.output_shape[1:])))
    return model


@pytest.mark.slow
def test_saved_models_run_without_this_package(native, tmp_path):
    expected = {}
    for engine in ("auto", "native", "xla"):
        model = every_layer(engine)
        model.export(tmp_path / engine, verbose=False)
        expected[engine] = model(X)

    module = tf.Module()
    module.model = model = every_layer()
    signature = [tf.TensorSpec((None, 8, 8, 3))]
    module.serve = tf.function(lambda x: model(x), input_signature=signature)
    module.train = tf.function(lambda x: model(x, training=True), input_signature=signature)
    expected["training"] = module.train(X)  # Traced with the native kernels, before the save.
    expected["module"] = module.serve(X)
    tf.saved_model.save(module, tmp_path / "module")

    for graph in tmp_path.glob("*/saved_model.pb"):
        assert (
            b"Fusednorm" not in graph.read_bytes() and b"_XlaMustCompile" not in graph.read_bytes()
        )
    np.save(tmp_path / "x.npy", X)
    python(
        """
        import os, sys
        sys.modules["keras_fusednorm"] = None
        import numpy as np, tensorflow as tf
        os.chdir(sys.argv[1])
        x = np.load("x.npy")
        loaded = {name: tf.saved_model.load(name) for name in ("auto", "native", "xla", "module")}
        results = {name: model.serve(x) for name, model in loaded.items()}
        np.savez("y.npz", **results, training=loaded["module"].train(x))
        """,
        tmp_path,
    )
    results = np.load(tmp_path / "y.npz")
    assert_close([results[name] for name in expected], list(expected.values()))


def test_saved_model_of_the_model_itself(tmp_path):
    model = every_layer()
    tf.saved_model.save(model, tmp_path)
    loaded = tf.saved_model.load(tmp_path)
    assert b"Fusednorm" not in (tmp_path / "saved_model.pb").read_bytes()
    assert_close(list(loaded.signatures["serving_default"](tf.constant(X)).values()), model(X))


def lite(converter):
    """The ops of the converted model, and its output."""
    converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS]
    content = converter.convert()
    make = (
        getattr(tf.lite, "Interpreter", None)
        or pytest.importorskip("ai_edge_litert.interpreter").Interpreter
    )
    interpreter = make(model_content=content)
    interpreter.resize_tensor_input(interpreter.get_input_details()[0]["index"], X.shape)
    ops = [op["op_name"] for op in interpreter._get_ops_details()]
    interpreter.allocate_tensors()
    interpreter.set_tensor(interpreter.get_input_details()[0]["index"], X)
    interpreter.invoke()
    return ops, interpreter.get_tensor(interpreter.get_output_details()[0]["index"])


@pytest.mark.parametrize("route", ["export", "keras"])
@pytest.mark.parametrize("kind", ["fused", "packed", "rewritten"])
def test_tflite_folds_batch_norm(kind, route, tmp_path):
    norm = {
        "fused": lambda: [kf.FusedBatchNormalization(activation="relu")],
        "packed": lambda: [kf.PackedBatchNormalization(activation="relu6")],
        "rewritten": lambda: [layers.BatchNormalization(), layers.ReLU()],
    }[kind]()
    model = scramble(keras.Sequential([keras.Input((8, 8, 3)), layers.Conv2D(4, 3), *norm]))
    model = kf.fuse(model) if kind == "rewritten" else model
    model(X, training=True)
    if route == "export":
        model.export(tmp_path, verbose=False)
        ops, y = lite(tf.lite.TFLiteConverter.from_saved_model(str(tmp_path)))
    else:
        ops, y = lite(tf.lite.TFLiteConverter.from_keras_model(model))
    assert ops == ["CONV_2D"]
    assert_close(y, model(X), 1e-6)


def test_tflite_runs_every_normalization():
    model = every_layer(recurrent=False)
    assert_close(lite(tf.lite.TFLiteConverter.from_keras_model(model))[1], model(X))


@pytest.mark.parametrize("recurrent", [False, True])
def test_onnx(recurrent, tmp_path):
    pytest.importorskip("tf2onnx")
    runtime = pytest.importorskip("onnxruntime")
    model = every_layer(recurrent=recurrent)
    model(X)
    model.export(str(tmp_path / "m.onnx"), format="onnx", verbose=False)
    session = runtime.InferenceSession(str(tmp_path / "m.onnx"))
    assert_close(session.run(None, {session.get_inputs()[0].name: X})[0], model(X))


@pytest.mark.parametrize("kind", [kf.PackedLSTM, kf.PackedGRU])
def test_a_packed_layers_onnx_holds_what_its_twins_does(kind, tmp_path):
    pytest.importorskip("tf2onnx")
    (packed := kind(3)).build((None, 4, 2))
    found = []
    for layer in (packed, packed.to_stock()):
        (model := keras.Sequential([keras.Input((4, 2)), layer]))(np.ones((1, 4, 2)))
        model.export(str(tmp_path / "m.onnx"), format="onnx", verbose=False)
        nodes = pytest.importorskip("onnx").load(tmp_path / "m.onnx").graph.node
        found.append({node.op_type for node in nodes} & {"LSTM", "GRU", "Loop", "Scan"})
    assert found[0] == found[1] != set()


def test_an_accelerated_models_export_holds_nothing_of_ours(native, tmp_path):
    parts = [layers.DepthwiseConv2D(3), layers.BatchNormalization(), layers.LayerNormalization()]
    model = kf.accelerate(scramble(keras.Sequential([keras.Input((8, 8, 3)), *parts])))
    expected = model.predict(X, verbose=0)
    model.export(tmp_path, verbose=False)
    assert b"Fusednorm" not in (tmp_path / "saved_model.pb").read_bytes()
    loaded = tf.saved_model.load(str(tmp_path))
    assert_close(loaded.serve(X), expected)
