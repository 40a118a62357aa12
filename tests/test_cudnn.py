"""`kf.cudnn`, against the rules that NVIDIA documents and what its library computes."""

from types import SimpleNamespace

import numpy as np
import pytest

import keras_fusednorm as kf
from keras_fusednorm import cudnn
from tests.helpers import DATA, array, assert_close, normal, wide

SHAPE = (3, 2, 4, 5)
NAN = np.full(SHAPE, np.nan, "float32")


@pytest.mark.parametrize(
    ("mode", "data_format", "shape"),
    [
        ("SPATIAL", "NCHW", (1, 2, 1, 1)),
        ("SPATIAL", "NHWC", (1, 1, 1, 5)),
        ("PER_ACTIVATION", "NCHW", (1, 2, 4, 5)),
        ("PER_ACTIVATION", "NHWC", (1, 2, 4, 5)),
    ],
)
@pytest.mark.parametrize("flat", [False, True])
def test_the_three_passes(bn_engine, mode, data_format, shape, flat):
    assert cudnn.derive_param_shape(SHAPE, mode, data_format) == shape
    x, dy, prior = (array(SHAPE, seed=i) for i in range(3))
    scale, bias, old_mean, old_variance, old = (
        np.abs(array(shape, seed=i)) + 0.5 for i in range(3, 8)
    )
    axes = tuple(axis for axis, size in enumerate(shape) if size == 1)
    mean, variance = wide(x).mean(axes, keepdims=True), wide(x).var(axes, keepdims=True)
    rstd = (variance + 0.01) ** -0.5
    x_hat, n = (x - mean) * rstd, x.size // scale.size
    options = {"mode": mode, "data_format": data_format, "epsilon": 0.01, "engine": bn_engine}

    def given(*parameters):
        return [
            np.moveaxis(p, data_format.index("C"), 1).ravel() if flat else p for p in parameters
        ]

    y = cudnn.batch_norm_forward_inference(
        x, *given(scale, bias, old_mean, old_variance), alpha=0.5, beta=2, y=prior, **options
    )
    assert_close(
        y, 0.5 * (scale * (x - old_mean) / np.sqrt(old_variance + 0.01) + bias) + 2 * prior
    )

    result = cudnn.batch_norm_forward_training(
        x,
        *given(scale, bias, old_mean, old_variance),
        exponential_average_factor=0.25,
        alpha=0.5,
        beta=2,
        y=prior,
        **options,
    )
    running = [0.75 * old_mean + 0.25 * mean, 0.75 * old_variance + 0.25 * variance * n / (n - 1)]
    assert_close(result, [0.5 * (scale * x_hat + bias) + 2 * prior, *given(*running, mean, rstd)])

    dscale, dbias = (dy * x_hat).sum(axes, keepdims=True), dy.sum(axes, keepdims=True)
    dx = scale * rstd * (dy - dbias / n - x_hat * dscale / n)
    blends = {
        "alpha_data_diff": 0.5,
        "beta_data_diff": 2,
        "alpha_param_diff": 3,
        "beta_param_diff": -1,
    }
    priors = {"dx": prior, "dscale": given(old)[0], "dbias": given(old)[0]}
    for saved in (result[3:], ()):
        found = cudnn.batch_norm_backward(
            x, dy, *given(scale), *saved, **blends, **priors, **options
        )
        assert_close(found, [0.5 * dx + 2 * prior, *given(3 * dscale - old, 3 * dbias - old)])


def test_a_prior_with_no_weight_is_not_read():
    x, ones, nans = normal(SHAPE), np.ones(2), np.full(2, np.nan)
    results = [
        cudnn.batch_norm_forward_inference(x, ones, ones, ones, ones, y=NAN),
        *cudnn.batch_norm_forward_training(
            x, ones, ones, nans, nans, exponential_average_factor=1, y=NAN
        ),
        *cudnn.batch_norm_backward(x, x, ones, dx=NAN, dscale=nans, dbias=nans),
    ]
    assert all(np.isfinite(wide(result)).all() for result in results)


