"""SigLIP base at 224 px in bf16: patchline from tar shards to Parquet, against DALI's recipe and the compiled model.

Ours is the whole call, with loading the weights and starting the decoders. The peer is timed once it is running, and
stores nothing.
"""

import tempfile
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModel

from benchmarks import data_sets, peers
from benchmarks.common import DEVICE, DTYPE, arguments, best, for_gpu, rate_by_the_clock, record
from benchmarks.embed import compile_layers, our_rates
from benchmarks.seeded import TINY_VIT, save_vit

_PEER_BATCH_SIZE = 512
_HARDWARE_SHARES = (0.65, 1.0)


@torch.no_grad()
def peer_rate(peer: Any, shards: Path, batch_size: int, hardware_share: float, seconds: float) -> dict[str, float]:
    def encode(images: Any) -> int:
        pixels = torch.from_dlpack(images.as_tensor()) if DEVICE == "cuda" else torch.from_numpy(images.as_array())
        return len(peer(pixels.to(DTYPE)).pooler_output)

    batches = peers.usual_dali(sorted(shards.iterdir())[:32], batch_size, hardware_share)
    return rate_by_the_clock(map(encode, batches), seconds, seconds)


def main() -> None:
    parser = arguments(__doc__, images=300_000)
    parser.add_argument("--repeats", type=int, default=3)
    options = for_gpu(parser)
    with tempfile.TemporaryDirectory() as scratch:
        model = save_vit(Path(scratch, "model"), "SiglipVisionModel", "Siglip", **TINY_VIT if options.smoke else {})
        photos = data_sets.encoded(options.photos, data_sets.as_it_is)
        shards = data_sets.write_tar_shards(Path(scratch, "shards"), photos, options.images)
        ours = our_rates(shards, model, options.repeats)
        peer = AutoModel.from_pretrained(model, dtype=DTYPE).to(DEVICE)
        if not options.smoke:
            compile_layers(peer)
        size, seconds = (1, 0.0) if options.smoke else (_PEER_BATCH_SIZE, 1.0)
        theirs = {share: peer_rate(peer, shards, size, share, seconds) for share in _HARDWARE_SHARES}
    results = {"images": options.images, "patchline": ours, "peer_images_per_s_by_hw_decoder_load": theirs}
    label = "SigLIP, tar shards to Parquet / DALI + compiled model"
    record({"weights": "seeded"} | results, options, {label: ours["whole_call"]["median"] / best(theirs)})


if __name__ == "__main__":
    main()
