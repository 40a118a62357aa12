"""The batch that each whole model is given, in Keras's layout."""

import numpy as np

from keras_fusednorm.cli.bench.cases import Case

CLASSES = 10
VOCABULARIES = {"text": 20_000, "language": 15_000, "fine-tuning": 30_522, "MiniLM": 30_522}
USERS, ITEMS = 100_000, 20_000


def inputs(case: Case) -> np.ndarray:
    name, rng = case.options["name"], np.random.default_rng(0)
    if name == "recommender":
        return rng.integers((USERS, ITEMS), size=case.shape, dtype="int32")
    if name in VOCABULARIES:
        return rng.integers(1, VOCABULARIES[name], case.shape, "int32")
    return rng.standard_normal(case.shape, "float32")


def targets(case: Case) -> np.ndarray:
    """Ones for a model that marks each pixel, and else labels."""
    name = case.options["name"]
    if name in ("U-Net", "frames"):
        return np.ones((*case.shape[:-1], 1), "float32")
    if name == "language":
        return np.roll(inputs(case), -1, 1)
    return np.arange(case.shape[0], dtype="int32") % CLASSES
