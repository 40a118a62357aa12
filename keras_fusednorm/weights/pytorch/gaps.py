"""How far a Keras value is from a PyTorch one, whose axes may be in another order."""

import math
from collections.abc import Iterable, Iterator

import numpy as np

from keras_fusednorm.weights.pytorch.watching import Value


def between(ours: Value, theirs: np.ndarray) -> float:
    """The largest difference, as a share of PyTorch's largest value. Infinite for other shapes."""
    kept = ... if ours.mask is None else ours.mask
    views = _arrangements(theirs, ours.array.shape)
    return min((_gap(ours.array[kept], view[kept]) for view in views), default=math.inf)


def in_any_order(ours: Value, theirs: Iterable[np.ndarray], enough: float) -> float:
    """To the nearest of these. Inside a model, values may be cut into heads or flattened."""
    nearest, size = math.inf, ours.array.size
    alike = [x for x in theirs if x.size == size or (x.ndim == 3 and x[0].size == size)]
    # The likeliest comes first, since a comparison is slow.
    for other in sorted(alike, key=lambda x: abs(np.abs(x).mean() - np.abs(ours.array).mean()))[:8]:
        nearest = min(nearest, between(ours, other))
        if nearest > enough and ours.mask is None and other.size == size:
            nearest = min(nearest, _gap(np.sort(ours.array, None), np.sort(other, None)))
        if nearest <= enough:
            break
    return nearest


def are_alike(ours: Value, theirs: np.ndarray, tolerance: float) -> bool:
    """Whether they have the same values, in any order, and but for zeros that pad one of them."""
    own, other = [
        [np.sum(np.abs(x) ** power, dtype="float64") ** (1 / power) for power in (1, 2, 4)]
        for x in (ours.array, theirs)
    ]
    return np.allclose(own, other, rtol=tolerance / 4, atol=0) or between(ours, theirs) <= tolerance


def _arrangements(theirs: np.ndarray, shape: tuple[int, ...]) -> Iterator[np.ndarray]:
    """As it is, with its channels last, with its batch first, or one layer's state of a stack's."""
    views = [theirs]
    if theirs.ndim > 2:
        views += [np.moveaxis(theirs, 1, -1), theirs.swapaxes(0, 1)]
    if theirs.ndim == 3 and len(shape) == 2 and theirs.shape[1:] == shape:
        views += list(theirs)
    for view in views:
        if view.squeeze().shape == tuple(size for size in shape if size != 1):
            yield view.reshape(shape)


def _gap(ours: np.ndarray, theirs: np.ndarray) -> float:
    """Masked scores may be infinite on both sides. A NaN agrees with nothing."""
    differs = ours != theirs
    if not differs.any():
        return 0.0
    with np.errstate(all="ignore"):
        scale = np.abs(theirs[np.abs(theirs) < 1e8]).max(initial=0)
        gap = float(np.abs(ours[differs] - theirs[differs]).max() / scale)
    return gap if math.isfinite(gap) else np.finfo("float32").max.item()
