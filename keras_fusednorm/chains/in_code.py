"""Plans one call at a time, for the layers that Python code calls.

That code must be handed an ordinary tensor for each result. So the tensor carries a *note* with its
chain, and the next layer's rule goes on from that chain. The framework never computes a tensor
that nobody has read, and code that knows nothing of notes just uses the tensor.
"""

import functools
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import keras

from keras_fusednorm import _keras_internals as internals
from keras_fusednorm.backend import Tensor, backend, library
from keras_fusednorm.backend.notes import Shown
from keras_fusednorm.chains import binding, marks, rules
from keras_fusednorm.chains.rule import Call, Circumstances, Declined, Rule, Value, own_code
from keras_fusednorm.chains.rules.norms import NormStep
from keras_fusednorm.chains.steps import Chain, Step
from keras_fusednorm.chains.windowed import WindowStep
from keras_fusednorm.engines import override, rehearsal
from keras_fusednorm.plans.executor import execute
from keras_fusednorm.plans.plan import Outline, Plan, Slot
from keras_fusednorm.plans.planner import Planner

_DEEPEST = 3  # How many of the framework's own ops in a row a reader looks back through.
_CONSTANTS = (bool, int, float, str, type(None))  # The arguments that a plan is kept by, as such.


class _Note(NamedTuple):
    chain: Chain
    own_slot: Slot | None  # That of the tensor which has the note. None if the chain is better.
    tensors: dict[Slot, Tensor]  # Those of the chain's other slots.


class _Outcome(NamedTuple):
    """What is left to do once the plan of one call has run."""

    chain: Chain | None  # For the result's note.
    is_read_through: list[bool]  # For each tensor among the arguments.
    replacements: dict[int, Slot]  # For some of those, a tensor that their other readers can share.


