"""The raw kernels: threads, forks, huge tensors and malformed arguments."""

import concurrent.futures
import locale
import os
import shutil
import subprocess
import sys

import keras
import numpy as np
import pytest
from keras import layers, ops

import keras_fusednorm as kf
from keras_fusednorm import engines
from keras_fusednorm.backend import Spec, backend, cpus, library
from keras_fusednorm.ops import gate
from keras_fusednorm.ops.cross_entropy.op import CrossEntropy
from keras_fusednorm.ops.dropout import op as dropout
from keras_fusednorm.ops.lstm_gates.op import LstmGates
from tests.frameworks import BACKEND
from tests.helpers import assert_close, assert_same, normal, python, scramble, wide, with_gradients

pytestmark = pytest.mark.usefixtures("native")


def chain(channels):
    stack = [
        layers.BatchNormalization(),
        layers.ReLU(),
        layers.DepthwiseConv1D(3),
        layers.BatchNormalization(),
    ]
    return kf.accelerate(scramble(keras.Sequential([keras.Input((None, channels)), *stack])))


def gated(x):
    engine = engines._ENGINES["native"]
    return gate.excite(engine, *gate.squeeze(engine, x))


def dense_chain():
    parts = [
        layers.Conv2D(80, 3),
        layers.BatchNormalization(),
        layers.MaxPooling2D(3, 2),
        layers.Conv2DTranspose(20, 3, 2),
    ]
    return kf.accelerate(scramble(keras.Sequential([keras.Input((27, 37, 96)), *parts])), "native")


def wide_chain():
    parts = [layers.Reshape((3, 3, 288))]
    for filters in (272, 260):
        parts += [layers.Conv2D(filters, 3, padding="same"), layers.BatchNormalization()]
    return kf.accelerate(scramble(keras.Sequential([keras.Input((27, 96)), *parts])), "native")


def attend(x):
    """Few heads of keys, so that several tasks share each."""
    query, shared = ops.reshape(x[:2], (2, 999, 4, 24)), x[2:, :700, None, :24]
    return kf.ops.attention(query, shared, 2 * shared, is_causal=True, engine="native")


def with_holes(x):
    """As images of which Winograd's method leaves some outputs and a channel to the direct one."""
    is_kept = np.ones((4, 27, 37, 96), "float32")
    is_kept[:, 3:9, 5:20] = is_kept[:, 1:, :, 70] = 0
    return ops.reshape(x, is_kept.shape) * ops.array(is_kept)


def classified(x):
    labels = ops.array(np.arange(np.prod(x.shape[:2]), dtype="float32").reshape(x.shape[:2]) % 3)
    return engines.NATIVE.run(CrossEntropy(0.1), {"logits": x, "labels": labels})["y"]


def dropped(x):
    kept = dropout.choose(engines.NATIVE, tuple(x.shape), "float32", 0.3, 7)
    return engines.NATIVE.run(dropout.Dropout(0.3), {"x": x, "kept": kept})["y"]


def through_gates(x):
    results = engines.NATIVE.run(LstmGates(), {"x": x, "recurrent": x * x, "c": x[..., ::4]})
    return results["y"] + results["next_c"]


def volume_chain():
    parts = [
        layers.Reshape((3, 9, 37, 96)),
        layers.Conv3D(17, 3, padding="same"),
        layers.BatchNormalization(),
        layers.MaxPooling3D(2),
    ]
    return kf.accelerate(scramble(keras.Sequential([keras.Input((999, 96)), *parts])), "native")


def updated(x):
    variable = keras.Variable(x + 0)
    kf.accelerate(keras.optimizers.AdamW(0.1)).apply([x * x], [variable])
    return variable.value


def workload():
    """A function of a seed, large enough for every kernel to use its threads."""
    convolution, narrow, broad = chain(96), kf.PackedLSTM(24), kf.PackedGRU(400)
    narrow.build((None, None, 96)), broad.build((None, None, 96))
    dense, deep, volume = dense_chain(), wide_chain(), volume_chain()
    functions = [
        (lambda x: deep(x[:, :27], training=True), deep.trainable_weights),
        (lambda x: dense(with_holes(x), training=True), dense.trainable_weights),
        (lambda x: volume(x[:2], training=True), volume.trainable_weights),
        (attend, []),
        *((function, []) for function in (classified, dropped, through_gates)),
        (lambda x: kf.ops.batch_norm(x, activation="swish", residual=x).y, []),
        (lambda x: kf.ops.batch_norm(x, axis=1).y, []),
        (lambda x: kf.ops.group_norm(x, groups=3).y, []),
        (lambda x: kf.ops.layer_norm(x, x[0, 0], pre_add=x), []),
        (kf.ops.local_response_norm, []),
        (gated, []),
        (lambda x: convolution(x, training=True), convolution.trainable_weights),
        (lambda x: narrow(ops.reshape(x, (37, 108, 96))), narrow.weights),
        (lambda x: broad(x[:2, :9]), broad.weights),
    ]

    def run(seed):
        x, tiny = normal((4, 999, 96), seed=seed), normal((4, 999, 96), seed=seed, std=1e-38)
        results = [
            t for function, weights in functions for t in with_gradients(function, [x], weights)
        ]
        return [*results, kf.ops.local_response_norm(tiny), updated(x)]

    return run


