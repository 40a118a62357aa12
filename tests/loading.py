"""Writes files for `load_weights`, and checks that it refuses."""

import numpy as np
import pytest

import keras_fusednorm as kf
from tests.frameworks import BACKEND
from tests.helpers import assert_same


def refused(model, path, message, error=kf.CheckpointError, **options):
    """Returns the whole message."""
    before = model.get_weights()
    with pytest.raises(error, match=message) as caught:
        kf.load_weights(model, path, **options)
    assert_same(model.get_weights(), before)
    return str(caught.value)


def write_tf1(prefix, tensors):
    pytest.importorskip("tensorflow").raw_ops.SaveV2(
        prefix=str(prefix),
        tensor_names=list(tensors),
        shape_and_slices=[""] * len(tensors),
        tensors=[np.asarray(value, "float32") for value in tensors.values()],
    )
    return prefix


def write_checkpoint(model, prefix):
    if BACKEND != "tensorflow":
        pytest.skip("only TensorFlow writes its checkpoints")
    return pytest.importorskip("tensorflow").train.Checkpoint(model=model).save(str(prefix))


def scramble_old(model):
    """Of a tf_keras model."""
    rng = np.random.default_rng(0)
    for weight in (w for w in model.weights if w.dtype.is_floating):
        low = 0.5 if "variance" in weight.name else -0.8
        weight.assign(rng.uniform(low, 1.0, weight.shape).astype("float32"))
    for layer in model.layers:
        layer.finalize_state()
    return model
