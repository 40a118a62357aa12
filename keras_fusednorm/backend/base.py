"""The primitives that the rest of the package is written over."""

import contextlib
import functools
import math
import sys
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from types import FrameType
from typing import Any, NamedTuple, Protocol, TypeAlias

import keras
import numpy as np

from keras_fusednorm import _keras_internals as internals
from keras_fusednorm.backend.notes import Notes, OnShown

Tensor: TypeAlias = Any
# Tensors go by name. The gradient of "x" is "dx".
Tensors: TypeAlias = dict[str, Tensor]
Names: TypeAlias = tuple[str, ...]
Function: TypeAlias = Callable[[Tensors], Tensors]
Positional: TypeAlias = Callable[..., Sequence[Tensor]]


class Spec(NamedTuple):
    """A kernel's output, before it exists. In a TensorFlow graph a size may be None."""

    shape: Sequence[Any]
    dtype: Any  # The framework's own.


class CustomGradient(NamedTuple):
    """A function with a hand-derived gradient.

    That gradient takes what the forward pass saved for constants, so differentiating *it* would
    give wrong second derivatives without a word. Those come from `plain` instead, as does all else
    that a framework cannot do with a custom gradient. It is slower, but right at every order.
    """

    # (inputs, whether a backward pass may follow) -> results
    forward: Callable[[Tensors, bool], Tensors]
    # (the inputs, the results and the outputs' gradients; the gradients wanted) -> at least those
    backward: Callable[[Tensors, Names], Tensors]
    plain: Function  # The forward pass in ops that the framework differentiates by itself.
    outputs: Names  # The results that have gradients.
    reports: Names  # Those that the caller gets beside them.
    saves: Names  # Those that `backward` may read.
    constants: Names  # The inputs that have no gradient.
    overwritten: Names  # Those that the caller may assign to before the backward pass.
    # Inputs that `backward` does not read, and what stands in for them if `plain` needs them.
    released: Names = ()
    stand_ins: Function | None = None
    optional: Names = ()  # The outputs whose gradient `backward` can do without.

    @property
    def returns(self) -> Names:
        return self.outputs + self.reports


class Pass(Protocol):
    """One forward or backward pass of an op."""

    def __hash__(self) -> int: ...

    def by_kernel(self, inputs: Tensors) -> Tensors: ...

    def by_formulas(self, inputs: Tensors) -> Tensors:
        """The same results, but for those that only the kernel's own backward pass reads."""

    @property
    def splits(self) -> bool:
        """Whether it can run on each part of a batch by itself."""

    def batch_axis(self, name: str) -> int | None:
        """None for a tensor that all samples share."""

    def is_summed(self, name: str) -> bool:
        """Whether a result is a sum over the batch."""


class Site(NamedTuple):
    """Where a call is running, or being traced."""

    on_gpu: bool = False
    in_xla: bool = False  # Under TensorFlow's `jit_compile=True`.
    plain: bool = False  # Only the framework's own ops will do: in an export, say.
    may_be_exported: bool = False  # A graph that says nothing yet of what it is for.
    sharded: bool = False  # A compiler will spread it over several devices.


