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
    strides = tuple(window.stride for window in chain.windows.values())
    of_nan = backend.max_pool_of_nan(chain.size, strides, dtype_of(x)) if chain.is_max else 0
    taps = dict(zip(("column_taps", "row_taps", "slice_taps"), chain.size[::-1]))
    return shared.settings_of(chain) | taps | {"max": chain.is_max, "of_nan": of_nan}
