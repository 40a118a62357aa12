"""A layer's class and arguments, from the words of Keras 1 or 2 into those of Keras 3."""

import re
from typing import Any

from keras_fusednorm.errors import CheckpointError

Config = dict[str, Any]

_CLASSES = {
    "CuDNNLSTM": "LSTM",
    "CuDNNGRU": "GRU",
    "SyncBatchNormalization": "BatchNormalization",
    "BatchNormalizationV1": "BatchNormalization",
    "BatchNormalizationV2": "BatchNormalization",
    "ThresholdedReLU": "ReLU",
}
_ADDED: dict[str, Config] = {
    "CuDNNGRU": {"reset_after": True},
    "GRU": {"reset_after": False},
    "GRUCell": {"reset_after": False},
    "SyncBatchNormalization": {"synchronized": True},
    "Flatten": {"data_format": "channels_last"},  # It was a plain reshape.
}
_RENAMED = {"LeakyReLU": {"alpha": "negative_slope"}, "ThresholdedReLU": {"theta": "threshold"}}

# Arguments that Keras 3 has dropped, and that never changed what a layer computes.
WITHOUT_EFFECT = frozenset(
    {
        "batch_input_shape",
        "input_shape",
        "input_dtype",
        "input_dim",
        "input_length",
        "sparse",
        "ragged",
        "fused",
        "implementation",
        "enable_caching_device",
        "query_shape",
        "key_shape",
        "value_shape",
        "kernel_initializer",
        "kernel_regularizer",
        "kernel_constraint",
        "robust_masking",
        "softmax_robust_masking",
        "vocabulary_size",
        "has_input_vocabulary",
        "rng_type",
        "trainable",
    }
)
# Those that changed nothing at this value, as they do at None.
DEFAULTS = {
    "groups": 1,
    "time_major": False,
    "causal": False,
    "renorm": False,
    "renorm_momentum": 0.99,
    "mode": 0,
    "dropout": 0,
    "num_constants": 0,
    "unroll": False,
}

_KERAS1_ARGUMENTS = {
    "nb_filter": "filters",
    "filter_length": "kernel_size",
    "subsample": "strides",
    "subsample_length": "strides",
    "stride": "strides",
    "atrous_rate": "dilation_rate",
    "border_mode": "padding",
    "dim_ordering": "data_format",
    "bias": "use_bias",
    "pool_length": "pool_size",
    "length": "size",
    "p": "rate",
    "sigma": "stddev",
    "inner_activation": "recurrent_activation",
    "dropout_W": "dropout",
    "dropout_U": "recurrent_dropout",
    "W_regularizer": "kernel_regularizer",
    "U_regularizer": "recurrent_regularizer",
    "b_regularizer": "bias_regularizer",
    "W_constraint": "kernel_constraint",
    "b_constraint": "bias_constraint",
    "concat_axis": "axis",
    "dot_axes": "axes",
}
_KERAS1_MERGES = {
    "sum": "Add",
    "mul": "Multiply",
    "ave": "Average",
    "max": "Maximum",
    "concat": "Concatenate",
    "dot": "Dot",
}


def modern(kind: str, config: Config, keras_version: int) -> tuple[str, Config]:
    if keras_version < 2:
        kind, config = _from_keras1(kind, config)
    renamed = _RENAMED.get(kind, {})
    config = _ADDED.get(kind, {}) | {renamed.get(key, key): value for key, value in config.items()}
    kind = _CLASSES.get(kind, kind)
    if kind == "BatchNormalization" and isinstance(axes := config.get("axis"), list | tuple):
        if len(axes) != 1:
            raise refusal(kind, config, f"has axis={list(axes)}, and Keras 3 takes one axis")
        config["axis"] = axes[0]
    return kind, config


def refusal(kind: str, config: Config, why: str) -> CheckpointError:
    return CheckpointError(
        f"The {kind} layer {config.get('name')!r} {why}. Or build the model in Keras 3, and fill "
        "it with `load_weights` or `convert --model`."
    )


def _from_keras1(kind: str, old: Config) -> tuple[str, Config]:
    config = {
        _KERAS1_ARGUMENTS.get(key, key): value
        for key, value in old.items()
        if not key.endswith("init") and key not in ("consume_less", "initial_weights")
    }
    if kind == "Merge":
        if not isinstance(old["mode"], str) or old["mode"] not in _KERAS1_MERGES:
            raise refusal(kind, old, "merges by code of its own, which is not run")
        kept = {"concat": "axis", "dot": "axes"}.get(old["mode"])
        return _KERAS1_MERGES[old["mode"]], {k: v for k, v in config.items() if k in ("name", kept)}
    if "data_format" in config:
        config["data_format"] = "channels_first" if old["dim_ordering"] == "th" else "channels_last"
    if "nb_row" in config:
        config["kernel_size"] = config.pop("nb_row"), config.pop("nb_col")
    if "kernel_dim1" in config:
        config["kernel_size"] = tuple(config.pop(f"kernel_dim{axis}") for axis in "123")
    if kind == "Embedding":
        config = {key.replace("kernel_", "embeddings_"): value for key, value in config.items()}
    elif "output_dim" in config:
        config["units"] = config.pop("output_dim")
    if kind == "ZeroPadding2D" and len(sides := config["padding"]) == 4:
        config["padding"] = sides[:2], sides[2:]
    # Its dense layer, like today's, acts on the last axis.
    return re.sub(r"(Atrous)?Convolution", "Conv", kind).replace(
        "TimeDistributedDense", "Dense"
    ), config
