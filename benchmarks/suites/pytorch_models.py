"""The benchmark's whole models in plain `torch.nn`. Each has the weights of its Keras namesake."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from benchmarks.suites.batches import CLASSES, ITEMS, USERS, VOCABULARIES


class Residual(nn.Module):
    def __init__(self, *layers: nn.Module, shortcut: nn.Module | None = None) -> None:
        super().__init__()
        self.branch, self.shortcut = nn.Sequential(*layers), shortcut or nn.Identity()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.branch(x).add_(self.shortcut(x))


class _Gate(nn.Sequential):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x * super().forward(x.mean((2, 3), keepdim=True)).sigmoid()


class _Permute(nn.Module):
    def __init__(self, *order: int) -> None:
        super().__init__()
        self.order = order

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x.permute(self.order)


class _Scale(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.gamma = nn.Parameter(torch.full((width,), 1e-6))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x * self.gamma


def _conv_norm(inputs: int, outputs: int, size: int = 1, stride: int = 1, **options: Any) -> Any:
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, **{"bias": False, **options})
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs))


def _head(width: int, *between: nn.Module) -> list[nn.Module]:
    return [nn.AdaptiveAvgPool2d(1), nn.Flatten(), *between, nn.Linear(width, CLASSES)]


def _mobile(stages: list[tuple[int, ...]], activation: Any, gated: bool) -> nn.Module:
    """A stage is its expansion, width, depth, stride and window."""
    layers, inputs = [_conv_norm(3, 32, 3, 2), activation(inplace=True)], 32
    for expansion, width, depth, first_stride, window in stages:
        for stride in [first_stride] + [1] * (depth - 1):
            wide, narrow = inputs * expansion, inputs // 4
            block = [_conv_norm(inputs, wide), activation(inplace=True)] * (expansion > 1)
            block += [_conv_norm(wide, wide, window, stride, groups=wide), activation(inplace=True)]
            if gated:
                block.append(
                    _Gate(nn.Conv2d(wide, narrow, 1), nn.SiLU(), nn.Conv2d(narrow, wide, 1))
                )
            block.append(_conv_norm(wide, width))
            layers += [Residual(*block)] if (stride, inputs) == (1, width) else block
            inputs = width
    return nn.Sequential(*layers, _conv_norm(inputs, 1280), activation(inplace=True), *_head(1280))


def _mobilenet_v2() -> nn.Module:
    shapes = zip((16, 24, 32, 64, 96, 160, 320), (1, 2, 3, 4, 3, 3, 1), (1, 2, 2, 2, 1, 2, 1))
    return _mobile([(6 if i else 1, *shape, 3) for i, shape in enumerate(shapes)], nn.ReLU6, False)


def _efficientnet_b0() -> nn.Module:
    widths, depths = (16, 24, 40, 80, 112, 192, 320), (1, 2, 2, 3, 3, 4, 1)
    shapes = zip(widths, depths, (1, 2, 2, 2, 1, 2, 1), (3, 3, 5, 3, 5, 5, 3))
    return _mobile([(6 if i else 1, *shape) for i, shape in enumerate(shapes)], nn.SiLU, True)


def _resnet50() -> nn.Module:
    layers, inputs = [_conv_norm(3, 64, 7, 2, bias=True), nn.ReLU(True), nn.MaxPool2d(3, 2, 1)], 64
    for width, depth in zip((64, 128, 256, 512), (3, 4, 6, 3)):
        for index in range(depth):
            stride = 2 if index == 0 and width > 64 else 1
            block = Residual(
                _conv_norm(inputs, width, 1, stride, bias=True), nn.ReLU(True),
                _conv_norm(width, width, 3, bias=True), nn.ReLU(True),
                _conv_norm(width, 4 * width, bias=True),
                shortcut=None if index else _conv_norm(inputs, 4 * width, 1, stride, bias=True),
            )  # fmt: skip
            layers, inputs = [*layers, block, nn.ReLU(True)], 4 * width
    return nn.Sequential(*layers, *_head(inputs))


def _convnext_tiny() -> nn.Module:
    def by_pixel(*layers: nn.Module) -> list[nn.Module]:
        return [_Permute(0, 2, 3, 1), *layers, _Permute(0, 3, 1, 2)]

    layers = [nn.Conv2d(3, 96, 4, 4), *by_pixel(nn.LayerNorm(96))]
    for width, depth in zip((96, 192, 384, 768), (3, 3, 9, 3)):
        if width > 96:
            layers += [*by_pixel(nn.LayerNorm(width // 2)), nn.Conv2d(width // 2, width, 2, 2)]
        for _ in range(depth):
            up, down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
            mix = by_pixel(nn.LayerNorm(width), up, nn.GELU(), down, _Scale(width))
            layers.append(Residual(nn.Conv2d(width, width, 7, padding=3, groups=width), *mix))
    return nn.Sequential(*layers, *_head(768, nn.LayerNorm(768)))


def _transformer() -> nn.Module:
    options: dict[str, Any] = {"dropout": 0.0, "batch_first": True, "norm_first": True}
    return nn.Sequential(
        nn.Conv2d(3, 128, 8, 8), nn.Flatten(2), _Permute(0, 2, 1),
        *(nn.TransformerEncoderLayer(128, 2, 256, **options) for _ in range(4)),
        nn.LayerNorm(128), _Permute(0, 2, 1), nn.AdaptiveAvgPool1d(1), nn.Flatten(),
        nn.Linear(128, CLASSES),
    )  # fmt: skip


def _block(width: int, heads: int, hidden: int, dropout: float) -> nn.Module:
    layer: Any = nn.TransformerEncoderLayer(width, heads, hidden, dropout, "gelu", batch_first=True)
    layer.dropout = nn.Identity()  # The Keras model has none between its dense layers.
    return layer


def _encoder(width: int, blocks: int, hidden: int, dropout: float, heads: int = 4) -> nn.Module:
    stack = [_block(width, heads, hidden, dropout) for _ in range(blocks)]
    pooling = [_Permute(0, 2, 1), nn.AdaptiveAvgPool1d(1), nn.Flatten()]
    return nn.Sequential(*stack, *pooling, nn.Linear(width, CLASSES))


def _text() -> nn.Module:
    return nn.Sequential(
        nn.Embedding(VOCABULARIES["text"], 128), nn.Dropout(0.5), _Permute(0, 2, 1),
        nn.Conv1d(128, 128, 7, 3), nn.ReLU(True), nn.Conv1d(128, 128, 7, 3), nn.ReLU(True),
        nn.AdaptiveMaxPool1d(1), nn.Flatten(),
        nn.Linear(128, 128), nn.ReLU(True), nn.Dropout(0.5), nn.Linear(128, CLASSES),
    )  # fmt: skip


class _Recommender(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.users, self.items = nn.Embedding(USERS, 64), nn.Embedding(ITEMS, 64)
        hidden = nn.Linear(128, 128), nn.ReLU(True), nn.Linear(128, 64), nn.ReLU(True)
        self.head = nn.Sequential(*hidden, nn.Linear(64, CLASSES))

    def forward(self, pairs: torch.Tensor) -> torch.Tensor:
        return self.head(torch.cat([self.users(pairs[:, 0]), self.items(pairs[:, 1])], 1))


class _LanguageModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARIES["language"], 128)
        self.blocks = nn.ModuleList(_block(128, 4, 512, 0.0) for _ in range(2))
        self.head = nn.Linear(128, VOCABULARIES["language"])

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        x = self.embedding(ids)
        mask = nn.Transformer.generate_square_subsequent_mask(ids.shape[1], ids.device)
        for block in self.blocks:
            x = block(x, mask, is_causal=True)
        return self.head(x).flatten(0, 1)


def _fine_tuning() -> nn.Module:
    encoder = _encoder(384, blocks=6, hidden=1536, dropout=0.1, heads=12)
    return nn.Sequential(nn.Embedding(VOCABULARIES["fine-tuning"], 384), encoder)


def _scan() -> nn.Module:
    layers = []
    for inputs, width in ((1, 16), (16, 32), (32, 64)):
        convolution = nn.Conv3d(inputs, width, 3, padding=1)
        layers += [convolution, nn.BatchNorm3d(width), nn.ReLU(True), nn.MaxPool3d(2)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool3d(1), nn.Flatten(), nn.Linear(64, CLASSES))


class _ConvLstm(nn.Module):
    """With its batch norm. It takes (batch, time, channels, rows, columns)."""

    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.of_input = nn.Conv2d(inputs, 4 * width, 3, padding=1)
        self.of_state = nn.Conv2d(width, 4 * width, 3, padding=1, bias=False)
        self.norm = nn.BatchNorm2d(width)

    def forward(self, clips: torch.Tensor) -> torch.Tensor:
        h = c = clips.new_zeros(len(clips), *clips.shape[3:], self.norm.num_features).movedim(-1, 1)
        states = []
        for frame in clips.unbind(1):
            i, f, g, o = (self.of_input(frame) + self.of_state(h)).chunk(4, 1)
            c = f.sigmoid() * c + i.sigmoid() * g.tanh()
            h = o.sigmoid() * c.tanh()
            states.append(h)
        return self.norm(torch.cat(states)).unflatten(0, (len(states), -1)).transpose(0, 1)


def _frames() -> nn.Module:
    stack = _ConvLstm(1, 32), _ConvLstm(32, 32)
    return nn.Sequential(*stack, _Permute(0, 1, 3, 4, 2), nn.Linear(32, 1))


def _tabular() -> nn.Module:
    layers = []
    for inputs in (100, 256, 256):
        layers += [nn.Linear(inputs, 256), nn.BatchNorm1d(256), nn.ReLU(True), nn.Dropout(0.3)]
    return nn.Sequential(*layers, nn.Linear(256, CLASSES))


def _inverted_residual() -> nn.Module:
    def block() -> nn.Module:
        return Residual(
            _conv_norm(16, 96), nn.ReLU(True),
            _conv_norm(96, 96, 3, groups=96), nn.ReLU(True),
            _conv_norm(96, 16),
        )  # fmt: skip

    stem = [_conv_norm(3, 16, 3), nn.ReLU(True)]
    return nn.Sequential(*stem, *(block() for _ in range(4)), *_head(16))


def _units(inputs: int, width: int) -> nn.Module:
    return nn.Sequential(
        _conv_norm(inputs, width, 3), nn.ReLU(True), _conv_norm(width, width, 3), nn.ReLU(True)
    )


def _mnist() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(1, 32, 3), nn.ReLU(True), nn.MaxPool2d(2),
        nn.Conv2d(32, 64, 3), nn.ReLU(True), nn.MaxPool2d(2),
        nn.Flatten(), nn.Dropout(0.5), nn.Linear(1600, CLASSES),
    )  # fmt: skip


def _cifar() -> nn.Module:
    layers = []
    for inputs, width in ((3, 32), (32, 64), (64, 128)):
        layers += [_units(inputs, width), nn.MaxPool2d(2), nn.Dropout(0.25)]
    head = [nn.Flatten(), nn.Linear(2048, 128), nn.ReLU(True), nn.Linear(128, CLASSES)]
    return nn.Sequential(*layers, *head)


def _resnet18() -> nn.Module:
    layers, inputs = [_conv_norm(3, 64, 7, 2), nn.ReLU(True), nn.MaxPool2d(3, 2, 1)], 64
    for width in (64, 64, 128, 128, 256, 256, 512, 512):
        stride = width // inputs
        block = Residual(
            _conv_norm(inputs, width, 3, stride), nn.ReLU(True), _conv_norm(width, width, 3),
            shortcut=None if stride == 1 else _conv_norm(inputs, width, 1, stride),
        )  # fmt: skip
        layers, inputs = [*layers, block, nn.ReLU(True)], width
    return nn.Sequential(*layers, *_head(inputs))


class _Level(nn.Module):
    """One level of a U-Net, with all those below it."""

    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        lower = _Level(width, 2 * width) if width < 64 else _units(width, 2 * width)
        self.down, self.up = _units(inputs, width), _units(2 * width, width)
        widen = nn.ConvTranspose2d(2 * width, width, 2, 2)
        self.below = nn.Sequential(nn.MaxPool2d(2), lower, widen)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self.down(x)
        return self.up(torch.cat([self.below(x), x], 1))


def _signal() -> nn.Module:
    layers = []
    for inputs in (1, 64, 64):
        convolution = nn.Conv1d(inputs, 64, 3, padding=1, bias=False)
        layers += [convolution, nn.BatchNorm1d(64), nn.ReLU(True)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(64, CLASSES))


MODELS: dict[str, Callable[[], nn.Module]] = {
    "BERT-like": lambda: _encoder(256, blocks=4, hidden=1024, dropout=0.1),
    "long": lambda: _encoder(128, blocks=2, hidden=512, dropout=0.0),
    "text": _text,
    "recommender": _Recommender,
    "language": _LanguageModel,
    "fine-tuning": _fine_tuning,
    "scan": _scan,
    "frames": _frames,
    "tabular": _tabular,
    "MNIST": _mnist,
    "CIFAR": _cifar,
    "ResNet18": _resnet18,
    "U-Net": lambda: nn.Sequential(_Level(3, 16), nn.Conv2d(16, 1, 1)),
    "signal": _signal,
    "MobileNetV2": _mobilenet_v2,
    "EfficientNetB0": _efficientnet_b0,
    "ResNet50": _resnet50,
    "ConvNeXtTiny": _convnext_tiny,
    "transformer": _transformer,
    "inverted_residual": _inverted_residual,
    "inverted_residual_by_ops": _inverted_residual,
}
