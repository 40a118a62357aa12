"""Calls a native kernel, or writes the call down as a line of a program."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from keras_fusednorm.backend import Spec, Tensors, backend, library


class Listing:
    """A program's text, as csrc/core/program.h describes it."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self._count = 0

    def value(self, shape: Sequence[Any], dtype: Any) -> "Numbered":
        self._count += 1
        return Numbered(self, str(self._count - 1), tuple(shape), dtype)

    def reshape(self, x: "Numbered", sizes: Sequence[int]) -> "Numbered":
        y = self.value([size if size >= 0 else x.shape[-1 - size] for size in sizes], x.dtype)
        self.lines.append(f"reshape|{x.number}|{y.number}|{','.join(map(str, sizes))}")
        return y


class Numbered(NamedTuple):
    """Stands for a tensor while a program is written."""

    listing: Listing
    number: str
    shape: tuple[Any, ...]
    dtype: Any


def call_kernel(
    name: str, inputs: Tensors, outputs: Mapping[str, Spec], settings: Mapping[str, float]
) -> Tensors:
    first = next(iter(inputs.values()))
    if not isinstance(first, Numbered):
        return backend.call_kernel(name, inputs, outputs, settings)
    results = {key: first.listing.value(*spec) for key, spec in outputs.items()}
    signature = library.signature(name, inputs, outputs, settings, backend.threads())
    numbers = (",".join(each.number for each in side.values()) for side in (inputs, results))
    first.listing.lines.append("|".join([signature, *numbers]))
    return results
