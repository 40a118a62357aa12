"""Writes a call of each kernel, with its results, for replay.cc: `record.py FILE`.

It runs on JAX, where the optimizer's kernel gives its results as the others do.
"""

import re
import struct
import sys

import numpy as np
from keras import ops

import keras_fusednorm as kf
from keras_fusednorm.backend import backend, library
from tests import frameworks
from tests.backend.test_native import dense_chain, workload
from tests.helpers import ROOT, normal, tensor

# As `DType` in csrc/core/call.h.
DTYPES = ["float32", "float64", "float16", "bfloat16", "bool", "int32", "int64"]


def numbers(*values):
    return struct.pack(f"{len(values)}q", *values)


def record(file, call, seen):
    def recording(name, inputs, outputs, settings, lines=""):
        results = call(name, inputs, outputs, settings, lines)
        seen.add(name)
        text = library.signature(name, inputs, outputs, settings, 3) + lines
        signature = text.replace(f";{library.instruction_set()};", ";neon;").encode()
        file.write(numbers(len(signature)) + signature + numbers(len(inputs), len(results)))
        for value in map(ops.convert_to_numpy, [*inputs.values(), *results.values()]):
            file.write(numbers(value.nbytes) + value.tobytes())
            dtype = value.dtype.name.replace("uint", "int")  # The hosts take both alike.
            file.write(numbers(DTYPES.index(dtype), value.ndim, *value.shape))
        return results

    return recording


if __name__ == "__main__":
    seen = set()
    with open(sys.argv[1], "wb") as file:
        backend.call_kernel = record(file, backend.call_kernel, seen)
        frameworks.eager(lambda: workload()(0))
        dense_chain()(normal((1, 27, 37, 96)))  # One call for all of its kernels.
        for dtype in ("float16", "bfloat16"):
            x = tensor(np.geomspace(1e-4, 1e4, 4097).reshape(-1, 17), dtype)
            kf.ops.rms_norm(x, normal(17))
    tables = "".join(path.read_text() for path in (ROOT / "csrc" / "kernels").glob("*.inc"))
    tables = "".join(re.findall(r"kKernels.*?\};", tables, re.DOTALL))
    kernels = set(re.findall(r'"(\w+)"', tables))
    assert kernels and seen >= kernels, f"No call of {kernels - seen} was recorded."
