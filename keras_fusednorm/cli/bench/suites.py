"""What is measured, and against whom."""

import dataclasses
from typing import Any

Shape = tuple[int, ...]

BACKENDS = ("tensorflow", "jax", "torch")
# The package that a peer needs beside this one's dependencies.
REQUIRES = {"keras2": "tf_keras", "pytorch": "torch", "onnxruntime": "onnxruntime"}
# Peers that are no Keras 3, and so run once however many back ends there are.
STANDALONE = ("keras2", "pytorch", "onnxruntime")
ONLY_ON = {
    "stock-jit": ("tensorflow",),
    "tf.nn.lrn": ("tensorflow",),
    "fused-xla": ("tensorflow", "jax"),
}
# Other ways to use this package, and the limit that it works toward. None is a rival.
NOT_RIVALS = ("fused", "fused-xla", "accelerate", "fuse", "functional", "no-norm")
RECURRENT = ("lstm", "gru")
DEPTH = 4  # Of the other layers' stacks, so that one call's overhead does not decide.


@dataclasses.dataclass(frozen=True)
class Case:
    kind: str  # A kind of layer, or "model".
    shape: Shape
    options: dict[str, Any] = dataclasses.field(default_factory=dict)
    title: str = ""

    @property
    def input_shape(self) -> Shape:
        return self.shape[:3] if self.kind in RECURRENT else self.shape

    @property
    def window(self) -> int:
        return int(self.options.get("window", "3x3").partition("x")[0])

    @property
    def label(self) -> str:
        words = [key if value is True else str(value) for key, value in self.options.items()]
        return " ".join([*([self.title] if self.title else words), "x".join(map(str, self.shape))])


@dataclasses.dataclass(frozen=True)
class Suite:
    title: str
    peers: tuple[str, ...]
    cases: list[Case]
    backends: tuple[str, ...] = BACKENDS
    memory: bool = False  # Whether to count TensorFlow's peak memory too.

    def label(self, case: Case) -> str:
        mixed = len({other.kind for other in self.cases}) > 1
        return f"{case.kind} {case.label}" if mixed else case.label


def _cases(kind: str, shapes: list[Any], **options: Any) -> list[Case]:
    return [Case(kind, shape, options) for shape in shapes]


def _models(*names: str, batch: int = 32, **options: Any) -> list[Case]:
    return [Case("model", (batch, 96, 96, 3), {"name": name, **options}) for name in names]


def _networks(shapes: dict[str, Any], **options: Any) -> list[Case]:
    return [Case("model", shape, {"name": name, **options}) for name, shape in shapes.items()]


_IMAGES = (32, 28, 28, 256)
_BATCH_NORM = [(32, 56, 56, 64), _IMAGES, (32, 14, 14, 256), (32, 7, 7, 512), (128, 32, 32, 16)]
_AWKWARD = [
    (32, 64, 64, 3), (16, 37, 41, 67), (8, 13, 13, 1000), (1, 112, 112, 32), (1024, 1000),
    (64, 256),
]  # fmt: skip
_SEQUENCES = [(32, 100, 64, 128), (64, 50, 256, 256), (1, 200, 32, 64)]
_AWKWARD_SEQUENCES = [(7, 33, 19, 37), (128, 20, 8, 16), (4, 30, 512, 512), (3, 40, 100, 600)]
_EVERYDAY = {
    "MNIST": (128, 28, 28, 1), "CIFAR": (64, 32, 32, 3), "ResNet18": (32, 96, 96, 3),
    "ResNet50": (32, 96, 96, 3), "U-Net": (4, 128, 128, 3), "signal": (32, 500, 1),
}  # fmt: skip
_SERVED = {
    "MobileNetV2": (1, 224, 224, 3), "ResNet50": (1, 224, 224, 3),
    "EfficientNetB0": (16, 224, 224, 3), "CIFAR": (64, 32, 32, 3),
}  # fmt: skip
_NORM_PEERS = ("stock", "stock-jit", "keras2", "pytorch", "fused-xla")

