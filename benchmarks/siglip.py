"""SigLIP 2 base at 224 px in bf16: patchline from files to Parquet, against DataLoader, the processor and the model.

The peer's workers are running before its clock starts, and it stores nothing. Starting DALI is timed on our side.
"""

import tempfile
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModel

from benchmarks import peers
from benchmarks.common import DEVICE, DTYPE, arguments, best, copy_photos, for_gpu, record, warm_rate
from benchmarks.embed import files_to_parquet
from benchmarks.seeded import TINY_VIT, save_vit


def peer_rate(peer: Any, paths: list[Path], model: Path, batch_size: int) -> dict[str, float]:
    batches = peers.hugging_face(paths, model, batch_size)
    with torch.no_grad():
        return warm_rate(lambda: sum(len(peer(pixels).pooler_output) for pixels in batches()))


def main() -> None:
    options = for_gpu(arguments(__doc__, images=98304))
    with tempfile.TemporaryDirectory() as scratch:
        model = save_vit(Path(scratch, "model"), "SiglipVisionModel", "Siglip", **TINY_VIT if options.smoke else {})
        paths = copy_photos(options.photos, Path(scratch, "photos"), options.images)
        ours = files_to_parquet(Path(scratch, "photos"), model, paths[:512])
        peer = AutoModel.from_pretrained(model, dtype=DTYPE).to(DEVICE)
        theirs = {size: peer_rate(peer, paths[:8192], model, size) for size in (32, 64, 128)}
    results = {"images": options.images, "patchline_images_per_s": ours, "peer_images_per_s_by_batch_size": theirs}
    label = "SigLIP 2, files to Parquet / DataLoader + transformers"
    record({"weights": "seeded"} | results, options, {label: ours["median"] / best(theirs)})


if __name__ == "__main__":
    main()
