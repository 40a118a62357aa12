"""The choices that neither names nor the format have settled."""

import re
from collections.abc import Iterator

from keras_fusednorm.weights.contents import grouped
from keras_fusednorm.weights.doubts import Doubt
from keras_fusednorm.weights.pairing import Pair


def doubts(pairs: list[Pair]) -> Iterator[Doubt]:
    for pair in pairs:
        if pair.paired_by:
            subject = f"{pair.target.label} <- {pair.saved.path}"
            yield Doubt("guess", subject, f"paired by {pair.paired_by}.")
        for text in filter(None, (pair.guess, pair.saved.guess)):
            yield Doubt("guess", pair.target.label, text)


def names(pairs: list[Pair]) -> dict[str, str | list[str]]:
    """The `names` that would give the guessed pairs."""
    return {
        name: group[0].target.label if len(group) == 1 else [pair.target.label for pair in group]
        for name, group in grouped(pairs, _name_in_file).items()
        if any(pair.paired_by for pair in group)
    }


def _name_in_file(pair: Pair) -> str:
    path = re.sub(r"/[^/]*\[\d+\]$", "", pair.saved.path)  # A buffer's cells have no names.
    return path.replace("/", ".") if pair.saved.dialect == "pytorch" else path