SUITES = {
    "batch_norm": Suite("batch norm + ReLU", _NORM_PEERS, _cases("batch_norm", _BATCH_NORM)),
    "group_norm": Suite(
        "group norm (32 groups) + Swish",
        _NORM_PEERS,
        _cases("group_norm", [(8, 64, 64, 128), (8, 32, 32, 320), (2, 128, 128, 128)]),
    ),
    "lrn": Suite("LRN", ("tf.nn.lrn", "pytorch", "fused-xla"), _cases("lrn", [(32, 27, 27, 256)])),
    "layer_norm": Suite(
        "layer norm",
        ("stock", "pytorch", "fused-xla"),
        _cases("layer_norm", [(32, 128, 768), (8, 197, 384), (32, 56, 56, 96), (4, 512, 4096)]),
    ),
    "rms_norm": Suite(
        "RMS norm",
        ("stock", "pytorch", "fused-xla"),
        _cases("rms_norm", [(32, 128, 768), (4, 512, 4096)]),
    ),
    "depthwise": Suite(
        "depthwise 3x3 + batch norm + ReLU6",
        ("stock", "pytorch"),
        _cases("depthwise", [(32, 48, 48, 32), (32, 24, 24, 144), (32, 6, 6, 576)]),
    ),
    **{
        kind: Suite(
            f"{kind.upper()} (batch, time, inputs, units)",
            ("stock", "pytorch", "accelerate"),
            _cases(kind, _SEQUENCES),
        )
        for kind in RECURRENT
    },
    "everyday": Suite(
        "whole training step, everyday networks",
        ("stock", "pytorch"),
        _networks(_EVERYDAY),
        memory=True,
    ),
    "mobile": Suite(
        "whole training step, mobile networks",
        ("stock", "pytorch"),
        _models("MobileNetV2", "EfficientNetB0"),
        memory=True,
    ),
    "encoders": Suite(
        "whole training step, transformer encoders",
        ("stock", "pytorch"),
        _networks({"BERT-like": (16, 128, 256), "long": (4, 1024, 128)}),
        memory=True,
    ),
    "tabular": Suite(
        "whole training step, a dense network",
        ("stock", "pytorch"),
        _networks({"tabular": (256, 100)}),
    ),
    "models": Suite(
        "whole training step",
        ("stock", "pytorch", "fuse", "no-norm"),
        _models("transformer"),
        memory=True,
    ),
    "subclassed": Suite(
        "whole training step, a subclassed model",
        ("stock", "pytorch", "functional"),
        [Case("model", (32, 48, 48, 3), {"name": "inverted_residual"})],
    ),
    "convnext": Suite("whole training step", ("stock", "pytorch"), _models("ConvNeXtTiny")),
    "more_mobile": Suite(
        "whole training step, other mobile networks",
        ("stock",),
        _models("MobileNet", "MobileNetV3Small", "Xception"),
    ),
    "predict": Suite(
        "`predict`, whole models",
        ("stock", "onnxruntime"),
        _networks(_SERVED, inference="predict"),
    ),
    "more_predict": Suite(
        "`predict`, small images",
        ("stock",),
        [
            case
            for batch in (1, 32)
            for case in _models(
                "MobileNetV2", "EfficientNetB0", "ResNet50", "transformer",
                batch=batch, inference="predict",
            )
        ],
    ),
    "variants": Suite(
        "batch norm + ReLU, used in other ways",
        ("stock", "pytorch"),
        [
            *_cases("batch_norm", [(32, 256, 28, 28), (32, 512, 7, 7)], channels_first=True),
            Case("batch_norm", _IMAGES, {"residual": True}),
            Case("batch_norm", _IMAGES, {"policy": "mixed_bfloat16"}),
            Case("batch_norm", _IMAGES, {"frozen": True}),
        ],
    ),
    "awkward": Suite(
        "batch norm + ReLU on awkward shapes",
        ("stock", "keras2", "pytorch"),
        _cases("batch_norm", _AWKWARD),
    ),
    "awkward_others": Suite(
        "the other layers on awkward shapes",
        ("stock", "pytorch"),
        [
            *_cases("group_norm", [(1, 63, 65, 96), (16, 7, 7, 1280), (4096, 64)]),
            *_cases("layer_norm", [(65536, 3), (3, 77, 1000), (2, 200000)]),
            *_cases("rms_norm", [(16, 333, 50)]),
            *_cases("depthwise", [(16, 63, 65, 3), (1, 57, 57, 97), (8, 7, 7, 1000)]),
            Case("depthwise", (16, 28, 28, 120), {"window": "5x5"}),
            Case("depthwise", (16, 14, 14, 192), {"window": "7x7"}),
            *(case for kind in RECURRENT for case in _cases(kind, _AWKWARD_SEQUENCES)),
        ],
    ),
    "eager": Suite(
        "small tensors in eager mode",
        ("stock",),
        [
            *_cases("batch_norm", [(2, 4), (8, 8, 8, 16)], eager=True),
            *_cases("group_norm", [(2, 4, 4, 32)], eager=True),
            *_cases("layer_norm", [(2, 4, 32)], eager=True),
            *_cases("lstm", [(2, 5, 4, 8)], eager=True),
        ],
    ),
    "inference": Suite(
        "inference, in `predict` and in the standard ops of an exported graph",
        ("stock",),
        [
            Case(kind, shape, {"inference": how})
            for how in ("predict", "exported")
            for kind, shape in (("batch_norm", _IMAGES), ("group_norm", (8, 32, 32, 320)))
        ],
        backends=("tensorflow",),
    ),
}  # fmt: skip
