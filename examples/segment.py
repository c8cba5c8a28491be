"""Train a linear segmentation head on a frozen DINO ViT, from DATA/images/NAME.jpg and DATA/masks/NAME.png.

python examples/segment.py data/ --classes 21

A mask's values, or its palette's indices, are the class ids. 255 marks what is not labelled.
"""

import argparse
from pathlib import Path

import torch
import torch.nn.functional as F
from transformers import AutoModel

import patchline

UNLABELLED = 255  # The loader's padding has this id too.


def main(arguments: list[str] | None = None) -> torch.nn.Module:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--classes", type=int, required=True)
    parser.add_argument("--model", default="facebook/dinov2-small")
    parser.add_argument("--size", type=int, default=448)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--learning-rate", type=float, default=1e-3)
    options = parser.parse_args(arguments)

    samples = [
        patchline.Sample(path.name, path, {"mask": options.data / "masks" / f"{path.stem}.png"})
        for path in sorted(options.data.glob("images/*"))
    ]
    processor = patchline.load_processor(options.model, size=options.size, crop_size=options.size)
    augment = {"crop": True, "crop_scale": (0.5, 1.0), "flip": True}
    loader = patchline.Loader(
        samples, processor, masks="mask", batch_size=options.batch_size, shuffle=True, augment=augment
    )

    torch.manual_seed(0)
    backbone = AutoModel.from_pretrained(options.model).to(loader.device).requires_grad_(False)
    head = torch.nn.Conv2d(backbone.config.hidden_size, options.classes, 1).to(loader.device)
    optimizer = torch.optim.AdamW(head.parameters(), options.learning_rate)
    side = options.size // backbone.config.patch_size

    for epoch in range(options.epochs):
        right = labelled = 0
        for batch in loader:
            # The patches come last, after the class token and any registers.
            patches = backbone(**batch.to_hf()).last_hidden_state[:, -side * side :]
            logits = head(patches.mT.unflatten(2, (side, side)))
            logits = F.interpolate(logits, batch.masks.shape[1:], mode="bilinear")
            F.cross_entropy(logits, batch.masks, ignore_index=UNLABELLED).backward()
            optimizer.step()
            optimizer.zero_grad()
            right += (logits.argmax(1) == batch.masks).sum()
            labelled += (batch.masks != UNLABELLED).sum()
        print(f"epoch {epoch}: {right / labelled:.1%} of the pixels right, {len(loader.rejects)} samples rejected")
    return head


if __name__ == "__main__":
    main()
