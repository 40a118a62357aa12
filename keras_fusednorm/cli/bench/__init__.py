"""Time the fused layers beside the peers that are installed."""

import argparse
import datetime
import importlib.metadata
import json
import platform
import re
import statistics
import sys
from pathlib import Path
from typing import Any

from keras_fusednorm.backend import library
from keras_fusednorm.cli.bench import runner
from keras_fusednorm.cli.bench.suites import REQUIRES, SUITES
from keras_fusednorm.cli.options import positive
from keras_fusednorm.tables import table

Rows = list[dict[str, Any]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--suite", nargs="+", default=["batch_norm"], choices=[*SUITES, "all"], metavar="NAME",
        help=f"any of {', '.join(SUITES)}, or all (default: batch_norm)",
    )  # fmt: skip
    peers = sorted({peer for suite in SUITES.values() for peer in suite.peers})
    parser.add_argument(
        "--peers", nargs="+", choices=peers, metavar="PEER", help=f"only some of {', '.join(peers)}"
    )
    parser.add_argument(
        "--rounds", type=positive, default=5, help="turns for each contender (default: 5)"
    )
    parser.add_argument(
        "--json",
        nargs="?",
        const="-",
        metavar="FILE",
        help="also write JSON, to FILE or to standard output",
    )


def run(arguments: argparse.Namespace) -> None:
    if arguments.json not in (None, "-") and not Path(arguments.json).parent.is_dir():
        raise FileNotFoundError(f"--json: there is no folder {Path(arguments.json).parent}.")
    text = sys.stderr if arguments.json == "-" else sys.stdout
    report: dict[str, Any] = {"machine": machine(), "suites": {}}
    print(", ".join(f"{key}: {value}" for key, value in report["machine"].items()), file=text)
    for name in SUITES if "all" in arguments.suite else arguments.suite:
        suite = SUITES[name]
        wanted = [peer for peer in suite.peers if peer in (arguments.peers or suite.peers)]
        peers = [peer for peer in wanted if runner.installed(peer)]
        print(f"\n{suite.title}: milliseconds (and times as long as fused)", file=text, flush=True)
        for peer in sorted(set(wanted) - set(peers)):
            print(f"Without {peer}: install {REQUIRES[peer]} to compare with it.", file=text)
        rows = []
        for row in runner.measure(suite, ["fused", *peers], arguments.rounds):
            rows.append(row)
            if sys.stderr.isatty():
                print(f"{len(rows)}/{len(suite.cases)}", end="\r", file=sys.stderr, flush=True)
        report["suites"][name] = {"title": suite.title, "rows": rows, "speedup": ratios(rows, "ms")}
        print(table(*cells(rows, "ms")), file=text, flush=True)
        if all("peak_mb" in result for row in rows for result in row["results"].values()):
            print(f"\npeak memory, MiB\n{table(*cells(rows, 'peak_mb'))}", file=text)
    if arguments.json == "-":
        print(json.dumps(report, indent=1))
    elif arguments.json:
        draft = Path(f"{arguments.json}.part")
        draft.write_text(json.dumps(report, indent=1) + "\n")
        draft.replace(arguments.json)


def ratios(rows: Rows, measure: str) -> dict[str, float]:
    """Each peer's figure over the fused layer's: the geometric mean over the cases."""
    return {
        peer: statistics.geometric_mean(
            row["results"][peer][measure] / row["results"]["fused"][measure] for row in rows
        )
        for peer in rows[0]["results"]
        if peer != "fused"
    }


def cells(rows: Rows, measure: str) -> tuple[list[str], list[list[str]]]:
    means, body = ratios(rows, measure), []
    for row in rows:
        ours, *theirs = (result[measure] for result in row["results"].values())
        body.append(
            [row["case"], _figure(ours), *(f"{_figure(v)} ({v / ours:.2f}x)" for v in theirs)]
        )
    body.append(["geometric mean", "", *(f"{ratio:.2f}x" for ratio in means.values())])
    return ["case", "fused", *means], body


def _figure(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:.3g}"


def machine() -> dict[str, Any]:
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    facts = {
        "date": datetime.date.today().isoformat(),
        "cpu": model[1] if model else platform.machine(),
        "threads": 2,
        "kernels": "not built" if library.why_missing() else library.instruction_set(),
    }
    for package in ("tensorflow", "keras", "tf_keras", "torch"):
        for found in importlib.metadata.distributions(name=package):
            facts.setdefault(package, found.version)
    return facts
