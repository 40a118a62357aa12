import keras
import numpy as np
import pytest
from keras import ops

import keras_fusednorm as kf
from tests import oracles
from tests.helpers import (
    TOLERANCE,
    assert_close,
    assert_same,
    dtype_of,
    normal,
    wide,
)

grad, workspace = kf.ops.group_norm_swish_grad, kf.ops.group_norm_swish_grad_workspace_size


def formula(dy, mean, rstd, x, gamma, beta, groups, scale=1.0):
    """Channels first, with the statistics as given."""
    dy, mean, rstd, x, gamma, beta = map(wide, (dy, mean, rstd, x, gamma, beta))
    view = (len(x), groups, x.shape[1] // groups, -1)
    gamma, beta = gamma.reshape(view[1:]), beta.reshape(view[1:])
    rstd = rstd[..., None, None]
    x_hat = (x.reshape(view) - mean[..., None, None]) * rstd
    g = dy.reshape(view) * oracles.activate("swish", gamma * x_hat + beta, scale)[1]
    means = [term.mean((2, 3), keepdims=True) for term in (g * gamma, g * gamma * x_hat)]
    dx = rstd * (g * gamma - means[0] - x_hat * means[1])
    return [dx.reshape(x.shape), (g * x_hat).sum((0, 3)).ravel(), g.sum((0, 3)).ravel()]


def arguments(shape=(2, 6, 5), groups=3, dtype="float32"):
    shapes = {"dy": shape, "mean": (shape[0], groups), "rstd": (shape[0], groups), "x": shape}
    shapes |= {"gamma": shape[1], "beta": shape[1]}
    return {name: normal(s, dtype, seed) for seed, (name, s) in enumerate(shapes.items())}


def test_the_counting_example(engine):
    x = np.arange(1, 25, dtype="float32").reshape(2, 3, 4)
    twos, per_channel = np.full((2, 1), 2, "float32"), np.full(3, 2, "float32")
    given = (x, twos, twos, x, per_channel, per_channel, 1)
    assert_close(grad(*given, engine=engine), formula(*given))


@pytest.mark.parametrize("rank", range(2, 9))
def test_every_rank_in_both_layouts(engine, rank):
    dtype = ["float32", "float16", "bfloat16"][rank % 3]
    t = arguments((2, 6, 3, 2, 1, 2, 2, 3)[:rank], dtype=dtype)
    expected = formula(**t, groups=3, scale=0.6)
    first = grad(**t, num_groups=3, swish_scale=0.6, engine=engine)
    assert {dtype_of(result) for result in first} == {dtype}
    assert_close(first, expected, TOLERANCE[dtype])

    t |= {name: ops.moveaxis(t[name], 1, -1) for name in ("x", "dy")}  # Strided, too.
    last = grad(**t, num_groups=3, data_format="NHWC", swish_scale=0.6, engine=engine)
    assert_close(last, [np.moveaxis(expected[0], 1, -1), *expected[1:]], TOLERANCE[dtype])


def test_results_on_request_and_repeatable(engine):
    t = arguments((4, 6, 5000))
    dx, dgamma, dbeta = grad(**t, num_groups=3, engine=engine)
    without_gamma = grad(**t, num_groups=3, need_dgamma=False, engine=engine)
    without_beta = grad(**t, num_groups=3, need_dbeta=False, engine=engine)
    assert without_gamma[1] is None and without_beta[2] is None
    assert_same([*without_gamma[::2], *without_beta[:2]], [dx, dbeta, dx, dgamma])


@pytest.mark.parametrize("function", [grad, workspace])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"gamma": None}, "`gamma` must be a tensor"),
        ({"x": np.zeros((0, 6, 5), "float32")}, "must not be empty"),
        ({"mean": np.zeros((2, 3), "float16")}, "one floating-point dtype"),
        ({"dy": np.zeros((2, 6, 4), "float32")}, "`dy` must have shape"),
        ({"rstd": np.zeros(6, "float32")}, "`rstd` must have shape"),
        ({"beta": np.zeros(5, "float32")}, "`beta` must have shape"),
        ({"x": np.zeros((1,) * 9, "float32")}, "rank from 2 to 8"),
        ({"num_groups": 4}, "must divide"),
        ({"num_groups": -1}, "at least 1"),
        ({"data_format": "CHWN"}, "data_format"),
    ],
)
def test_refusals(function, change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        function(**{**arguments(), "num_groups": 3, **change})


def test_workspace_needs_no_data(native):
    shape = (64, 320, 2048, 2048)  # 340 GB, if it were real.
    shapes = [shape, (64, 32), (64, 32), shape, (320,), (320,)]
    specs = [keras.KerasTensor(shape) for shape in shapes]
    assert 0 < workspace(*specs, 32, engine="native") < 1 << 24
    assert workspace(*specs, 32, engine="reference") > 4 * np.prod(shape)
