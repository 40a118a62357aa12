"""Reads a rehearsal's actions: for each layer, what computes it, and what keeps its chain short."""

import collections
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import keras

from keras_fusednorm import _keras_internals as internals
from keras_fusednorm.chains.steps import KernelStep, Step
from keras_fusednorm.chains.windowed import WindowStep
from keras_fusednorm.engines.base import Op
from keras_fusednorm.engines.rehearsal import Rehearsal
from keras_fusednorm.explaining import arithmetic
from keras_fusednorm.ops import activations
from keras_fusednorm.plans.plan import Action, Slot


@dataclasses.dataclass
class Finding:
    is_called: bool = False
    words: str = ""
    engine: str = ""  # It is empty if the layer's own code computes it.
    note: str = ""
    multiply_adds: int = 0


class Findings:
    def __init__(self, rehearsal: Rehearsal) -> None:
        self._by_id: dict[int, Finding] = collections.defaultdict(Finding)
        self._readers: dict[Slot, list[Action]] = collections.defaultdict(list)
        for action, _ in rehearsal.actions:
            for slot in set(action.inputs):
                self._readers[slot].append(action)
        # In Python code a chain grows link by link, so one step may be in several actions.
        visits = {id(s.visit): s.visit for action, _ in rehearsal.actions for s in action.steps}
        for visit in visits.values():
            self.of(visit.operation).is_called = True
            self.of(visit.operation).multiply_adds += arithmetic.of(visit)
        operations = {id(visit.operation): visit.operation for visit in visits.values()}
        self.functions = [each for each in operations.values() if isinstance(each, keras.Operation)]
        self.functions = [each for each in self.functions if not isinstance(each, keras.Layer)]
        self._total = sum(finding.multiply_adds for finding in self._by_id.values())
        for action, runs in rehearsal.actions:
            self._take_in(action, runs)

    def of(self, operation: Any) -> Finding:
        return self._by_id[id(operation)]

    def share_of(self, operation: Any) -> float:
        return self.of(operation).multiply_adds / max(self._total, 1)

    def _take_in(self, action: Action, runs: Sequence[tuple[Op, Any]]) -> None:
        if action.engine:
            for step, words in self._chains_in(action):
                notes = action.engine.why, self._why_no_more(action)
                self._note(step.visit.operation, words, action.engine.name, notes)
        elif action.steps and runs:  # It is a fused layer, whose own code has run an op.
            layer, (op, engine) = action.steps[0].visit.operation, runs[0]
            if hasattr(layer, "op_name"):
                self._note(layer, _words_of(op), engine.name, (engine.why, _why_late(layer)))
        elif action.steps and not (finding := self.of(action.steps[0].visit.operation)).engine:
            finding.note = finding.note or action.why

    def _note(self, layer: Any, words: list[str], engine: str, notes: Sequence[str]) -> None:
        finding, text = self.of(layer), " + ".join(filter(None, words))
        if internals.is_rematerialized(layer):
            notes = ["it is rematerialized, so it runs by itself"]
        if text.count("+") >= finding.words.count("+"):  # The longest chain counts.
            finding.words, finding.engine, finding.note = (
                text,
                engine,
                "; ".join(filter(None, notes)),
            )

    def _chains_in(self, action: Action) -> Iterator[tuple[Step, list[str]]]:
        """A convolution's row has all the steps, and that of a norm beside it has its own side."""
        steps = action.steps
        window = next((step for step in steps if isinstance(step, WindowStep)), None)
        if window is None:
            own = next((step for step in steps if isinstance(step, KernelStep)), steps[0])
            yield own, [step.word for step in steps]
            return
        is_measured = any(self._readers[slot] for slot in action.outputs[1:])
        measuring = ["batch norm's statistics"] if is_measured else []
        yield window, [step.word for step in steps] + measuring
        for side in (steps[: steps.index(window)], steps[steps.index(window) + 1 :]):
            if side and isinstance(side[0], KernelStep):
                yield side[0], [step.word for step in side if step.kind != "padding"]

    def _why_no_more(self, action: Action) -> str:
        readers = list(self._readers_of(action.outputs[0]))
        if len(readers) > 1 and action.steps[-1].kind in ("batch_norm", "group_norm"):
            return "its value has a second consumer"
        for reader in readers:
            if reader.why:
                return f"not fused with {reader.steps[0].visit.operation.name}, since {reader.why}"
        return ""

    def _readers_of(self, slot: Slot) -> Iterator[Action]:
        """It looks through reshapes, which do no layer's work."""
        for reader in self._readers[slot]:
            is_reshape = not reader.steps and reader.outputs and reader.outputs[0].outline
            yield from self._readers_of(reader.outputs[0]) if is_reshape else [reader]


def _words_of(op: Op) -> list[str]:
    before = ["residual"] if getattr(op, "has_pre_add", False) else []
    after = ["residual"] if getattr(op, "has_residual", False) else []
    activation = getattr(op, "activation", activations.LINEAR)
    return [*before, op.word, *after, "" if activation == activations.LINEAR else activation.word]


def _why_late(layer: keras.Layer) -> str:
    if not hasattr(layer, "took_residual"):
        return ""
    is_late = activations.split(layer.activation)[1] is not keras.activations.linear
    return "its activation runs after the kernel" if is_late else ""
