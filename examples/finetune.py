"""Fine-tune a classifier on DATA/train and evaluate it on DATA/val, in plain PyTorch.

python examples/finetune.py digits/
torchrun --nproc-per-node 2 examples/finetune.py digits/
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
from transformers import AutoModelForImageClassification

import patchline


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default="facebook/dinov2-small")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--learning-rate", type=float, default=5e-5)
    parser.add_argument("--init-method", default="env://", help="how the ranks find each other")
    options = parser.parse_args()

    rank, world_size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
    if world_size > 1:
        backend = "nccl" if torch.cuda.is_available() else "gloo"
        dist.init_process_group(backend, options.init_method, rank=rank, world_size=world_size)

    common = {"processor": options.model, "batch_size": options.batch_size, "labels": "folders"}
    augment = {"crop": True, "crop_scale": (0.7, 1.0)}
    train = patchline.Loader(options.data / "train", shuffle=True, augment=augment, **common)
    val = patchline.Loader(options.data / "val", **common)

    torch.manual_seed(0)
    model = AutoModelForImageClassification.from_pretrained(
        options.model, num_labels=len(train.classes), ignore_mismatched_sizes=True
    ).to(train.device)
    # DINOv2's mask token gets no gradient.
    trained = torch.nn.parallel.DistributedDataParallel(model, find_unused_parameters=True) if world_size > 1 else model
    optimizer = torch.optim.AdamW(model.parameters(), options.learning_rate)

    for epoch in range(options.epochs):
        model.train()
        for batch in train:
            trained(**batch.to_hf(), labels=batch.labels).loss.backward()
            optimizer.step()
            optimizer.zero_grad()

        # Ranks may differ in their evaluation steps, so this uses the bare model and talks only at the end.
        model.eval()
        counts = torch.tensor([0, 0, len(train.rejects)], device=train.device)
        with torch.no_grad():
            for batch in val:
                counts[0] += (model(**batch.to_hf()).logits.argmax(1) == batch.labels).sum()
                counts[1] += len(batch)
        if world_size > 1:
            dist.all_reduce(counts)
        if rank == 0:
            print("epoch {}: {} of {} right, {} training files rejected".format(epoch, *counts.tolist()))
    if world_size > 1:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
