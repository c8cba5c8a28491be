"""Ten-second clips at one frame a second: the loader alone, EmbeddingGemma 2 from files to Parquet, and memory.

The loader ends in normalised tensors on the device. Its peers, PyAV in a process for each core and DALI's decoder, only
decode. Extraction's peer is DataLoader with PyAV, the video processor and transformers' model, which writes nothing.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch

import patchline
from benchmarks import peers, video_peers
from benchmarks.common import (
    DEVICE,
    DTYPE,
    arguments,
    best,
    for_gpu,
    photo_paths,
    rate_by_the_clock,
    record,
    spread,
    steady_rate,
)
from benchmarks.loader import passes
from benchmarks.seeded import save_embedding_gemma
from benchmarks.video_files import Format, write_clips, write_looped
from patchline.io.model_files import ModelFiles
from patchline.pipelines.tools import reference
from patchline.pipelines.tools.reference_video import gemma_clip_inputs

_ROWS: dict[str, list[Format]] = {
    "720p H.264": [("libx264", 720, 1280)],
    "1080p HEVC": [("libx265", 1080, 1920)],
    "mixed sizes": [("libx264", 360, 640), ("libx264", 1280, 720), ("libx264", 480, 854), ("libx265", 1080, 1920)],
}
_FPS, _SECONDS, _DISTINCT, _BATCH_SIZE = 30, 10, 16, 8
_WARM_UP_SECONDS, _WINDOW_SECONDS = 5.0, 2.0  # The worker processes and NVDEC start within the warm-up.
_LOOPS = (6, 1440)  # a minute, and four hours
# A new process loads one video. It prints its peak MB, which leaves out the worker processes.
_PEAK_MEMORY = """
import sys, patchline
with patchline.Loader(sys.argv[1], sys.argv[2], media="video", device="cpu", strict=True) as loader:
    [batch] = loader
with open("/proc/self/status") as status:
    print(next(int(line.split()[1]) // 1000 for line in status if line.startswith("VmHWM")))
"""


def loader_rates(paths: list[Path], model: str, smoke: bool) -> dict[str, dict[str, float]]:
    batch_size = 1 if smoke else _BATCH_SIZE
    seconds = (0, 0) if smoke else (_WARM_UP_SECONDS, _WINDOW_SECONDS)
    with patchline.Loader(paths, model, media="video", batch_size=batch_size, device=DEVICE, strict=True) as loader:
        rates = {"patchline": rate_by_the_clock(passes(loader), *seconds)}
    window = peers.whole_rounds(1 if smoke else 45, 1)
    rates["pyav"] = steady_rate(video_peers.pyav_alone(paths, window), window, peers.warm_up(1))
    if DEVICE == "cuda":  # On the CPU, DALI decodes neither H.264 nor HEVC.
        rates["dali"] = rate_by_the_clock(video_peers.dali_alone(paths, batch_size, _FPS), *seconds)
    return rates


def our_extraction(paths: list[Path], model: str, repeats: int) -> dict[str, float]:
    """Whole runs, after a short one that compiles the kernels. Loading the weights is not timed."""
    rates = []
    for source in (paths[:_BATCH_SIZE], *[paths] * repeats):
        with tempfile.TemporaryDirectory() as output:
            report = patchline.embed(source, output, model=model, device=DEVICE, settings={"source.media": "video"})
        rates.append(report.written / report.seconds)
    return spread(rates[1:])


def their_extraction(peer: Any, paths: list[Path], model: str, batch_size: int) -> dict[str, float]:
    window = peers.whole_rounds(7 * batch_size, 1)
    batches = video_peers.hugging_face(paths, model, batch_size, window)
    counts = (len(reference.reference_features(peer, gemma_clip_inputs(peer, batch)).cpu()) for batch in batches)
    return steady_rate(counts, window, peers.warm_up(1))


def peak_memory(clip: Path, model: str, scratch: Path) -> dict[str, int]:
    """The peak MB of a process that loads a video, by the video's minutes."""
    peaks = {}
    for loops in _LOOPS:
        video = write_looped(clip, scratch / "long.mp4", loops)
        printed = subprocess.check_output([sys.executable, "-c", _PEAK_MEMORY, video, model], text=True)
        peaks[f"{loops * _SECONDS // 60} min"] = int(printed)
    return peaks


def one_row(paths: list[Path], model: str, peer: Any, options: argparse.Namespace) -> dict[str, Any]:
    sizes = [1] if options.smoke else options.peer_batch_sizes
    return {
        "loader": loader_rates(paths, model, options.smoke),
        "files_to_parquet": our_extraction(paths, model, 1 if options.smoke else options.repeats),
        "transformers_by_batch_size": {size: their_extraction(peer, paths, model, size) for size in sizes},
    }


def main() -> None:
    parser = arguments(__doc__, images=2048)
    parser.add_argument("--rows", nargs="+", choices=list(_ROWS), default=list(_ROWS))
    parser.add_argument("--peer-batch-sizes", type=int, nargs="+", default=[8])
    parser.add_argument("--repeats", type=int, default=3)
    options = for_gpu(parser)
    photos = photo_paths(options.photos)
    count, seconds, distinct = (2, 1, 2) if options.smoke else (options.images, _SECONDS, _DISTINCT)
    results: dict[str, Any] = {}
    ratios, memory = {}, {}
    with tempfile.TemporaryDirectory() as scratch:
        model = str(save_embedding_gemma(Path(scratch, "model"), tiny=options.smoke))
        peer = reference.reference_model(ModelFiles(model), torch.device(DEVICE), DTYPE)
        for name in options.rows[:1] if options.smoke else options.rows:
            formats = [(codec, 64, 96) for codec, _, _ in _ROWS[name]] if options.smoke else _ROWS[name]
            paths = write_clips(Path(scratch, name), photos, formats, seconds, count, distinct)
            results[name] = row = one_row(paths, model, peer, options)
            theirs = {peer_name: rate for peer_name, rate in row["loader"].items() if peer_name != "patchline"}
            ratios[f"Loader, {name} / the better of PyAV and DALI"] = row["loader"]["patchline"]["median"] / best(
                theirs
            )
            speedup = row["files_to_parquet"]["median"] / best(row["transformers_by_batch_size"])
            ratios[f"EmbeddingGemma 2, {name} to Parquet / DataLoader + PyAV + transformers"] = speedup
            print(name, row, file=sys.stderr)
        if not options.smoke:  # Starting its processes would take most of a smoke run's time.
            [clip] = write_clips(Path(scratch, "small"), photos, [("libx264", 360, 640)], _SECONDS, 1, 1)
            memory = peak_memory(clip, model, Path(scratch))
    record({"clips": count, "clips_per_s": results, "peak_host_mb_by_length": memory}, options, ratios)


if __name__ == "__main__":
    main()
