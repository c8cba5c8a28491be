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
    figure = Figure(figsize=(10, 0.9 + 0.26 * sum(map(len, by_machine.values()))), layout="constrained")
    axes = figure.subplots()
    for (machine, ratios), colour in zip(by_machine.items(), itertools.cycle(_COLOURS)):
        gains = [ratio - 1 for ratio in ratios.values()]
        bars = axes.barh(list(ratios), gains, left=1, color=colour, height=0.6, label=machine)
        axes.bar_label(bars, [f"{ratio:.2f}x" for ratio in ratios.values()], padding=4)
    if runs:
        figure.legend(loc="outside lower right", ncols=len(by_machine), frameon=False)
    axes.axvline(1, color="#888", linewidth=1, zorder=0)
    axes.invert_yaxis()
    axes.use_sticky_edges = False
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.margins(x=0.16, y=0.01)
    axes.spines[["top", "right"]].set_visible(False)
    caveat = " (a smoke run: the figures mean nothing)" if any("smoke" in run for run in runs) else ""
    figure.suptitle(f"patchline's speed / its peer's{caveat}", fontsize=11)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "patchline"}):
        figure.savefig(folder / "chart.svg", metadata={"Date": None})
    return folder / "chart.svg"


if __name__ == "__main__":
    print(draw(Path(sys.argv[1]) if sys.argv[1:] else RESULTS))
