"""The most that a reader takes. Each limit is far above any real model."""

import contextlib
import json
import math
from collections.abc import Callable, Collection, Mapping
from typing import Any

import keras

from keras_fusednorm import _keras_internals as internals
from keras_fusednorm.errors import CheckpointError

NESTING = 200  # Of groups, objects, the parts of a key, or the lists and dicts of a config.
LAYERS = 100_000
ENTRIES = 1_000_000  # Tensors, groups and objects.
ARRAY_VALUES = 2**34
CONFIG_BYTES = 2**26
CONFIG_VALUES = 5_000_000
COMPRESSION = 1100  # A little more than gzip can reach.
# A config may describe this many more values than its file holds, as LoRA's factors are.
_UNSAVED_VALUES = 2**26


def check(what: str, count: int, limit: int) -> None:
    if count > limit:
        raise CheckpointError(f"It has {what}: {count:,}. The limit is {limit:,}.")


def check_nesting(depth: int) -> None:
    if depth > NESTING:
        raise CheckpointError(f"It nests more than {NESTING} deep, which is the limit.")


def check_count(entries: int) -> None:
    check("too many tensors and groups", entries, ENTRIES)


def check_state_dict(keys: Collection[str]) -> None:
    """It is quick, so it comes before anything is made for each key."""
    check_count(len(keys))
    check("too many layers", len({key.rpartition(".")[0] for key in keys}), LAYERS)


def check_tensors(shapes: Mapping[str, tuple[int, ...]], separator: str = "/") -> None:
    check_count(len(shapes))
    for key, shape in shapes.items():
        check_nesting(key.count(separator))
        check(
            f"too many values in {key!r}, which declares shape {shape}",
            math.prod(shape),
            ARRAY_VALUES,
        )


def parse_config(text: str | bytes) -> Any:
    check("too many bytes in its config", len(text), CONFIG_BYTES)
    commas = text.count(",") if isinstance(text, str) else text.count(b",")
    check("too many values in its config", commas, CONFIG_VALUES)
    try:
        config = json.loads(text)
    except RecursionError:
        check_nesting(NESTING + 1)
    level, depth, layers = [config], 0, 0
    while level := [item for item in level if isinstance(item, list | dict)]:
        depth += 1
        check_nesting(depth)
        members = (item.get("layers") for item in level if isinstance(item, dict))
        layers += sum(len(found) for found in members if isinstance(found, list))
        check("too many layers", layers, LAYERS)
        level = [x for item in level for x in (item.values() if isinstance(item, dict) else item)]
    return config


def check_model(build: Callable[[], Any], saved_values: int) -> None:
    """Builds a model without memory for its weights, to see whether the file could fill it."""
    with (
        keras.StatelessScope(initialize_variables=False),
        internals.unborn_variables() as made,
        contextlib.suppress(Exception),  # The real build reports it, if it fails there too.
    ):
        build()
    declared = sum(math.prod(variable.shape) for variable in made)
    # A quantized or a shared layer has more values than it saves.
    if declared > 8 * saved_values + _UNSAVED_VALUES:
        raise CheckpointError(
            f"Its config declares weights of {declared:,} values, but it holds {saved_values:,}, "
            "which is the limit. Save the model again."
        )
