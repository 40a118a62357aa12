"""Inference on the stock model, exported, in ONNX Runtime."""

import tempfile
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import onnxruntime

from keras_fusednorm.cli.bench import in_keras
from keras_fusednorm.cli.bench.suites import Case


def step(case: Case, threads: int) -> Callable[[], Any]:
    model = in_keras.whole_model(keras, "stock", case)
    x = np.random.default_rng(0).standard_normal(case.shape, "float32")
    model(x)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    # Its threads would else spin on through the next contender's round.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    with tempfile.TemporaryDirectory() as folder:
        model.export(f"{folder}/model.onnx", format="onnx", verbose=False)
        session = onnxruntime.InferenceSession(f"{folder}/model.onnx", options)
    images, *constants = session.get_inputs()
    feed = {images.name: x}
    # An export makes inputs of a `Normalization` layer's mean and variance. Here they are 0 and 1.
    for constant in constants:
        feed[constant.name] = np.full(constant.shape, "/Sqrt/" in constant.name, "float32")
    return lambda: session.run(None, feed)