@pytest.mark.matrix
def test_results_do_not_depend_on_the_thread_count(isa, monkeypatch):
    run, runs, signature = workload(), [], library.signature
    for threads in (1, 2, 7, 64):
        monkeypatch.setattr(library, "signature", lambda *a, n=threads: signature(*a[:-1], n))
        runs.append(run(0))
    for other in runs[1:]:
        assert_same(other, runs[0])


def test_many_callers_at_once(monkeypatch):
    run, signature = workload(), library.signature
    monkeypatch.setattr(library, "signature", lambda *a: signature(*a[:-1], 4))
    expected = [run(seed) for seed in range(2)]
    with concurrent.futures.ThreadPoolExecutor(5) as pool:
        for index, results in enumerate(pool.map(run, [0, 1] * 3)):
            assert_same(results, expected[index % 2])


@pytest.mark.parametrize("kind", ["batch", "layer", "depthwise"])
def test_inputs_are_never_overwritten(run, kind):
    x, dy, kernel = normal((2, 32, 33)), normal((2, 32, 33), seed=1), normal((3, 33, 1))

    def step(engine):
        a, b = x + 0, dy + 0  # Intermediates, which a framework may let a kernel write over.
        function = {
            "batch": lambda x: kf.ops.batch_norm(x, activation="relu", residual=b, engine=engine).y,
            "layer": lambda x: kf.ops.layer_norm(x, pre_add=b, engine=engine),
            "depthwise": lambda x: kf.ops.depthwise_conv(x, kernel, padding="same", engine=engine),
        }[kind]
        return [*with_gradients(function, [a], dy=b), a, b]

    assert_close(run(lambda: step("native")), step("reference"))


@pytest.mark.slow
@pytest.mark.skipif(BACKEND != "tensorflow", reason="the others' own threads do not survive a fork")
@pytest.mark.skipif(not hasattr(os, "fork"), reason="Windows has no fork")
def test_after_fork():
    result = python(
        """
        import os, signal
        import numpy as np, tensorflow as tf
        import keras_fusednorm as kf

        x = tf.constant(np.random.default_rng(0).normal(size=(9000, 64)), "float32")
        gamma = tf.ones(64)
        expected = kf.ops.layer_norm(x, gamma, gamma).numpy()
        for _ in range(3):
            if (child := os.fork()) == 0:
                signal.alarm(60)
                y = kf.ops.layer_norm(x, gamma, gamma).numpy()
                os._exit(0 if np.array_equal(y, expected) else 1)
            print(os.waitpid(child, 0)[1])
        """,
        TF_NUM_INTRAOP_THREADS="3",
    )
    assert result.stdout.split() == ["0"] * 3


@pytest.mark.slow
@pytest.mark.huge
@pytest.mark.skipif(
    (BACKEND, sys.platform) != ("torch", "linux")
    or os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") < 20 << 30,
    reason="needs 20 GB of memory, and one back end is enough",
)
def test_more_than_two_to_the_31_elements():
    python(
        """
        import numpy as np, torch
        import keras_fusednorm as kf

        # Ones, but for the very last row: it is past 2^31, and it alone sets the variance.
        rows, channels = (1 << 25) + 1, 64
        x = torch.ones((rows, channels), dtype=torch.bfloat16)
        x[-1] = 3
        y, mean, variance, _ = kf.ops.batch_norm(x, epsilon=0.0, engine="native")
        np.testing.assert_allclose(variance, 4 * (rows - 1) / rows**2, rtol=1e-6)
        np.testing.assert_allclose(y[-1].float(), (rows - 1) ** 0.5, rtol=1e-2)
        del y

        def ends(y):
            return y.reshape(-1)[[0, -1]].float().tolist()

        assert ends(kf.ops.local_response_norm(x, 1, k=1.0, alpha=1.0, beta=-1.0)) == [2, 30]
        np.testing.assert_allclose(ends(kf.ops.rms_norm(x, epsilon=7.0)), [8**-0.5, 0.75], 1e-2)
        assert ends(kf.ops.depthwise_conv(x[None], torch.ones(2, channels, 1))) == [2, 4]
        """
    )


