"""What a rule is given. It decides from shapes, dtypes and settings, and touches no tensor."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import keras

from keras_fusednorm import _keras_internals as internals
from keras_fusednorm import engines
from keras_fusednorm.backend import Tensor
from keras_fusednorm.chains.known import Known
from keras_fusednorm.chains.marks import Choices
from keras_fusednorm.chains.steps import Chain, Step, Visit
from keras_fusednorm.engines.base import Op, Use
from keras_fusednorm.layers.common import HasEngine
from keras_fusednorm.ops import arguments
from keras_fusednorm.plans.executor import ReadWeights, Weight
from keras_fusednorm.plans.plan import NO_BATCH, Action, Outline, Shape, Slot
from keras_fusednorm.plans.planner import Planner
from keras_fusednorm.training import step


class Declined(Exception):
    """The layer's own code has to run. The message, if there is one, tells `explain` why."""


def require(condition: object, why: str = "") -> None:
    if not condition:
        raise Declined(why)


class Circumstances(NamedTuple):
    """What a plan depends on, beside its layers and the outlines of its inputs."""

    training: bool | None
    choices: Choices
    classes: frozenset[type]  # Those of all the model's layers.
    may_wait: bool  # Whether a step that no kernel takes in the end costs nothing by waiting.
    process: tuple[Any, ...]  # The settings of the process that the engines go by.

    def may_meet(self, kinds: type | tuple[type, ...]) -> bool:
        return any(issubclass(each, kinds) for each in self.classes)


class Value:
    """An input of a layer. A rule either goes on with its chain, or asks for its tensor."""

    def __init__(self, planner: Planner, chain: Chain, is_shared: bool = False) -> None:
        self._planner, self.chain = planner, chain
        self.is_shared = is_shared  # Whether other layers read it too.
        self.is_fixed = False  # Whether somebody may take a gradient at this very tensor.

    @property
    def shape(self) -> Shape:
        return self.chain.shape

    @property
    def dtype(self) -> str:
        return str(self.chain.source.outline.dtype)

    @property
    def has_mask(self) -> bool:
        return len(self.chain.steps) == 0 and self.chain.source.outline.has_mask

    def slot(self) -> Slot:
        if self.chain.steps:
            self.chain = Chain(self.chain.finish(self._planner))
        return self.chain.source

    def take(self) -> Chain:
        """The chain that this reader may go on with. Shared work is done only once."""
        return Chain(self.slot()) if self.is_shared else self.chain

    def can_write(self, kind: str) -> bool:
        return not self.is_shared and self.chain.can_write(kind)

    def then(self, step: Step) -> Chain:
        """The step joins the kernel before it if it can, and else begins a chain."""
        return (self.chain if self.can_write(step.kind) else Chain(self.slot())).then(step)

    def replace(self, slot: Slot) -> None:
        """From now on this tensor, which a kernel has written on the side, stands for it."""
        if not self.is_fixed:
            self.chain = Chain(slot)


