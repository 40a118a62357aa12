"""Textbook formulas in NumPy float64. They share no code with the package.

Each backward pass here is the chain rule taken one step at a time, not the closed form that the
engines use.
"""

import numpy as np

from tests.helpers import wide


def _sigmoid(z):
    return np.exp(-np.logaddexp(0, -z))


def activate(name, z, scale=1.0):
    """The value and the slope."""
    if name == "relu":
        return np.maximum(z, 0), 1.0 * (z > 0)
    if name == "relu6":
        return np.clip(z, 0, 6), 1.0 * ((z > 0) & (z < 6))
    if name == "leaky_relu":
        return np.where(z > 0, z, 0.2 * z), np.where(z > 0, 1, 0.2)
    if name in ("silu", "swish"):
        s = _sigmoid(scale * z)
        return z * s, s + z * scale * s * (1 - s)
    if name == "hard_silu":
        ramp = np.clip(z + 3, 0, 6) / 6
        return z * ramp, ramp + z * (np.abs(z) < 3) / 6
    assert name is None
    return z, np.ones_like(z)


def norm(
    x, gamma, beta, dy, axis=-1, groups=0, epsilon=1e-3, activation=None, residual=None, scale=1.0
):
    """[y, dx, dgamma, dbeta], dresidual if there is one, and z. groups=0 is batch norm."""
    x, dy = (np.moveaxis(wide(t), axis, 1 if groups else 0) for t in (x, dy))
    along = (-1,) + (1,) * (x.ndim - (2 if groups else 1))
    gamma, beta = wide(gamma).reshape(along), wide(beta).reshape(along)
    rows = x.reshape(x.shape[0] * (groups or 1), -1)

    centered = rows - rows[:, :1]
    centered -= centered.mean(1, keepdims=True)
    variance = (centered**2).mean(1, keepdims=True) + epsilon
    x_hat = (centered * variance**-0.5).reshape(x.shape)
    z = gamma * x_hat + beta
    if residual is not None:
        z = z + np.moveaxis(wide(residual), axis, 1 if groups else 0)
    y, slope = activate(activation, z, scale)

    dz = dy * slope
    dx_hat = (dz * gamma).reshape(rows.shape)
    dvariance = (dx_hat * centered).sum(1, keepdims=True) * -0.5 * variance**-1.5
    dcentered = dx_hat * variance**-0.5 + dvariance * 2 * centered / rows.shape[1]
    dx = (dcentered - dcentered.mean(1, keepdims=True)).reshape(x.shape)

    others = tuple(a for a in range(x.ndim) if a != (1 if groups else 0))
    y, dx, dz_out, z = (np.moveaxis(t, 1 if groups else 0, axis) for t in (y, dx, dz, z))
    results = [y, dx, (dz * x_hat).sum(others), dz.sum(others)]
    return results + [dz_out] * (residual is not None), z


def off_the_kinks(dy, z):
    """dy with zeros where rounding could put z on either side of an activation's corner."""
    near = np.min([np.abs(z - corner) for corner in (-3, 0, 3, 6)], axis=0) < 1e-3
    return np.where(near, 0, wide(dy))


def lrn(x, dy, size, k, alpha, beta, axis=-1):
    """[y, dx], by a matrix of which channel lies in which window."""
    x, dy = (np.moveaxis(wide(t), axis, -1) for t in (x, dy))
    i, j = np.indices((x.shape[-1],) * 2)
    window = 1.0 * ((j >= i - np.floor((size - 1) / 2)) & (j <= i + np.ceil((size - 1) / 2)))
    base = k + alpha * (x**2 @ window.T)
    dbase = dy * x * -beta * base ** (-beta - 1)
    dx = dy * base**-beta + alpha * 2 * x * (dbase @ window)
    return [np.moveaxis(t, -1, axis) for t in (x * base**-beta, dx)]


def row_norm(kind, x, gamma, beta, dy, axes, epsilon):
    """[y, dx, dgamma, dbeta]. `kind` is layer, rms, or scaled for Keras's `rms_scaling`."""
    x, dy, axes = wide(x), wide(dy), tuple(sorted(axes))
    others = tuple(a for a in range(x.ndim) if a not in axes)
    gamma, beta = (np.expand_dims(wide(t), others) for t in (gamma, beta))
    count = np.prod([x.shape[a] for a in axes])

    d = x if kind == "rms" else x - x.mean(axes, keepdims=True)
    square = (d**2).mean(axes, keepdims=True) + epsilon
    top = d if kind == "layer" else x
    y = top * square**-0.5 * gamma + beta * (kind == "layer")

    dtop = dy * gamma * square**-0.5
    dsquare = (dy * gamma * top).sum(axes, keepdims=True) * -0.5 * square**-1.5
    dd = dsquare * 2 * d / count + dtop * (kind == "layer")
    dx = dd if kind == "rms" else dd - dd.mean(axes, keepdims=True)
    dbeta = dy.sum(others) * (kind == "layer")
    return [y, dx + dtop * (kind != "layer"), (dy * top * square**-0.5).sum(others), dbeta]