@pytest.fixture(scope="module")
def valid_calls():
    """One call of each kernel in each of its forms, as the ops make them."""
    calls, original = [], backend.call_kernel
    x, mask = normal((2, 3, 4)), ops.ones((2, 3), "bool")
    parts = [
        layers.Conv1DTranspose(3, 2),
        layers.BatchNormalization(),
        layers.Conv1D(2, 3, padding="same"),
        layers.BatchNormalization(),
        layers.MaxPooling1D(2),
    ]
    dense = kf.accelerate(keras.Sequential([keras.Input((3, 4)), *parts]), "native")
    convolution, recurrent = chain(4), [kf.PackedLSTM(2, return_sequences=True), kf.PackedGRU(2)]
    functions = [
        (
            lambda x: (
                kf.ops.batch_norm(x, x[0, 0], x[0, 1], activation="relu", residual=x, mask=mask).y
            ),
            [],
        ),
        (lambda x: kf.ops.group_norm(x, x[0, 0], groups=2, activation="relu", residual=x).y, []),
        (lambda x: sum(kf.ops.layer_norm(x, x[0, 0], x[0, 1], pre_add=x, return_sum=True)), []),
        (kf.ops.local_response_norm, []),
        (lambda x: convolution(x, training=True), convolution.trainable_weights),
        (lambda x: recurrent[0](x, initial_state=[x[:, 0, :2]] * 2, mask=mask), None),
        (recurrent[1], None),
        (lambda x: dense(x, training=True), dense.trainable_weights),
        *((function, []) for function in (gated, classified, dropped, through_gates)),
        (
            lambda x: kf.ops.attention(
                *[x[:, :, None]] * 3, x[:, None, :, :3], mask[:, None, None], dropout=0.5, seed=1
            ),
            [],
        ),
    ]
    with pytest.MonkeyPatch.context() as patch:
        for layer in recurrent:
            layer.build(x.shape)
        patch.setattr(
            backend,
            "call_kernel",
            lambda *call: calls.append(call) or original(*call),
            raising=False,
        )
        for function, weights in functions:
            with_gradients(
                function,
                [x],
                [w for r in recurrent for w in r.weights] if weights is None else weights,
            )
        if BACKEND == "torch":  # On TensorFlow its inputs are handles, which have no shapes.
            updated(x)
    return calls


def attempt(*call):
    """Whether the kernel ran. Any refusal will do; a crash ends the test run."""
    try:
        [wide(result) for result in backend.call_kernel(*call).values()]
    except Exception:
        return False
    return True


def mutations(inputs, outputs, settings):
    shapes = [
        (),
        (0,),
        (5,),
        (2, 0, 4),
        (0, 3, 4),
        (2, 3, 0),
        (2, 3, 5),
        (1 << 40, 0, 4),
        (2, 3, 4, 1),
    ]
    for name, tensor in inputs.items():
        yield {key: t for key, t in inputs.items() if key != name}, outputs, settings
        for other in [
            *(ops.zeros(shape, tensor.dtype) for shape in shapes),
            ops.cast(tensor, "int32"),
            ops.cast(tensor, "float16"),
        ]:
            yield inputs | {name: other}, outputs, settings
    for name, spec in outputs.items():
        yield inputs, {key: s for key, s in outputs.items() if key != name}, settings
        yield inputs, outputs | {name: Spec(spec.shape, ops.zeros(1, "float16").dtype)}, settings
    for name in settings:
        for value in (-1, 0, 1, 2, 3, 1 << 20, 1 << 62, float("nan")):
            if value != 1 << 20 or not name.endswith(("before", "after")):  # Valid, and huge.
                yield inputs, outputs, settings | {name: value}


@pytest.mark.skipif(BACKEND == "jax", reason="each call would be compiled; jax/ has its refusals")
def test_malformed_arguments_raise_or_run_but_never_crash(valid_calls):
    assert len({name for name, *_ in valid_calls}) >= 22
    for name, *arguments in valid_calls:
        assert attempt(name, *arguments)
        outcomes = [attempt(name, *changed) for changed in mutations(*arguments)]
        assert False in outcomes


