"""Turns results.json into the tables of docs/performance.md and the README's chart.

keras-fusednorm bench --suite all --backend all --json benchmarks/results.json
python benchmarks/report.py
"""

import json
import re
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt

from keras_fusednorm.cli.bench.report import cells

ROOT = Path(__file__).parent.parent
BACKENDS = {"tensorflow": "TensorFlow", "jax": "JAX", "torch": "PyTorch"}
CHARTED = ("MobileNetV2", "EfficientNetB0", "ResNet50", "transformer")
GREY, RED, BLUE = "#a8adb4", "#d00000", "#35618f"


def markdown(suite: dict[str, Any], measure: str) -> str:
    """One table for all back ends. A peer that a back end lacks has an empty cell."""
    rows = []
    for backend, results in suite["backends"].items():
        if measure in results["rows"][0]["results"]["fused"]:
            header, body = cells(results["rows"], measure)
            body = body[:-1] if len(body) == 2 else body  # One case is its own mean.
            body[-1] = [f"**{cell}**" if cell and len(body) > 1 else cell for cell in body[-1]]
            rows += [{"back end": BACKENDS[backend], **dict(zip(header, row))} for row in body]
    columns = list(dict.fromkeys(name for row in rows for name in row))
    lines = [columns, ["---"] * len(columns), *([r.get(c, "") for c in columns] for r in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def tables(results: dict[str, Any]) -> str:
    parts = ["Measured on " + ", ".join(f"{k} {v}" for k, v in results["machine"].items()) + "."]
    for name, suite in results["suites"].items():
        parts += [f"### `{name}`: {suite['title']}", markdown(suite, "ms")]
        if "peak_mb" in suite["rows"][0]["results"]["fused"]:
            parts += ["Peak memory in MiB:", markdown(suite, "peak_mb")]
    return "\n\n".join(parts)


def chart(results: dict[str, Any]) -> None:
    steps = {
        (row["case"].split()[0], backend): row["results"]
        for name in ("mobile", "models")
        for backend, found in results["suites"][name]["backends"].items()
        for row in found["rows"]
    }
    figure, panels = plt.subplots(1, 4, figsize=(11, 3), layout="constrained", sharey=True)
    for panel, model in zip(panels, CHARTED):
        bars = [
            (place + shift, steps[model, backend][who]["ms"], color, label)
            for place, backend in enumerate(BACKENDS)
            for shift, who, color, label in (
                (-0.2, "stock", GREY, "stock"),
                (0.2, "fused", RED, "accelerated"),
            )
        ]
        bars.append((3, steps[model, "torch"]["pytorch"]["ms"], BLUE, None))
        for place, ms, color, label in bars:
            bar = panel.barh(place, ms, 0.38, color=color, label=label if place < 0.5 else None)
            panel.bar_label(bar, fmt=" %.0f", fontsize=9)
        panel.set_title(model, loc="left", fontweight="bold", fontsize=11)
        panel.set(xticks=[], xlim=(0, 1.25 * max(ms for _, ms, *_ in bars)), ylim=(3.4, -0.5))
        panel.set_yticks(range(4), [*(f"Keras on {b}" for b in BACKENDS.values()), "plain PyTorch"])
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    figure.legend(
        *panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False
    )
    threads = results["machine"]["threads"]
    figure.suptitle(f"Milliseconds for a training step on {threads} CPU cores (shorter is faster)")
    figure.savefig(ROOT / "docs" / "speed.png", dpi=100)


def main() -> None:
    results = json.loads((ROOT / "benchmarks" / "results.json").read_text())
    page = ROOT / "docs" / "performance.md"
    between = re.compile(r"(?<=<!-- results -->\n).*(?=<!-- end of results -->)", re.DOTALL)
    page.write_text(between.sub(lambda _: tables(results) + "\n", page.read_text()))
    chart(results)


if __name__ == "__main__":
    main()
