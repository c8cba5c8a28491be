"""EmbeddingGemma 2 at 280 tokens in bf16: patchline from tar shards of the web mix to Parquet, against transformers'
model alone, as it is and with every layer under torch.compile. Our features are also compared with its float32 ones.
On a GPU that has FP8, ours is timed in float8 too; `benchmarks.float8` has that dtype's accuracy.

The peer gets its inputs ready on the GPU and keeps its outputs there. Loading the weights and compiling the kernels
are timed on neither side. Planning and starting DALI are timed on ours, and listing the source only in `whole_call`.
The hardware decoder's driver loads beside the weights, so that too is wholly timed only there.
"""

import statistics
import sys
import tarfile
import tempfile
import time
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq
import torch
from PIL import Image
from transformers.image_utils import load_image

import patchline
from benchmarks.common import (
    DEVICE,
    DTYPE,
    arguments,
    best,
    copy_photos,
    for_gpu,
    record,
    resident_mb,
    runs_float8,
    spread,
    timed_rates,
)
from benchmarks.data_sets import web_mix, write_tar_shards
from benchmarks.seeded import save_embedding_gemma
from patchline.io.model_files import ModelFiles
from patchline.pipelines.tools import reference

_COMPARED_IMAGES = 200
_PEERS = {"transformers": "transformers' model alone", "compiled": "that model compiled"}


def peer_rate(peer: Any, paths: list[Path], model: str, batch_size: int) -> dict[str, float]:
    with patchline.Loader(paths[:batch_size], model, batch_size=batch_size, device=DEVICE) as loader:
        inputs = reference.reference_inputs(peer, next(iter(loader)).to_hf(DTYPE))

    def work() -> int:
        return sum(len(reference.reference_features(peer, inputs)) for _ in range(2))

    reference.reference_features(peer, inputs)
    return spread(timed_rates(work))


def compile_layers(peer: Any) -> None:
    torch._dynamo.config.recompile_limit = 64  # Past the limit, a layer would silently stay as it is.
    for module in peer.modules():
        if type(module).__name__.endswith(("EncoderLayer", "DecoderLayer")):
            module.compile(dynamic=False)


def _one_run(source: Path, model: str | Path, dtype: str) -> dict[str, float]:
    marks: list[tuple[float, int, int]] = []

    def mark(done: int, total: int | None) -> None:
        marks.append((time.perf_counter(), done, resident_mb()))

    with tempfile.TemporaryDirectory() as output:
        started = time.perf_counter()
        report = patchline.embed(
            source, output, model=model, device=DEVICE, progress=mark, settings={"model.dtype": dtype}
        )
        whole = time.perf_counter() - started
    (since, before, _), (until, after, _) = marks[len(marks) // 4], marks[-1]
    rates = {"files_to_parquet": report.written / report.seconds, "whole_call": report.written / whole}
    shares = {f"{stage}_percent": 100 * seconds / report.seconds for stage, seconds in report.stage_seconds.items()}
    memory = {f"host_mb_at_{percent}_percent": marks[(len(marks) - 1) * percent // 100][2] for percent in (25, 50, 100)}
    return rates | {"once_running": (after - before) / (until - since)} | shares | memory


def our_rates(shards: Path, model: str | Path, repeats: int, dtype: str = "auto") -> dict[str, dict[str, float]]:
    """Whole runs, after one on a single shard that compiles the kernels."""
    _, *runs = (_one_run(source, model, dtype) for source in (min(shards.iterdir()), *[shards] * repeats))
    print(runs, file=sys.stderr)
    return {name: spread([run[name] for run in runs]) for name in runs[0]}


def cosines_to_float32(shard: Path, model: str, count: int) -> dict[str, float]:
    """The stored features of a shard's first images, against transformers in float32 on `load_image`'s pixels."""
    with tempfile.TemporaryDirectory() as output:
        patchline.embed(shard, output, model=model, device=DEVICE)
        rows = pq.read_table(output).slice(0, count).to_pydict()
    files = ModelFiles(model)
    peer, processor = reference.reference_model(files, torch.device(DEVICE)), reference.reference_processor(files, {})
    cosines = []
    with tarfile.open(shard) as archive:
        for id_, ours in zip(rows["id"], rows["embedding"], strict=True):
            image = load_image(Image.open(archive.extractfile(id_.partition("/")[2])))
            theirs = reference.reference_features(
                peer, reference.reference_inputs(peer, processor(image, return_tensors="pt"))
            )
            cosines.append(float(torch.cosine_similarity(theirs.cpu(), torch.tensor([ours]))))
    return {"images": len(cosines), "mean": round(statistics.fmean(cosines), 6), "worst": round(min(cosines), 6)}


def main() -> None:
    parser = arguments(__doc__, images=20_000)
    parser.add_argument("--model", help="real weights, such as google/embeddinggemma-2 (default: seeded weights)")
    parser.add_argument("--peer-batch-sizes", type=int, nargs="+", default=[96, 192])
    parser.add_argument("--no-compile", action="store_true", help="leave out the compiled peer, which takes minutes")
    parser.add_argument("--repeats", type=int, default=3)
    options = for_gpu(parser)
    sizes = [2] if options.smoke else options.peer_batch_sizes
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        model = options.model or str(save_embedding_gemma(root / "model", tiny=options.smoke))
        paths = copy_photos(options.photos, root / "photos", max(sizes))
        shards = write_tar_shards(root / "shards", web_mix(options.photos), options.images)
        ours = our_rates(shards, model, options.repeats)
        results = {"weights": options.model or "seeded", "images": options.images, "patchline": ours}
        if DEVICE == "cuda":
            results["patchline_peak_torch_gb"] = round(torch.cuda.max_memory_allocated() / 1e9, 2)

        results["cosine_to_float32"] = cosines_to_float32(min(shards.iterdir()), model, _COMPARED_IMAGES)
        speeds = {"EmbeddingGemma 2": ours["files_to_parquet"]["median"]}
        ratios = {}
        if runs_float8():
            results["float8"] = our_rates(shards, model, options.repeats, "float8")
            speeds["EmbeddingGemma 2 in float8"] = results["float8"]["files_to_parquet"]["median"]
            speedup = speeds["EmbeddingGemma 2 in float8"] / speeds["EmbeddingGemma 2"]
            ratios["EmbeddingGemma 2, tar shards to Parquet, float8 / our bf16"] = speedup
        peer = reference.reference_model(ModelFiles(model), torch.device(DEVICE), DTYPE)
        for name, label in list(_PEERS.items())[: 1 if options.no_compile else 2]:
            if name == "compiled":
                compile_layers(peer)
            rates = {size: peer_rate(peer, paths, model, size) for size in sizes}
            results[f"{name}_images_per_s_by_batch_size"] = rates
            for subject, speed in speeds.items():
                ratios[f"{subject}, tar shards to Parquet / {label}"] = speed / best(rates)
    record(results, options, ratios)


if __name__ == "__main__":
    main()
