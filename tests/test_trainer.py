import json

import pytest
import torch
from transformers import AutoModelForImageClassification, TrainingArguments

import patchline
from patchline import PatchlineError, Sample
from tests.helpers import ON_LOOPBACK, jpeg

SOURCE = [Sample(str(n), b"" if n == 5 else jpeg(n), {"label": n % 3}) for n in range(11)]


def trainer_of(model, folder, settings=(), **options):
    torch.manual_seed(0)
    classifier = AutoModelForImageClassification.from_pretrained(model, num_labels=3)
    args = TrainingArguments(str(folder), use_cpu=True, report_to="none", disable_tqdm=True, **dict(settings))
    return patchline.Trainer(classifier, args, **options)


def loader_of(model, **options):
    return patchline.Loader(SOURCE, model, **{"labels": "label", "batch_size": 4, "device": "cpu"} | options)


def test_evaluation_counts_each_sample_once(tmp_path, tiny_vit):
    trainer = trainer_of(
        tiny_vit,
        tmp_path,
        eval_dataset={"small": loader_of(tiny_vit), "large": loader_of(tiny_vit, batch_size=9)},
        compute_metrics=lambda prediction: {"samples": len(prediction.label_ids)},
    )
    [batch] = loader_of(tiny_vit, batch_size=11)
    with torch.no_grad():
        expected = trainer.model(**batch.to_hf(), labels=batch.labels)
    metrics = trainer.evaluate()
    for name in ("small", "large"):
        assert metrics[f"eval_{name}_loss"] == pytest.approx(expected.loss.item(), rel=1e-5)
        assert metrics[f"eval_{name}_samples"] == 10
    predicted = trainer.predict(loader_of(tiny_vit, labels=None)).predictions
    torch.testing.assert_close(torch.from_numpy(predicted), expected.logits)


def test_a_resumed_run_collates_only_the_remaining_batches(tmp_path, tiny_vit):
    def batches_seen(resume, **settings):
        def collate(batch):
            seen.append(batch.ids)
            return batch.to_hf() | {"labels": batch.labels}

        seen = []
        settings = {"num_train_epochs": 2, "save_steps": 1, "gradient_accumulation_steps": 2} | settings
        train = loader_of(tiny_vit, shuffle=True)
        trainer_of(tiny_vit, tmp_path, settings, train_dataset=train, data_collator=collate).train(resume)
        return seen

    first_step = batches_seen(None, max_steps=1)
    rest = batches_seen(True)
    assert (len(first_step), len(rest)) == (2, 4)
    assert first_step + rest == batches_seen(None)
    (tmp_path / "checkpoint-1/loader.json").unlink()
    with pytest.raises(PatchlineError, match=r"loader\.json holds no loader's state"):
        batches_seen(str(tmp_path / "checkpoint-1"))


def test_what_would_hang_or_lose_metrics_is_refused(tmp_path, tiny_vit):
    with pytest.raises(PatchlineError, match="rank=0 and world_size=1"):
        trainer_of(tiny_vit, tmp_path).evaluate(loader_of(tiny_vit, rank=0, world_size=2))
    with pytest.raises(PatchlineError, match="batch_eval_metrics"):
        trainer_of(tiny_vit, tmp_path, {"batch_eval_metrics": True}).evaluate(loader_of(tiny_vit))


def train_on_a_rank(rank, folder, model):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1"}.items():
            patch.setenv(name, str(value))
        torch.distributed.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=2)
        trainer = trainer_of(
            model,
            folder,
            {"num_train_epochs": 1, "ddp_backend": "gloo"},
            train_dataset=loader_of(model, shuffle=True),
            compute_metrics=lambda prediction: {"samples": len(prediction.label_ids)},
        )
        trainer.train()
        metrics = trainer.evaluate(loader_of(model, rank=0, world_size=1))
        results = [trainer.args.world_size, trainer.state.global_step, metrics["eval_samples"], metrics["eval_loss"]]
        (folder / f"rank-{rank}").write_text(json.dumps(results))
        torch.distributed.destroy_process_group()


@pytest.mark.slow
def test_two_ranks_train_and_evaluate(tmp_path, tiny_vit, monkeypatch):
    for name, value in ON_LOOPBACK.items():
        monkeypatch.setenv(name, value)
    torch.multiprocessing.spawn(train_on_a_rank, (tmp_path, tiny_vit), 2)
    first, second = (json.loads((tmp_path / f"rank-{rank}").read_text()) for rank in range(2))
    assert first == second
    assert first[:3] == [2, 2, 10]
