"""Reasons to think that a model would compute something else. Each is refused until accepted."""

from collections.abc import Collection, Iterable, Mapping
from typing import Literal, NamedTuple, get_args

from keras_fusednorm.errors import CheckpointError
from keras_fusednorm.weights.contents import grouped, listed

Kind = Literal["guess", "left_over", "activation", "epsilon", "padding", "flatten", "setting"]
KINDS: tuple[str, ...] = get_args(Kind)
Accept = str | Collection[str]


class Doubt(NamedTuple):
    kind: Kind
    subject: str  # The layer that it is about. Empty if it is about the whole file.
    text: str


def accepted_kinds(accept: Accept) -> frozenset[str]:
    kinds = [accept] if isinstance(accept, str) else accept
    if not isinstance(kinds, Collection) or any(kind not in KINDS for kind in kinds):
        raise ValueError(f"`accept` takes any of {KINDS}. Received: {accept!r}.")
    return frozenset(kinds)


def sentences(doubts: Iterable[Doubt]) -> list[str]:
    """Layers that share a doubt share a sentence."""
    lines = []
    for text, group in grouped(doubts, lambda doubt: doubt.text).items():
        subjects = listed(dict.fromkeys(doubt.subject for doubt in group if doubt.subject))
        lines.append(f"{subjects}: {text}" if subjects else text)
    return lines


def settle(
    doubts: list[Doubt],
    accepted: frozenset[str],
    names: Mapping[str, str | list[str]] | None = None,
) -> None:
    """Raises unless every doubt is accepted. `names` would put an end to the guessing."""
    by_kind = grouped((d for d in doubts if d.kind not in accepted), lambda doubt: doubt.kind)
    if not by_kind:
        return
    lines = ["The result may compute something else than the original, so it is refused."]
    for kind, group in by_kind.items():
        lines += [f"- {kind}: {sentence}" for sentence in sentences(group)]
    if names and "guess" in by_kind:
        lines.append(f"If the guessed pairs are right, say so with names={names!r}")
    wanted = tuple(kind for kind in KINDS if kind in by_kind or kind in accepted)
    lines.append(f"Mend what differs. Or, once you have checked all this, pass accept={wanted!r}")
    raise CheckpointError("\n".join(lines))
