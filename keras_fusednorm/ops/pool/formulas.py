"""The framework's own pooling, after the stage."""

from keras import ops

from keras_fusednorm.backend import Tensor, Tensors
from keras_fusednorm.backend.base import Names
from keras_fusednorm.engines.base import Style
from keras_fusednorm.ops.pool.settings import PoolSettings
from keras_fusednorm.ops.windows.formulas import around


def forward(chain: PoolSettings, tensors: Tensors, wanted: Names, style: Style) -> Tensors:
    def pool(x: Tensor, dtype: str) -> Tensor:
        function = ops.max_pool if chain.is_max else ops.average_pool
        strides = tuple(window.stride for window in chain.windows.values())
        return function(x, chain.size, strides, "same" if chain.same else "valid", "channels_last")

    return around(chain, pool, tensors, style)
