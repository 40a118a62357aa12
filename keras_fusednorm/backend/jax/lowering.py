"""A primitive that becomes a kernel or its formulas only when it is lowered.

JAX keeps a trace, and may lower it again for a GPU, for an export, or for a sharded batch.
"""

import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import jax.extend
import jax.numpy as jnp
from jax.experimental.custom_partitioning import custom_partitioning
from jax.interpreters import batching, mlir
from jax.sharding import NamedSharding, PartitionSpec

from keras_fusednorm._private import private
from keras_fusednorm.backend.base import Names, Pass, Tensor, Tensors


class _Call(NamedTuple):
    work: Pass
    inputs: Names
    outputs: Names
    shapes: tuple[jax.ShapeDtypeStruct, ...]
    setting: Hashable  # What else the kernel's call depends on, for JAX's caches.

    def __str__(self) -> str:
        return ", ".join(self.outputs)

    def by_kernel(self, *operands: Tensor) -> list[Tensor]:
        results = self.work.by_kernel(dict(zip(self.inputs, operands)))
        return [results[name] for name in self.outputs]

    def by_formulas(self, *operands: Tensor) -> list[Tensor]:
        results = self.work.by_formulas(dict(zip(self.inputs, operands)))
        return [
            results[name].astype(like.dtype)
            if name in results
            else jnp.full(like.shape, jnp.nan, like.dtype)
            for name, like in zip(self.outputs, self.shapes)
        ]


def run(work: Pass, inputs: Tensors, setting: Hashable) -> Tensors:
    if all(map(_is_on_one_device, inputs.values())):
        return work.by_kernel(inputs)
    shapes = jax.eval_shape(lambda tensors: work.by_kernel(tensors), inputs)
    outputs = tuple(jax.ShapeDtypeStruct(like.shape, like.dtype) for like in shapes.values())
    call = _Call(work, tuple(inputs), tuple(shapes), outputs, setting)
    return dict(zip(call.outputs, _pass.bind(*inputs.values(), call=call)))


def _is_on_one_device(x: Tensor) -> bool:
    if isinstance(x, jax.core.Tracer):
        return False
    return not isinstance(x, jax.Array) or len(x.devices()) == 1


def _on_a_cpu(context: Any, *operands: Any, call: _Call) -> Any:
    module = context.module_context
    is_spread = getattr(module.axis_context, "num_devices", 1) > 1
    function: Callable[..., Any] = _on_each_device(call) if is_spread else call.by_kernel
    can_spread = call.work.splits and getattr(module.axis_context, "device_assignment", None)
    if module.lowering_parameters.for_export or (is_spread and not can_spread):
        function = call.by_formulas
    return mlir.lower_fun(function, multiple_results=True)(context, *operands)


def _elsewhere(context: Any, *operands: Any, call: _Call) -> Any:
    return mlir.lower_fun(call.by_formulas, multiple_results=True)(context, *operands)


def _on_each_device(call: _Call) -> Callable[..., Any]:
    """Each device runs the kernel on its part of the batch. The weights' gradients are summed."""
    work = call.work
    main = [work.batch_axis(name) for name in call.inputs].index(0)

    def laid_out(mesh: Any, operands: Any, names: Names) -> list[NamedSharding]:
        axes = (*getattr(operands[main].sharding, "spec", ()), None)[0]
        places = map(work.batch_axis, names)
        specs = (
            PartitionSpec() if at is None else PartitionSpec(*[None] * at, axes) for at in places
        )
        return [NamedSharding(mesh, spec) for spec in specs]

    def partition(mesh: Any, operands: Any, results: Any) -> tuple[Any, ...]:
        given = laid_out(mesh, operands, call.inputs)
        axes = given[main].spec[0]

        def on_part(*parts: Tensor) -> list[Tensor]:
            found = zip(call.outputs, call.by_kernel(*parts))
            return [
                jax.lax.psum(y, axes) if axes and work.is_summed(name) else y for name, y in found
            ]

        return mesh, on_part, laid_out(mesh, operands, call.outputs), tuple(given)

    def spread(*operands: Tensor) -> list[Tensor]:
        def factors(names: Names, tensors: Any, side: str) -> str:
            """The batch is the one axis that the tensors share."""
            return ", ".join(
                " ".join(
                    "batch" if axis == work.batch_axis(name) else f"{side}{i}_{axis}"
                    for axis in range(x.ndim)
                )
                for i, (name, x) in enumerate(zip(names, tensors))
            )

        given, made = factors(call.inputs, operands, "a"), factors(call.outputs, call.shapes, "b")
        function = custom_partitioning(lambda *parts: call.by_kernel(*parts))
        function.def_partition(
            partition=partition,
            infer_sharding_from_operands=lambda mesh, given, _: laid_out(mesh, given, call.outputs),
            sharding_rule=f"{given} -> {made}",
        )
        return list(function(*operands))

    return spread


def _batched(operands: Any, axes: Any, *, call: _Call) -> Any:
    """The kernel runs once for each member."""
    mapped = [jnp.moveaxis(x, axis, 0) for x, axis in zip(operands, axes) if axis is not None]

    def one(members: list[Tensor]) -> Any:
        rest = iter(members)
        return _pass.bind(
            *(x if axis is None else next(rest) for x, axis in zip(operands, axes)), call=call
        )

    outputs = jax.lax.map(one, mapped)
    return outputs, [0] * len(outputs)


@functools.lru_cache(maxsize=256)
def _compiled(call: _Call) -> Callable[..., Any]:
    return jax.jit(functools.partial(_pass.bind, call=call))


def _run_now(*operands: Tensor, call: _Call) -> Any:
    with jax.disable_jit(False):  # The primitive can run only by being lowered.
        return _compiled(call)(*operands)


_pass = jax.extend.core.Primitive("fusednorm_pass")
_pass.multiple_results = True
_pass.def_impl(_run_now)
_pass.def_abstract_eval(
    lambda *_, call: [jax.core.ShapedArray(s.shape, s.dtype) for s in call.shapes]
)
mlir.register_lowering(_pass, _elsewhere)
mlir.register_lowering(_pass, _on_a_cpu, platform="cpu")
batching.primitive_batchers[_pass] = _batched
# JAX names the devices only to the primitives in this set. Without it, a sharded batch takes the
# formulas.
if _told_devices := private("jax._src.dispatch", "prim_requires_devices_during_lowering", "Speed"):
    _told_devices.add(_pass)
