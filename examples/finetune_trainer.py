"""Fine-tune a classifier on DATA/train with the Hugging Face Trainer, and evaluate it on DATA/val after each epoch.

python examples/finetune_trainer.py digits/ runs/ [--resume runs/checkpoint-100]
"""

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForImageClassification, EvalPrediction, TrainingArguments

import patchline


def accuracy(prediction: EvalPrediction) -> dict[str, float]:
    return {"accuracy": float((prediction.predictions.argmax(1) == prediction.label_ids).mean())}


def main(arguments: list[str] | None = None) -> patchline.Trainer:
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
        eval_strategy="epoch",
        report_to="none",
    )
    common = {"batch_size": options.batch_size, "device": training.device, "labels": "folders"}
    augment = {"crop": True, "crop_scale": (0.7, 1.0)}
    train = patchline.Loader(options.data / "train", options.model, shuffle=True, augment=augment, **common)
    val = patchline.Loader(options.data / "val", options.model, rank=0, world_size=1, **common)

    torch.manual_seed(0)
    # The Trainer's own loading passes over weights whose names in a checkpoint differ from those in the model.
    model = AutoModelForImageClassification.from_pretrained(
        options.resume or options.model, num_labels=len(train.classes), ignore_mismatched_sizes=True
    )
    trainer = patchline.Trainer(model, training, train_dataset=train, eval_dataset=val, compute_metrics=accuracy)
    trainer.train(options.resume)
    return trainer


if __name__ == "__main__":
    main()