def test_backward_uses_the_saved_statistics_as_given():
    x = normal(SHAPE)
    found = cudnn.batch_norm_backward(x, np.ones(SHAPE), np.ones(2), np.zeros(2), np.full(2, 3.0))
    assert_close(found.dscale, 3 * wide(x).sum((0, 2, 3)))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"epsilon": -1e-9}, "`epsilon`"),
        ({"mode": "GLOBAL"}, "`mode`"),
        ({"data_format": "CHWN"}, "`data_format`"),
        ({"mode": "PER_ACTIVATION"}, r"`scale` must have shape \(40,\)"),
        ({"x": np.ones((3, 2), "float32")}, "rank 4 or 5"),
        ({"running_mean": np.ones(2)}, "both"),
        ({"beta": 1.0}, "Pass it as `y`"),
    ],
)
def test_bad_input(change, message):
    with pytest.raises(ValueError, match=message):
        cudnn.batch_norm_forward_training(
            **{"x": normal(SHAPE), "scale": np.ones(2), "bias": np.ones(2), **change}
        )


def recorded(case):
    """What cuDNN itself computed: see data/record_cudnn.py."""
    arrays = np.load(DATA / "cudnn.npz")
    return SimpleNamespace(
        **{key.partition("/")[2]: arrays[key] for key in arrays if key.startswith(f"{case}/")}
    )


@pytest.mark.parametrize(
    "case",
    [
        "SPATIAL-NCHW",
        "SPATIAL-NHWC",
        "PER_ACTIVATION-NCHW",
        "PER_ACTIVATION-NHWC",
        "nan_prior",
        "zero_epsilon",
        "one_value",
    ],
)
def test_against_cudnn_itself(bn_engine, case):
    r = recorded(case)
    mode, data_format = case.split("-") if "-" in case else ("SPATIAL", "NCHW")
    options = {
        "mode": mode,
        "data_format": data_format,
        "epsilon": float(r.epsilon),
        "engine": bn_engine,
    }
    blend = {"alpha": 0.5, "beta": float(r.beta), "y": r.prior}
    if data_format == "NCHW":
        assert cudnn.derive_param_shape(r.x.shape, mode) == tuple(r.derived_shape)
    if case == "one_value":  # cuDNN divides zero by zero. Here one value has no variance.
        assert np.isnan(r.running_variance).all()
        r.running_variance = 0.75 * r.variance

    parameters = (r.x, r.scale, r.bias, r.mean, r.variance)
    assert_close(cudnn.batch_norm_forward_inference(*parameters, **blend, **options), r.inference)
    assert_close(
        cudnn.batch_norm_forward_training(
            *parameters, exponential_average_factor=0.25, **blend, **options
        ),
        [r.y, r.running_mean, r.running_variance, r.saved_mean, r.saved_rstd],
    )
    found = cudnn.batch_norm_backward(
        r.x,
        r.dy,
        r.scale,
        r.saved_mean,
        r.saved_rstd,
        alpha_data_diff=0.5,
        beta_data_diff=float(r.beta),
        alpha_param_diff=3.0,
        beta_param_diff=-1.5,
        dx=r.prior,
        dscale=r.dprior,
        dbias=r.dprior,
        **options,
    )
    assert_close(found, [r.dx, r.dscale, r.dbias])


@pytest.mark.parametrize("mode", ["lstm", "gru", "rnn_tanh", "rnn_relu"])
def test_packed_layers_read_a_real_cudnn_buffer(mode):
    r, options = recorded(mode), {"activation": mode[4:]} if mode.startswith("rnn") else {}
    layer = {"lstm": kf.PackedLSTM, "gru": kf.PackedGRU}.get(mode, kf.PackedSimpleRNN)(
        4, 2, True, True, **options
    )
    layer.build(r.x.shape)
    layer.buffer.assign(r.buffer)
    assert_close(layer(r.x), r.y)


@pytest.mark.parametrize("channels", [3, 4])
def test_parameters_have_the_datas_order_for_any_sizes(channels):
    x, options = array((2, 3, 3, channels)), {"mode": "PER_ACTIVATION", "data_format": "NHWC"}

    def scaled(scale):
        zeros, ones = np.zeros_like(scale), np.ones_like(scale)
        return cudnn.batch_norm_forward_inference(
            x, scale, zeros, zeros, ones, epsilon=0, **options
        )

    assert_close(scaled(x[:1]), x * x[:1])
    if channels != 3:
        with pytest.raises(ValueError, match="must have shape"):
            scaled(np.moveaxis(x[:1], 3, 1))
