"""Turns times into ratios and tables."""

import statistics
from typing import Any

from keras_fusednorm.cli.bench.cases import Suite
from keras_fusednorm.printing import table

Rows = list[dict[str, Any]]


def summary(suite: Suite, rows: Rows, backends: list[str]) -> dict[str, Any]:
    """The first back end's results stand at the top level too."""
    views = {name: _seen_from(suite, rows, name, len(backends) > 1) for name in backends}
    each = {name: {"rows": seen, "speedup": ratios(seen, "ms")} for name, seen in views.items()}
    return {"title": suite.title, **each[backends[0]], "backends": each}


def _seen_from(suite: Suite, rows: Rows, backend: str, with_fastest: bool) -> Rows:
    everywhere = {peer.name for peer in suite.peers if peer.package}
    rival_names = {peer.name for peer in suite.peers if peer.is_rival}
    seen = []
    for row in rows:
        results = {n: r for (n, b), r in row["results"].items() if b == backend or n in everywhere}
        rivals = [result for (name, _), result in row["results"].items() if name in rival_names]
        if with_fastest and rivals:
            results["fastest"] = {"ms": min(result["ms"] for result in rivals)}
        seen.append({"case": row["case"], "results": results})
    return seen


def ratios(rows: Rows, measure: str) -> dict[str, float]:
    """Each peer's figure over this package's: the geometric mean over the cases."""
    return {
        peer: statistics.geometric_mean(
            row["results"][peer][measure] / row["results"]["fused"][measure] for row in rows
        )
        for peer, result in rows[0]["results"].items()
        if peer != "fused" and measure in result
    }


def cells(rows: Rows, measure: str) -> tuple[list[str], list[list[str]]]:
    means, body = ratios(rows, measure), []
    for row in rows:
        ours, *theirs = (row["results"][name][measure] for name in ("fused", *means))
        beside = (f"{_figure(value)} ({value / ours:.2f}x)" for value in theirs)
        body.append([row["case"], _figure(ours), *beside])
    body.append(["geometric mean", "", *(f"{ratio:.2f}x" for ratio in means.values())])
    return ["case", "fused", *means], body


def text(suite: dict[str, Any]) -> str:
    parts = []
    for backend, results in suite["backends"].items():
        for measure, unit in (("ms", "milliseconds"), ("peak_mb", "peak memory, MiB")):
            if measure in results["rows"][0]["results"]["fused"]:
                heading = f"{suite['title']}, on {backend}: {unit} (and times as much as fused)"
                parts.append(f"\n{heading}\n{table(*cells(results['rows'], measure))}")
    return "\n".join(parts)


def _figure(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:.3g}"