class Scope:
    """One outermost call of an accelerated model, on one thread."""

    def __init__(self, layer: keras.Layer, choices: marks.Choices) -> None:
        self.choices = choices
        self._mark = getattr(layer, marks.MARK)
        self._classes = marks.classes_in(layer)
        wanted = True if rehearsal.current() else override.choice()
        self.notes = backend.notes(layer, self._apply_shown, wanted)

    def circumstances(self, training: Any, may_wait: bool) -> Circumstances:
        process = override.choice(), library.WHY_MISSING or library.instruction_set()
        training = bool(training) if isinstance(training, int) else training
        return Circumstances(training, self.choices, self._classes, may_wait, process)

    def tensor_of(self, x: Any) -> Any:
        """For code without a rule: an ordinary tensor, computed in the best way that is known."""
        if not backend.is_dense(x):
            return x
        note = self._note_of(x, _DEEPEST) if self.notes.looks_back else None
        if note is None or note.own_slot:
            return self.notes.plain(x)
        planner, tensors = Planner(trains=True), dict(note.tensors)
        slot = note.chain.finish(planner)
        execute(planner.actions, tensors)
        self.notes.attach(x, _Note(Chain(slot), None, {slot: tensors[slot]}), ())
        return tensors[slot]

    def call(self, rule: Rule, layer: keras.Layer, args: Any, kwargs: dict[str, Any]) -> Any:
        # A method without that argument trains if the call around it does. So does attention,
        # whose dropout is a layer that would ask Keras.
        names = binding.parameters(getattr(type(layer), rule.method))
        training = (dict(zip(names, args)) | kwargs).get("training")
        if training is None and (rule.method == internals.ATTEND or "training" not in names):
            training = internals.training_flag({})
        if not isinstance(training, int | None):
            return getattr(type(layer), rule.method)(layer, *args, **kwargs)
        return self._run(getattr(layer, marks.MARK), rule, layer, (args, kwargs), training)

    def _apply_shown(self, function: Shown, operands: Sequence[Tensor]) -> Tensor | None:
        """For an op that the framework shows as it is called. None leaves it to the framework."""
        return self._run(self._mark, rules.of(function), function, (tuple(operands), {}), None)

    def _note_of(self, x: Any, depth: int) -> _Note | None:
        if not backend.is_dense(x) or internals.mask_of(x) is not None:
            return None
        # TensorFlow shows its own ops only afterwards, in its graph.
        if (note := self.notes.read(x)) is None and depth and (made := self.notes.made_by(x)):
            function, operands = made
            arguments: Any = tuple(operands), {}
            self._run(self._mark, rules.of(function), function, arguments, None, x, depth - 1)
            return self.notes.read(x)
        return note

    def _run(
        self,
        mark: marks.Mark,
        rule: Any,
        operation: Any,
        arguments: Any,
        training: Any,
        result: Tensor | None = None,  # If the framework has made it already.
        depth: int = _DEEPEST,
    ) -> Any:
        given: list[Any] = []
        form = _form_of(arguments, given)
        tensors: dict[Slot, Tensor] = {}
        notes = [_joined(self._note_of(x, depth), x, tensors) for x in given]
        given = [x if note else self.notes.plain(x) for x, note in zip(given, notes)]
        sources = tuple(note.chain if note else Outline.of(x) for x, note in zip(given, notes))
        is_open = all(
            note or not backend.is_dense(x) or self.notes.is_open(x)
            for x, note in zip(given, notes)
        )
        circumstances = self.circumstances(training, self.notes.drops_unread)
        key = operation if isinstance(operation, Shown) else None, form, sources, is_open
        make = functools.partial(_plan, rule, operation, arguments, sources, circumstances, is_open)
        plan = mark.plans.get((key, circumstances), lambda: make(result is not None))
        outcome: _Outcome = plan.rest
        if plan.result is None and outcome.chain is None:
            return None

        for x, note, slot, is_read_through in zip(
            given, notes, plan.inputs, outcome.is_read_through
        ):
            if note is None:
                tensors[slot] = x
            elif note.own_slot and not is_read_through:
                tensors[note.own_slot] = self.notes.plain(x)
        execute(plan.actions, tensors)
        for index, slot in outcome.replacements.items():
            self.notes.attach(given[index], _Note(Chain(slot), None, {slot: tensors[slot]}), ())
        y = tensors[plan.result] if plan.result and result is None else result
        if any(outcome.is_read_through) and not self.notes.drops_unread:
            y = self._with_detour(operation, y, given, outcome.is_read_through)
        if (chain := outcome.chain) and (chain.moments or self.notes.is_unread(y)):
            needed = {slot: tensors[slot] for slot in chain.slots if slot is not plan.result}
            changeable = [] if chain.moments else list(needed.values())
            self.notes.attach(y, _Note(chain, plan.result, needed), changeable)
        return y

    def _with_detour(
        self, operation: Any, y: Tensor, given: list[Tensor], is_read_through: list[bool]
    ) -> Tensor:
        """Lets a gradient reach an input that was read through, in case somebody asks for it."""
        variables, count = getattr(operation, "trainable_variables", []), len(given)
        inputs = [
            x if is_read else self.notes.plain(x) for x, is_read in zip(given, is_read_through)
        ]

        def stepwise(*tensors: Tensor) -> Tensor:
            values = list(zip(variables, tensors[count:]))
            with keras.StatelessScope(values), internals.autocast_as(operation):
                return own_code(operation, *tensors[:count])

        return self.notes.with_detour(y, stepwise, [*inputs, *map(internals.raw_value, variables)])


def _form_of(item: Any, tensors: list[Any]) -> Hashable:
    """Some arguments without their tensors, which it adds to the list."""
    if isinstance(item, _CONSTANTS):
        return item
    if type(item) is dict:
        return tuple((name, _form_of(value, tensors)) for name, value in item.items())
    if type(item) in (list, tuple):
        return type(item), *(_form_of(each, tensors) for each in item)
    tensors.append(item)
    return Slot


