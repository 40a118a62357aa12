"""What is measured, and against whom."""

from typing import Any

from keras_fusednorm.cli.bench.cases import STOCK, Case, Peer, Suite

RECURRENT = ("lstm", "gru")
DEPTH = 4  # Of the other layers' stacks, so that one call's overhead does not decide.

PYTORCH = Peer("pytorch", ("torch",), "torch")
KERAS2 = Peer("keras2", ("tensorflow",), "tf_keras")
ONNX = Peer("onnxruntime", ("tensorflow",), "onnxruntime")
STOCK_JIT, TF_LRN = Peer("stock-jit", ("tensorflow",)), Peer("tf.nn.lrn", ("tensorflow",))
XLA = Peer("fused-xla", ("tensorflow", "jax"), is_rival=False)
ACCELERATE, FUSE, FUNCTIONAL, NO_NORM = (
    Peer(name, is_rival=False) for name in ("accelerate", "fuse", "functional", "no-norm")
)


def input_shape(case: Case) -> tuple[int, ...]:
    return tuple(case.shape[:3] if case.kind in RECURRENT else case.shape)


def window(case: Case) -> int:
    return int(case.options.get("window", "3x3").partition("x")[0])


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
_TOKENS = {"text": (32, 500), "recommender": (256, 2), "language": (16, 64), "fine-tuning": (8, 64)}
_VOLUMES = {"scan": (2, 64, 64, 32, 1), "frames": (4, 10, 32, 32, 1)}
_SUBCLASSED = {"inverted_residual": (32, 48, 48, 3), "inverted_residual_by_ops": (32, 48, 48, 3)}
_SMALL = {"dense": (32, 20), "MNIST": (8, 28, 28, 1), "transformer": (1, 32, 32, 3)}
_NORM_PEERS = (STOCK, STOCK_JIT, KERAS2, PYTORCH, XLA)

