"""`explain`: how each layer that has a kernel is computed, or why it is not."""

import collections
import dataclasses
from collections.abc import Iterator
from typing import Any

import keras

from keras_fusednorm import _keras_internals as internals
from keras_fusednorm import engines
from keras_fusednorm.backend import backend
from keras_fusednorm.chains import hooks, marks, rehearsal, report, rules
from keras_fusednorm.chains.rule import engine_name
from keras_fusednorm.chains.walking import check_model, walk
from keras_fusednorm.errors import EngineUnavailableError
from keras_fusednorm.layers import stock_rnn
from keras_fusednorm.layers.common import HasEngine
from keras_fusednorm.layers.packed_rnn import PackedRNN
from keras_fusednorm.ops import activations
from keras_fusednorm.printing import printable, table


@dataclasses.dataclass(frozen=True)
class Row:
    """One layer.

    Attributes:
        layer: Its path of names.
        fused: What is computed together with it, or "no".
        engine: The engine that trains it, or "stock" for its own code.
        note: Why it is not fused, or why no more is.
    """

    layer: str
    fused: str
    engine: str
    note: str


class Explanation(str):
    """A summary and a table, as text.

    Attributes:
        rows: The table as data.
    """

    rows: list[Row]

    def __repr__(self) -> str:
        return str(self)


def explain(model: keras.Model, example: Any = None) -> Explanation:
    """Tells which layers run on which engine, what is fused with each, and why no more is.

    It runs the same rules as a step of `fit` does, on placeholders.

    Args:
        model: Any model or layer: stock, accelerated or fused.
        example: A batch of inputs, where the model's own shapes do not tell enough. Only its shapes
            and dtypes are read.

    Returns:
        A line of summary, then a row for each layer that has a kernel.
    """
    check_model(model)
    rows = list(_Explainer(model, example).rows())
    text = f"{printable(model.name)} has no normalization layers, nor others that have a kernel."
    if rows:
        counts = collections.Counter(row.engine for row in rows).most_common()
        summary = ", ".join(f"{count} {engine}" for engine, count in counts)
        body = table(["layer", "fused", "engine", "note"], map(dataclasses.astuple, rows))
        count = f"{len(rows)} layer{'s' * (len(rows) > 1)}"
        text = f"{printable(model.name)}: {summary}, of {count}.\n\n{body}"
    explanation = Explanation(text)
    explanation.rows = rows
    return explanation


