"""Fine-tune a classifier on class folders with Lightning, which saves and restores the loader's state by itself.

python examples/finetune_lightning.py digits/train runs/ [--resume runs/step=100.ckpt]
"""

import argparse
from pathlib import Path

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from transformers import AutoModelForImageClassification

import patchline


class Classifier(lightning.LightningModule):
    def __init__(self, data: Path, model: str, batch_size: int) -> None:
        super().__init__()
        self.options = {"source": data, "processor": model, "batch_size": batch_size, "labels": "folders"}
        classes = patchline.Loader(**self.options, device="cpu").classes
        self.model = AutoModelForImageClassification.from_pretrained(
            model, num_labels=len(classes), ignore_mismatched_sizes=True
        ).train()

    def train_dataloader(self) -> patchline.Loader:
        """Only here does each rank know its GPU."""
        augment = {"crop": True, "crop_scale": (0.7, 1.0)}
        return patchline.Loader(**self.options, device=self.device, shuffle=True, augment=augment)

    def training_step(self, batch: patchline.Batch) -> torch.Tensor:
        loss = self.model(**batch.to_hf(), labels=batch.labels).loss
        self.log("loss", loss, batch_size=len(batch), prog_bar=True)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), 5e-5)


def main(arguments: list[str] | None = None) -> torch.nn.Module:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("checkpoints", type=Path)
    parser.add_argument("--model", default="facebook/dinov2-small")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--save-every", type=int, default=100, help="steps")
    parser.add_argument("--resume", type=Path, help="a checkpoint")
    options = parser.parse_args(arguments)

    torch.manual_seed(0)
    module = Classifier(options.data, options.model, options.batch_size)
    saver = ModelCheckpoint(options.checkpoints, "{step}", every_n_train_steps=options.save_every, save_top_k=-1)
    # DINOv2's mask token gets no gradient.
    strategy = "ddp_find_unused_parameters_true" if torch.cuda.device_count() > 1 else "auto"
    trainer = lightning.Trainer(max_epochs=options.epochs, callbacks=[saver], logger=False, strategy=strategy)
    trainer.fit(module, ckpt_path=options.resume)
    return module.model


if __name__ == "__main__":
    main()
