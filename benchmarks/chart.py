"""Draws the ratios in a folder of results: `python -m benchmarks.chart [RESULTS]` writes `RESULTS/chart.svg`."""

import json
import sys
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

RESULTS = Path(__file__).parent / "results"


def draw(folder: Path) -> Path:
    runs = [run for path in sorted(folder.glob("*.json")) if "ratios" in (run := json.loads(path.read_text()))]
    ratios = {label: ratio for run in runs for label, ratio in run["ratios"].items()}
    machines = sorted({f"{run['gpu'] or 'no GPU'}, {run['cores']} cores" for run in runs})
    figure = Figure(figsize=(9, 0.9 + 0.36 * len(ratios)), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(list(ratios), list(ratios.values()), color="#2b6cb0", height=0.6)
    axes.bar_label(bars, [f"{ratio:.2f}x" for ratio in ratios.values()], padding=4)
    axes.axvline(1, color="#888", linewidth=1, zorder=0)
    axes.invert_yaxis()
    axes.margins(x=0.12)
    axes.spines[["top", "right"]].set_visible(False)
    caveat = " (a smoke run: the figures mean nothing)" if any("smoke" in run for run in runs) else ""
    figure.suptitle(f"patchline's speed / its peer's, on {'; '.join(machines)}{caveat}", fontsize=11)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "patchline"}):
        figure.savefig(folder / "chart.svg", metadata={"Date": None})
    return folder / "chart.svg"


if __name__ == "__main__":
    print(draw(Path(sys.argv[1]) if sys.argv[1:] else RESULTS))
