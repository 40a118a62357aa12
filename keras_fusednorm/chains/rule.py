"""What a rule is given, and what it gives back."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import keras

from keras_fusednorm import _keras_internals as internals
from keras_fusednorm import engines
from keras_fusednorm.backend import Tensor, library
from keras_fusednorm.chains import report
from keras_fusednorm.chains.known import Known
from keras_fusednorm.chains.marks import Choices
from keras_fusednorm.chains.pending import Pending, Shape, Value
from keras_fusednorm.engines.base import stand_in
from keras_fusednorm.layers.common import HasEngine
from keras_fusednorm.ops import activations


class Declined(NamedTuple):
    """The layer's own code has to run."""

    why: str = ""


Result = Pending | Declined | Tensor


@dataclasses.dataclass
class Call:
    """One call of a layer, or of an op."""

    operation: Any
    inputs: list[Value]
    options: dict[str, Any]  # The other arguments that were given. Tensors are `Value`s.
    training: Any
    choices: Choices
    stock: Callable[[Sequence[Tensor]], Any]  # The operation's own code, on these inputs.
    # Whether a step that has no kernel of its own could end up in one of such a layer's.
    may_wait_for: Callable[[tuple[type, ...]], bool]

    @property
    def x(self) -> Value:
        return self.inputs[0]

    def by_stock(self) -> Any:
        return self.stock([value.tensor() for value in self.inputs])

    def is_in_own_dtype(self) -> bool:
        """Whether Keras would hand the inputs to the layer as they are."""
        dtypes = {value.dtype for value in self.inputs}
        return dtypes == {getattr(self.operation, "compute_dtype", self.x.dtype)}

    def own_activation(self) -> tuple[activations.Activation, activations.Function]:
        """The part of the layer's `activation` that a kernel applies, and the part after it."""
        function = activations.get(self.operation.activation)
        if isinstance(function, keras.Layer) and function.compute_dtype != self.x.dtype:
            return activations.LINEAR, function
        return activations.split(function)

    def activated(self, y: Tensor) -> Tensor:
        return activations.get(self.operation.activation)(y)

    def engine(
        self, op: str, *, trains: bool | None = None, derived: bool = True, splits: bool = True
    ) -> engines.Engine | None:
        """None where the layer's own code is all that there is, or just as good."""
        name = engine_name(self.operation, self.choices.engine)
        if not engines.covers(name, op):
            return None
        trains = self.training is True if trains is None else trains
        x, rehearsal = self.x.unfinished.source, report.current()
        if rehearsal:
            request = rehearsal.site._replace(kernel=op, dtype=x.dtype, derived=derived)
        else:
            request = engines.request_for(op, x, training=trains, derived=derived)
        engine = engines.select(name, request._replace(splits=splits))
        if engine is engines.PLAIN:
            return None
        return stand_in(engine) if rehearsal else engine

    def why_framework_wins(self, engine: engines.Engine) -> str | None:
        """For the kernels that compete with the framework's best: why it keeps this call."""
        if engine.name != "native":
            return "only the native engine has it"
        if self.choices.engine == "native":
            return None
        if self.x.dtype not in ("float32", "float64"):
            return "the framework is faster in half precision"
        if library.instruction_set() == "baseline":
            return "the framework is faster on a processor without AVX2"
        return None

    def why_plain_product_stays(self) -> str | None:
        """On ARM a framework may reach a matrix unit, so a kernel must save a pass over memory."""
        if self.choices.engine == "native" or library.instruction_set() != "neon":
            return None
        waiting = self.x.pending
        has_work_before = (
            waiting.norm or waiting.padding or waiting.activation != activations.LINEAR
        )
        has_work_after = self.own_activation()[0] != activations.LINEAR
        if (
            has_work_before
            or has_work_after
            or self.may_wait_for((keras.layers.BatchNormalization,))
        ):
            return None
        return "on ARM the framework keeps a plain product"


class Rule:
    """What one family of layers adds to a pending value, or how its kernel takes one in."""

    known: ClassVar[Known] = Known(())
    functions: ClassVar[tuple[str, ...]] = ()  # The classes that `keras.ops` leaves in a graph.
    method: ClassVar[str] = "call"  # The layer's method that the rule stands in for.
    is_derived: ClassVar[bool] = True  # Whether its op's formulas have a backward pass.

    def covers(self, layer: keras.Layer) -> bool:
        return isinstance(layer, self.known.classes)

    def op_of(self, layer: keras.Layer) -> str | None:
        """The name of the op, for a layer that has a kernel whatever is around it."""
        return None

    def why_stock(self, layer: keras.Layer) -> str | None:
        """Why this very layer has to run its own code. It may change its mind."""
        if not layer.built and self.op_of(layer):
            return "it is not built yet"
        if layer.quantization_mode:
            return "it is quantized"
        return self.known.why_not(layer)

    def is_too_small(self, layer: keras.Layer, shape: Shape) -> bool:
        """Whether `apply` is sure to decline this size under "auto". It saves a call's overhead."""
        return False

    def apply(self, call: Call) -> Result:
        raise NotImplementedError

    def attempt(self, call: Call) -> Result:
        """As `apply`, after the checks that every rule needs."""
        operation = call.operation
        is_layer = isinstance(operation, keras.Layer)
        if not call.inputs or not all(value.is_dense_float for value in call.inputs):
            return Declined("its input is not a dense tensor of floats")
        if is_layer and (why := self.why_stock(operation)):
            return Declined(why)
        with internals.autocast_as(operation):
            result = self.apply(call)
        if isinstance(result, Pending):
            return result._replace(by_stock=call.by_stock)
        if isinstance(result, Declined) and result.why:
            for value in call.inputs:
                report.note(value.unfinished.parts, f"{operation.name} is left: {result.why}")
        return result


def engine_name(layer: Any, of_model: str) -> str:
    """A layer of ours may name its own."""
    return layer.engine if isinstance(layer, HasEngine) and layer.engine != "auto" else of_model