class _Explainer:
    def __init__(self, model: keras.Layer, example: Any) -> None:
        site = backend.site()
        is_compiled = getattr(model, "compiled", False) and bool(model.jit_compile)
        in_xla = is_compiled and backend.jit_excludes_kernels
        self._report = report.Report(
            engines.Request("", None, in_xla, site.on_gpu, site.plain, site.sharded)
        )
        for _, layer in walk(model):
            hooks.refresh(layer)
        rehearsal.rehearse(model, example, self._report)

        self._layers = list(walk(model))
        mark = marks.mark_of(model)
        self._accelerated = {
            id(model): mark and mark.choices.engine
        }  # The engine's name, by layer.
        for _, layer in self._layers:
            for child in internals.sublayers(layer):
                mark = marks.mark_of(child)
                own = mark and mark.own_choices and mark.own_choices.engine
                inherited = own or (mark and self._accelerated[id(layer)])
                self._accelerated[id(child)] = self._accelerated.get(id(child)) or inherited
                if id(layer) in self._report.unrehearsed:
                    self._report.notes.setdefault(
                        id(child), "pass `example` to see what is fused with it"
                    )

    def rows(self) -> Iterator[Row]:
        halves: set[int] = set()
        for path, layer in self._layers:
            parts = stock_rnn.directions(layer)
            rows = [row for part in parts if (row := self._row(path or layer.name, part))]
            if rows and id(layer) not in halves:
                halves.update(map(id, parts))
                yield min(rows, key=lambda row: row.engine != "stock")

    def _row(self, path: str, layer: keras.Layer) -> Row | None:
        rule, is_ours = rules.of(layer), isinstance(layer, HasEngine)
        op: str | None = layer.op_name if is_ours else rule.op_of(layer) if rule else None
        words, engine = self._report.chains.get(id(layer), ([], ""))
        note = self._report.notes.get(id(layer), "")
        if internals.is_rematerialized(layer):
            note = "it is rematerialized, so it runs by itself"
        if op is None:  # It has a row only if it has had a kernel to itself.
            return Row(path, " + ".join(words), engine, note) if engine else None

        name = engine_name(layer, self._accelerated[id(layer)] or "auto")
        is_derived = rule.is_derived if rule else not isinstance(layer, PackedRNN)
        if why := _why_not_ours(layer) if is_ours else self._why_stock(layer, op):
            return Row(path, "no", "stock", why)
        expected, why = self._engine(
            name if engines.covers(name, op) else "auto", op, layer, is_derived
        )
        if engine:
            return Row(path, " + ".join(words), engine, _joined(why, note))
        if is_ours and expected != "stock":
            return Row(path, _contents_of(layer, op), expected, _joined(why, _is_late(layer), note))
        if expected == "stock" or id(layer) in self._report.declined:
            return Row(path, "no", "stock", why or self._report.declined.get(id(layer), ""))
        return Row(path, report.word_for(op), expected, _joined(why, note))

    def _why_stock(self, layer: keras.Layer, op: str) -> str | None:
        rule, name = rules.of(layer), self._accelerated[id(layer)]
        assert rule is not None
        if why := rule.why_stock(layer):
            return why
        if not name:
            return hooks.why_none() or "`accelerate` gives it a kernel"
        return None if engines.covers(name, op) else f"the {name!r} engine does not have it"

    def _engine(self, name: str, op: str, layer: keras.Layer, is_derived: bool) -> tuple[str, str]:
        """The engine that the layer would get by itself, and why that is not the native one."""
        site = self._report.site
        splits = op != "batch_norm" or not layer.trainable
        request = site._replace(
            kernel=op, dtype=layer.compute_dtype, derived=is_derived, splits=splits
        )
        try:
            engine = engines.select(name, request)
        except EngineUnavailableError as error:
            return "none", str(error)
        why = ""
        if name == "auto" and engine.name != "native" and not site.on_gpu:
            spread = (
                "the model is spread over devices"
                if site.sharded
                else "the model is compiled by XLA"
            )
            why = engines.why_missing("native") or spread
        is_ours = isinstance(layer, HasEngine)
        if engine is engines.PLAIN and (not is_ours or (site.on_gpu and not is_derived)):
            return "stock", why or "on this device the framework's own kernel is the fastest"
        return engine.name, why


def _why_not_ours(layer: keras.Layer) -> str | None:
    if isinstance(layer, PackedRNN):
        return layer.why_no_kernel()
    return "renorm runs the stock code" if getattr(layer, "renorm", False) else None


def _is_late(layer: keras.Layer) -> str:
    linear = keras.activations.linear
    activation = getattr(layer, "activation", linear)
    is_late = not isinstance(layer, PackedRNN) and activations.split(activation)[1] is not linear
    return "its activation runs after the kernel" * is_late


def _contents_of(layer: keras.Layer, op: str) -> str:
    """What a layer of ours computes by itself."""
    words = ["residual"] * getattr(layer, "took_pre_add", False) + [report.word_for(op)]
    words += ["residual"] * getattr(layer, "took_residual", False)
    fused = activations.as_kernel(getattr(layer, "activation", None))
    if fused and fused.kind != "linear" and not isinstance(layer, PackedRNN):
        words.append(fused.word)
    return " + ".join(words)


def _joined(*notes: object) -> str:
    return "; ".join(str(note) for note in notes if note)
