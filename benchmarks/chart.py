"""Draws the ratios in a folder of results: `python -m benchmarks.chart [RESULTS]` writes `RESULTS/chart.svg`."""

import itertools
import json
import sys
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

RESULTS = Path(__file__).parent / "results"
_COLOURS = ("#2b6cb0", "#dd8a2e", "#3d9970")  # by machine


def draw(folder: Path) -> Path:
    runs = [run for path in sorted(folder.glob("*.json")) if "ratios" in (run := json.loads(path.read_text()))]
    machines = [f"{run['gpu'] or 'no GPU'}, {run['cores']} cores" for run in runs]
    ratios = {label: ratio for run in runs for label, ratio in run["ratios"].items()}
    figure = Figure(figsize=(9, 0.9 + 0.36 * len(ratios)), layout="constrained")
    axes = figure.subplots()
    for machine, colour in zip(dict.fromkeys(machines), itertools.cycle(_COLOURS)):
        own = [label for run, its in zip(runs, machines, strict=True) if its == machine for label in run["ratios"]]
        bars = axes.barh(own, [ratios[label] for label in own], color=colour, height=0.6, label=machine)
        axes.bar_label(bars, [f"{ratios[label]:.2f}x" for label in own], padding=4)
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
