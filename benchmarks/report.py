"""Turns results.json into the tables of docs/performance.md and the README's chart.

keras-fusednorm bench --suite all --backend all --json benchmarks/results.json
python -m benchmarks.report

A mark in that page, such as `<!-- steps -->`, names its table.
"""

import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt

from benchmarks.suites import SUITES

ROOT = Path(__file__).parent.parent
BACKENDS = {"tensorflow": "TensorFlow", "jax": "JAX", "torch": "PyTorch"}
WHOLE_STEPS = ("everyday", "mobile", "more_mobile", "convnext", "subclassed")
WHOLE_STEPS += ("encoders", "models", "tokens", "volumes", "mixed", "tabular")
RIVALS = {peer.name for suite in SUITES.values() for peer in suite.peers if peer.is_rival}
CHARTED = ("MobileNetV2", "ResNet18", "U-Net", "BERT-like")
GREY, RED, BLUE = "#a8adb4", "#d00000", "#35618f"
CLEAR_LOSS = 0.9  # A ratio nearer to 1 is within the noise.

Suites = dict[str, Any]
Case = dict[str, Any]  # By back end, then by contender.


def cases(suites: Suites, names: Iterable[str]) -> dict[tuple[str, str], Case]:
    found: dict[tuple[str, str], Case] = {}
    for name in names:
        for backend, results in suites[name]["backends"].items():
            for row in results["rows"]:
                found.setdefault((name, row["case"]), {})[backend] = row["results"]
    return found


def ratio(results: dict[str, Any], peer: str, measure: str = "ms") -> float:
    return results[peer][measure] / results["fused"][measure]


def markdown(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def figure_of(value: float) -> str:
    return f"{value:.0f}" if value >= 20 else f"{value:.1f}"


def beside_stock(results: dict[str, Any], measure: str) -> str:
    if measure not in results.get("fused", ()):
        return ""
    stock, ours = (results[who][measure] for who in ("stock", "fused"))
    return f"{figure_of(stock)} → {figure_of(ours)} (**{stock / ours:.2f}x**)"


def times(case: Case, peer: str) -> list[str]:
    """A cell for each back end, and one for a peer that is no Keras."""
    cells = [beside_stock(case.get(backend, {}), "ms") for backend in BACKENDS]
    theirs = case["tensorflow"].get(peer)
    return [*cells, figure_of(theirs["ms"]) if theirs else ""]


def steps_table(suites: Suites) -> str:
    rows = [
        [label, *times(case, "pytorch"), beside_stock(case["tensorflow"], "peak_mb")]
        for (_, label), case in cases(suites, WHOLE_STEPS).items()
    ]
    header = ["Model and input", *BACKENDS.values(), "Plain PyTorch", "Peak MiB on TensorFlow"]
    return markdown(header, rows)


def predict_table(suites: Suites) -> str:
    rows = [
        [label.replace(" predict", ""), *times(case, "onnxruntime")]
        for (_, label), case in cases(suites, ["predict", "sentence"]).items()
    ]
    return markdown(["Model and input", *BACKENDS.values(), "ONNX Runtime"], rows)


def suites_table(suites: Suites) -> str:
    rows = []
    for name, suite in suites.items():
        means = [suite["backends"].get(backend, {}).get("speedup", {}) for backend in BACKENDS]
        cells = {
            peer: " / ".join(f"{mean[peer]:.2f}" if peer in mean else "-" for mean in means)
            for peer in means[0]
        }
        main = [cells.pop(peer, "") for peer in ("stock", "pytorch", "fastest")]
        others = "<br>".join(f"`{peer}` {cell}" for peer, cell in cells.items())
        rows.append([f"`{name}`: {suite['title']}", *main, others])
    return markdown(["Suite", "`stock`", "`pytorch`", "`fastest`", "Others"], rows)


def losses_table(suites: Suites) -> str:
    def winners(results: dict[str, Any]) -> str:
        ratios = {p: ratio(results, p) for p in results if p in RIVALS}
        return ", ".join(f"`{p}` {r:.2f}" for p, r in ratios.items() if r < CLEAR_LOSS)

    rows = [
        [f"`{name}` {label}", *(winners(case.get(backend, {})) for backend in BACKENDS)]
        for (name, label), case in cases(suites, suites).items()
    ]
    return markdown(["Case", *BACKENDS.values()], [row for row in rows if any(row[1:])])


def chart(results: dict[str, Any]) -> None:
    labelled = cases(results["suites"], ("everyday", "mobile", "encoders"))
    steps = {label.split()[0]: case for (_, label), case in labelled.items()}
    figure, panels = plt.subplots(1, 4, figsize=(11, 3), layout="constrained", sharey=True)
    for panel, model in zip(panels, CHARTED):
        stock, ours = ([steps[model][b][w]["ms"] for b in BACKENDS] for w in ("stock", "fused"))
        plain = steps[model]["torch"]["pytorch"]["ms"]
        for bars in (
            panel.barh([-0.2, 0.8, 1.8], stock, 0.38, color=GREY, label="stock"),
            panel.barh([0.2, 1.2, 2.2], ours, 0.38, color=RED, label="accelerated"),
            panel.barh(3, plain, 0.38, color=BLUE),
        ):
            panel.bar_label(bars, fmt=" %.0f", fontsize=9)
        panel.set_title(model, loc="left", fontweight="bold", fontsize=11)
        panel.set(xticks=[], xlim=(0, 1.25 * max(*stock, *ours, plain)), ylim=(3.4, -0.5))
        panel.set_yticks(range(4), [*(f"Keras on {b}" for b in BACKENDS.values()), "plain PyTorch"])
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    labels = panels[0].get_legend_handles_labels()
    figure.legend(*labels, loc="outside lower center", ncols=2, frameon=False)
    threads = results["machine"]["threads"]
    figure.suptitle(f"Milliseconds for a training step on {threads} CPU cores (shorter is faster)")
    figure.savefig(ROOT / "docs" / "speed.png", dpi=100)


def part(name: str, results: dict[str, Any]) -> str:
    if name == "machine":
        return "; ".join(f"{key}: {value}" for key, value in results["machine"].items())
    tables = {
        "steps": steps_table,
        "predict": predict_table,
        "suites": suites_table,
        "losses": losses_table,
    }
    return tables[name](results["suites"])


def main() -> None:
    results = json.loads((ROOT / "benchmarks" / "results.json").read_text())

    def filled(mark: re.Match[str]) -> str:
        return f"<!-- {mark[1]} -->\n\n{part(mark[1], results)}\n\n<!-- end -->"

    page = ROOT / "docs" / "performance.md"
    marked = re.compile(r"<!-- (\w+) -->\n.*?<!-- end -->", re.DOTALL)
    page.write_text(marked.sub(filled, page.read_text()))
    chart(results)


if __name__ == "__main__":
    main()
