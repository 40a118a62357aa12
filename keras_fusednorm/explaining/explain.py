"""`explain`: which layers run on kernels, how much of the arithmetic that is, and why no more."""

import collections
import dataclasses
from collections.abc import Iterator
from typing import Any

import keras

from keras_fusednorm.chains import hooks, marks, rules
from keras_fusednorm.explaining import arithmetic
from keras_fusednorm.explaining.findings import Findings
from keras_fusednorm.explaining.rehearsing import rehearse
from keras_fusednorm.layers import stock_rnn
from keras_fusednorm.layers.common import HasEngine
from keras_fusednorm.layers.packed_rnn import PackedRNN
from keras_fusednorm.printing import printable, table
from keras_fusednorm.walking import check_model, walk


@dataclasses.dataclass(frozen=True)
class Row:
    """One layer.

    Attributes:
        layer: Its path of names.
        fused: What is computed together with it, or "no".
        engine: The engine that trains it, "stock" for its own code, or "unknown".
        note: Why it is not fused, or why no more is.
        share: Its part of the model's multiply-adds, from 0 to 1.
    """

    layer: str
    fused: str
    engine: str
    note: str
    share: float = 0.0


class Explanation(str):
    """A summary and a table, as text.

    Attributes:
        rows: The table as data.
        share: The part of the model's multiply-adds that runs on kernels, from 0 to 1.
    """

    rows: list[Row]
    share: float

    def __repr__(self) -> str:
        return str(self)


def explain(model: keras.Model, example: Any = None) -> Explanation:
    """Tells how much of a model runs on kernels, what is fused with each layer, and why no more is.

    It makes the plans of a step of `fit`, on placeholders.

    Args:
        model: Any model or layer: stock, accelerated or fused.
        example: A batch of inputs, where the model's own shapes do not tell enough. Only its shapes
            and dtypes are read.

    Returns:
        A line of summary, then a row for each layer that has a kernel or multiplies matrices.
    """
    check_model(model)
    rows = list(_Explainer(model, example).rows())
    share = sum(row.share for row in rows if row.engine not in ("stock", "unknown", "none"))
    text = f"{printable(model.name)} has no normalization layers, nor others that do real work."
    if rows:
        counts = collections.Counter(row.engine for row in rows).most_common()
        layers = ", ".join(f"{count} {engine}" for engine, count in counts)
        summary = f"{share:.0%} of the arithmetic runs on kernels. Layers: {layers}."
        cells = ((r.layer, f"{r.share:.1%}", r.fused, r.engine, r.note) for r in rows)
        body = table(["layer", "share", "fused", "engine", "note"], cells)
        text = f"{printable(model.name)}: {summary}\n\n{body}"
    explanation = Explanation(text)
    explanation.rows, explanation.share = rows, share
    return explanation


class _Explainer:
    def __init__(self, model: keras.Layer, example: Any) -> None:
        self._model, self._example = model, example
        rehearsal, self._failed = rehearse(model, example)
        self._found = Findings(rehearsal)
        self._promised: Findings | None = None

    def rows(self) -> Iterator[Row]:
        halves: set[int] = set()
        for path, layer in walk(self._model):
            parts = stock_rnn.directions(layer)
            rows = [self._row(path or layer.name, part) for part in parts if self._has_row(part)]
            if rows and id(layer) not in halves:
                halves.update(map(id, parts))
                slowest = min(rows, key=lambda row: row.engine != "stock")
                yield dataclasses.replace(slowest, share=sum(row.share for row in rows))
        for operation in filter(arithmetic.multiplies, self._found.functions):
            share = self._found.share_of(operation)
            yield Row(operation.name, "no", "stock", "no kernel computes this op", share)

    def _has_row(self, layer: keras.Layer) -> bool:
        rule = rules.of(layer)
        has_kernel = isinstance(layer, HasEngine) or (rule and rule.has_kernel)
        return bool(has_kernel or self._found.of(layer).engine or arithmetic.multiplies(layer))

    def _row(self, path: str, layer: keras.Layer) -> Row:
        found, share = self._found.of(layer), self._found.share_of(layer)
        if found.engine:
            return Row(path, found.words, found.engine, found.note, share)
        rule = rules.of(layer)
        if isinstance(layer, PackedRNN):
            why = layer.why_no_kernel()
        elif rule is None:
            why = (
                None
                if isinstance(layer, HasEngine)
                else f"no kernel computes a {type(layer).__name__}"
            )
        else:
            why = rule.why_stock(layer)
        if not why and not found.is_called and id(layer) in self._failed:
            return Row(path, "no", "unknown", "pass `example` to see how it runs")
        return Row(path, "no", "stock", why or self._why_stock(layer), share)

    def _why_stock(self, layer: keras.Layer) -> str:
        found = self._found.of(layer)
        if found.note or not found.is_called:
            return found.note or "a training step does not call it"
        if why := hooks.why_none():
            return why
        self._promised = self._promised or Findings(
            rehearse(self._model, self._example, marks.Choices())[0]
        )
        promised = self._promised.of(layer)
        if promised.engine:
            return "`accelerate` gives it a kernel"
        return promised.note or "its own code does not come to the part that a kernel computes"
