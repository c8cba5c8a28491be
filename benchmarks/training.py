"""A ViT-S/16 training loop (bf16 autocast, fused AdamW) on JPEG files with random resized crop and flip.

The same loop is fed by patchline, by tensors that are already on the GPU, and by DataLoader with torchvision.
"""

import functools
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path

import torch
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2
from transformers import ViTForImageClassification

import patchline
from benchmarks import peers
from benchmarks.common import DEVICE, DTYPE, arguments, copy_photos, for_gpu, rates_in_turns, record
from benchmarks.seeded import TINY_VIT, save_vit

Batches = Iterable[tuple[torch.Tensor, torch.Tensor]]
_VIT_S = {"hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": 12, "num_attention_heads": 6}


def main() -> None:
    parser = arguments(__doc__, images=15360)
    parser.add_argument("--batch-size", type=int, default=256)
    options = for_gpu(parser)
    size = 4 if options.smoke else options.batch_size
    with tempfile.TemporaryDirectory() as scratch:
        sizes, data = TINY_VIT if options.smoke else _VIT_S, Path(scratch, "data")
        folder = save_vit(Path(scratch, "model"), "ViTForImageClassification", "ViT", num_labels=1000, **sizes)
        data.mkdir()
        for name in ("a", "b"):
            copy_photos(options.photos, data / name, options.images // 2)
        model = ViTForImageClassification.from_pretrained(folder).to(DEVICE).train()
        optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)

        def epoch(batches: Callable[[], Batches]) -> int:
            count = 0
            for pixels, labels in batches():
                with torch.autocast(DEVICE, torch.bfloat16, enabled=DEVICE == "cuda"):
                    loss = model(pixels, labels=labels).loss
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
                count += len(labels)
            return count

        order, augment = {"shuffle": True, "drop_last": True}, {"crop": True, "flip": True}
        ours = patchline.Loader(
            data, folder, batch_size=size, device=DEVICE, labels="folders", augment=augment, **order
        )
        crop = v2.Compose([v2.ToImage(), v2.RandomResizedCrop(224), v2.RandomHorizontalFlip()])
        theirs, norm = peers.data_loader(ImageFolder(data, crop), size, **order), patchline.load_input_norm(folder)
        ready = torch.randn(size, 3, 224, 224, device=DEVICE, dtype=DTYPE), torch.zeros(size, device=DEVICE).long()
        feeds: dict[str, Callable[[], Batches]] = {
            "on_gpu": lambda: [ready] * len(ours),
            # It gets to send uint8 and to normalise on the GPU, which is its fastest way.
            "data_loader": lambda: (
                (norm(x.to(DEVICE, non_blocking=True), DTYPE), y.to(DEVICE, non_blocking=True)) for x, y in theirs
            ),
            "patchline": lambda: ((batch.to_hf(DTYPE)["pixel_values"], batch.labels) for batch in ours),
        }
        rates = rates_in_turns({name: functools.partial(epoch, feed) for name, feed in feeds.items()})
    medians = {name: rate["median"] for name, rate in rates.items()}
    results = {"weights": "seeded", "images": options.images, "batch_size": size, "loader": ours.stats()}
    ratios = {
        "ViT-S training / tensors already on the GPU": medians["patchline"] / medians["on_gpu"],
        "ViT-S training / DataLoader": medians["patchline"] / medians["data_loader"],
    }
    record(results | {"images_per_s": rates}, options, ratios)


if __name__ == "__main__":
    main()
