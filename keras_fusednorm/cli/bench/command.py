"""Chooses what to time, and prints and saves the results."""

import argparse
import datetime
import importlib.metadata
import importlib.util
import json
import platform
import re
import runpy
import sys
from pathlib import Path
from typing import Any, TextIO

import keras

from keras_fusednorm.backend import backend, library
from keras_fusednorm.cli import terminal
from keras_fusednorm.cli.bench import report, runner, users_model
from keras_fusednorm.cli.bench.cases import BACKENDS, Peer, Suite
from keras_fusednorm.files import replacing


def run(arguments: argparse.Namespace) -> None:
    if arguments.json not in (None, "-") and not Path(arguments.json).parent.is_dir():
        raise FileNotFoundError(f"--json: there is no folder {Path(arguments.json).parent}.")
    suites, backends = _suites(arguments), _backends(arguments.backend or [backend.name])
    text = sys.stderr if arguments.json == "-" else sys.stdout
    results: dict[str, Any] = {"machine": machine(), "backends": backends, "suites": {}}
    print(", ".join(f"{key}: {value}" for key, value in results["machine"].items()), file=text)
    chosen = _peers(suites, arguments.peers, text)
    for name, suite in suites.items():
        peers = [peer for peer in suite.peers if peer in chosen]
        used = [each for each in backends if each in suite.backends]
        if not used or not importlib.util.find_spec(suite.package):
            needed = suite.package if used else " or ".join(suite.backends)
            print(f"Without {name}: it needs {needed}.", file=text)
            continue
        with terminal.progress() as progress:
            measured = runner.measure(suite, runner.contenders(used, peers), arguments.rounds)
            rows = list(progress.track(measured, len(suite.cases), description=name))
        results["suites"][name] = report.summary(suite, rows, used)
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
    if arguments.model is not None:
        if arguments.suite:
            raise ValueError("Give a model or --suite, not both.")
        return {"model": users_model.suite(arguments)}
    if not Path("benchmarks/suites/__init__.py").is_file():
        raise FileNotFoundError(
            "The suites are not installed with the package. Run this at the top of its checkout, "
            "or give a .keras file to time."
        )
    known = runpy.run_path("benchmarks/suites/__init__.py")["SUITES"]
    names = arguments.suite or ["batch_norm"]
    if unknown := [name for name in names if name not in (*known, "all")]:
        raise ValueError(f"--suite: there is no {unknown[0]}. Choose from {', '.join(known)}.")
    return {name: known[name] for name in (known if "all" in names else names)}


def _peers(suites: dict[str, Suite], wanted: list[str] | None, text: TextIO) -> set[Peer]:
    """Those that are asked for, and installed."""
    known = {peer.name: peer for suite in suites.values() for peer in suite.peers}
    if unknown := [name for name in wanted or () if name not in known]:
        raise ValueError(f"--peers: there is no {unknown[0]} here. Choose from {', '.join(known)}.")
    peers = set()
    for peer in map(known.__getitem__, wanted or known):
        if importlib.util.find_spec(peer.package or "keras"):
            peers.add(peer)
        else:
            print(f"Without {peer.name}: install {peer.package} to compare with it.", file=text)
    return peers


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
