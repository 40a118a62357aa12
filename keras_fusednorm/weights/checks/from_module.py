"""Compares the settings of a PyTorch module's parts with those of the layers that they fill."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from keras_fusednorm.weights.checks import activations, padding, settings
from keras_fusednorm.weights.doubts import Doubt, Kind
from keras_fusednorm.weights.pairing import Pair
from keras_fusednorm.weights.wiring import Call, Wiring

_HEADS = ("num_heads", "num_attention_heads", "n_heads", "n_head")
_Difference = tuple[Kind, str]


def doubts(parts: Mapping[str, Any], pairs: list[Pair], wiring: Wiring) -> Iterator[Doubt]:
    for pair in pairs:
        if (name := pair.saved.module) is None:
            continue
        if pair.target.projection == "query":
            around = [parts[name], parts[name.rpartition(".")[0]]]
            found = list(_of_heads(around, pair.target.around[-1]))
        elif pair.target.name == "pointwise" or pair.target.projection:
            found = []
        else:
            layer = pair.target.layer
            call = next(iter(wiring.calls_of(layer)), Call(type(layer).__name__, layer))
            found = list(_of_part(parts[name], call))
        subject = pair.target.label.removesuffix("/query")
        yield from (Doubt(kind, subject, text) for kind, text in found)


def settles(doubt: Doubt, parts: Mapping[str, Any], pairs: list[Pair], wiring: Wiring) -> bool:
    """Whether the module has the setting that a state dict leaves in doubt, for any input."""
    for pair in pairs:
        layer, part = pair.target.layer, parts.get(pair.saved.module or "")
        if layer.name == doubt.subject and doubt.kind == "epsilon":
            return _epsilon(part) is not None
        if layer.name == doubt.subject and doubt.kind == "padding" and _is_stock(part):
            call = wiring.calls_of(layer)[0]
            sides = [(amount, amount) for amount in getattr(part, "padding", ())]
            return padding.of(call, padding.unpadded_shape(call)) == sides
    return False


def _is_stock(part: Any) -> bool:
    return type(part).__module__.startswith("torch.nn.")


def _epsilon(part: Any) -> float | None:
    value = getattr(part, "eps", getattr(part, "variance_epsilon", None))
    return value if isinstance(value, float) else None


def _of_part(part: Any, ours: Call) -> Iterator[_Difference]:
    theirs, own = _epsilon(part), ours.get("epsilon")
    if theirs is not None and own is not None and not math.isclose(theirs, own, rel_tol=1e-2):
        yield "epsilon", _unlike("epsilon", f"{theirs:g}", f"{own:g}")
    if not _is_stock(part):
        return
    names = {"strides": "stride", "dilation_rate": "dilation", "groups": "num_groups"}
    config = {key: getattr(part, name) for key, name in names.items() if hasattr(part, name)}
    for name, recorded, own in settings.unlike_settings(Call("", config=config), ours):
        yield "setting", _unlike(name, recorded, own)
    function = getattr(part, "nonlinearity", None)
    if function and function != (own := activations.name_of(ours.get("activation"))):
        yield "activation", _unlike("activation", function, own)


def _of_heads(parts: list[Any], layer: Any) -> Iterator[_Difference]:
    counts = (getattr(part, name, None) for part in parts for name in _HEADS)
    theirs = next((count for count in counts if isinstance(count, int)), None)
    own = getattr(layer, "num_query_heads", None) or layer.num_heads
    if theirs not in (None, own):
        yield "setting", _unlike("number of heads", theirs, own)


def _unlike(name: str, theirs: Any, ours: Any) -> str:
    return f"the module's {name} is {theirs}, and the model's is {ours}."
