"""Chooses what to time, and prints and saves the results."""

import argparse
import datetime
import importlib.metadata
import importlib.util
import json
import platform
import re
import sys
from pathlib import Path
from typing import Any

import keras

from keras_fusednorm.backend import backend, library
from keras_fusednorm.cli import models, terminal
from keras_fusednorm.cli.bench import report, runner
from keras_fusednorm.cli.bench.suites import BACKENDS, REQUIRES, SUITES, Case, Suite
from keras_fusednorm.files import replacing


def run(arguments: argparse.Namespace) -> None:
    if arguments.json not in (None, "-") and not Path(arguments.json).parent.is_dir():
        raise FileNotFoundError(f"--json: there is no folder {Path(arguments.json).parent}.")
    suites, backends = _suites(arguments), _backends(arguments.backend or [backend.name])
    text = sys.stderr if arguments.json == "-" else sys.stdout
    results: dict[str, Any] = {"machine": machine(), "backends": backends, "suites": {}}
    print(", ".join(f"{key}: {value}" for key, value in results["machine"].items()), file=text)
    for name, suite in suites.items():
        wanted = [peer for peer in suite.peers if peer in (arguments.peers or suite.peers)]
        peers = [peer for peer in wanted if importlib.util.find_spec(REQUIRES.get(peer, "keras"))]
        for peer in sorted(set(wanted) - set(peers)):
            print(f"Without {peer}: install {REQUIRES[peer]} to compare with it.", file=text)
        if not (used := [name for name in backends if name in suite.backends]):
            print(f"Without {name}: it needs {' or '.join(suite.backends)}.", file=text)
            continue
        with terminal.progress() as progress:
            measured = runner.measure(suite, runner.contenders(used, peers), arguments.rounds)
            rows = list(progress.track(measured, len(suite.cases), description=name))
        results["suites"][name] = report.summary(suite.title, rows, used)
        print(report.text(results["suites"][name]), file=text, flush=True)
    if arguments.json == "-":
        print(json.dumps(results, indent=1))
    elif arguments.json:
        with replacing(Path(arguments.json)) as draft:
            draft.write_text(json.dumps(results, indent=1) + "\n")


def _backends(names: list[str]) -> list[str]:
    installed = [name for name in BACKENDS if importlib.util.find_spec(name)]
    if missing := [name for name in names if name not in (*installed, "all")]:
        raise ValueError(f"--backend: {missing[0]} is not installed.")
    return installed if "all" in names else list(dict.fromkeys(names))


def _suites(arguments: argparse.Namespace) -> dict[str, Suite]:
    if arguments.model is None:
        names = arguments.suite or ["batch_norm"]
        return {name: SUITES[name] for name in (SUITES if "all" in names else names)}
    if arguments.suite:
        raise ValueError("Give a model or --suite, not both.")
    path = arguments.model.expanduser()
    model = models.uncompiled(path, arguments.imports, arguments.accept)
    shapes = _input_shapes(path, getattr(model, "inputs", None) or [], arguments.shape)
    options = {
        "path": str(path),
        "shapes": shapes,
        "imports": arguments.imports,
        "accept": arguments.accept,
    }
    cases = [
        Case("model", shapes[0], options, "training step"),
        Case("model", shapes[0], options | {"inference": "predict"}, "predict"),
    ]
    return {"model": Suite(path.name, ("stock",), cases)}


def _input_shapes(
    path: Path, inputs: list[keras.KerasTensor], given: list[tuple[int, ...]] | None
) -> list[tuple[int, ...]]:
    if any(x.dtype == "string" for x in inputs):
        raise ValueError(
            f"{path} takes strings, which cannot be timed. Save the part after its text layers."
        )
    if not given:
        if not inputs or any(None in x.shape[1:] for x in inputs):
            raise ValueError(f"{path} does not fix the size of its inputs. Give them with --shape.")
        return [(x.shape[0] or 32, *x.shape[1:]) for x in inputs]
    if inputs and (len(given) != len(inputs) or not all(map(_fits, given, inputs))):
        wanted = " ".join(
            "x".join([str(x.shape[0] or 32), *(str(n or "N") for n in x.shape[1:])]) for x in inputs
        )
        raise ValueError(
            f"--shape must fit each input of {path}, with the batch first: such as {wanted}."
        )
    return given


def _fits(shape: tuple[int, ...], x: keras.KerasTensor) -> bool:
    return len(shape) == len(x.shape) and all(
        fixed in (size, None) for size, fixed in zip(shape, x.shape)
    )


def machine() -> dict[str, Any]:
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    facts = {
        "date": datetime.date.today().isoformat(),
        "cpu": model[1] if model else platform.machine(),
        "threads": backend.threads(),
        "kernels": "not built" if library.WHY_MISSING else library.instruction_set(),
        "device": keras.distribution.list_devices()[0] if backend.site().on_gpu else "cpu",
    }
    for package in ("tensorflow", "jax", "torch", "keras", "tf_keras"):
        for found in importlib.metadata.distributions(name=package):
            facts.setdefault(package, found.version)
    return facts