class Backend:
    """A back end with nothing but Keras's own ops. The three real ones build on it."""

    name = keras.backend.backend()
    why_only_stock: str | None = f"This package has no kernels for Keras's {name} back end"
    has_xla = False
    jit_excludes_kernels = False  # Whether `jit_compile=True` leaves no room for the native ones.
    # The ops that `vendor` has a function for, by name.
    vendor_kernels: Names = ()
    vendor: Any = None
    # Keras's own recurrent layers differ in what a masked step gives before any unmasked one.
    masked_step_gives_state = False
    leaky_relu_is_open_at_zero = False  # Whether its slope is 1 there.
    shows_ops_afterwards = False  # Whether a tensor tells which op has made it.
    keeps_every_input = False  # Whether all of an op's inputs are kept for its backward pass.
    boolean: Any = "bool"  # The framework's dtype.
    generator = ""  # That of its random numbers, if a kernel has it too.
    writes_variables = False  # Whether a kernel can change a variable's own memory.
    has_row_gradients = False  # Whether a lookup's gradient comes as rows by itself.
    refuses_unknown_labels = True  # Whether its cross-entropy does. If not, they have no loss.
    assumes_whole_targets = False  # Whether that loss's gradient takes their sum to be 1.
    label_of_no_class = math.nan  # One that has no loss in any case.

    def site(self, x: Tensor | None = None) -> Site:
        return Site(plain=True)

    def pads_same_differently(self, op: str) -> bool:
        """Whether this Keras has a `padding="same"` of its own, for "transposed" or "average"."""
        return False

    def max_pool_of_nan(self, size: Sequence[int], strides: Sequence[int], dtype: str) -> float:
        """What max pooling gives for a window of NaN. If that is a number, it skips every NaN."""
        return math.nan

    @functools.cache  # noqa: B019
    def tried_max_pool_of_nan(
        self, size: tuple[int, ...], strides: tuple[int, ...], dtype: str
    ) -> float:
        """A tiny tensor may get a kernel of its own, so this one is of a usual size."""
        images = np.full((2, *(4 ** (4 - len(size)) * n for n in size), 32), np.nan, dtype)
        with self.eagerly():
            pooled = keras.ops.max_pool(images, size, strides, data_format="channels_last")
            return float(np.asarray(pooled).flat[0])

    def uses_half_instructions(self) -> bool:
        """Whether its products gain from a processor's instructions for half precision."""
        return False

    def unrolls_loops(self) -> bool:
        """Whether a trace is being made that fixes each loop's length, yet takes any input."""
        return False

    def why_no_gradients(self) -> str | None:
        """Why no hand-derived gradient can be attached in this process."""
        return f"Keras's {self.name} back end runs plain ops only"

    def why_no_kernels(self) -> str | None:
        return self.why_no_gradients()

    def differentiable(self, rule: CustomGradient, inputs: Tensors) -> Tensors:
        """At least what the rule returns. Only its outputs carry gradients."""
        return without_gradients(rule.plain(inputs), but=rule.outputs)

    def differentiable_later(self, rule: CustomGradient, inputs: Tensors) -> Tensor:
        """The rule's y, of x's shape. It is not computed unless it is read, if that can be had."""
        return self.differentiable(rule, inputs)["y"]

    def notes(self, model: keras.Layer, on_shown: OnShown, wanted: bool | None) -> Notes:
        """For a call of the model that begins now. `wanted` is what `kf.kernels` has said."""
        return Notes()

    def is_tracing_python(self) -> bool:
        """Whether a compiler is reading this code. It then tracks what the code depends on."""
        return False

    def watches_every_layer(self) -> bool:
        """Whether the framework has a hook that sees the calls of all layers."""
        return False

    def run_pass(self, work: Pass, inputs: Tensors, is_asked_for: bool) -> Tensors:
        """By the kernel, unless the trace that is made now turns out to run where none can."""
        return work.by_kernel(inputs)

    def call_kernel(
        self,
        name: str,
        inputs: Tensors,
        outputs: Mapping[str, Spec],
        settings: Mapping[str, float],
        lines: str = "",
    ) -> Tensors:
        """`lines` are those of a program, as csrc/core/program.h describes them."""
        raise NotImplementedError(self.why_no_kernels())

    def shortcut(self, fast: Positional, stepwise: Positional, inputs: Sequence[Tensor]) -> Any:
        """Both give the same tensors, but only `stepwise` has gradients."""
        return stepwise(*inputs)

    def hold(self, variable: keras.Variable, value: Tensor) -> None:
        """Lets the kernels keep what they make of this value of a weight: see `holds`."""

    def stored_values(self, variables: Sequence[keras.Variable]) -> list[Tensor] | None:
        """Their values, where those can be had faster than by asking each variable."""
        return None

    def model_methods(self) -> Mapping[str, Callable[[keras.Model], Callable[..., Any]]]:
        """By name, what makes a faster method for an accelerated model."""
        return {}

    def after(self, tensors: Sequence[Tensor]) -> contextlib.AbstractContextManager[Any]:
        """Ops that are made inside it wait for these gradients, if a step is sure to read them."""
        return contextlib.nullcontext()

    def threads(self) -> int:
        return 1

    def compiled(self, key: Hashable, function: Function, inputs: Tensors) -> Tensors | None:
        """`function(inputs)` under XLA, or None if that is unwise. `key` stands for `function`."""
        return None

    def stored(self, tensor: Tensor) -> Tensor:
        """The same tensor. On a CPU, XLA would else compute it again in each loop that reads it."""
        return tensor

    def xla_row(self) -> int:
        """XLA's loops are slow on rows much narrower than this."""
        return 1

    def add_bias(self, x: Tensor, bias: Tensor) -> Tensor:
        """Along the last axis."""
        return x + bias

    def with_sizes(self, x: Tensor, sizes: Mapping[int, int]) -> Tensor:
        """x, which is now known to have these sizes along these axes."""
        return x

    def broadcast_together(self, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        """Tensors of one rank. It costs nothing where they turn out to have one shape."""
        if a.shape == b.shape:
            return a, b
        shape = tuple(m if n == 1 else n for m, n in zip(a.shape, b.shape))
        return keras.ops.broadcast_to(a, shape), keras.ops.broadcast_to(b, shape)

    def broadcast_batches(self, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        """The same, along the first axis alone."""
        if a.shape[0] == b.shape[0]:
            return a, b
        batch = b.shape[0] if a.shape[0] == 1 else a.shape[0]
        a, b = (keras.ops.broadcast_to(x, (batch, *x.shape[1:])) for x in (a, b))
        return a, b

    def kept(self, shape: Sequence[Any], dtype: str, rate: float, seed: Any) -> Tensor:
        """Booleans for the values that `keras.random.dropout` would keep. The seed moves alike."""
        return keras.random.dropout(keras.ops.ones(shape, dtype), rate, seed=seed) != 0

    def generator_state(self, seed: Tensor) -> Tensor:
        """As csrc/kernels/dropout.inc takes it, from a seed that Keras has drawn."""
        return seed

    def random_settings(self) -> Hashable:
        """Those of the process that change which numbers a seed gives."""
        return None

    def dropout_multiplies(self, seed: Any) -> bool:
        """Whether it multiplies a dropped value by zero, rather than replacing it."""
        return False

    def can_update(self, variables: Sequence[keras.Variable]) -> bool:
        """Whether these are ordinary variables on one CPU, as the optimizer's kernel needs."""
        return True

    def update_variables(
        self,
        state: Mapping[str, keras.Variable],
        given: Tensors,
        settings: Mapping[str, float],
        by_stock: Callable[[], None],
    ) -> None:
        """Runs the optimizer's kernel on the variables' own memory."""
        raise NotImplementedError(self.why_no_kernels())

    def look_up(self, table: keras.Variable, ids: Tensor, notes: dict[int, Any]) -> Tensor:
        """The table's rows. `as_rows` then finds their gradients, with the help of `notes`."""
        raise NotImplementedError

    def as_rows(self, gradient: Any, notes: Mapping[int, Any]) -> tuple[Tensor, Tensor] | None:
        """The indices and the rows of a gradient that need not be made dense."""
        return None

    def densified(self, gradient: Any) -> Any:
        """As the stock optimizer takes it."""
        return gradient

    def forget_rows(self, notes: Mapping[int, Any]) -> None:
        """The step has ended, and whoever looks at a gradient now expects a dense one."""

    def changes_of(self, x: Tensor) -> int:
        """It grows when the tensor is changed in place."""
        return 0

    def is_contiguous(self, x: Tensor) -> bool:
        """PyTorch's dropout chooses its values in the order of memory."""
        return True

    def scan(
        self, step: Callable[[list[Tensor], list[Tensor]], list[Tensor]], states: Any, xs: Any
    ) -> tuple[Tensor, list[Tensor]]:
        """Steps along the first axis of `xs`. Returns each step's first state, and the last."""
        outputs = []
        for slices in zip(*xs):
            states = step(states, list(slices))
            outputs.append(states[0])
        return keras.ops.stack(outputs) if outputs else states[0][None][:0], states

    def pull_back(self, function: Callable[..., Any], inputs: Sequence[Tensor], dys: Any) -> Any:
        """The gradients of `function(*inputs)`, a list of tensors, given theirs."""
        raise NotImplementedError(f"Keras's {self.name} back end has no gradients.")

    def replicas(self) -> int:
        """How many replicas run this call in step, each on its own part of the batch."""
        return 1

    def replica(self) -> Tensor:
        return 0

    def sum_over_replicas(self, values: Tensor) -> Tensor:
        return values

    def optimizer_sums_replicas(self) -> bool:
        """Whether gradients reach an optimizer before they are summed."""
        return False

    def borrows_thread(self) -> bool:
        """Whether the framework started this thread to run a part of another thread's call."""
        return False

    def is_dense(self, value: Any) -> bool:
        """Whether it is a tensor, and neither a sparse nor a ragged one."""
        return bool(keras.ops.is_tensor(value))

    def as_tensor(self, value: Any) -> Tensor:
        """What is not yet a dense tensor, as one. It keeps its dtype, and a variable is read."""
        return keras.ops.convert_to_tensor(value)

    def dtype_name(self, dtype: Any) -> str:
        return str(keras.backend.standardize_dtype(dtype))

    def real(self, x: Tensor) -> Any:
        """The framework's dtype for the parameters and the statistics beside x."""
        return "float64" if x.dtype == "float64" else "float32"

    def widest_float(self) -> str:
        """float64, unless Keras's ops would narrow it."""
        return (
            "float32" if getattr(keras.config, "x64_mode", lambda: "off")() == "off" else "float64"
        )

    def statistics_dtype(self, working: str) -> str:
        """That of the statistics that the public functions return."""
        return working

    def untraced(self, function: Callable[..., Any]) -> Any:
        """No Python branch here depends on a tensor, so AutoGraph could only add time."""
        return function

    def eagerly(self) -> contextlib.AbstractContextManager[Any]:
        """Inside it, ops give real values, whatever is being traced."""
        return contextlib.nullcontext()

    def beside(self, variable: keras.Variable) -> contextlib.AbstractContextManager[Any]:
        """Inside it, new variables are distributed as this one is."""
        return contextlib.nullcontext()

    def show_twin(
        self, layer: Any, twin: keras.Layer, weights: Mapping[str, Any]
    ) -> dict[str, Any]:
        """Gives a packed layer its twin's tree of names in the framework's own checkpoints.

        Returns what stands for each weight there.
        """
        return {}

    def showing_slots(
        self, optimizer: keras.Optimizer, trained: Sequence[keras.Variable], find: Callable[[], Any]
    ) -> contextlib.AbstractContextManager[Any]:
        """The same for an optimizer that begins to build inside it. `find` gives its `Slots`."""
        return contextlib.nullcontext()

    def guard_restore(self) -> None:
        """Checks the restore that the framework is in the middle of."""

    def checkpoint_seed(self, buffer: keras.Variable, seed: keras.Variable) -> None:
        """Puts a packed layer's random state into such checkpoints, unseen by a stock layer."""


def without_gradients(results: Tensors, but: Names) -> Tensors:
    return {n: t if n in but else keras.ops.stop_gradient(t) for n, t in results.items()}


def once_for_a_call(key: Hashable, compute: Callable[[], bool]) -> bool:
    """The answer holds until the outermost call of a layer ends."""
    context = internals.call_context()
    if context is None:
        return compute()
    answers = vars(context).setdefault("keras_fusednorm", {})
    if key not in answers:
        answers[key] = compute()
    return bool(answers[key])


def callers() -> Iterator[FrameType]:
    """The stack, which alone shows some of what a framework is doing around a call."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back
