"""Where this processor lets the framework compute matrix products faster than the kernels do."""

from keras_fusednorm.backend import backend, library
from keras_fusednorm.engines.base import Use


def why_slower(use: Use, is_plain_product: bool = False) -> str | None:
    """A plain product does just the multiplications that the framework would."""
    is_half = use.dtype in ("float16", "bfloat16")
    if is_half and library.multiplies_in(use.dtype) and backend.uses_half_instructions():
        return (
            "the framework is faster in half precision, for which this processor has instructions"
        )
    if library.instruction_set() == "baseline":
        return "the framework is faster on a processor without AVX2"
    # On ARM a framework may reach a matrix unit, so a kernel must save a pass over memory.
    if library.instruction_set() == "neon" and is_plain_product and not use.has_steps:
        return "on ARM the framework keeps a plain product"
    if use.is_channels_first:
        return "the framework is faster with channels first"
    return None
