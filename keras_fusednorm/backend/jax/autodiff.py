"""The one custom derivative, under every op and every engine.

`jax.custom_vjp` would forbid forward mode, which the stock layers allow. So a rule is a
`jax.custom_jvp` whose tangent is one primitive. Reverse mode transposes that primitive, and gets
the hand-derived backward pass. Everything else evaluates it from the plain formulas.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.extend
import numpy as np
from jax.interpreters import ad, batching, mlir

from keras_fusednorm.backend.base import CustomGradient, Names, Positional, Tensor, Tensors


def differentiable(rule: CustomGradient, inputs: Tensors) -> Tensors:
    return _forward(rule, False, inputs)


def shortcut(fast: Positional, stepwise: Positional, inputs: Sequence[Tensor]) -> Any:
    if not any(isinstance(x, jax.core.Tracer) for x in inputs):
        return fast(*inputs)
    function = jax.custom_jvp(lambda *given: list(fast(*given)))

    @functools.partial(function.defjvp, symbolic_zeros=True)
    def _(primals: Any, tangents: Any) -> Any:
        is_still = [isinstance(each, jax.custom_derivatives.SymbolicZero) for each in tangents]
        moving = [index for index, still in enumerate(is_still) if not still]

        def of_moving(*values: Tensor) -> list[Tensor]:
            return list(stepwise(*(dict(enumerate(primals)) | dict(zip(moving, values))).values()))

        return jax.jvp(of_moving, [primals[i] for i in moving], [tangents[i] for i in moving])

    return function(*inputs)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _forward(rule: CustomGradient, keep: bool, inputs: Tensors) -> Tensors:
    results = rule.forward(inputs, keep)
    return results if keep else {name: results[name] for name in rule.returns}


@functools.partial(_forward.defjvp, symbolic_zeros=True)
def _forward_jvp(
    rule: CustomGradient, keep: bool, primals: Any, tangents: Any
) -> tuple[Tensors, Tensors]:
    (inputs,), (moves,) = primals, tangents
    results = _forward(rule, True, inputs)
    moves = {
        name: tangent
        for name, tangent in moves.items()
        if name not in rule.constants
        and not isinstance(tangent, jax.custom_derivatives.SymbolicZero)
    }
    changes = {name: _no_change(result) for name, result in results.items()}
    if moves:
        known = inputs | {name: results[name] for name in rule.saves}
        shapes = tuple(jax.typeof(results[name]) for name in rule.outputs)
        linear = _Linear(rule, tuple(inputs), tuple(known), tuple(moves), shapes)
        changes |= zip(rule.outputs, _tangent.bind(*known.values(), *moves.values(), linear=linear))
    names = results if keep else rule.returns
    return {name: results[name] for name in names}, {name: changes[name] for name in names}


def _no_change(tensor: Tensor) -> Any:
    return jax.custom_derivatives.SymbolicZero(jax.typeof(tensor).to_tangent_aval())


class _Linear(NamedTuple):
    """The map from the tangents of the inputs that move to those of the outputs.

    Its operands are the `known` tensors, which start with the inputs, then the tangents.
    """

    rule: CustomGradient
    inputs: Names
    known: Names
    moving: Names
    shapes: tuple[Any, ...]

    def __str__(self) -> str:
        return f"tangents of {', '.join(self.moving)}"

    def plain(self, known: Tensors) -> tuple[Callable[..., list[Tensor]], list[Tensor]]:
        """The outputs as a function of the inputs that move, and those inputs."""

        def function(*moving: Tensor) -> list[Tensor]:
            inputs = {name: known[name] for name in self.inputs} | dict(zip(self.moving, moving))
            results = self.rule.plain(inputs)
            return [results[name] for name in self.rule.outputs]

        return function, [known[name] for name in self.moving]


def _evaluate(*operands: Tensor, linear: _Linear) -> list[Tensor]:
    function, moving = linear.plain(dict(zip(linear.known, operands)))
    return jax.jvp(function, moving, list(operands[len(linear.known) :]))[1]


def _transpose(dys: Sequence[Any], *operands: Any, linear: _Linear) -> list[Tensor | None]:
    known = dict(zip(linear.known, operands))
    gradients = _backward(linear, known, [ad.instantiate_zeros(dy) for dy in dys])
    needed = map(ad.is_undefined_primal, operands[len(known) :])
    return [None] * len(known) + [dx if need else None for dx, need in zip(gradients, needed)]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _backward(linear: _Linear, known: Tensors, dys: list[Tensor]) -> list[Tensor]:
    wanted = tuple(f"d{name}" for name in linear.moving)
    upstream = {f"d{name}": dy for name, dy in zip(linear.rule.outputs, dys)}
    gradients = linear.rule.backward(known | upstream, wanted)
    return [gradients[name] for name in wanted]


@_backward.defjvp
def _backward_jvp(linear: _Linear, primals: Any, tangents: Any) -> Any:
    def plain_backward(known: Tensors, dys: list[Tensor]) -> list[Tensor]:
        function, moving = linear.plain(known)
        return list(jax.vjp(function, *moving)[1](dys))

    return jax.jvp(plain_backward, primals, tangents)


def _tangent_jvp(primals: Any, tangents: Any, *, linear: _Linear) -> Any:
    tangents = [
        np.zeros(x.shape, jax.dtypes.float0) if x.dtype == bool else ad.instantiate_zeros(tangent)
        for x, tangent in zip(primals, tangents)
    ]
    return jax.jvp(functools.partial(_evaluate, linear=linear), list(primals), tangents)


def _tangent_batched(operands: Any, axes: Any, *, linear: _Linear) -> Any:
    outputs = jax.vmap(functools.partial(_evaluate, linear=linear), tuple(axes))(*operands)
    return outputs, [0] * len(outputs)


_tangent = jax.extend.core.Primitive("fusednorm_tangent")
_tangent.multiple_results = True
_tangent.def_impl(_evaluate)
_tangent.def_abstract_eval(lambda *_, linear: list(linear.shapes))
mlir.register_lowering(_tangent, mlir.lower_fun(_evaluate, multiple_results=True))
ad.primitive_transposes[_tangent] = _transpose
ad.primitive_jvps[_tangent] = _tangent_jvp
batching.primitive_batchers[_tangent] = _tangent_batched
