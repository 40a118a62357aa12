"""Applies the rules to layers that Python code calls.

That code is handed each result, so a result is always a true tensor, with a note of how it was
made. The next rule reads through the note, and the framework never computes a tensor that nobody
has read. Code that knows nothing of notes just uses the tensor.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import keras

from keras_fusednorm import _keras_internals as internals
from keras_fusednorm.backend import Tensor, backend
from keras_fusednorm.backend.notes import Shown
from keras_fusednorm.chains import binding, report, rules
from keras_fusednorm.chains.marks import Choices
from keras_fusednorm.chains.pending import Pending, Value
from keras_fusednorm.chains.rule import Call, Declined, Rule
from keras_fusednorm.chains.walking import walk
from keras_fusednorm.engines import override

_BATCH_NORMS = (keras.layers.BatchNormalization,)
_DEEPEST = 3  # How many of the framework's own ops in a row a reader looks back through.


class _Note(NamedTuple):
    pending: Pending
    is_better: bool = False  # Whether computing it beats the tensor that was handed out.


class Scope:
    """One outermost call of an accelerated model, on one thread."""

    def __init__(self, layer: keras.Layer, choices: Choices) -> None:
        self.choices = choices
        self._model = layer
        self._found: dict[tuple[type, ...], bool] = {}
        wanted = True if report.current() else override.choice()
        self._notes = backend.notes(layer, self._apply_shown, wanted)

    @property
    def sees_ops(self) -> bool:
        """Whether a layer without a rule could be handed a better tensor than its own input."""
        return self._notes.looks_back

    def close(self) -> None:
        self._notes.close()

    def has(self, kinds: tuple[type, ...]) -> bool:
        """Whether the model has such a layer."""
        if kinds not in self._found:
            self._found[kinds] = any(isinstance(layer, kinds) for _, layer in walk(self._model))
        return self._found[kinds]

    def may_wait_for(self, kinds: tuple[type, ...]) -> bool:
        return self._notes.drops_unread and self.has(kinds)

    def value_of(self, tensor: Any, depth: int = _DEEPEST) -> Any:
        """Anything but a dense tensor stays as it is."""
        if not backend.is_dense(tensor):
            return tensor
        note = self._notes.read(tensor) if internals.mask_of(tensor) is None else None
        if note is None and depth and internals.mask_of(tensor) is None:
            note = self._looking_back(tensor, depth)
        if isinstance(note, _Note):
            return _Noted(tensor, note, self._notes)
        value = Value.of(self._notes.plain(tensor))
        value.measured = note
        return value

    def finished(self, structure: Any) -> Any:
        return binding.finished(binding.mapped(self.value_of, structure))

    def passes_by(self, rule: Rule, layer: keras.Layer, x: Any) -> bool:
        """Whether the rule need not be asked. A rehearsal always asks, to learn the reason."""
        if self.choices.engine == "native" or report.current():
            return False
        if isinstance(x, keras.KerasTensor):
            return rule.is_too_small(layer, x.shape)
        value = Value.of(x)
        return value.is_dense_float and rule.is_too_small(layer, value.shape)

    def call(
        self, rule: Rule, layer: keras.Layer, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        method = functools.partial(getattr(type(layer), rule.method), layer)
        args, kwargs = binding.mapped(self.value_of, (args, kwargs))
        inputs, options = binding.split(layer, rule.method, args, kwargs)
        # A layer whose method has no such argument still trains if the call around it does.
        takes_flag = "training" in binding.parameters(getattr(type(layer), rule.method))
        training = options.pop("training", None if takes_flag else internals.training_flag({}))

        def stock(tensors: Sequence[Tensor]) -> Any:
            return method(list(tensors) if len(tensors) > 1 else tensors[0])

        call = Call(layer, inputs, options, training, self.choices, stock, self.may_wait_for)
        result = rule.attempt(call)
        if isinstance(result, Declined):
            report.declined(layer, result.why)
            return method(*binding.finished(args), **binding.finished(kwargs))
        return self._hand_out(call, result)

    def _apply_shown(self, function: Shown, operands: Sequence[Tensor]) -> Tensor | None:
        """For an op that the framework shows as it is called. None leaves it to the framework."""
        call = self._call_of(function, [self.value_of(operand) for operand in operands])
        result = self._attempt(call)
        return self._hand_out(call, result) if result and result.has_kernel else None

    def _looking_back(self, tensor: Tensor, depth: int) -> _Note | None:
        """For an op that the framework shows only afterwards, in its graph."""
        if not (made_by := self._notes.made_by(tensor)):
            return None
        function, operands = made_by
        call = self._call_of(function, [self.value_of(each, depth - 1) for each in operands])
        if not (result := self._attempt(call)):
            return None
        note = _Note(result._replace(by_stock=lambda: tensor), result.has_kernel)
        self._notes.attach(tensor, note, ())
        return note

    def _call_of(self, function: Shown, operands: list[Any]) -> Call:
        inputs, _ = binding.split(function, "", operands, {})

        def stock(tensors: Sequence[Tensor]) -> Tensor:
            return function.apply(*tensors)

        return Call(function, inputs, {}, None, self.choices, stock, self.may_wait_for)

    @staticmethod
    def _attempt(call: Call) -> Pending | None:
        rule = rules.of(call.operation)
        result = rule.attempt(call) if rule else None
        return result if isinstance(result, Pending) else None

    def _hand_out(self, call: Call, result: Any) -> Any:
        if not isinstance(result, Pending):
            return self._with_detour(call, result)
        if not self._notes.is_open(result.source):
            return result.compute()
        if result.producer:
            return self._run_at_once(call, result)
        if not result.has_kernel:
            y = result.compute()
            if self._notes.drops_unread:
                self._notes.attach(y, _Note(result._replace(by_stock=lambda: y)), ())
            return y
        assert result.norm is not None
        if result.norm.engine.name != "native":  # XLA finds such chains by itself.
            return result.compute()
        # What is kept must not keep the layer's input alive, which `by_stock` would.
        result = result._replace(norm=result.norm.settled(result.source), by_stock=None)
        y = self._with_detour(call, result.compute(later=True))
        if self._notes.is_unread(y):
            self._notes.attach(y, _Note(result), result.tensors)
        return y

    def _run_at_once(self, call: Call, result: Pending) -> Tensor:
        """A kernel that waited here would run twice for a second reader. So it only guesses."""
        assert result.producer is not None
        if not (call.training and result.is_open and self.has(_BATCH_NORMS)):
            return self._with_detour(call, result.compute())
        measured = result.producer.measure()
        y = self._with_detour(call, measured.tensor)
        self._notes.attach(y, measured._replace(tensor=None), ())
        return y

    def _with_detour(self, call: Call, y: Tensor) -> Tensor:
        """Lets a gradient reach an input that was read through, in case somebody asks for it."""
        is_read_through = any(isinstance(x, _Noted) and x.is_taken for x in call.inputs)
        if self._notes.drops_unread or not is_read_through:
            return y
        variables, count = getattr(call.operation, "trainable_variables", []), len(call.inputs)
        operation, stock = call.operation, call.stock

        def stepwise(*tensors: Tensor) -> Tensor:
            with (
                keras.StatelessScope(list(zip(variables, tensors[count:]))),
                internals.autocast_as(operation),
            ):
                return stock(tensors[:count])

        inputs = [
            x.handed_out if isinstance(x, _Noted) and x.is_taken else x.tensor()
            for x in call.inputs
        ]
        return self._notes.with_detour(y, stepwise, [*inputs, *map(internals.raw_value, variables)])


class _Noted(Value):
    """A tensor that Python code holds, and may hand to others too."""

    may_be_shared = True

    def __init__(self, tensor: Tensor, note: _Note, notes: Any) -> None:
        super().__init__(note.pending)
        self.handed_out, self._is_better, self._notes = tensor, note.is_better, notes

    def tensor(self) -> Tensor:
        if not self._is_better:
            self.unfinished = Pending(self._notes.plain(self.handed_out))
            return self.unfinished.source
        return super().tensor()

    def resolve(self, tensor: Tensor) -> None:
        super().resolve(tensor)
        self._is_better = True
        self._notes.attach(self.handed_out, _Note(self.unfinished, is_better=True), ())
