"""EmbeddingGemma 2 at 280 tokens in bf16: patchline from files to Parquet, against transformers' model alone,
as it is and with every layer under torch.compile.

The peer gets its inputs ready on the GPU and keeps its outputs there. Loading the weights and compiling the kernels
are timed on neither side; starting DALI is timed on ours.
"""

import tempfile
from pathlib import Path
from typing import Any

import torch

import patchline
from benchmarks.common import DEVICE, DTYPE, arguments, best, copy_photos, for_gpu, rate, record, spread
from benchmarks.seeded import save_embedding_gemma
from patchline.configs.model_files import ModelFiles
from patchline.pipelines import reference

_PEERS = {"transformers": "transformers' model alone", "compiled": "that model compiled"}


def peer_rate(peer: Any, paths: list[Path], model: str, batch_size: int) -> dict[str, float]:
    with patchline.Loader(paths[:batch_size], model, batch_size=batch_size, device=DEVICE) as loader:
        inputs = reference.reference_inputs(peer, next(iter(loader)).to_hf(DTYPE))

    def work() -> int:
        return sum(len(reference.reference_features(peer, inputs)) for _ in range(2))

    reference.reference_features(peer, inputs)
    return rate(work)


def compile_layers(peer: Any) -> None:
    for module in peer.modules():
        if type(module).__name__.endswith(("EncoderLayer", "DecoderLayer")):
            module.compile()


def files_to_parquet(photos: Path, model: str | Path, warm_up: list[Path]) -> dict[str, float]:
    """Three runs, after one that compiles the kernels."""
    with tempfile.TemporaryDirectory() as outputs:
        sources = enumerate([warm_up, photos, photos, photos])
        reports = [patchline.embed(s, f"{outputs}/{n}", model=model, device=DEVICE) for n, s in sources]
    return spread([report.written / report.seconds for report in reports[1:]])


def main() -> None:
    parser = arguments(__doc__, images=9600)
    parser.add_argument("--model", help="real weights, such as google/embeddinggemma-2 (default: seeded weights)")
    parser.add_argument("--peer-batch-sizes", type=int, nargs="+", default=[96, 144, 192])
    parser.add_argument("--no-compile", action="store_true", help="leave out the compiled peer, which takes minutes")
    options = for_gpu(parser)
    sizes = [2] if options.smoke else options.peer_batch_sizes
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        model = options.model or str(save_embedding_gemma(root / "model", tiny=options.smoke))
        paths = copy_photos(options.photos, root / "photos", options.images)
        ours = files_to_parquet(root / "photos", model, paths[:256])
        results = {"weights": options.model or "seeded", "images": options.images, "patchline_images_per_s": ours}
        if DEVICE == "cuda":
            results["patchline_peak_torch_gb"] = round(torch.cuda.max_memory_allocated() / 1e9, 2)

        peer, ratios = reference.reference_model(ModelFiles(model), torch.device(DEVICE), DTYPE), {}
        for name, label in list(_PEERS.items())[: 1 if options.no_compile else 2]:
            if name == "compiled":
                compile_layers(peer)
            rates = {size: peer_rate(peer, paths, model, size) for size in sizes}
            results[f"{name}_images_per_s_by_batch_size"] = rates
            ratios[f"EmbeddingGemma 2, files to Parquet / {label}"] = ours["median"] / best(rates)
    record(results, options, ratios)


if __name__ == "__main__":
    main()
