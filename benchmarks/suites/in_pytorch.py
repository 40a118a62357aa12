"""The same work in plain `torch.nn`: eager, and channels last."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from benchmarks.suites import DEPTH, RECURRENT, batches, input_shape, window
from benchmarks.suites.pytorch_models import MODELS, Residual
from keras_fusednorm.cli.bench.cases import Case

_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def step(case: Case) -> Callable[[], Any]:
    work = _training(case) if case.kind == "model" else _backward(case)
    return (lambda: (work(), torch.cuda.synchronize())) if _DEVICE == "cuda" else work


def _training(case: Case) -> Callable[[], Any]:
    name = case.options["name"]
    x, y = (torch.from_numpy(make(case)).to(_DEVICE) for make in (batches.inputs, batches.targets))
    layout = torch.channels_last_3d if name == "scan" else torch.channels_last
    model: Any = MODELS[name]()
    model.to(_DEVICE, memory_format=layout)
    kind = torch.optim.AdamW if name == "fine-tuning" else torch.optim.Adam
    optimizer = kind(model.parameters(), 1e-4, fused=True)
    # These views have the same memory, which is PyTorch's channels last. `Conv1d` has none.
    if name == "signal":
        x = x.transpose(1, 2).contiguous()
    elif x.dim() > 3:
        x = x.movedim(-1, 2 if name == "frames" else 1)
    loss: Any = nn.functional.binary_cross_entropy_with_logits
    if not y.is_floating_point():
        loss, y = nn.functional.cross_entropy, y.long().flatten()
    elif name == "U-Net":
        y = y.movedim(-1, 1)

    def work() -> None:
        optimizer.zero_grad()
        loss(model(x), y).backward()
        optimizer.step()

    return work


def _backward(case: Case) -> Callable[[], Any]:
    half = case.options.get("policy") == "mixed_bfloat16"
    x = torch.randn(input_shape(case), dtype=torch.bfloat16 if half else None, device=_DEVICE)
    by_row = case.kind in ("layer_norm", "rms_norm")
    if x.dim() == 4 and not by_row and not case.options.get("channels_first"):
        x = x.permute(0, 3, 1, 2)  # The same memory, as PyTorch's channels_last.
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
            channels, channels, window(case), 1, window(case) // 2, 1, channels, False
        )
        return [convolution, nn.BatchNorm2d(channels), nn.ReLU6(inplace=True)]
    if case.kind == "lrn":
        return [nn.LocalResponseNorm(5, 5e-4, 0.75, 2.0)]
    return [(nn.LayerNorm if case.kind == "layer_norm" else nn.RMSNorm)(x.shape[-1])]
