import os
import subprocess
import sys
import textwrap
import zlib
from pathlib import Path

import keras
import numpy as np
from keras import ops

import keras_fusednorm as kf
from tests import frameworks

ROOT = Path(__file__).parent.parent
DATA = Path(__file__).parent / "data"
PUBLIC = ROOT.parent / "shared" / "public"  # Other people's files. Tests skip without them.

# By dtype, as a share of the largest expected value. The half types allow for one rounding.
TOLERANCE = {"float64": 1e-11, "float32": 2e-5, "float16": 1.5e-3, "bfloat16": 1.2e-2}


def wide(value):
    if not isinstance(value, np.ndarray | np.generic | list | float | int):
        value = ops.convert_to_numpy(value)
    return np.asarray(value).astype("float64")


def tensor(values, dtype="float32"):
    if dtype == "float64":
        frameworks.keep_float64()
    values = wide(values)
    return ops.cast(
        ops.convert_to_tensor(values, "float64" if dtype == "float64" else "float32"), dtype
    )


def dtype_of(value):
    return keras.backend.standardize_dtype(value.dtype)


def array(shape, seed=0, mean=0.0, std=1.0):
    return np.random.default_rng(seed).normal(mean, std, shape).astype("float32")


def normal(shape, dtype="float32", seed=0, mean=0.0, std=1.0):
    shape = shape if isinstance(shape, int) else tuple(shape)
    return tensor(np.random.default_rng(seed).normal(mean, std, shape), dtype)


def assert_close(actual, expected, tolerance=TOLERANCE["float32"]):
    """Every tensor agrees, to a share of its own largest expected value, however small that is.

    What is left of a sum that cancels, such as the gradient of a bias before a batch norm, has the
    rounding errors of its terms. So no tensor counts as less than a twentieth of the largest one.
    """
    actual, expected = (v if isinstance(v, list | tuple) else [v] for v in (actual, expected))
    assert len(actual) == len(expected)
    actual, expected = list(map(wide, actual)), list(map(wide, expected))
    sizes = [np.abs(values[np.isfinite(values)]).max(initial=0) for values in expected]
    for index, (ours, theirs, size) in enumerate(zip(actual, expected, sizes)):
        assert ours.shape == theirs.shape, f"tensor {index}"
        scale = max(size, min(max(sizes) / 20, 1))
        np.testing.assert_allclose(ours, theirs, 0, tolerance * scale, err_msg=f"tensor {index}")


def assert_same(actual, expected):
    assert len(actual) == len(expected) > 0
    for index, (ours, theirs) in enumerate(zip(actual, expected)):
        np.testing.assert_array_equal(wide(ours), wide(theirs), f"tensor {index}", strict=True)


def with_gradients(function, inputs, weights=(), dy=None):
    """[y, *gradients], for a fixed random dy unless one is given."""

    def make_dy(y):
        if dy is None:
            return normal(y.shape, dtype_of(y), seed=99)
        return ops.cast(dy, dtype_of(y)) if ops.is_tensor(dy) else tensor(dy, dtype_of(y))

    inputs = [x if ops.is_tensor(x) else ops.convert_to_tensor(x) for x in inputs]
    y, gradients = frameworks.pull_back(function, inputs, list(weights), make_dy)
    return [y, *gradients]


def joined(results):
    """Several outputs as one vector, so that one dy reaches them all."""
    return ops.concatenate([ops.ravel(result) for result in keras.tree.flatten(results)])


def scramble(model, seed=0):
    """Gives every weight its own values."""
    for index, weight in enumerate(model.weights):
        rng = np.random.RandomState(zlib.crc32(f"{seed}/{index}".encode()))
        low, high = (
            (0.5, 1.5)
            if weight.name in ("gamma", "scale", "variance", "moving_variance")
            else (-0.5, 0.5)
        )
        if "float" in weight.dtype:
            weight.assign(rng.uniform(low, high, weight.shape).astype("float32"))
    return model


def stack(shape, *layers, dtype=None):
    return keras.Sequential([keras.Input(shape, dtype=dtype), *layers])


def canonical(model):
    """A model's weights as its all-stock version would list them."""
    if isinstance(model, kf.SaveableLayer):
        return list(model.canonical_weights().values())
    if isinstance(model, keras.Model):
        return [weight for layer in model.layers for weight in canonical(layer)]
    return model.get_weights()


def python(code, *arguments, check=True, **environment):
    """Runs a program in a fresh interpreter."""
    result = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)],
        env={**os.environ, **environment},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert not check or result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
    return result