def depthwise(x, kernel, bias, strides, dilations, padding):
    """y, and a function from dy to [dx, dkernel, dbias], one tap at a time. Channels are last."""
    x, kernel = wide(x), wide(kernel)
    padded, taps, inside = _taps(x, kernel.shape[:-2], strides, dilations, padding)
    y = sum(padded[where][..., None] * kernel[tap] for tap, where in taps.items())

    def backward(dy):
        dy, dpadded, dkernel = (
            wide(dy).reshape(y.shape),
            np.zeros_like(padded),
            np.zeros_like(kernel),
        )
        over = tuple(range(x.ndim - 1))
        for tap, where in taps.items():
            dpadded[where] += (dy * kernel[tap]).sum(-1)
            dkernel[tap] = (dy * padded[where][..., None]).sum(over)
        return [dpadded[inside], dkernel, dy.sum(over).ravel()]

    return y.reshape(*y.shape[:-2], np.prod(y.shape[-2:])) + wide(bias), backward


def convolution(x, kernel, bias, strides, dilations, padding, groups=1):
    """As `depthwise`, for a dense kernel. Each tap is one matrix product for each group."""
    x, kernel = wide(x), wide(kernel)
    padded, taps, inside = _taps(x, kernel.shape[:-2], strides, dilations, padding)

    def grouped(values):
        return values.reshape(*values.shape[:-1], groups, -1)

    y = sum(
        np.einsum("...gc,cgk->...gk", grouped(padded[where]), grouped(kernel[tap]), optimize=True)
        for tap, where in taps.items()
    )

    def backward(dy):
        dy, dpadded, dkernel = grouped(wide(dy)), np.zeros_like(padded), np.zeros_like(kernel)
        rows = dy.reshape(-1, *dy.shape[-2:])
        for tap, where in taps.items():
            read = grouped(padded[where]).reshape(len(rows), groups, -1)
            dread = np.einsum("ngk,cgk->ngc", rows, grouped(kernel[tap]), optimize=True)
            dpadded[where] += dread.reshape(padded[where].shape)
            grouped(dkernel[tap])[:] = np.einsum("ngc,ngk->cgk", read, rows, optimize=True)
        return [dpadded[inside], dkernel, rows.sum(0).ravel()]

    return y.reshape(*y.shape[:-2], -1) + wide(bias), backward


def _taps(x, size, strides, dilations, padding):
    """The padded input, the slice of it that each tap reads, and the slice that is x."""
    spans = [(k - 1) * d + 1 for k, d in zip(size, dilations)]
    if padding == "same":
        totals = [
            max((-(-n // s) - 1) * s + k - n, 0) for n, s, k in zip(x.shape[1:], strides, spans)
        ]
        padding = [(total // 2, total - total // 2) for total in totals]
    padded = np.pad(x, [(0, 0), *padding, (0, 0)])
    sizes = [(n - k) // s + 1 for n, s, k in zip(padded.shape[1:], strides, spans)]
    taps = {}
    for tap in np.ndindex(*size):
        steps = zip(tap, dilations, sizes, strides)
        taps[tap] = slice(None), *(slice(t * d, t * d + (n - 1) * s + 1, s) for t, d, n, s in steps)
    inside = (slice(before, before + n) for (before, _), n in zip(padding, x.shape[1:]))
    return padded, taps, (slice(None), *inside)


def attention(
    query, key, value, bias=None, mask=None, scale=None, is_causal=False,
    attn_logits_soft_cap=None, factors=1.0,
):  # fmt: skip
    """y, and a function from dy to the gradients. Dropout multiplies the weights by `factors`."""
    query, key, value = (wide(x).transpose(0, 2, 1, 3) for x in (query, key, value))
    group, scale = query.shape[1] // key.shape[1], scale or query.shape[3] ** -0.5
    key, value = np.repeat(key, group, 1), np.repeat(value, group, 1)
    scores, slope = scale * query @ key.swapaxes(2, 3), 1
    if cap := attn_logits_soft_cap:
        scores, slope = cap * np.tanh(scores / cap), np.cosh(scores / cap) ** -2
    seen = np.ones(scores.shape, bool) & (True if mask is None else mask)
    seen = np.tril(seen) if is_causal else seen
    scores = np.where(seen, scores + (0 if bias is None else wide(bias)), -1e300)
    weights = np.exp(scores - scores.max(3, keepdims=True))
    weights /= weights.sum(3, keepdims=True)

    def by_key_head(x):
        return x.reshape(len(x), -1, group, *x.shape[2:]).sum(2).transpose(0, 2, 1, 3)

    def backward(dy):
        dy = wide(dy).transpose(0, 2, 1, 3)
        dweights = factors * (dy @ value.swapaxes(2, 3))
        dscores = seen * weights * (dweights - (weights * dweights).sum(3, keepdims=True))
        dproducts = scale * slope * dscores
        gradients = [
            (dproducts @ key).transpose(0, 2, 1, 3),
            by_key_head(dproducts.swapaxes(2, 3) @ query),
            by_key_head((factors * weights).swapaxes(2, 3) @ dy),
        ]
        if bias is not None:
            axes = tuple(axis for axis, size in enumerate(bias.shape) if size == 1)
            gradients.append(dscores.sum(axes, keepdims=True))
        return gradients

    return (factors * weights @ value).transpose(0, 2, 1, 3), backward
