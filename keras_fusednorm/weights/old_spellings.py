"""A layer's class and arguments, from the words of Keras 1 or 2 into those of Keras 3."""

import re
from typing import Any

from keras_fusednorm.errors import CheckpointError

Config = dict[str, Any]
COSINE = "CosineMerge"  # Keras 3 has no layer that computes quite the same.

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
}
_KERAS1_MERGES = {
    "sum": "Add",
    "mul": "Multiply",
    "ave": "Average",
    "max": "Maximum",
    "concat": "Concatenate",
    "dot": "Dot",
    "cos": COSINE,
}


def modern(kind: str, config: Config, keras_version: tuple[int, ...]) -> tuple[str, Config]:
    if kind == "Merge":  # It lasted until Keras 2.1.
        return _from_merge(config)
    if keras_version < (2,):
        kind, config = _from_keras1(kind, config)
    renamed = _RENAMED.get(kind, {})
    config = _ADDED.get(kind, {}) | {renamed.get(key, key): value for key, value in config.items()}
    kind = _CLASSES.get(kind, kind)
    if kind == "BatchNormalization" and isinstance(axes := config.get("axis"), list | tuple):
        config["axis"] = axes[0] if len(axes) == 1 else axes
    return kind, config


def decode(value: Any) -> Any:
    """Undoes the ways in which Keras spelled tuples, shapes and arrays in JSON."""
    if isinstance(value, list):
        return [decode(item) for item in value]
    if not isinstance(value, dict):
        return value
    if value.get("class_name") in ("__tuple__", "TensorShape") and "items" in value:
        return None if value["items"] is None else tuple(decode(value["items"]))
    if value.get("class_name") in ("__tuple__", "__numpy__") and "config" in value:
        items = value["config"]
        items = decode(items["value"] if isinstance(items, dict) else items)
        return tuple(items) if value["class_name"] == "__tuple__" else items
    if value.get("class_name") == "__ellipsis__":
        return ...
    if value.get("type") == "ndarray":
        return value["value"]
    return {key: decode(item) for key, item in value.items()}


def refusal(kind: str, config: Config, why: str) -> CheckpointError:
    return CheckpointError(
        f"The {kind} layer {config.get('name')!r} {why}. Or build the model in Keras 3, and fill "
        "it with `load_weights` or `convert --model`."
    )


def _from_merge(old: Config) -> tuple[str, Config]:
    mode, config = old.get("mode"), {"name": old.get("name")}
    if mode == "concat":
        config["axis"] = old.get("concat_axis", -1)
    elif mode in ("dot", "cos"):
        config["axes"] = old.get("dot_axes", -1)
    return _KERAS1_MERGES.get(mode, "Merge") if isinstance(mode, str) else "Merge", config


def _from_keras1(kind: str, old: Config) -> tuple[str, Config]:
    config = {
        _KERAS1_ARGUMENTS.get(key, key): value
        for key, value in old.items()
        if not key.endswith("init") and key not in ("consume_less", "initial_weights")
    }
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
    kind = {"TimeDistributedDense": "Dense", "Deconvolution2D": "Conv2DTranspose"}.get(kind, kind)
    return re.sub(r"(Atrous)?Convolution", "Conv", kind), config
