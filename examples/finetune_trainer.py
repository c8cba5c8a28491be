"""Fine-tune a classifier on class folders with the Hugging Face Trainer, with the loader's state in each checkpoint.

python examples/finetune_trainer.py digits/train runs/ [--resume runs/checkpoint-100]
"""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForImageClassification, Trainer, TrainerCallback, TrainerState, TrainingArguments

import patchline


class InputsLoader(patchline.Loader):
    """The Trainer wants the model's keyword arguments."""

    def __iter__(self) -> Iterator[dict[str, torch.Tensor]]:
        return (batch.to_hf() | {"labels": batch.labels} for batch in super().__iter__())


class LoaderTrainer(Trainer):
    def get_train_dataloader(self) -> patchline.Loader:
        return self.train_dataset


class SaveLoader(TrainerCallback):
    def on_save(self, args: TrainingArguments, state: TrainerState, control: Any, **parts: Any) -> None:
        if args.should_save:  # Every rank has the same state.
            path = Path(args.output_dir, f"checkpoint-{state.global_step}", "loader.json")
            path.write_text(json.dumps(parts["train_dataloader"].state_dict()))


def main(arguments: list[str] | None = None) -> torch.nn.Module:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("checkpoints")
    parser.add_argument("--model", default="facebook/dinov2-small")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--save-every", type=int, default=100, help="steps")
    parser.add_argument("--resume", help="a checkpoint")
    options = parser.parse_args(arguments)

    training = TrainingArguments(
        options.checkpoints,
        num_train_epochs=options.epochs,
        per_device_train_batch_size=options.batch_size,
        save_steps=options.save_every,
        ignore_data_skip=True,  # The loader goes straight to its position.
        report_to="none",
    )
    augment = {"crop": True, "crop_scale": (0.7, 1.0)}
    batching = {"batch_size": training.train_batch_size, "device": training.device}
    loader = InputsLoader(options.data, options.model, labels="folders", shuffle=True, augment=augment, **batching)
    if options.resume:
        loader.load_state_dict(json.loads(Path(options.resume, "loader.json").read_text()))

    torch.manual_seed(0)
    # The Trainer's own loading passes over weights whose names in a checkpoint differ from those in the model.
    model = AutoModelForImageClassification.from_pretrained(
        options.resume or options.model, num_labels=len(loader.classes), ignore_mismatched_sizes=True
    )
    LoaderTrainer(model, training, train_dataset=loader, callbacks=[SaveLoader()]).train(options.resume)
    return model


if __name__ == "__main__":
    main()
