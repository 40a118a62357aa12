"""The layers: arguments, variables and configs. Importing this registers them all with Keras."""

from keras_fusednorm.layers.batch_normalization import FusedBatchNormalization
from keras_fusednorm.layers.group_normalization import FusedGroupNormalization
from keras_fusednorm.layers.layer_normalization import (
    FusedLayerNormalization,
    FusedRMSNormalization,
)
from keras_fusednorm.layers.local_response_normalization import LocalResponseNormalization
from keras_fusednorm.layers.packed_batch_normalization import PackedBatchNormalization
from keras_fusednorm.layers.packed_rnn import PackedGRU, PackedLSTM, PackedSimpleRNN
from keras_fusednorm.layers.placeholder import Unmasked

__all__ = [
    "FusedBatchNormalization",
    "FusedGroupNormalization",
    "FusedLayerNormalization",
    "FusedRMSNormalization",
    "LocalResponseNormalization",
    "PackedBatchNormalization",
    "PackedGRU",
    "PackedLSTM",
    "PackedSimpleRNN",
    "Unmasked",
]
