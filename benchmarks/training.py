"""A ViT-S/16 training loop (bf16 autocast, fused AdamW) on JPEG files with random resized crop and flip.

The same loop is fed by patchline, by tensors that are already on the GPU, and by DataLoader with torchvision. At
batch 256 the loop is nearly bound by Python, so it shows how much of the interpreter lock a loader takes.
"""

import itertools
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

import torch
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2
from transformers import ViTForImageClassification

import patchline
from benchmarks import peers
from benchmarks.common import DEVICE, DTYPE, arguments, copy_photos, for_gpu, record, steady_rate
from benchmarks.seeded import TINY_VIT, save_vit

Batches = Iterable[tuple[torch.Tensor, torch.Tensor]]
_VIT_S = {"hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": 12, "num_attention_heads": 6}


def _feeds(data: Path, folder: Path, size: int, window: int) -> dict[str, Batches]:
    def by_patchline() -> Batches:
        options = {"labels": "folders", "augment": {"crop": True, "flip": True}, "shuffle": True, "drop_last": True}
        with patchline.Loader(data, folder, batch_size=size, device=DEVICE, **options) as loader:
            while True:
                yield from ((batch.to_hf(DTYPE)["pixel_values"], batch.labels) for batch in loader)

    def by_data_loader() -> Batches:
        """It gets to send uint8 and to normalise on the GPU, which is its fastest way."""
        crop = v2.Compose([v2.ToImage(), v2.RandomResizedCrop(224), v2.RandomHorizontalFlip()])
        norm = patchline.load_input_norm(folder)
        for pixels, labels in peers.data_loader(ImageFolder(data, crop), size, window):
            yield norm(pixels.to(DEVICE, non_blocking=True), DTYPE), labels.to(DEVICE, non_blocking=True)

    ready = torch.randn(size, 3, 224, 224, device=DEVICE, dtype=DTYPE), torch.zeros(size, device=DEVICE).long()
    return {"on_gpu": itertools.repeat(ready), "patchline": by_patchline(), "data_loader": by_data_loader()}


def main() -> None:
    parser = arguments(__doc__, images=81920)
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[256], help="1024 needs about 50 GB")
    options = for_gpu(parser)
    rates: dict[str, dict[int, dict[str, float]]] = defaultdict(dict)
    with tempfile.TemporaryDirectory() as scratch:
        sizes, data = TINY_VIT if options.smoke else _VIT_S, Path(scratch, "data")
        folder = save_vit(Path(scratch, "model"), "ViTForImageClassification", "ViT", num_labels=1000, **sizes)
        data.mkdir()
        for name in ("a", "b"):
            copy_photos(options.photos, data / name, options.images // 2)
        # With the Hub's kernels, `train` would need the network, and the figures would depend on what it downloads.
        model = ViTForImageClassification.from_pretrained(folder, use_kernels=False).to(DEVICE).train()
        optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)

        def step(pixels: torch.Tensor, labels: torch.Tensor) -> int:
            with torch.autocast(DEVICE, torch.bfloat16, enabled=DEVICE == "cuda"):
                loss = model(pixels, labels=labels).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            return len(labels)

        for size in [2] if options.smoke else options.batch_sizes:
            window = peers.whole_rounds(options.images // 12, size)
            feeds = _feeds(data, folder, size, window)
            warm_up = {"on_gpu": 0, "patchline": 2 * window, "data_loader": peers.warm_up(size)}
            for name in list(feeds):  # Each is dropped before the next starts, and its workers with it.
                rates[name][size] = steady_rate(itertools.starmap(step, feeds.pop(name)), window, warm_up[name])
                print(name, size, rates[name][size], file=sys.stderr)
    peer_names = {"on_gpu": "tensors already on the GPU", "data_loader": "DataLoader"}
    ratios = {
        f"ViT-S training, batch {size} / {label}": ours["median"] / rates[peer][size]["median"]
        for peer, label in peer_names.items()
        for size, ours in rates["patchline"].items()
    }
    record({"weights": "seeded", "images": options.images, "images_per_s_by_batch_size": rates}, options, ratios)


if __name__ == "__main__":
    main()