@pytest.mark.skipif(BACKEND == "jax", reason="each call would be compiled; jax/ has its refusals")
def test_each_tensor_is_checked_against_the_others(valid_calls):
    for name, inputs, outputs, settings in valid_calls:
        for key in list(inputs)[len(inputs) == 1 :]:
            if (name, key) == ("attention_forward", "value") or key == "logits":
                continue  # It alone says how many features there are.
            if inputs[key].shape == () or key == "shape":
                continue
            longer = ops.concatenate([inputs[key]] * 2, -1)
            assert not attempt(name, inputs | {key: longer}, outputs, settings), (name, key)


@pytest.mark.skipif(not shutil.which("localedef"), reason="needs localedef")
def test_a_locale_with_a_decimal_comma(tmp_path, monkeypatch):
    if subprocess.run(
        ["localedef", "-i", "de_DE", "-f", "UTF-8", tmp_path / "de_DE.UTF-8"]
    ).returncode:
        pytest.skip("needs the sources of the German locale")
    monkeypatch.setenv("LOCPATH", str(tmp_path))
    locale.setlocale(locale.LC_NUMERIC, "de_DE.UTF-8")
    try:
        results = [
            kf.ops.batch_norm(normal((4, 3)), epsilon=0.375, engine=e).y
            for e in ("native", "reference")
        ]
    finally:
        locale.setlocale(locale.LC_NUMERIC, "C")
    assert_close(*results)


def test_the_instruction_sets_are_those_that_numpy_finds():
    features = np._core._multiarray_umath.__cpu_features__
    found = [name for name, key in (("avx512", "AVX512_SKX"), ("avx2", "AVX2")) if features[key]]
    assert list(library.get().instruction_sets[:-1]) == found


def test_an_unknown_instruction_set(monkeypatch):
    monkeypatch.setenv(library.ISA_VARIABLE, "mmx")
    with pytest.raises(ValueError, match=library.get().instruction_sets[-1]):
        kf.ops.batch_norm(ops.ones((2, 3)))


V1 = "4:cpu,cpuacct:/pod/job\n"


@pytest.mark.parametrize(
    ("membership", "files", "limit"),
    [
        ("0::/\n", {"cpu.max": "50000 100000\n"}, 1),
        ("0::/\n", {"cpu.max": "max 100000\n"}, 64),
        ("0::/pod/job\n", {"pod/cpu.max": "200000 100000\n", "pod/job/cpu.max": "max 100000\n"}, 2),
        (
            "0::/pod/job\n",
            {"pod/cpu.max": "900000 100000\n", "pod/job/cpu.max": "400000 100000\n"},
            4,
        ),
        (V1, {"cpu/pod/cpu.cfs_quota_us": "250000\n", "cpu/pod/cpu.cfs_period_us": "100000\n"}, 3),
        (V1, {"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 64),
    ],
)
def test_the_cpu_quota_is_respected(membership, files, limit, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)), raising=False)
    for name, text in {
        "proc/self/cgroup": membership,
        **{f"sys/fs/cgroup/{n}": t for n, t in files.items()},
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert cpus.available(tmp_path) == limit


@pytest.mark.skipif(sys.platform != "linux", reason="the others have no such files")
@pytest.mark.parametrize(
    ("speeds", "count"), [([1024] * 4 + [300] * 4, 4), ([1024] * 4 + [600] * 8, 12)]
)
def test_cores_of_under_half_the_speed_are_not_counted(speeds, count, tmp_path):
    for index, speed in enumerate(speeds):
        (folder := tmp_path / f"sys/devices/system/cpu/cpu{index}").mkdir(parents=True)
        (folder / "cpu_capacity").write_text(f"{speed}\n")
    assert cpus.quota(tmp_path) == count


@pytest.mark.slow
def test_without_the_library_another_engine_runs_after_one_warning(tmp_path):
    result = python(
        """
        import warnings
        import keras, numpy as np
        import keras_fusednorm as kf

        warnings.simplefilter("always")
        stack = [kf.FusedBatchNormalization(), keras.layers.DepthwiseConv1D(1), kf.PackedLSTM(2)]
        model = kf.accelerate(keras.Sequential([keras.Input((2, 4)), *stack]))
        model.compile("sgd", "mse")
        model.fit(np.ones((4, 2, 4)), np.ones((4, 2)), verbose=0)
        print(*(row.engine for row in kf.explain(model).rows[:2]))
        """,
        KERAS_FUSEDNORM_LIBRARY=str(tmp_path / "absent.so"),
    )
    assert result.stdout.split() == ["cudnn" if BACKEND == "torch" else "xla", "stock"]
    assert result.stderr.count("reinstall this package") == 1
