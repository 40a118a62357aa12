"""The one autograd function, under every op and every engine."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from keras_fusednorm.backend.base import Names, Rule, Tensor, Tensors, without_gradients
from keras_fusednorm.backend.torch.plain import are_plain


def differentiable(rule: Rule, inputs: Tensors) -> Tensors:
    if not are_plain(*inputs.values()):
        return without_gradients(rule.plain(inputs), but=rule.outputs)
    moving = (tensor.requires_grad for name, tensor in inputs.items() if name not in rule.constants)
    if not (torch.is_grad_enabled() and any(moving)):
        with torch.no_grad():
            return rule.forward(inputs, False)
    return dict(zip(rule.returns, _Fused.apply(rule, tuple(inputs), *inputs.values())))


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rule: Rule, names: Names, *tensors: Tensor) -> tuple[Tensor, ...]:
        results = rule.forward(dict(zip(names, tensors)), True)
        ctx.rule, ctx.names = rule, names
        kept = [
            t.clone() if name in rule.overwritten and not t.requires_grad else t
            for name, t in zip(names, tensors)
        ]
        ctx.save_for_backward(*kept, *[results[name] for name in rule.saves])
        ctx.mark_non_differentiable(*[results[n] for n in rule.returns if n not in rule.outputs])
        return tuple(results[name] for name in rule.returns)

    @staticmethod
    def backward(ctx: Any, *dys: Tensor) -> tuple[Tensor | None, ...]:
        rule, known = ctx.rule, dict(zip(ctx.names + ctx.rule.saves, ctx.saved_tensors))
        needs = zip(ctx.names, ctx.needs_input_grad[2:])
        moving = [name for name, needed in needs if needed and name not in rule.constants]
        wanted, dys = tuple(f"d{name}" for name in moving), dys[: len(rule.outputs)]

        def plain(*tensors: Tensor) -> list[Tensor]:
            inputs = {name: known[name] for name in ctx.names} | dict(zip(moving, tensors))
            results = rule.plain(inputs)
            return [results[name] for name in rule.outputs]

        if torch.is_grad_enabled() or not are_plain(*dys, *known.values()):
            gradients = dict(zip(wanted, pull_back(plain, [known[name] for name in moving], dys)))
        else:
            upstream = {f"d{name}": dy for name, dy in zip(rule.outputs, dys)}
            gradients = rule.backward(known | upstream, wanted)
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
