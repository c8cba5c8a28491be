"""Runs every benchmark, each in a process of its own, stores their JSON and draws the chart."""

import argparse
import subprocess
import sys
from pathlib import Path

from benchmarks.chart import RESULTS, draw

_WITH_PHOTOS = (
    "embed",
    "siglip",
    "float8",
    "sources",
    "urls",
    "loader",
    "processors",
    "hardware_decoder",
    "bad_files",
    "training",
    "views",
    "video",
    "endurance",
)
_WITHOUT = ("encoders", "kernels", "qk_fusion", "scale")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("photos", help="a folder of JPEG photos")
    parser.add_argument("--only", nargs="+", choices=_WITH_PHOTOS + _WITHOUT, default=_WITH_PHOTOS + _WITHOUT)
    parser.add_argument(
        "--results", type=Path, help="a folder for the JSON and the chart (default: benchmarks/results)"
    )
    parser.add_argument("--smoke", action="store_true", help="tiny models and sizes: only shows that they run")
    options = parser.parse_args()
    if options.smoke and options.results is None:
        parser.error("--smoke needs --results, so that it does not replace real figures")
    results, failed = options.results or RESULTS, []
    results.mkdir(parents=True, exist_ok=True)
    for name in options.only:
        given = [options.photos] * (name in _WITH_PHOTOS) + ["--smoke"] * options.smoke
        command = [sys.executable, "-m", f"benchmarks.{name}", *given, "--json", results / f"{name}.json"]
        if subprocess.run(command, check=False).returncode:
            failed.append(name)
    print(draw(results))
    if failed:
        sys.exit(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
