"""Fused normalization layers for Keras 3, with checkpoints that interchange with the stock ones."""

from keras_fusednorm import cudnn, engines, ops, testing
from keras_fusednorm.chains.accelerate import accelerate
from keras_fusednorm.chains.declared import declare_rms_norm
from keras_fusednorm.engines.override import kernels
from keras_fusednorm.errors import (
    CheckpointError,
    EngineUnavailableError,
    LoadWarning,
    OptimizerStateWarning,
    SlowEngineWarning,
)
from keras_fusednorm.explaining.explain import explain
from keras_fusednorm.gradient_normalization import GradientNormalization, normalize_gradients
from keras_fusednorm.layers.batch_normalization import FusedBatchNormalization
from keras_fusednorm.layers.group_normalization import FusedGroupNormalization
from keras_fusednorm.layers.layer_normalization import (
    FusedLayerNormalization,
    FusedRMSNormalization,
)
from keras_fusednorm.layers.local_response_normalization import LocalResponseNormalization
from keras_fusednorm.layers.packed_batch_normalization import PackedBatchNormalization
from keras_fusednorm.layers.packed_rnn import PackedGRU, PackedLSTM, PackedSimpleRNN
from keras_fusednorm.packing.layout import Field
from keras_fusednorm.packing.saveable import SaveableLayer
from keras_fusednorm.rewrites.fold import fold
from keras_fusednorm.rewrites.fuse import fuse
from keras_fusednorm.rewrites.unfuse import unfuse
from keras_fusednorm.weights.load import load_weights
from keras_fusednorm.weights.load_model import load_model
from keras_fusednorm.weights.pytorch.export import to_state_dict
from keras_fusednorm.weights.report import LoadReport

__version__ = "0.4.0"

__all__ = [
    "CheckpointError",
    "EngineUnavailableError",
    "Field",
    "FusedBatchNormalization",
    "FusedGroupNormalization",
    "FusedLayerNormalization",
    "FusedRMSNormalization",
    "GradientNormalization",
    "LoadReport",
    "LoadWarning",
    "LocalResponseNormalization",
    "OptimizerStateWarning",
    "PackedBatchNormalization",
    "PackedGRU",
    "PackedLSTM",
    "PackedSimpleRNN",
    "SaveableLayer",
    "SlowEngineWarning",
    "accelerate",
    "cudnn",
    "declare_rms_norm",
    "engines",
    "explain",
    "fold",
    "fuse",
    "kernels",
    "load_model",
    "load_weights",
    "normalize_gradients",
    "ops",
    "testing",
    "to_state_dict",
    "unfuse",
]
