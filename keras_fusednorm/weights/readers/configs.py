"""What the config in a file says of its layers: their order, and their settings."""

from collections.abc import Iterator
from typing import Any

from keras_fusednorm.weights.contents import OLD_HARD_SIGMOID, Names

_SETTINGS = ("activation", "recurrent_activation", "epsilon", "reset_after", "dim_ordering")
_KERAS1 = {"inner_activation": "recurrent_activation"}


def members(model: Any) -> list[dict[str, Any]] | None:
    """The entries of a model's layers, or None if this is no model. Early ones are a bare list."""
    config = model.get("config")
    found = config.get("layers") if isinstance(config, dict) else config
    is_entries = isinstance(found, list) and all(
        isinstance(e, dict) and "config" in e for e in found
    )
    return found if is_entries else None


def name_of(entry: Any) -> str:
    config = entry.get("config")
    return str((isinstance(config, dict) and config.get("name")) or entry.get("name") or "")


def layers_of(model: Any, names: Names = ()) -> Iterator[tuple[Names, dict[str, Any]]]:
    """The names and the entry of each innermost layer, in the model's order."""
    for entry in members(model) or ():
        chain = (*names, name_of(entry))
        while entry.get("class_name") in ("TimeDistributed", "SpectralNormalization"):
            entry = entry["config"]["layer"]
            chain = (*chain, name_of(entry))
        yield from [(chain, entry)] if members(entry) is None else layers_of(entry, chain)


def settings_of(
    entry: dict[str, Any], backward: bool, cell: int, keras_version: int
) -> dict[str, Any]:
    """`cell` counts the cells of a stack, and is 0 for any other layer."""
    config = entry["config"]
    while isinstance(
        inner := (backward and config.get("backward_layer"))
        or config.get("layer")
        or config.get("cell"),
        dict,
    ):
        config = inner["config"]
    if cells := config.get("cells"):
        config = cells[cell % len(cells)]["config"]
    found = {_KERAS1.get(k, k): v for k, v in config.items() if _KERAS1.get(k, k) in _SETTINGS}
    old = keras_version < 3
    return {k: OLD_HARD_SIGMOID if old and v == "hard_sigmoid" else v for k, v in found.items()}
