"""The suite runs on the back end that KERAS_BACKEND names. `backend/` has a folder for each."""

import collections
import functools
import hashlib
import os
import platform
import re
import shutil
import subprocess
import zlib

import hypothesis
import keras
import pytest

import keras_fusednorm as kf
from keras_fusednorm import engines
from keras_fusednorm.backend import backend, library
from keras_fusednorm.cli.main import main
from keras_fusednorm.engines import rehearsal
from tests import frameworks
from tests.frameworks import BACKEND

collect_ignore = [f"backend/{name}" for name in ("tensorflow", "jax", "torch") if name != BACKEND]

frameworks.set_up()
hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=30,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--exhaustive", action="store_true", help="run all of each matrix test")
    parser.addoption("--sample", help="the seed of the matrix tests' sample (default: the commit)")
    parser.addoption("--cases", type=int, default=0, help="run at most so many cases of each test")


def pytest_report_header(config):
    sample = "all" if config.getoption("exhaustive") else f"--sample {_seed(config)}"
    return f"back end: {BACKEND}; matrix tests: {sample}"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Marks the back end's own tests, before `-m` reads the marks. Then it draws the samples."""

    def draw(item):
        return hashlib.sha1(f"{_seed(config)}{item.name}".encode()).digest()[0] / 256

    for item in items:
        reasons = {mark.kwargs.get("reason") for mark in item.iter_markers("skipif")}
        if item.path.parent.name == BACKEND or f"for {BACKEND}" in reasons:
            item.add_marker("own")
    drawn = sorted(items, key=draw)
    dropped = set() if config.getoption("exhaustive") else _beyond_an_eighth(drawn, draw)
    if most := config.getoption("cases"):
        seen = collections.Counter()
        for item in (item for item in drawn if item not in dropped):
            seen[test := item.nodeid.partition("[")[0]] += 1
            dropped |= {item} if seen[test] > most else set()
    config.hook.pytest_deselected(items=list(dropped))
    items[:] = [item for item in items if item not in dropped]


def _beyond_an_eighth(items, draw):
    """A matrix test keeps an eighth of its cases, and enough more to try each value."""
    tried, dropped = set(), set()
    for item in (item for item in items if item.get_closest_marker("matrix")):
        values = {(item.function, name, index) for name, index in _values(item)}
        if draw(item) >= 1 / 8 and values <= tried:
            dropped.add(item)
        tried |= values
    return dropped


def _values(item):
    """An address differs between the workers, which must all draw the same sample."""
    return [(name, re.sub(r"0x\w+", "", repr(v))) for name, v in item.callspec.params.items()]


@functools.cache
def _seed(config):
    if not config.getoption("sample") and shutil.which("git"):
        command = ["git", "rev-parse", "--short", "HEAD"]
        found = subprocess.run(command, cwd=config.rootpath, capture_output=True, text=True)
        return found.stdout.strip() or kf.__version__
    return config.getoption("sample") or kf.__version__


def pytest_configure():
    if os.environ.get("KERAS_FUSEDNORM_REQUIRE_NATIVE") == "1" and (
        why := backend.why_no_kernels()
    ):
        raise pytest.UsageError(why)


@pytest.fixture(autouse=True)
def _fresh_keras():
    keras.utils.set_random_seed(0)
    yield
    keras.config.set_dtype_policy("float32")
    frameworks.keep_float64(False)


@pytest.fixture
def ran(monkeypatch):
    """The (engine, op) of each op that runs. `ran.kernels` has the native kernels that it calls."""
    found = type("Calls", (list,), {"kernels": []})()

    def spy(owner, method, note):
        original = getattr(owner, method)

        def watched(*arguments):
            if rehearsal.current() is None:  # `explain` only rehearses.
                note(arguments[0])
            return original(*arguments)

        monkeypatch.setattr(owner, method, watched, raising=False)

    for name, engine in {**engines._ENGINES, "plain": engines.PLAIN}.items():
        for method in ("run", "run_later"):
            spy(engine, method, lambda op, name=name: found.append((name, op.name)))

    def note_program(op):
        lines = [line.work for line in getattr(op, "lines", ())]
        found.extend(("native", each.name) for each in lines if hasattr(each, "name"))

    spy(engines.NATIVE, "forward", note_program)
    spy(backend, "call_kernel", found.kernels.append)
    frameworks.forget_traces()
    return found


def _only(name, ran):
    """Skips if the engine is missing. Afterwards, fails if another one has stood in for it."""
    if reason := kf.engines.why_missing(name):
        pytest.skip(reason)
    yield name
    assert {engine for engine, _ in ran} <= {name, "plain", "reference"}
    assert not ran or name in {engine for engine, _ in ran}
    assert name == "native" or not ran.kernels
    assert name != "native" or not ran or ran.kernels


@pytest.fixture(params=kf.engines.NAMES)
def bn_engine(request, ran):
    """Every engine."""
    yield from _only(request.param, ran)


@pytest.fixture(params=["native", "cudnn" if BACKEND == "torch" else "xla", "reference"])
def engine(request, ran):
    """The engines that have every norm, in every dtype."""
    yield from _only(request.param, ran)


@pytest.fixture(params=["native", "xla", "reference"])
def own_engine(request, ran):
    """The engines that have every op."""
    yield from _only(request.param, ran)


@pytest.fixture
def fresh_seed(request):
    """Another one for each commit. `--sample` repeats it."""
    return zlib.crc32(_seed(request.config).encode())


@pytest.fixture
def optimizing_compiler():
    """XLA's optimizations, which the other tests turn off on JAX to compile sooner."""
    frameworks.optimize(True)
    yield
    frameworks.optimize(False)


@pytest.fixture
def cli(capsys):
    """Runs a command, and returns what it printed."""

    def run(*arguments, status=0):
        code = main([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        assert code == status, err
        return err if status else out

    return run


@pytest.fixture
def native():
    if reason := kf.engines.why_missing("native"):
        pytest.skip(reason)
    return "native"


@pytest.fixture(
    params=["avx512", "avx2", "baseline"]
    if platform.machine().lower() in ("x86_64", "amd64")
    else ["neon"]
)
def isa(request, native, monkeypatch):
    if request.param not in library.get().instruction_sets:
        pytest.skip(f"this CPU cannot run {request.param}")
    monkeypatch.setenv(library.ISA_VARIABLE, request.param)
    return request.param


@pytest.fixture(params=["eager"] if BACKEND == "torch" else ["eager", "traced"])
def run(request):
    """Runs a function of no arguments, eagerly or in a graph."""
    return getattr(frameworks, request.param)
