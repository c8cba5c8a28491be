"""The Hugging Face `Trainer` on loaders, which batch, shard and resume by themselves."""

import json
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, get_last_checkpoint

from patchline.batch import Batch
from patchline.errors import PatchlineError
from patchline.loaders.loader import Loader

_STATE_FILE = "loader.json"


class _Inputs:
    """A loader's batches as the model's keyword arguments. It has no length, so the Trainer counts the samples."""

    def __init__(self, loader: Loader, collate: Callable[[Batch], Mapping[str, Any]]) -> None:
        self._loader = loader
        self._collate = collate
        self.latest_samples = 0

    def __iter__(self) -> Iterator[Mapping[str, Any]]:
        for batch in self._loader:
            self.latest_samples = len(batch)
            yield self._collate(batch)


class _TrainingInputs(_Inputs):
    def __len__(self) -> int:
        return len(self._loader)

    def set_epoch(self, epoch: int) -> None:
        self._loader.set_epoch(epoch)


class _SaveState(transformers.TrainerCallback):
    def __init__(self, loader: Loader) -> None:
        self._loader = loader

    def on_save(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        if args.should_save:  # Every rank has the same state.
            checkpoint = Path(args.output_dir, f"{PREFIX_CHECKPOINT_DIR}-{state.global_step}")
            (checkpoint / _STATE_FILE).write_text(json.dumps(self._loader.state_dict()))


class Trainer(transformers.Trainer):
    """`transformers.Trainer`, for which any data set may be a `Loader`. Each checkpoint holds the loader's state.

    It takes the arguments of transformers' class. A loader's own batch size counts, and not the one in `args`. On
    several ranks, give an evaluation loader `rank=0, world_size=1`.

    With a loader, `data_collator` is a function from a `Batch` to the model's keyword arguments. By default they are
    `batch.to_hf()`, with the batch's labels, or else its masks, as `labels`.

    Raises:
        PatchlineError: From `train`, `evaluate` and `predict`, for a loader on which the ranks would not keep pace, or
            a checkpoint without a loader's state.

    Example:
        >>> train = patchline.Loader("digits/train", name, labels="folders", shuffle=True)
        >>> val = patchline.Loader("digits/val", name, labels="folders", rank=0, world_size=1)
        >>> patchline.Trainer(model, args, train_dataset=train, eval_dataset=val).train()
    """

    def train(self, resume_from_checkpoint: str | bool | None = None, *args: Any, **options: Any) -> Any:
        """Train as transformers does. From a checkpoint, the loader goes straight to its position."""
        if isinstance(loader := self.train_dataset, Loader):
            self.remove_callback(_SaveState)
            self.add_callback(_SaveState(loader))
            checkpoint = resume_from_checkpoint
            checkpoint = get_last_checkpoint(self.args.output_dir) if checkpoint is True else checkpoint
            if checkpoint and not self.args.ignore_data_skip:
                loader.load_state_dict(_saved_state(Path(checkpoint, _STATE_FILE)))
        return super().train(resume_from_checkpoint, *args, **options)

    def get_train_dataloader(self) -> Any:
        """Return the training loader's batches as the model's inputs."""
        if not isinstance(loader := self.train_dataset, Loader):
            return super().get_train_dataloader()
        if self.args.world_size > 1 and not loader._config.is_even:
            raise PatchlineError("every rank must take the same number of steps: give the loader even_steps=True")
        return _TrainingInputs(loader, self._collate)

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        """Skip nothing of a loader, since it has its state."""
        if isinstance(dataloader, _Inputs):
            return dataloader
        return super().get_resumed_dataloader(dataloader, num_batches)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        """Return the evaluation loader's batches as the model's inputs."""
        given = self.eval_dataset if eval_dataset is None else eval_dataset
        given = self.eval_dataset[given] if isinstance(given, str) else given
        return self._evaluated(given) if isinstance(given, Loader) else super().get_eval_dataloader(eval_dataset)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        """Return a loader's batches as the model's inputs, for `predict`."""
        if isinstance(test_dataset, Loader):
            return self._evaluated(test_dataset)
        return super().get_test_dataloader(test_dataset)

    def evaluation_loop(self, dataloader: Any, *args: Any, **options: Any) -> Any:
        """Evaluate as transformers does. Every rank sees all of a loader, so the ranks gather nothing."""
        if isinstance(dataloader, _Inputs):
            self.gather_function = lambda values: values  # The loop puts the usual one back at its end.
        return super().evaluation_loop(dataloader, *args, **options)

    def prediction_step(self, *args: Any, **options: Any) -> Any:
        """Repeat a batch's loss for each of its samples, so that a short batch weighs less in the mean."""
        loss, *outputs = super().prediction_step(*args, **options)
        if loss is not None and isinstance(inputs := self.callback_handler.eval_dataloader, _Inputs):
            loss = loss.repeat(inputs.latest_samples)
        return loss, *outputs

    def _evaluated(self, loader: Loader) -> _Inputs:
        if loader._ranks()[1] > 1:
            raise PatchlineError(
                "the Trainer needs equal batches on all ranks to evaluate, which rejects rule out: "
                "give the evaluation loader rank=0 and world_size=1, so that every rank reads all of it"
            )
        if self.args.batch_eval_metrics:
            raise PatchlineError(
                "batch_eval_metrics must know the last batch beforehand, and a loader does not: unset it"
            )
        return _Inputs(loader, self._collate)

    def _collate(self, batch: Batch) -> Mapping[str, Any]:
        collator = self.data_collator
        is_default = collator is transformers.default_data_collator
        if not (is_default or isinstance(collator, transformers.DataCollatorWithPadding)):
            return collator(batch)
        inputs = batch.to_hf(getattr(self.model, "dtype", torch.float32))
        labels = batch.masks if batch.labels is None else batch.labels
        return inputs if labels is None else {**inputs, "labels": labels}


def _saved_state(path: Path) -> Mapping[str, Any]:
    try:
        return json.loads(path.read_text())
    except (OSError, ValueError) as error:
        raise PatchlineError(
            f"{path} holds no loader's state ({error}): resume from a checkpoint of patchline.Trainer, "
            "or set ignore_data_skip to start the epoch again"
        ) from error