class Call:
    """One call of a layer or of an op, to be put into a plan."""

    def __init__(
        self,
        planner: Planner,
        operation: Any,
        inputs: list[Value],
        options: dict[str, Any],  # The other arguments that were given. Tensors are `Value`s.
        circumstances: Circumstances,
    ) -> None:
        self.planner, self.operation = planner, operation
        self.inputs, self.options, self.circumstances = inputs, options, circumstances
        self.training = circumstances.training
        values = [*inputs, *(each for each in options.values() if isinstance(each, Value))]
        self.visit = Visit(operation, tuple(value.shape for value in values))

    @property
    def x(self) -> Value:
        return self.inputs[0]

    @property
    def engine_name(self) -> str:
        """A layer of ours may name its own."""
        own = self.operation.engine if isinstance(self.operation, HasEngine) else "auto"
        return self.circumstances.choices.engine if own == "auto" else own

    @property
    def is_in_own_dtype(self) -> bool:
        """Whether Keras would hand the inputs to the layer as they are."""
        dtypes = {value.dtype for value in self.inputs}
        return dtypes == {getattr(self.operation, "compute_dtype", self.x.dtype)}

    @property
    def alone(self) -> Callable[..., Tensor]:
        return functools.partial(own_code, self.operation)

    def require_plain_inputs(self) -> None:
        require(self.is_in_own_dtype, "it computes in another dtype")
        has_mask = self.options.get("mask") is not None or any(x.has_mask for x in self.inputs)
        require(not has_mask, "it is given a mask")

    def engine(self, op: Op, use: Use | None = None, trains: bool | None = None) -> engines.Engine:
        """Declines where the layer's own code is all that there is, or is faster."""
        name, source = self.engine_name, self.x.chain.source.outline
        require(engines.covers(name, op.name), f"the {name!r} engine does not have it")
        trains = bool(self.training) if trains is None else trains
        request = engines.request_at(source.site, op.name, source.dtype, trains, op.derived)
        engine = engines.select(name, request._replace(splits=op.splits))
        if engine is engines.PLAIN:
            raise Declined(engines.why_not_native(request))
        require(engine.name == "native" or not op.competes, "only the native engine has it")
        if name != "native" and (why := op.why_slower(use or Use(source.dtype, self.x.shape))):
            raise Declined(why)
        return engine

    def weights(self, layer: Any = None, **attributes: str) -> dict[str, Slot]:
        """By the op's name for each, the layer's attribute. Those that it lacks are left out."""
        layer, dtype = layer or self.operation, arguments.at_least_float32(self.x.dtype)
        weights, slots = [], {}
        for name, attribute in attributes.items():
            variable = internals.stored_variable(layer, attribute)
            if variable is None and getattr(layer, attribute) is None:
                continue
            shape = () if variable is None else tuple(variable.shape)
            is_computed = attribute == "kernel" and getattr(layer, "lora_enabled", False)
            if variable is not None and (is_computed or {variable.dtype, self.x.dtype} != {dtype}):
                variable = None
            weights.append(Weight(layer, attribute, dtype, variable))
            slots[name] = Slot(Outline(shape, dtype), NO_BATCH)
        work = ReadWeights(weights, bool(self.training))
        self.planner.actions.append(Action(work, (), tuple(slots.values())))
        return slots

    def by_function(
        self, function: Callable[..., Any], inputs: Sequence[Slot], engine: Any, word: str
    ) -> Chain:
        """For a layer whose op needs some of the framework's ops around it."""
        steps = (Step(visit=self.visit, word=word),)
        layer = self.operation
        return Chain(
            self.planner.function(function, inputs, None, layer, steps=steps, engine=engine)
        )


def own_code(operation: Any, *tensors: Tensor) -> Tensor:
    if not isinstance(operation, keras.Layer):
        return operation(*tensors)
    return type(operation).call(operation, list(tensors) if len(tensors) > 1 else tensors[0])


class Rule:
    """How one family of layers becomes steps."""

    known: ClassVar[Known] = Known(())
    functions: ClassVar[tuple[str, ...]] = ()  # The classes that `keras.ops` leaves in a graph.
    method: ClassVar[str] = "call"  # The layer's method that the rule stands in for.
    has_kernel: ClassVar[bool] = True  # Whether such a layer has one whatever is around it.
    dtypes: ClassVar[tuple[str, ...]] = arguments.FLOATS  # Those that its inputs may have.

    def covers(self, layer: keras.Layer) -> bool:
        return isinstance(layer, self.known.classes)

    def why_stock(self, layer: keras.Layer) -> str | None:
        """Why this very layer has to run its own code, whatever its input is."""
        if self.has_kernel and not layer.built:
            return "it is not built yet"
        if layer.quantization_mode:
            return "it is quantized"
        return self.known.why_not(layer)

    def apply(self, call: Call) -> Chain:
        """The layer's result. It raises `Declined` before it plans any work of its own."""
        raise NotImplementedError

    def attempt(self, call: Call) -> Chain:
        """As `apply`, after the checks that every rule needs."""
        if isinstance(call.operation, keras.Layer) and (why := self.why_stock(call.operation)):
            raise Declined(why)
        are_known = call.inputs and all(value.dtype in self.dtypes for value in call.inputs)
        require(are_known, "its input is not a dense tensor of floats")
        try:
            return self.apply(call)
        except Declined as declined:
            activation = getattr(call.operation, "activation", None)
            is_head = activation is keras.activations.softmax and self.method == "call"
            if not (is_head and call.training and len(call.inputs) == 1 and call.is_in_own_dtype):
                raise
            # The layer's own code runs, but the loss's kernel can still start from its logits.
            function = functools.partial(step.call_noting_logits, call.operation)
            account = {"steps": (Step(visit=call.visit),), "why": str(declined)}
            x = call.x.slot()
            return Chain(call.planner.function(function, [x], None, call.operation, **account))
