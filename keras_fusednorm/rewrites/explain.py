"""`explain`: how each layer that has a kernel is computed, or why it is not."""

import collections
import dataclasses
import math
from collections.abc import Iterator

import keras

from keras_fusednorm import _keras_internals as internals
from keras_fusednorm import engines
from keras_fusednorm.backend import backend
from keras_fusednorm.errors import EngineUnavailableError
from keras_fusednorm.layers import stock_rnn
from keras_fusednorm.layers.common import HasEngine
from keras_fusednorm.layers.packed_rnn import PackedRNN
from keras_fusednorm.ops import activations
from keras_fusednorm.ops.activations import Activation
from keras_fusednorm.printing import printable, table
from keras_fusednorm.rewrites import fuse, hooks, kinds, matcher
from keras_fusednorm.rewrites.graph import Step, check_model
from keras_fusednorm.rewrites.matcher import Chain, ConvolutionChain, NormChain
from keras_fusednorm.rewrites.survey import Survey

_WORDS = {
    "lstm": "LSTM",
    "gru": "GRU",
    "rnn": "RNN",
    "rms_norm": "RMS norm",
    kinds.CONVOLUTION: "depthwise",
}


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


def explain(model: keras.Model) -> Explanation:
    """Tells which layers run on which engine, what is fused with each, and why no more is.

    Args:
        model: Any model or layer: stock, accelerated or fused.

    Returns:
        A line of summary, then a row for each norm, depthwise convolution and recurrent layer.
    """
    check_model(model)
    rows = list(_Explainer(model).rows())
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
    def __init__(self, model: keras.Layer) -> None:
        self._survey, self._site = Survey(model), backend.site()
        compiled = getattr(model, "compiled", False) and bool(model.jit_compile)
        self._in_xla = compiled and backend.jit_excludes_kernels
        mark = hooks.mark_of(model)
        self._accelerated = {id(model): mark and mark.engine}  # The engine's name, by layer.
        self._chains: dict[int, Chain] = {}
        self._notes: dict[int, str] = {}
        for _, layer in self._survey.layers:
            for child in internals.sublayers(layer):
                mark = hooks.mark_of(child)
                inherited = mark and (mark.own_engine or self._accelerated[id(layer)])
                self._accelerated[id(child)] = self._accelerated.get(id(child)) or inherited
            self._match(layer)

    def rows(self) -> Iterator[Row]:
        halves: set[int] = set()
        for path, layer in self._survey.layers:
            parts = stock_rnn.directions(layer)
            if id(layer) in halves or not any(map(kinds.op_of, parts)):
                continue
            halves.update(map(id, parts))
            rows = [self._row(path or layer.name, part) for part in parts if kinds.op_of(part)]
            yield min(rows, key=lambda row: row.engine != "stock")

    def _match(self, layer: keras.Layer) -> None:
        graph = self._survey.graphs.get(id(layer))
        mark = hooks.mark_of(layer) if self._accelerated[id(layer)] else None
        if mark and mark.schedule:
            chains = mark.schedule.chains
        elif graph is not None:
            chains = matcher.Matcher(graph, self._survey, True).chains()
        else:
            note = "called from Python code, so what is around it is left as it is"
            self._notes |= {id(child): note for child in internals.sublayers(layer)}
            return
        if graph and any(type(step.operation) in fuse.FUSED.values() for step in graph.steps):
            chains = [
                *chains,
                *(
                    c
                    for c in fuse.plan(graph, self._survey)
                    if isinstance(c.norm.operation, HasEngine)
                ),
            ]
        for chain in chains:
            for part in [chain] if isinstance(chain, NormChain) else chain.parts:
                if isinstance(part, NormChain):
                    self._chains[id(part.norm.operation)] = part
                    self._notes[id(part.norm.operation)] = part.note
            if isinstance(chain, ConvolutionChain):
                self._chains[id(chain.convolution.operation)] = chain

    def _row(self, path: str, layer: keras.Layer) -> Row:
        op, ours = str(kinds.op_of(layer)), isinstance(layer, HasEngine)
        chain, mark = self._chains.get(id(layer)), hooks.mark_of(layer)
        note = "" if op in kinds.RECURRENT else self._notes.get(id(layer), "")
        others = [step for step in (chain.steps if chain else ()) if step.operation is not layer]
        offer = others and f"can absorb {' and '.join(step.operation.name for step in others)}"
        if ours:
            name, why = layer.engine, _why_not_ours(layer)
        else:
            name, why = (
                self._accelerated[id(layer)],
                (mark and mark.why_stock) or kinds.why_stock(layer),
            )
            why = why or (None if name else _joined("`accelerate` gives it a kernel", offer))
        if not why and not engines.covers(name, op) and not ours:
            why = f"the {name!r} engine does not have it"
        if why:
            return Row(path, "no", "stock", _joined(why, note))

        engine, why = self._engine(name, op, layer, ours)
        if engine == "stock":
            return Row(path, "no", engine, why)
        if ours:
            after = (
                activations.as_kernel(getattr(layer, "activation", keras.activations.linear))
                is None
            )
            late = after and op not in kinds.RECURRENT and "its activation runs after the kernel"
            return Row(path, _contents_of(layer, op), engine, _joined(why, late, offer, note))
        words = [_word(step, chain) for step in chain.steps] if chain else [_name(op)]
        return Row(path, " + ".join(words), engine, _joined(why, note))

    def _engine(self, name: str, op: str, layer: keras.Layer, ours: bool) -> tuple[str, str]:
        site, derived = self._site, kinds.is_derived(op)
        request = engines.Request(
            op, layer.compute_dtype, self._in_xla, site.on_gpu, site.plain, site.sharded, derived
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
        if engine is engines.PLAIN and (not ours or (site.on_gpu and not derived)):
            return "stock", why or "on this device the framework's own kernel is the fastest"
        return engine.name, why


def _why_not_ours(layer: keras.Layer) -> str | None:
    if isinstance(layer, PackedRNN):
        return layer.why_no_kernel()
    return "renorm runs the stock code" if getattr(layer, "renorm", False) else None


def _contents_of(layer: keras.Layer, op: str) -> str:
    parts = ["residual"] * getattr(layer, "took_pre_add", False) + [_name(op)]
    parts += ["residual"] * getattr(layer, "took_residual", False)
    fused = (
        None if op in kinds.RECURRENT else activations.as_kernel(getattr(layer, "activation", None))
    )
    return " + ".join(parts + ([_spelled(fused)] if fused and fused.kind != "linear" else []))


def _word(step: Step, chain: Chain) -> str:
    if op := kinds.op_of(step.operation):
        return _name(op)
    if activation := kinds.activation_of(step.operation):
        return _spelled(activation)
    return "residual" if isinstance(chain, NormChain) else "padding"


def _name(op: str) -> str:
    return _WORDS.get(op, op.replace("_", " "))


def _spelled(activation: Activation) -> str:
    kind, parameter = activation
    shown = kind == "leaky_relu" or (kind == "relu" and parameter not in (6, math.inf))
    return "relu6" if activation == ("relu", 6) else f"{kind}({parameter:g})" if shown else kind


def _joined(*notes: object) -> str:
    return "; ".join(str(note) for note in notes if note)
