"""EmbeddingGemma 2 at 280 tokens in bf16: patchline from files to Parquet, against transformers' model alone.

The peer gets its inputs ready on the GPU and keeps its outputs there. Loading the weights and compiling the kernels
are timed on neither side; starting DALI is timed on ours.
"""

import itertools
import statistics
import tempfile
from pathlib import Path
from typing import Any

import torch

import patchline
from benchmarks.common import arguments, copy_photos, rate, record
from benchmarks.seeded import save_embedding_gemma
from patchline.configs.model_files import ModelFiles
from patchline.pipelines import reference


def peer_rate(peer: Any, paths: list[Path], model: str, batch_size: int) -> dict[str, float]:
    with patchline.Loader(paths[:batch_size], model, batch_size=batch_size, device="cuda") as loader:
        inputs = reference.reference_inputs(peer, next(iter(loader)).to_hf(torch.bfloat16))

    def work() -> int:
        return sum(len(reference.reference_features(peer, inputs)) for _ in range(2))

    reference.reference_features(peer, inputs)
    return rate(work)


def main() -> None:
    parser = arguments(__doc__, images=9600)
    parser.add_argument("--model", help="real weights, such as google/embeddinggemma-2 (default: seeded weights)")
    parser.add_argument("--peer-batch-sizes", type=int, nargs="+", default=[96, 144, 192])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        model = options.model or str(save_embedding_gemma(root / "model"))
        paths = copy_photos(options.photos, root / "photos", options.images)
        outputs = (root / f"features-{index}" for index in itertools.count())
        patchline.embed(paths[:256], next(outputs), model=model, device="cuda")  # compiles the kernels
        reports = [patchline.embed(root / "photos", next(outputs), model=model, device="cuda") for _ in range(3)]
        rates = [round(report.embedded / report.seconds, 1) for report in reports]
        our_memory = torch.cuda.max_memory_allocated()

        peer = reference.reference_model(ModelFiles(model), torch.device("cuda"), torch.bfloat16)
        peers = {size: peer_rate(peer, paths, model, size) for size in options.peer_batch_sizes}
    results = {
        "weights": options.model or "seeded",
        "images": options.images,
        "patchline_images_per_s": {"median": statistics.median(rates), "min": min(rates), "max": max(rates)},
        "patchline_peak_torch_gb": round(our_memory / 1e9, 2),
        "transformers_images_per_s_by_batch_size": peers,
        "ratio": round(statistics.median(rates) / max(rates["median"] for rates in peers.values()), 2),
    }
    record(results, options.json)


if __name__ == "__main__":
    main()
