"""Calls csrc/kernels/pool.inc. Backward finds each maximum again, so only x is kept for it."""

from keras_fusednorm.backend import Spec, Tensor, Tensors, backend
from keras_fusednorm.backend.base import Names
from keras_fusednorm.ops.arguments import dtype_of
from keras_fusednorm.ops.calling import call_kernel
from keras_fusednorm.ops.pool.settings import PoolSettings
from keras_fusednorm.ops.windows import kernel as shared


@shared.in_full_precision
def forward(chain: PoolSettings, tensors: Tensors, wanted: Names) -> Tensors:
    x = tensors["x"]
    results = shared.statistics(chain.before, tensors, wanted)
    inputs = shared.operands(tensors | results, chain.before)
    outputs = {"y": Spec(chain.output_shape(x.shape), x.dtype)}
    return results | call_kernel("pool_forward", inputs, outputs, _settings(chain, x))


@shared.in_full_precision
def backward(chain: PoolSettings, tensors: Tensors, wanted: Names) -> Tensors:
    x = tensors["x"]
    inputs = shared.operands(tensors, chain.before) | {"dy": tensors["dy"]}
    return shared.go_back("pool_backward", chain, inputs, wanted, _settings(chain, x))


def _settings(chain: PoolSettings, x: Tensor) -> dict[str, float]:
    strides = (chain.rows.stride, chain.columns.stride)
    of_nan = backend.max_pool_of_nan(chain.size, strides, dtype_of(x)) if chain.is_max else 0
    own = {"row_taps": chain.size[0], "column_taps": chain.size[1], "max": chain.is_max}
    return shared.settings_of(chain) | own | {"of_nan": of_nan}
