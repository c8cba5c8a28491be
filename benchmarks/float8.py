"""What float8 gains and what it costs, against patchline's own bfloat16.

The speed is that from tar shards to Parquet, with seeded weights. `benchmarks.embed` has EmbeddingGemma 2's.

The accuracy is that of the stored features of the photos, with real weights, against the same job in float32: the mean
and the worst cosine, and the share of each photo's ten nearest neighbours that stay among them. The photos should all
differ, and be a few hundred or more.
"""

import tempfile
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq
import torch
import torch.nn.functional as F
from torch import Tensor

import patchline
from benchmarks import data_sets
from benchmarks.common import DEVICE, arguments, for_gpu, photo_paths, record, runs_float8
from benchmarks.embed import our_rates
from benchmarks.encoders import MODELS, save_seeded

_TIMED_MODELS = ["siglip_so400m", "clip_large"]
_REAL_MODELS = ["google/embeddinggemma-2", "google/siglip2-base-patch16-224"]
_DTYPES = ("bfloat16", "float8")
_COMPARED_PHOTOS = 2000
_NEIGHBOURS = 10


def stored_features(photos: list[Path], model: str, dtype: str) -> Tensor:
    with tempfile.TemporaryDirectory() as output:
        patchline.embed(photos, output, model=model, device=DEVICE, settings={"model.dtype": dtype})
        return torch.tensor(pq.read_table(output).sort_by("id")["embedding"].to_pylist(), dtype=torch.float64)


def nearest_neighbours(features: Tensor, count: int) -> Tensor:
    """Return the indices of the `count` other rows that have the largest cosine to each row."""
    units = F.normalize(features, dim=1)
    return (units @ units.T).fill_diagonal_(-torch.inf).topk(count).indices


def agreement(features: Tensor, exact: Tensor, neighbours: int) -> dict[str, float]:
    cosines = torch.cosine_similarity(features, exact)
    found = nearest_neighbours(features, neighbours)
    expected = nearest_neighbours(exact, neighbours)
    is_kept = (expected[:, :, None] == found[:, None]).any(2)
    return {
        "mean_cosine": round(float(cosines.mean()), 6),
        "worst_cosine": round(float(cosines.min()), 6),
        "neighbours_kept": round(float(is_kept.double().mean()), 4),
    }


def accuracy(photos: list[Path], model: str, neighbours: int) -> dict[str, Any]:
    exact = stored_features(photos, model, "float32")
    results = {dtype: agreement(stored_features(photos, model, dtype), exact, neighbours) for dtype in _DTYPES}
    return {"photos": len(exact), "neighbours": neighbours} | results


def main() -> None:
    parser = arguments(__doc__, images=30_000)
    parser.add_argument("--speed-of", nargs="*", choices=MODELS, default=_TIMED_MODELS, help="architectures")
    parser.add_argument("--accuracy-of", nargs="*", default=_REAL_MODELS, metavar="MODEL", help="Hub ids or folders")
    parser.add_argument("--repeats", type=int, default=3)
    options = for_gpu(parser)
    if not runs_float8():
        parser.exit(message="This GPU has no FP8, so there is nothing to measure.\n")
    photos = photo_paths(options.photos)[:_COMPARED_PHOTOS]
    neighbours = 1 if options.smoke else _NEIGHBOURS
    if len(photos) <= neighbours:
        parser.error(f"{options.photos} has {len(photos)} photos, and {neighbours} neighbours need more")
    speeds = {}
    ratios = {}
    with tempfile.TemporaryDirectory() as scratch:
        models = {name: name for name in options.accuracy_of}
        if options.smoke:
            models = {"seeded": str(save_seeded(MODELS["siglip_base"], Path(scratch, "tiny"), tiny=True))}
        accuracies = {name: accuracy(photos, model, neighbours) for name, model in models.items()}
        jpegs = data_sets.encoded(options.photos, data_sets.as_it_is)
        shards = data_sets.write_tar_shards(Path(scratch, "shards"), jpegs, options.images)
        for name in options.speed_of:
            folder = save_seeded(MODELS[name], Path(scratch, name), tiny=options.smoke)
            speeds[name] = {dtype: our_rates(shards, folder, options.repeats, dtype) for dtype in _DTYPES}
            before, after = (speeds[name][dtype]["files_to_parquet"]["median"] for dtype in _DTYPES)
            ratios[f"{MODELS[name].label}, tar shards to Parquet, float8 / our bf16"] = after / before
    record({"images": options.images, "speed": speeds, "accuracy": accuracies}, options, ratios)


if __name__ == "__main__":
    main()
