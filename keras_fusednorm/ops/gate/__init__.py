"""The two ends of a squeeze-and-excite block, on images or sequences with their channels last."""

import math

from keras import ops

from keras_fusednorm.backend import Tensor, backend
from keras_fusednorm.engines.base import Engine
from keras_fusednorm.ops import arguments
from keras_fusednorm.ops.gate.op import Excite, Squeeze


@backend.untraced
def squeeze(engine: Engine, x: Tensor) -> tuple[Tensor, Tensor]:
    """x again, and its mean over the pixels. Backward then adds their gradients in one pass."""
    results = engine.run(Squeeze(), {"x": x})
    pixels = math.prod(ops.shape(x)[1:-1])
    mean = results["sums"] / arguments.as_tensor(pixels, arguments.dtype_of(results["sums"]))
    return results["y"], arguments.as_tensor(mean, arguments.dtype_of(x))


@backend.untraced
def excite(engine: Engine, x: Tensor, scale: Tensor) -> Tensor:
    """x times a factor for each sample and channel."""
    scale = arguments.as_tensor(scale, arguments.at_least_float32(arguments.dtype_of(x)))
    return engine.run(Excite(), {"x": x, "scale": ops.reshape(scale, (-1, x.shape[-1]))})["y"]