SUITES = {
    "batch_norm": Suite("batch norm + ReLU", _NORM_PEERS, _cases("batch_norm", _BATCH_NORM)),
    "group_norm": Suite(
        "group norm (32 groups) + Swish",
        _NORM_PEERS,
        _cases("group_norm", [(8, 64, 64, 128), (8, 32, 32, 320), (2, 128, 128, 128)]),
    ),
    "lrn": Suite("LRN", (TF_LRN, PYTORCH, XLA), _cases("lrn", [(32, 27, 27, 256)])),
    "layer_norm": Suite(
        "layer norm",
        (STOCK, PYTORCH, XLA),
        _cases("layer_norm", [(32, 128, 768), (8, 197, 384), (32, 56, 56, 96), (4, 512, 4096)]),
    ),
    "rms_norm": Suite(
        "RMS norm",
        (STOCK, PYTORCH, XLA),
        _cases("rms_norm", [(32, 128, 768), (4, 512, 4096)]),
    ),
    "depthwise": Suite(
        "depthwise 3x3 + batch norm + ReLU6",
        (STOCK, PYTORCH),
        _cases("depthwise", [(32, 48, 48, 32), (32, 24, 24, 144), (32, 6, 6, 576)]),
    ),
    **{
        kind: Suite(
            f"{kind.upper()} (batch, time, inputs, units)",
            (STOCK, PYTORCH, ACCELERATE),
            _cases(kind, _SEQUENCES),
        )
        for kind in RECURRENT
    },
    "everyday": Suite(
        "whole training step, everyday networks",
        (STOCK, PYTORCH),
        _networks(_EVERYDAY),
        memory=True,
    ),
    "mobile": Suite(
        "whole training step, mobile networks",
        (STOCK, PYTORCH),
        _models("MobileNetV2", "EfficientNetB0"),
        memory=True,
    ),
    "encoders": Suite(
        "whole training step, transformer encoders",
        (STOCK, PYTORCH),
        _networks({"BERT-like": (16, 128, 256), "long": (4, 1024, 128)}),
        memory=True,
    ),
    "tokens": Suite(
        "whole training step, on tokens", (STOCK, PYTORCH), _networks(_TOKENS), memory=True
    ),
    "volumes": Suite(
        "whole training step, on volumes", (STOCK, PYTORCH), _networks(_VOLUMES), memory=True
    ),
    "mixed": Suite(
        "whole training step, under a mixed policy",
        (STOCK,),
        [
            *_networks({"CIFAR": (64, 32, 32, 3)}, policy="mixed_bfloat16"),
            *_networks({"MNIST": (128, 28, 28, 1)}, policy="mixed_float16"),
            *_networks({"BERT-like": (4, 128, 256)}, policy="mixed_bfloat16"),
        ],
        backends=("tensorflow",),
        memory=True,
    ),
    "small": Suite(
        "small models", (STOCK,), [*_networks(_SMALL), *_networks(_SMALL, inference="predict")]
    ),
    "keras_hub": Suite(
        "keras_hub's GPT-2, with four blocks of width 256",
        (STOCK,),
        [Case("generate", (1, 32)), Case("lora", (4, 64))],
        package="keras_hub",
    ),
    "tabular": Suite(
        "whole training step, a dense network",
        (STOCK, PYTORCH),
        _networks({"tabular": (256, 100)}),
    ),
    "models": Suite(
        "whole training step",
        (STOCK, PYTORCH, FUSE, NO_NORM),
        _models("transformer"),
        memory=True,
    ),
    "subclassed": Suite(
        "whole training step, a subclassed model",
        (STOCK, PYTORCH, FUNCTIONAL),
        _networks(_SUBCLASSED),
    ),
    "convnext": Suite("whole training step", (STOCK, PYTORCH), _models("ConvNeXtTiny")),
    "more_mobile": Suite(
        "whole training step, other mobile networks",
        (STOCK,),
        _models("MobileNet", "MobileNetV3Small", "Xception"),
    ),
    "predict": Suite(
        "`predict`, whole models",
        (STOCK, ONNX),
        _networks(_SERVED, inference="predict"),
    ),
    "sentence": Suite(
        "`predict`, all-MiniLM-L6-v2",
        (STOCK, ONNX),
        _networks({"MiniLM": (1, 24)}, inference="predict"),
    ),
    "more_predict": Suite(
        "`predict`, small images",
        (STOCK,),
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
        (STOCK, PYTORCH),
        [
            *_cases("batch_norm", [(32, 256, 28, 28), (32, 512, 7, 7)], channels_first=True),
            Case("batch_norm", _IMAGES, {"residual": True}),
            Case("batch_norm", _IMAGES, {"policy": "mixed_bfloat16"}),
            Case("batch_norm", _IMAGES, {"frozen": True}),
        ],
    ),
    "awkward": Suite(
        "batch norm + ReLU on awkward shapes",
        (STOCK, KERAS2, PYTORCH),
        _cases("batch_norm", _AWKWARD),
    ),
    "awkward_others": Suite(
        "the other layers on awkward shapes",
        (STOCK, PYTORCH),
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
        (STOCK,),
        [
            *_cases("batch_norm", [(2, 4), (8, 8, 8, 16)], eager=True),
            *_cases("group_norm", [(2, 4, 4, 32)], eager=True),
            *_cases("layer_norm", [(2, 4, 32)], eager=True),
            *_cases("lstm", [(2, 5, 4, 8)], eager=True),
        ],
    ),
    "inference": Suite(
        "inference, in `predict` and in the standard ops of an exported graph",
        (STOCK,),
        [
            Case(kind, shape, {"inference": how})
            for how in ("predict", "exported")
            for kind, shape in (("batch_norm", _IMAGES), ("group_norm", (8, 32, 32, 320)))
        ],
        backends=("tensorflow",),
    ),
}  # fmt: skip
