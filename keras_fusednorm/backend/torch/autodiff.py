"""The one autograd function, under every op and every engine."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from keras_fusednorm.backend.base import CustomGradient, Names, Tensor, Tensors, without_gradients
from keras_fusednorm.backend.torch.lazy import Cell, Lazy, snapshot
from keras_fusednorm.backend.torch.plain import are_plain


def differentiable(rule: CustomGradient, inputs: Tensors) -> Tensors:
    if not are_plain(*inputs.values()):
        return without_gradients(rule.plain(inputs), but=rule.outputs)
    moving = (tensor.requires_grad for name, tensor in inputs.items() if name not in rule.constants)
    if not (torch.is_grad_enabled() and any(moving)):
        with torch.no_grad():
            return rule.forward(inputs, False)
    kept = (snapshot(t) if name in rule.overwritten else t for name, t in inputs.items())
    return dict(zip(rule.returns, _Fused.apply(rule, tuple(inputs), *kept)))


def differentiable_later(rule: CustomGradient, inputs: Tensors) -> Tensor:
    if not inputs["x"].is_meta and not are_plain(*inputs.values()):
        return differentiable(rule, inputs)["y"]
    # The caller may change y in place, so the backward pass must not rely on it.
    rule = rule._replace(saves=tuple(name for name in rule.saves if name != "y"), released=())
    return _Later.apply(rule, tuple(inputs), *map(snapshot, inputs.values()))


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, rule: CustomGradient, names: Names, *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        results = rule.forward(dict(zip(names, tensors)), True)
        kept = {name: t for name, t in zip(names, tensors) if name not in rule.released}
        kept |= {name: results[name] for name in rule.saves}
        ctx.rule, ctx.names, ctx.kept = rule, names, tuple(kept)
        ctx.save_for_backward(*kept.values())
        ctx.mark_non_differentiable(*[results[n] for n in rule.returns if n not in rule.outputs])
        ctx.set_materialize_grads(False)
        ctx.specs = [(results[name].shape, results[name].dtype) for name in rule.outputs]
        return tuple(results[name] for name in rule.returns)

    @staticmethod
    def backward(ctx: Any, *dys: Tensor | None) -> tuple[Tensor | None, ...]:
        given = [dy for dy in dys[: len(ctx.specs)] if dy is not None]
        if not given:
            return (None,) * len(ctx.needs_input_grad)
        upstream = {
            name: given[0].new_zeros(shape, dtype=dtype) if dy is None else dy
            for name, dy, (shape, dtype) in zip(ctx.rule.outputs, dys, ctx.specs)
            if dy is not None or name not in ctx.rule.optional
        }
        return _gradients(ctx, dict(zip(ctx.kept, ctx.saved_tensors)), upstream)


class _Later(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rule: CustomGradient, names: Names, *tensors: Tensor) -> Tensor:
        inputs, saved = dict(zip(names, tensors)), Tensors()

        def compute() -> Tensor:
            results = rule.forward(inputs, True)
            saved.update({name: results[name] for name in rule.saves})
            return results["y"]

        ctx.rule, ctx.names, ctx.saved = rule, names, saved
        ctx.save_for_backward(*tensors)
        ctx.set_materialize_grads(False)
        return Lazy(Cell(compute), inputs["x"])

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None) -> tuple[Tensor | None, ...]:
        if dy is None:
            return (None,) * len(ctx.needs_input_grad)
        known = dict(zip(ctx.names, ctx.saved_tensors))
        with torch.no_grad():
            saved = ctx.saved or ctx.rule.forward(known, True)
        return _gradients(ctx, known | {name: saved[name] for name in ctx.rule.saves}, {"y": dy})


def _gradients(ctx: Any, known: Tensors, dys: Tensors) -> tuple[Tensor | None, ...]:
    rule, needs = ctx.rule, zip(ctx.names, ctx.needs_input_grad[2:])
    moving = [name for name, needed in needs if needed and name not in rule.constants]
    wanted = tuple(f"d{name}" for name in moving)

    def plain(*tensors: Tensor) -> list[Tensor]:
        results = rule.plain({name: known[name] for name in ctx.names} | dict(zip(moving, tensors)))
        return [results[name] for name in dys]

    if torch.is_grad_enabled() or not are_plain(*dys.values(), *known.values()):
        known = known | (rule.stand_ins(known) if rule.released else {})
        found = pull_back(plain, [known[name] for name in moving], list(dys.values()))
        gradients = dict(zip(wanted, found))
    else:
        gradients = rule.backward(known | {f"d{name}": dy for name, dy in dys.items()}, wanted)
    return None, None, *(gradients[f"d{n}"] if n in moving else None for n in ctx.names)


def pull_back(
    function: Callable[..., Any], inputs: Sequence[Tensor], dys: Sequence[Tensor]
) -> list[Tensor]:
    """The vector-Jacobian product, by PyTorch's own differentiation."""
    again = torch.is_grad_enabled() and any(t.requires_grad for t in (*inputs, *dys))
    with torch.enable_grad():
        # One tensor passed twice needs two gradients.
        inputs = [x.view_as(x) if x.requires_grad else x.detach().requires_grad_() for x in inputs]
        pairs = [(y, dy) for y, dy in zip(function(*inputs), dys) if y.requires_grad]
        outputs, dys = zip(*pairs) if pairs else ((), ())
        gradients = torch.autograd.grad(outputs, inputs, dys, create_graph=again, allow_unused=True)
    return [torch.zeros_like(x) if dx is None else dx for x, dx in zip(inputs, gradients)]


class SumOverReplicas(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor) -> Tensor:
        total = values.clone(memory_format=torch.contiguous_format)
        torch.distributed.all_reduce(total)
        return total

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Tensor:
        return SumOverReplicas.apply(dy)
