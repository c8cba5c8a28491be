import importlib
import json
import sys

import pytest
import torch

from benchmarks.chart import RESULTS, draw
from benchmarks.float8 import agreement
from tests.helpers import SAMPLES


@pytest.mark.filterwarnings("ignore:the CPU only simulates")
@pytest.mark.parametrize(
    ("command", "key"),
    [
        ("embed PHOTOS --no-compile", "ratios"),
        *((f"{name} PHOTOS", "ratios") for name in ("siglip", "loader", "hardware_decoder", "training", "views")),
        ("float8 PHOTOS --speed-of clip_large --repeats 1", "ratios"),
        ("processors PHOTOS", "ratios"),
        ("sources PHOTOS --rows tar parquet web_mix --cores 1", "ratios"),
        ("urls PHOTOS", "ratio_to_target"),
        ("video PHOTOS", "ratios"),
        ("bad_files PHOTOS", "cpu_decoded"),
        ("endurance PHOTOS", "seconds_to_first_embedding"),
        ("encoders", "ratios"),
        ("kernels", "qk_norm"),
        ("scale", "inputs"),
    ],
    ids=lambda value: value.split()[0],
)
def test_a_benchmark_runs_at_a_tiny_size(tmp_path, monkeypatch, command, key):
    pytest.importorskip("nvidia.dali")
    name, *arguments = (word.replace("PHOTOS", str(SAMPLES)) for word in command.split())
    monkeypatch.setattr(sys, "argv", [name, *arguments, "--smoke", "--json", str(tmp_path / "result.json")])
    importlib.import_module(f"benchmarks.{name}").main()
    result = json.loads((tmp_path / "result.json").read_text())
    assert (result["smoke"], bool(result[key]), "torch" in result["versions"]) == (True, True, True)
    assert ("mean nothing" in draw(tmp_path).read_text()) == (key == "ratios")


def test_cosines_and_neighbours_kept():
    """The third point moves from 30 to 60 degrees, so its nearest neighbour becomes the fourth."""
    angles = torch.tensor([[0, 10, 60, 90], [0, 10, 30, 90]], dtype=torch.float64).deg2rad()
    moved, exact = torch.stack([angles.cos(), angles.sin()], 2)
    expected = {"mean_cosine": 0.966506, "worst_cosine": 0.866025, "neighbours_kept": 0.75}
    assert agreement(moved, exact, neighbours=1) == expected


def test_the_chart_shows_the_stored_ratios():
    chart = (RESULTS / "chart.svg").read_text()
    runs = [json.loads(path.read_text()) for path in RESULTS.glob("*.json")]
    assert not any("smoke" in run for run in runs)
    assert all(f">{ratio:.2f}x<" in chart for run in runs for ratio in run.get("ratios", {}).values())
