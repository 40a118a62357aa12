"""Everything that JAX can do with a function, beside the stock layers."""

import shutil
import subprocess

import jax
import jax.numpy as jnp
import keras
import numpy as np
import pytest
from keras import layers

import keras_fusednorm as kf
from keras_fusednorm.backend import Spec, backend
from tests.helpers import ROOT, array, assert_close, canonical, normal, scramble
from tests.pairs import SHAPE, STACKS, pair

X = array(SHAPE)
X[0, 3:] = 0


def grad(f):
    return jax.grad(lambda x: jnp.sum(jnp.sin(f(x)) * X))


def over_a_batch(f):
    return lambda x: jax.vmap(f)(jnp.stack([x, 2 * x]))[1]


def tangent(f):
    return lambda x: jax.jvp(f, (x,), (jnp.array(X[::-1]),))[1]


TRANSFORMS = {
    "jvp": tangent,
    "vmap": over_a_batch,
    "vmap of grad": lambda f: over_a_batch(grad(f)),
    "grad of vmap": lambda f: grad(over_a_batch(f)),
    "second": lambda f: grad(grad(f)),
    "hessian vector": lambda f: tangent(grad(f)),
    "grad of jvp": lambda f: grad(tangent(f)),
    "jvp of jvp": lambda f: tangent(tangent(f)),
    "jacfwd": jax.jacfwd,
    "jacrev": jax.jacrev,
    "checkpoint": lambda f: grad(jax.checkpoint(f)),
    "grad of jit": lambda f: grad(jax.jit(f)),
    "scan": lambda f: grad(lambda x: jax.lax.scan(lambda x, _: (f(x), None), x, length=2)[0]),
    "cond": lambda f: grad(lambda x: jax.lax.cond(x[0, 0, 0] < 9, f, lambda x: x, x)),
}


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("name", STACKS)
@pytest.mark.parametrize("engine_name", ["native", "xla"])
@pytest.mark.matrix
def test_transforms(native, ran, name, transform, engine_name):
    actual, expected = (jax.jit(TRANSFORMS[transform](f))(X) for f in pair(name, engine_name))
    assert {engine for engine, _ in ran} == {engine_name}
    assert_close(actual, expected, 1e-4)


def test_known_higher_derivatives(own_engine):
    first = jax.grad(lambda x: kf.ops.batch_norm(x[:, None], engine=own_engine).y[0, 0])
    x = jnp.array([0.0, 1, 3])
    expected = [
        np.array([0.2292036, -0.3434622, 0.1142585]),
        np.array([0.1963340, -0.1797768, -0.0165572]),
    ]
    assert_close([first(x), jax.grad(lambda x: first(x)[0])(x)], expected)


@pytest.mark.parametrize("name", ["batch", "layer", "chain"])
def test_a_gradient_calls_the_kernels_and_an_export_does_not(native, name):
    fast, stock = pair(name)
    text = jax.jit(grad(fast)).lower(X).as_text()
    assert "_forward;" in text and "_backward;" in text
    exported = jax.export.export(jax.jit(fast))(X)
    assert "@fusednorm" in text and "@fusednorm" not in exported.mlir_module()
    assert_close(exported.call(X), stock(X))


@pytest.mark.parametrize("name", ["auto", "native"])
def test_statistics_are_those_of_the_whole_batch_across_devices(native, ran, name):
    x, y = (
        array((16, 5, 3)) + np.arange(16, dtype="float32")[:, None, None],
        array((16, 3, 3), seed=1),
    )

    def trained(norm):
        stack = [
            norm,
            layers.ReLU(),
            layers.DepthwiseConv1D(3, use_bias=False),
            layers.BatchNormalization(),
        ]
        model = scramble(keras.Sequential([keras.Input((5, 3)), *stack]))
        kf.accelerate(model, name, enabled=keras.distribution.distribution() is not None)
        model.compile(keras.optimizers.SGD(0.1), "mse")
        model.fit(x, y, batch_size=8, epochs=2, shuffle=False, verbose=0)
        return canonical(model)

    expected = trained(layers.BatchNormalization())
    with keras.distribution.DataParallel(devices=keras.distribution.list_devices("cpu")).scope():
        assert_close(
            trained(kf.FusedBatchNormalization(synchronized=True, engine=name)), expected, 1e-4
        )
    assert (("xla", "batch_norm") if name == "auto" else (name, "depthwise_conv")) in ran


