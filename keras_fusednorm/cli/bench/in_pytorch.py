"""The same work in plain `torch.nn`: eager, and channels last."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from keras_fusednorm.cli.bench.pytorch_models import MODELS, Residual
from keras_fusednorm.cli.bench.suites import DEPTH, RECURRENT, Case

_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def step(case: Case) -> Callable[[], Any]:
    half = case.options.get("policy") == "mixed_bfloat16"
    x = torch.randn(case.input_shape, dtype=torch.bfloat16 if half else None, device=_DEVICE)
    by_row = case.kind in ("layer_norm", "rms_norm")
    if x.dim() == 4 and not by_row and not case.options.get("channels_first"):
        x = x.permute(0, 3, 1, 2)  # The same memory, as PyTorch's channels_last.
    work = _training(case, x) if case.kind == "model" else _backward(case, x)
    return (lambda: (work(), torch.cuda.synchronize())) if x.is_cuda else work


def _training(case: Case, x: torch.Tensor) -> Callable[[], Any]:
    model: Any = MODELS[case.options["name"]]()
    model.to(_DEVICE, memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), 1e-4)
    if case.options["name"] == "signal":  # `Conv1d` has no channels last.
        x = x.transpose(1, 2).contiguous()
    loss: Any = nn.functional.cross_entropy
    labels = torch.arange(len(x), device=_DEVICE) % 10
    if case.options["name"] == "U-Net":
        loss, labels = nn.functional.binary_cross_entropy_with_logits, torch.ones_like(x[:, :1])

    def work() -> None:
        optimizer.zero_grad()
        loss(model(x), labels).backward()
        optimizer.step()

    return work


def _backward(case: Case, x: torch.Tensor) -> Callable[[], Any]:
    if case.kind in RECURRENT:
        stack = getattr(nn, case.kind.upper())(*case.shape[2:], batch_first=True)
    else:
        stack = nn.Sequential(*(layer for _ in range(DEPTH) for layer in _block(case, x)))
    stack.to(_DEVICE, memory_format=torch.channels_last)
    if case.options.get("frozen"):
        stack.eval().requires_grad_(False)
    forward = (lambda: stack(x)[0]) if case.kind in RECURRENT else (lambda: stack(x))
    sources = [x.requires_grad_(), *(p for p in stack.parameters() if p.requires_grad)]
    dy = torch.randn_like(forward())
    return lambda: torch.autograd.grad(forward(), sources, dy)


def _block(case: Case, x: torch.Tensor) -> list[nn.Module]:
    channels = x.shape[1]
    if case.kind == "batch_norm":
        norm = (nn.BatchNorm2d if x.dim() == 4 else nn.BatchNorm1d)(channels)
        return [Residual(norm) if case.options.get("residual") else norm, nn.ReLU(inplace=True)]
    if case.kind == "group_norm":
        return [nn.GroupNorm(32, channels), nn.SiLU()]
    if case.kind == "depthwise":
        convolution = nn.Conv2d(
            channels, channels, case.window, 1, case.window // 2, 1, channels, False
        )
        return [convolution, nn.BatchNorm2d(channels), nn.ReLU6(inplace=True)]
    if case.kind == "lrn":
        return [nn.LocalResponseNorm(5, 5e-4, 0.75, 2.0)]
    return [(nn.LayerNorm if case.kind == "layer_norm" else nn.RMSNorm)(x.shape[-1])]
