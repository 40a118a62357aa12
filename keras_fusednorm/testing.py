"""Checks a gradient against the function itself, and so against no formula."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np

from keras_fusednorm.backend import Tensor, backend
from keras_fusednorm.ops.arguments import FLOATS, as_tensor, dtype_of

# By dtype: the steps to try, and the tolerance. A smaller step gets a point off an activation's
# kink; a wrong gradient is wrong at every step.
_SETTINGS = {"float64": ((1e-5, 1e-7), 1e-6), "float32": ((1e-2, 2e-3, 4e-4), 5e-3)}


class GradientError(AssertionError):
    """An analytic gradient differs from central differences."""


@dataclasses.dataclass(frozen=True)
class Comparison:
    """One element's two gradients.

    Attributes:
        tensor: Which input or weight it belongs to.
        index: Its place there.
        analytic: The gradient that the function gives.
        numeric: The one from central differences.
        error: Their gap, over the tensor's largest gradient.
    """

    tensor: str
    index: tuple[int, ...]
    analytic: float
    numeric: float
    error: float


def check_gradients(
    fn_or_layer: Callable[..., Any],
    inputs: Any,
    *,
    tolerance: float | None = None,
    max_elements: int = 200,
    seed: int = 0,
    **kwargs: Any,
) -> Comparison:
    """Compares analytic gradients with central differences.

    The outputs are weighted at random and summed, since their plain sum has no gradient through a
    normalization. A layer's trainable weights are checked too; it is called with `training=True`
    unless told otherwise, and is left as it was. float64 gives by far the sharpest check.
    Keras keeps it on JAX and PyTorch after `keras.config.set_x64_mode("explicit_x64")`.

    Args:
        fn_or_layer: Called as `fn_or_layer(*inputs, **kwargs)`.
        inputs: An array, or a list of them. Those that are not floating-point are passed through.
        tolerance: The largest error allowed. By default 1e-6 in float64, and 5e-3 in float32.
        max_elements: A larger tensor is checked at this many elements, chosen at random.
        seed: For the weighting and that choice.
        **kwargs: For each call.

    Returns:
        The element whose two gradients differ most.

    Raises:
        GradientError: Naming the worst element and both its gradients.
    """
    several = isinstance(inputs, list | tuple) and all(hasattr(x, "shape") for x in inputs)
    given = [as_tensor(x) for x in (inputs if several else [inputs])]
    floating = [i for i, x in enumerate(given) if dtype_of(x) in FLOATS]
    names, weights = [f"inputs[{i}]" for i in floating], []
    if isinstance(fn_or_layer, keras.Layer):
        if not fn_or_layer.built:
            fn_or_layer(*given, **{**kwargs, "training": False})
        kwargs, weights = {"training": True, **kwargs}, fn_or_layer.trainable_weights
        names += [f"{weight.path} (weight {i})" for i, weight in enumerate(weights)]
    point = [*(given[i] for i in floating), *map(as_tensor, weights)]

    def outputs(*tensors: Tensor) -> list[Tensor]:
        arguments = (dict(enumerate(given)) | dict(zip(floating, tensors))).values()
        # A layer's moving statistics, and dropout's seed, change only inside this scope.
        scope = keras.StatelessScope(list(zip(weights, tensors[len(floating) :])))
        with scope if isinstance(fn_or_layer, keras.Layer) else contextlib.nullcontext():
            results = fn_or_layer(*arguments, **kwargs)
        results = getattr(results, "y", results)  # The statistics beside `y` have no gradient.
        return [y for y in keras.tree.flatten(results) if y is not None and dtype_of(y) in FLOATS]

    ys = outputs(*point)
    dtypes = {dtype_of(tensor) for tensor in (*ys, *point)}
    if not point or not ys or not dtypes <= _SETTINGS.keys():
        raise ValueError(
            "Central differences need float32 or float64 inputs, weights and outputs. "
            f"Received: {sorted(dtypes)}. Check the same code in float64."
        )
    steps, default_tolerance = _SETTINGS[min(dtypes)]
    tolerance = default_tolerance if tolerance is None else tolerance
    rng = np.random.default_rng([seed, 1])  # Not the stream that the inputs may well come from.
    dys = [as_tensor(rng.normal(size=tuple(y.shape)), dtype_of(y)) for y in ys]
    gradients, weighting = backend.pull_back(outputs, point, dys), list(map(_array, dys))

    def loss(which: int, moved: np.ndarray) -> float:
        ys = outputs(*point[:which], as_tensor(moved, moved.dtype.name), *point[which + 1 :])
        return sum(float(np.vdot(np.float64(_array(y)), dy)) for y, dy in zip(ys, weighting))

    comparisons = []
    layouts = [None] * len(floating) + [getattr(w, "buffer_layout", None) for w in weights]
    for which, (name, layout) in enumerate(zip(names, layouts)):
        value, analytic = _array(point[which]), _array(gradients[which])
        candidates = np.flatnonzero(layout.trained() if layout else np.ones(value.shape))
        chosen = rng.permutation(candidates)[:max_elements]
        comparisons += _compare(
            name, value, analytic, chosen, functools.partial(loss, which), steps, tolerance
        )
    worst = max(comparisons, key=lambda comparison: comparison.error)
    if worst.error > tolerance:
        raise GradientError(
            f"The gradient for {worst.tensor} is wrong. Its worst element is {worst.index}: "
            f"analytic {worst.analytic:.6g}, numeric {worst.numeric:.6g}. "
            f"That is an error of {worst.error:.2g}, and the tolerance is {tolerance:.2g}."
        )
    return worst


def _compare(
    name: str,
    original: np.ndarray,
    analytic: np.ndarray,
    elements: np.ndarray,
    loss: Callable[[np.ndarray], float],
    steps: Sequence[float],
    tolerance: float,
) -> list[Comparison]:
    # Beside a gradient of nearly zero, rounding in the differences is all that is left.
    scale = max(float(np.abs(analytic[np.isfinite(analytic)]).max(initial=0)), 0.1)

    def difference(index: tuple[int, ...], step: float) -> float:
        points, losses = [], []
        for sign in (1, -1):
            moved = original.copy()
            moved[index] += sign * step
            points.append(float(moved[index]))
            losses.append(loss(moved))
        return (losses[0] - losses[1]) / ((points[0] - points[1]) or np.nan)

    comparisons = []
    for element in elements:
        index = tuple(map(int, np.unravel_index(element, original.shape)))
        tries = []
        for step in steps:
            exact, numeric = float(analytic[index]), difference(index, step)
            error = float(np.nan_to_num(abs(exact - numeric) / scale, nan=np.inf))
            tries.append(Comparison(name, index, exact, numeric, error))
            if error <= tolerance:
                break
        comparisons.append(min(tries, key=lambda comparison: comparison.error))
    return comparisons


def _array(tensor: Tensor) -> np.ndarray:
    return np.array(keras.ops.convert_to_numpy(tensor))
