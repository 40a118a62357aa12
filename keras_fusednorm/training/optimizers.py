"""Puts two methods on an optimizer, through which one kernel updates all of its variables.

Keras's own code still does all that comes before and after: clipping, accumulation, averaging,
constraints and the count of steps.
"""

import dataclasses
import functools
import numbers
from collections.abc import Iterator, Sequence
from typing import Any

import keras

from keras_fusednorm import _keras_internals as internals
from keras_fusednorm import engines
from keras_fusednorm.backend import Tensors, backend
from keras_fusednorm.ops import arguments
from keras_fusednorm.ops.update.op import Update
from keras_fusednorm.training import step

_KINDS = {"SGD": "sgd", "Adam": "adam", "AdamW": "adam", "RMSprop": "rmsprop"}
# The methods whose work the kernel does.
_METHODS = ("update_step", "_parallel_update_step", "assign", "assign_add", "assign_sub")


def cover(optimizer: keras.Optimizer, enabled: bool = True) -> None:
    for each in _with_inner(optimizer):
        hooks = {internals.UPDATE: _update, internals.DECAY: _put_off_decay}
        if not enabled and _is_covered(each):
            for name in hooks:
                del vars(each)[name]
        elif (
            enabled
            and _kind_of(each)
            and all(hasattr(each, n) and n not in vars(each) for n in hooks)
        ):
            vars(each).update({name: functools.partial(hook, each) for name, hook in hooks.items()})


def takes_rows(optimizer: keras.Optimizer | None) -> bool:
    """Whether its gradients reach the kernel as they are."""
    options = (
        "clipnorm",
        "global_clipnorm",
        "clipvalue",
        "gradient_accumulation_steps",
        "loss_scale_factor",
    )
    is_covered = optimizer is not None and _is_covered(optimizer) and "apply" not in vars(optimizer)
    return is_covered and not any(getattr(optimizer, name) for name in options)


def _with_inner(optimizer: keras.Optimizer | None) -> Iterator[keras.Optimizer]:
    while isinstance(optimizer, keras.Optimizer):
        yield optimizer
        optimizer = getattr(optimizer, "inner_optimizer", None)


def _is_covered(optimizer: keras.Optimizer) -> bool:
    return getattr(vars(optimizer).get(internals.UPDATE), "func", None) is _update


def _kind_of(optimizer: keras.Optimizer) -> str | None:
    """None for a subclass. On PyTorch, Keras makes subclasses of its own."""
    is_kerases = type(optimizer).__module__.startswith("keras.src.")
    return _KINDS.get(type(optimizer).__name__) if is_kerases else None


def _put_off_decay(optimizer: keras.Optimizer, variables: Sequence[keras.Variable]) -> None:
    """`_update` comes next, and applies it."""


@backend.untraced
def _update(optimizer: Any, gradients: Sequence[Any], variables: Sequence[Any], rate: Any) -> None:
    def by_stock(pairs: list[tuple[Any, Any]]) -> None:
        if pairs:
            dense = [backend.densified(gradient) for gradient, _ in pairs]
            getattr(type(optimizer), internals.DECAY)(optimizer, [v for _, v in pairs])
            getattr(type(optimizer), internals.UPDATE)(
                optimizer, dense, [v for _, v in pairs], rate
            )

    op, pairs = _op_of(optimizer), list(zip(gradients, variables))
    if op is None or len(set(map(id, variables))) < len(variables):
        return by_stock(pairs)
    state: dict[str, keras.Variable] = {}
    given: Tensors = {}
    taken, left = list[tuple[Any, Any]](), []
    for pair in pairs:
        if (tensors := _gradient_of(op, optimizer, *pair)) is None:
            left.append(pair)
            continue
        given |= {f"{name}{len(taken)}": tensor for name, tensor in tensors.items()}
        state |= {
            f"{name}{len(taken)}": each for name, each in _state_of(op, optimizer, pair[1]).items()
        }
        taken.append(pair)
    if not taken or not _has_kernel(op, list(state.values()), given["gradient0"]):
        return by_stock(pairs)

    given["learning_rate"] = arguments.as_tensor(rate, "float32")
    given["iterations"] = arguments.as_tensor(optimizer.iterations)
    if tuple(given["learning_rate"].shape) != ():
        return by_stock(pairs)
    decays = (
        internals.decays(optimizer, variable) and optimizer.weight_decay for _, variable in taken
    )
    op = dataclasses.replace(op, weight_decays=tuple(map(float, decays)))
    op.apply(state, given, lambda: by_stock(taken))
    by_stock(left)


