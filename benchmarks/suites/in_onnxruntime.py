"""Inference on the stock model, exported, in ONNX Runtime."""

import tempfile
from collections.abc import Callable
from typing import Any

import huggingface_hub
import keras
import numpy as np
import onnxruntime

from benchmarks.suites import batches, in_keras
from keras_fusednorm.cli.bench.cases import Case


def step(case: Case, threads: int) -> Callable[[], Any]:
    x = batches.inputs(case)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    # Its threads would else spin on through the next contender's round.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if case.options["name"] == "MiniLM":
        published = huggingface_hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
        session, ids = onnxruntime.InferenceSession(published, options), x.astype("int64")
        feed = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids}
        return lambda: session.run(None, feed)

    model = in_keras.whole_model(keras, "stock", case)
    model(x)
    with tempfile.TemporaryDirectory() as folder:
        model.export(f"{folder}/model.onnx", format="onnx", verbose=False)
        session = onnxruntime.InferenceSession(f"{folder}/model.onnx", options)
    images, *constants = session.get_inputs()
    feed = {images.name: x}
    # An export makes inputs of a `Normalization` layer's mean and variance. Here they are 0 and 1.
    for constant in constants:
        feed[constant.name] = np.full(constant.shape, "/Sqrt/" in constant.name, "float32")
    return lambda: session.run(None, feed)
