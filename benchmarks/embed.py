"""EmbeddingGemma 2 at 280 tokens in bf16: patchline from files to Parquet, against transformers' model alone,
as it is and with every layer under torch.compile.

The peer gets its inputs ready on the GPU and keeps its outputs there. Loading the weights and compiling the kernels
are timed on neither side. Planning and starting DALI are timed on ours, and listing the folder only in `whole_call`.
The hardware decoder's driver loads beside the weights, so that too is wholly timed only there.
"""

import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch

import patchline
from benchmarks.common import DEVICE, DTYPE, arguments, best, copy_photos, for_gpu, record, spread, timed_rates
from benchmarks.seeded import save_embedding_gemma
from patchline.io.model_files import ModelFiles
from patchline.pipelines.tools import reference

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


def _one_run(source: Path | list[Path], model: str | Path) -> dict[str, float]:
    marks: list[tuple[float, int]] = []

    def mark(done: int, total: int | None) -> None:
        marks.append((time.perf_counter(), done))

    with tempfile.TemporaryDirectory() as output:
        started = time.perf_counter()
        report = patchline.embed(source, output, model=model, device=DEVICE, progress=mark)
        whole = time.perf_counter() - started
    (since, before), (until, after) = marks[len(marks) // 4], marks[-1]
    rates = {"files_to_parquet": report.written / report.seconds, "whole_call": report.written / whole}
    shares = {f"{stage}_percent": 100 * seconds / report.seconds for stage, seconds in report.stage_seconds.items()}
    return rates | {"once_running": (after - before) / (until - since)} | shares


def our_rates(photos: Path, model: str | Path, warm_up: list[Path]) -> dict[str, dict[str, float]]:
    """Three runs, after one that compiles the kernels."""
    _, *runs = (_one_run(source, model) for source in (warm_up, photos, photos, photos))
    print(runs, file=sys.stderr)
    return {name: spread([run[name] for run in runs]) for name in runs[0]}


def main() -> None:
    parser = arguments(__doc__, images=19200)
    parser.add_argument("--model", help="real weights, such as google/embeddinggemma-2 (default: seeded weights)")
    parser.add_argument("--peer-batch-sizes", type=int, nargs="+", default=[96, 192])
    parser.add_argument("--no-compile", action="store_true", help="leave out the compiled peer, which takes minutes")
    options = for_gpu(parser)
    sizes = [2] if options.smoke else options.peer_batch_sizes
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        model = options.model or str(save_embedding_gemma(root / "model", tiny=options.smoke))
        paths = copy_photos(options.photos, root / "photos", options.images)
        ours = our_rates(root / "photos", model, paths[:256])
        results = {"weights": options.model or "seeded", "images": options.images, "patchline": ours}
        if DEVICE == "cuda":
            results["patchline_peak_torch_gb"] = round(torch.cuda.max_memory_allocated() / 1e9, 2)

        peer, ratios = reference.reference_model(ModelFiles(model), torch.device(DEVICE), DTYPE), {}
        for name, label in list(_PEERS.items())[: 1 if options.no_compile else 2]:
            if name == "compiled":
                compile_layers(peer)
            rates = {size: peer_rate(peer, paths, model, size) for size in sizes}
            results[f"{name}_images_per_s_by_batch_size"] = rates
            ratios[f"EmbeddingGemma 2, files to Parquet / {label}"] = ours["files_to_parquet"]["median"] / best(rates)
    record(results, options, ratios)


if __name__ == "__main__":
    main()