def _joined(note: _Note | None, x: Tensor, tensors: dict[Slot, Tensor]) -> _Note | None:
    """Adds the note's tensors. Of two results of one plan, which share slots, one loses it."""
    own = {**note.tensors, **({note.own_slot: x} if note.own_slot else {})} if note else {}
    if any(tensors.get(slot, tensor) is not tensor for slot, tensor in own.items()):
        return None
    tensors.update(own)
    return note


def _plan(
    rule: Rule,
    operation: Any,
    arguments: Any,
    sources: Sequence[Chain | Outline],
    circumstances: Circumstances,
    is_open: bool,
    has_result: bool,
) -> Plan:
    planner = Planner(bool(circumstances.training))
    chains = [each if isinstance(each, Chain) else Chain(Slot(each)) for each in sources]
    values = [Value(planner, chain) for chain in chains]
    unused = iter(values)
    args, kwargs = binding.mapped(
        lambda x: x if isinstance(x, _CONSTANTS) else next(unused), arguments
    )
    inputs, options = binding.split(operation, rule.method, args, kwargs)
    options.pop("training", None)
    call = Call(planner, operation, inputs, options, circumstances)
    is_shown = isinstance(operation, Shown)
    result: Slot | None
    noted: Chain | None
    try:
        chain = rule.attempt(call)
        if has_result and chain.on_kernels:
            result, noted = None, chain
        elif has_result:
            result, noted = _handed_out(chain, chain.source.like(chain.shape))
        elif is_shown and not chain.on_kernels:
            raise Declined
        else:
            result, noted = _hand_out(call, chain, is_open)
    except Declined as declined:
        if is_shown:
            return Plan([], [], None, [], _Outcome(None, [], {}))
        method = functools.partial(getattr(type(operation), rule.method), operation)
        function, slots = binding.deferred(method, args, kwargs)
        steps, noted = (Step(visit=call.visit),), None
        result = planner.function(function, slots, steps=steps, why=str(declined))

    read = {slot for action in planner.actions for slot in action.inputs}
    own_slots = [each.handed_out.get(len(each.steps)) for each in chains]
    is_read_through = [bool(own) and own not in read and own is not result for own in own_slots]
    replacements = {
        index: value.chain.source
        for index, (value, before, own) in enumerate(zip(values, chains, own_slots))
        if circumstances.may_wait and value.chain is not before and value.chain.source is not own
    }
    kept = filter(None, [result, *replacements.values(), *(noted.slots if noted else ())])
    outcome = _Outcome(noted, is_read_through, replacements)
    layers = [] if is_shown else [operation]
    return Plan(planner.closed(kept), [each.source for each in chains], result, layers, outcome)


def _hand_out(call: Call, chain: Chain, is_open: bool) -> tuple[Slot, Chain | None]:
    """The result, and the chain for its note if a later layer could gain from one."""
    planner, circumstances = call.planner, call.circumstances
    first = chain.steps[0] if chain.steps and is_open else None
    if isinstance(first, WindowStep):
        # It would run twice for a second reader, so it cannot wait. Nor can the next layer be seen
        # from here, so it computes the mean and the variance in case that is a batch norm.
        may_help = call.training and circumstances.may_meet(keras.layers.BatchNormalization)
        if not (may_help and len(chain.steps) == 1 and chain.can_write("batch_norm")):
            return chain.finish(planner), None
        measured = first.measure(planner, chain.source)
        return measured.source, measured
    if isinstance(first, NormStep) and chain.on_kernels == len(chain.steps):
        if first.engine.name != "native":  # XLA finds such chains by itself.
            return chain.finish(planner), None
        norm, following = first.repeatable(planner, chain.source), chain.steps[1:]
        result, _ = norm.plan(planner, chain.source, following, is_lazy=True)
        return _handed_out(Chain(chain.source, (norm, *following)), result)
    result = chain.finish(planner)
    return _handed_out(chain, result) if first and circumstances.may_wait else (result, None)


def _handed_out(chain: Chain, result: Slot) -> tuple[Slot, Chain]:
    return result, Chain(chain.source, chain.steps, {**chain.handed_out, len(chain.steps): result})
