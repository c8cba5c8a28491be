"""Draws the ratios in a folder of results: `python -m benchmarks.chart [RESULTS]` writes `RESULTS/chart.svg`."""

import itertools
import json
import sys
from collections import defaultdict
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

RESULTS = Path(__file__).parent / "results"
_COLOURS = ("#2b6cb0", "#dd8a2e", "#3d9970")  # by machine


def draw(folder: Path) -> Path:
    runs = [run for path in sorted(folder.glob("*.json")) if "ratios" in (run := json.loads(path.read_text()))]
    by_machine: dict[str, dict[str, float]] = defaultdict(dict)
    for run in runs:
        by_machine[f"{run['gpu'] or 'no GPU'}, {run['cores']} cores"] |= run["ratios"]
    figure = Figure(figsize=(9, 0.9 + 0.36 * sum(map(len, by_machine.values()))), layout="constrained")
    axes = figure.subplots()
    for (machine, ratios), colour in zip(by_machine.items(), itertools.cycle(_COLOURS)):
        bars = axes.barh(list(ratios), list(ratios.values()), color=colour, height=0.6, label=machine)
        axes.bar_label(bars, [f"{ratio:.2f}x" for ratio in ratios.values()], padding=4)
    if runs:
        axes.legend(loc="lower right", frameon=False)
    axes.axvline(1, color="#888", linewidth=1, zorder=0)
    axes.invert_yaxis()
    axes.margins(x=0.12)
    axes.spines[["top", "right"]].set_visible(False)
    caveat = " (a smoke run: the figures mean nothing)" if any("smoke" in run for run in runs) else ""
    figure.suptitle(f"patchline's speed / its peer's{caveat}", fontsize=11)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "patchline"}):
        figure.savefig(folder / "chart.svg", metadata={"Date": None})
    return folder / "chart.svg"


if __name__ == "__main__":
    print(draw(Path(sys.argv[1]) if sys.argv[1:] else RESULTS))
