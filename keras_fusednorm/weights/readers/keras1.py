"""Keras 1's names for weights, and its recurrent layers, which kept each gate apart."""

import re

import numpy as np

from keras_fusednorm.weights.contents import Stored, derive

_WEIGHT = re.compile(
    r"(.+?)_([WUb](?:_[zrhicfo])?|gamma|beta|running_mean|running_std|alphas|\w{5}wise_kernel)"
    r"(?:_\d+)?(?::\d+)?"
)
_ROLES = {
    "W": "kernel",
    "U": "recurrent_kernel",
    "b": "bias",
    "running_mean": "moving_mean",
    "running_std": "moving_variance",  # Despite its name.
    "alphas": "alpha",
}


def split_name(name: str) -> tuple[str, str] | None:
    """The layer and the role in a name such as `conv1_W_1:0`."""
    match = _WEIGHT.fullmatch(name)
    return (match[1], match[2]) if match and not match[1].endswith("/") else None


def convert(weights: dict[str, Stored]) -> tuple[dict[str, Stored], str]:
    for gates in ("zrh", "ifco"):
        if set(weights) == {f"{part}_{gate}" for part in "WUb" for gate in gates}:
            joined = {_ROLES[p]: _joined([weights[f"{p}_{g}"] for g in gates]) for p in "WUb"}
            return joined, f"Keras 1's gates joined, as {' '.join(gates)}"
    note = "running_std read as the variance" * ("running_std" in weights)
    return {_ROLES.get(role, role): stored for role, stored in weights.items()}, note


def _joined(gates: list[Stored]) -> Stored:
    (shape,) = {gate.shape for gate in gates}
    return derive((*shape[:-1], len(gates) * shape[-1]), lambda *g: np.concatenate(g, -1), *gates)
