"""The kernels take the threads and the memory that the manual says."""

import os
import sys
import textwrap

import pytest

from keras_fusednorm.backend import backend, cpus
from tests.frameworks import only_on
from tests.helpers import python

pytestmark = [
    pytest.mark.usefixtures("native"),
    pytest.mark.skipif(sys.platform != "linux", reason="reads /proc"),
]
HEAD = """
import ctypes, gc, os, keras, torch
import keras_fusednorm as kf
from keras_fusednorm.backend import backend, cpus

def mib(field):
    lines = open("/proc/self/status").read().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1024
"""


def measured(code, **environment):
    return [*map(float, python(HEAD + textwrap.dedent(code), **environment).stdout.split())]


@pytest.mark.slow
@only_on("torch")
def test_a_step_starts_no_threads_and_pinned_ones_all_count():
    """GCC's OpenMP ends the threads that a smaller team leaves out, and starts them again."""
    code = """
        cpus.quota = lambda: 8
        torch.set_num_threads(8)
        x, large, seen = torch.randn(48, 4096), torch.randn(1 << 20), []
        for _ in range(20):
            kf.ops.layer_norm(x), large.exp()
            seen.append(set(os.listdir("/proc/self/task")))
        print(len(set().union(*seen) - seen[0]), backend.threads())
    """
    assert measured(code, OMP_WAIT_POLICY="passive", OMP_PROC_BIND="true") == [0, 8]


@only_on("jax")
@pytest.mark.parametrize(
    ("name", "value", "threads"),
    [
        ("NPROC", "3", 3),
        ("PJRT_NPROC", "2", 2),
        ("NPROC", "99", 8),
        ("XLA_FLAGS", "--xla_cpu_multi_thread_eigen=false intra_op_parallelism_threads=1", 1),
    ],
)
def test_the_kernels_keep_to_xlas_limit(name, value, threads, monkeypatch):
    monkeypatch.setattr(cpus, "available", lambda: 8)
    monkeypatch.setattr(os, "environ", {name: value})
    assert backend.threads() == threads


@pytest.mark.slow
@only_on("torch")
def test_memory():
    """With one head of keys the scores would be 128 MiB, and the query is 16."""
    code = """
        def attend(length):
            query, key = (torch.randn(1, length, heads, 256) for heads in (8, 1))
            kf.ops.attention(query.requires_grad_(), key, key).sum().backward()

        def resident():
            gc.collect(), ctypes.CDLL(None).malloc_trim(0)
            return mib("VmRSS")

        attend(128)
        before = resident()
        attend(2048)
        print(mib("VmHWM") - before)

        for layer, shape in (
            (keras.layers.Dense(64), (32, 200_000)),
            (keras.layers.Conv1D(64, 1000), (1, 1100, 64)),
        ):
            x = torch.ones(shape)
            layer.build(shape)
            before = resident()
            kf.accelerate(layer, "native")(x)
            print((resident() - before) / backend.threads())
    """
    attention, *kept = measured(code)
    assert attention < 6 * 16 and max(kept) < 16


@pytest.mark.slow
@only_on("torch")
def test_accelerating_does_not_import_tensorflow():
    code = """
        import sys
        model = keras.Sequential([keras.layers.Conv2D(8, 3), keras.layers.BatchNormalization()])
        kf.accelerate(model)(torch.ones(2, 8, 8, 8))
        print(int("tensorflow" in sys.modules))
    """
    assert measured(code) == [0]
