"""Calls a kernel on PyTorch's memory, and lets `torch.compile` put such a call in its graph."""

import ctypes
import itertools
import struct
import sys
from collections.abc import Mapping, Sequence

import torch

from keras_fusednorm.backend import cpus, library
from keras_fusednorm.backend.base import Spec, Tensors
from keras_fusednorm.backend.torch.plain import are_plain

# In the order of `DType` in csrc/core/call.h.
_DTYPES = (
    torch.float32,
    torch.float64,
    torch.float16,
    torch.bfloat16,
    torch.bool,
    torch.int32,
    torch.int64,
)
_CODES = {dtype: code for code, dtype in enumerate(_DTYPES)}
# Asking for a writable address would copy memory that a tensor shares with its lazy clone.
address_of = getattr(torch.Tensor, "const_data_ptr", torch.Tensor.data_ptr)


def threads() -> int:
    # OpenMP may have pinned the calling thread to one core, and its other threads to the others.
    return min(torch.get_num_threads(), cpus.quota() if _SHARES_THREADS else cpus.available())


def call(
    name: str, inputs: Tensors, outputs: Mapping[str, Spec], settings: Mapping[str, float]
) -> Tensors:
    if not torch.compiler.is_compiling() and are_plain(*inputs.values()):
        return run(name, inputs, outputs, settings)
    # PyTorch's dispatcher records this op where it has to, and hands it plain tensors only.
    results = _opaque(
        list(inputs.values()),
        ";".join([name, ",".join(inputs), ",".join(outputs), ",".join(settings)]),
        [float(value) for value in settings.values()],
        [n for shape, dtype in outputs.values() for n in (_CODES[dtype], len(shape), *shape)],
    )
    return dict(zip(outputs, results))


def run(
    name: str,
    inputs: Tensors,
    outputs: Mapping[str, Spec],
    settings: Mapping[str, float],
    lines: str = "",
) -> Tensors:
    """For plain tensors."""
    given, results, words = [], {}, list[int]()
    for key, tensor in inputs.items():
        if not tensor.is_cpu:
            raise ValueError(
                f"The input is on the CPU, but `{key}` is on {tensor.device}. "
                "Move them to one device."
            )
        address = address_of(tensor)
        is_odd = not address or tensor.storage_offset()
        if is_odd and tensor.numel() and not tensor.untyped_storage().nbytes():  # As under FSDP.
            raise ValueError(f"The memory of `{key}` has been freed. Gather it before the call.")
        if not tensor.is_contiguous():
            tensor = tensor.contiguous()
            address = address_of(tensor)
        given.append(tensor)
        shape = tensor.shape
        words += (address, _CODES.get(tensor.dtype, len(_CODES)), len(shape), *shape)
    for key, (shape, dtype) in outputs.items():
        results[key] = tensor = given[0].new_empty(shape, dtype=dtype)
        words += (tensor.data_ptr(), _CODES[dtype], len(shape), *shape)
    signature = library.signature(name, inputs, outputs, settings, threads()) + lines
    if problem := library.get().functions.fusednorm_run(
        signature.encode(), struct.pack(f"{len(words)}q", *words), len(given), len(results)
    ):
        raise ValueError(problem.decode())
    return results


@torch.library.custom_op(
    "fusednorm::kernel",
    mutates_args=(),
    device_types="cpu",
    schema="(Tensor[] inputs, str names, float[] values, SymInt[] specs) -> Tensor[]",
)
def _opaque(
    inputs: Sequence[torch.Tensor], names: str, values: Sequence[float], specs: Sequence[int]
) -> list[torch.Tensor]:
    name, *lists = names.split(";")
    given, wanted, settings = (text.split(",") for text in lists)
    results = run(
        name,
        dict(zip(given, inputs)),
        dict(zip(wanted, _specs(specs))),
        dict(zip(settings, values)),
    )
    return list(results.values())


@_opaque.register_fake
def _shapes(
    inputs: Sequence[torch.Tensor], names: str, values: Sequence[float], specs: Sequence[int]
) -> list[torch.Tensor]:
    return [inputs[0].new_empty(shape, dtype=dtype) for shape, dtype in _specs(specs)]


def _specs(flat: Sequence[int]) -> list[Spec]:
    numbers = iter(flat)
    return [Spec(list(itertools.islice(numbers, next(numbers))), _DTYPES[code]) for code in numbers]


def _share_openmp_threads() -> bool:
    """Whether the kernels now run on PyTorch's threads."""
    if library.WHY_MISSING or not torch.backends.openmp.is_available():
        return False
    # Windows finds a function only in the library that defines it.
    is_windows = sys.platform == "win32"
    runtime = ctypes.CDLL("libiomp5md.dll" if is_windows else torch._C.__file__)
    ways_in = [getattr(runtime, name, None) for name in ("GOMP_parallel", "__kmpc_fork_call")]
    library.get().functions.fusednorm_use_openmp(*ways_in)
    return any(ways_in)


_SHARES_THREADS = _share_openmp_threads()