@pytest.mark.skipif(not hasattr(jax, "shard_map"), reason="experimental in this JAX")
def test_inside_shard_map():
    mesh, spec = jax.sharding.Mesh(jax.devices(), "batch"), jax.sharding.PartitionSpec("batch")
    x = normal((4, *SHAPE[1:]))
    actual, expected = (
        jax.grad(
            lambda x, f=f: jnp.sum(
                jax.shard_map(f, mesh=mesh, in_specs=spec, out_specs=spec)(x) ** 3
            )
        )(x)
        for f in pair("group")
    )
    assert_close(actual, expected)


def test_a_trace_for_another_device_gets_no_kernel(native, monkeypatch):
    """No GPU runs here. The trace goes by the default back end."""
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    for name in ("batch", "layer", "chain", "lstm"):
        fast, stock = pair(name)
        assert "fusednorm(" not in jax.jit(grad(fast)).lower(X).as_text()
        assert_close(jax.jit(grad(fast))(X), grad(stock)(X), 1e-4)


@pytest.mark.parametrize("change", ["input", "output"])
def test_a_malformed_call_raises(native, change):
    x, settings = normal((2, 3)), {"axis": 1, "size": 1, "k": 1, "alpha": 1, "beta": 1}
    inputs = {"x": x, "dy": x[:1] if change == "input" else x}
    with pytest.raises(Exception, match="must have shape"):
        outputs = {"result": Spec((1, 3) if change == "output" else x.shape, x.dtype)}
        backend.call_kernel("lrn", inputs, outputs, settings)["result"].block_until_ready()


@pytest.mark.skipif(
    not shutil.which("g++") or not (ROOT / "csrc").exists(), reason="needs g++ and the sources"
)
def test_our_declarations_agree_with_jaxlibs_header():
    structures = {
        "CallFrame CallFrame": ["api", "stage", "args", "rets", "attrs"],
        "Buffer Buffer": ["dtype", "data", "rank", "dims"],
        "Buffers Args": ["size", "items args"],
        "Attributes Attrs": ["size", "types", "attrs"],
        "Api Api": ["api_version", "create_error XLA_FFI_Error_Create"],
        "Metadata Metadata": ["api_version", "traits"],
        "MetadataExtension Metadata_Extension": ["metadata"],
        "ErrorArguments Error_Create_Args": ["message", "errc"],
    }
    constants = {f"k{n}": f"DataType_{n.upper()}" for n in ("Pred", "F16", "F32", "F64", "BF16")}
    constants |= {"kExecuteStage": "ExecutionStage_EXECUTE", "kStringAttribute": "AttrType_STRING"}
    claims = [f"int({ours}) == int(XLA_FFI_{theirs})" for ours, theirs in constants.items()]
    for names, fields in structures.items():
        ours, theirs = names.split()
        claims += [
            f"offsetof({ours}, {f.split()[0]}) == offsetof(XLA_FFI_{theirs}, {f.split()[-1]})"
            for f in fields
        ]
    source = '#include "xla/ffi/api/c_api.h"\n#include "hosts/xla_api.h"\n'
    source += "using namespace fusednorm::xla;\n"
    source += "".join(f"static_assert({claim});\n" for claim in claims)
    command = ["g++", "-std=c++17", "-fsyntax-only", "-fpermissive", "-w", "-xc++", "-"]
    includes = [f"-I{jax.ffi.include_dir()}", f"-I{ROOT / 'csrc'}"]
    result = subprocess.run([*command, *includes], input=source, text=True, capture_output=True)
    assert result.returncode == 0, result.stderr