def _op_of(optimizer: Any) -> Update | None:
    """None unless the kernel computes just what this optimizer does."""
    kind = _kind_of(optimizer)
    if kind == "adam":
        op = Update(kind, optimizer.beta_1, optimizer.beta_2, optimizer.epsilon)
    elif kind == "rmsprop":
        op = Update(kind, optimizer.momentum, optimizer.rho, optimizer.epsilon)
    else:
        op = Update("sgd", optimizer.momentum, nesterov=bool(optimizer.nesterov))
    settings = (op.momentum, op.decay, op.epsilon, optimizer.weight_decay or 0)
    methods = (getattr(optimizer, name) for name in _METHODS if hasattr(optimizer, name))
    is_known = (
        all(isinstance(each, numbers.Real) for each in settings)
        and all(internals.is_kerases(getattr(method, "__func__", method)) for method in methods)
        and all(
            hasattr(optimizer, internals.SLOTS[op.kind][name]) for name in _slots_of(op, optimizer)
        )
    )
    return op if is_known else None


def _slots_of(op: Update, optimizer: Any) -> list[str]:
    has_third = getattr(optimizer, "amsgrad", False) or getattr(optimizer, "centered", False)
    used = {
        "first": op.kind == "adam" or op.momentum,
        "second": op.kind != "sgd",
        "third": has_third,
    }
    return [name for name, is_used in used.items() if is_used]


def _state_of(op: Update, optimizer: Any, variable: keras.Variable) -> dict[str, keras.Variable]:
    index, lists = internals.index_in(optimizer, variable), internals.SLOTS[op.kind]
    slots = {name: getattr(optimizer, lists[name])[index] for name in _slots_of(op, optimizer)}
    return {"weight": variable, **slots}


def _gradient_of(op: Update, optimizer: Any, gradient: Any, variable: Any) -> Tensors | None:
    """As the kernel takes it. None leaves the variable to Keras."""
    if (
        not isinstance(variable, keras.Variable)
        or variable.dtype != "float32"
        or 0 in variable.shape
    ):
        return None
    if not keras.ops.is_tensor(gradient) and not hasattr(gradient, "indices"):
        return None
    current = step.current()
    if (rows := backend.as_rows(gradient, current.rows if current else {})) is not None:
        # TensorFlow's own update then touches only those rows, where the kernel would read all.
        moves_all = op.kind != "sgd" or op.momentum or optimizer.weight_decay
        is_fit = len(variable.shape) == 2 and (moves_all or not backend.has_row_gradients)
        return (
            {"rows": rows[0], "gradient": arguments.as_tensor(rows[1], "float32")}
            if is_fit
            else None
        )
    is_fit = backend.is_dense(gradient) and not getattr(gradient, "is_sparse", False)
    is_fit = is_fit and tuple(gradient.shape) == tuple(variable.shape)
    return {"gradient": arguments.as_tensor(gradient, "float32")} if is_fit else None


def _has_kernel(op: Update, state: list[Any], gradient: Any) -> bool:
    request = engines.request_for(op.name, gradient, derived=False)._replace(splits=False)
    is_native = engines.select("auto", request) is engines.NATIVE
    return is_native and all(each is not None for each in state) and backend.can_update(state)
