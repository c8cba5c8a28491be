import importlib
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch
from huggingface_hub import constants
from PIL import Image

import patchline
from examples.digits import save_digits
from tests.helpers import ON_LOOPBACK, SAMPLES, encode, jpeg, picture, write_files
from tests.seeded_models import SMALL, saved, seeded

FINETUNE = Path(__file__).parent.parent / "examples/finetune.py"


@pytest.fixture(scope="module")
def digits(tmp_path_factory):
    """200 good training files and 100 for evaluation."""
    folder = save_digits(tmp_path_factory.mktemp("digits"), 300)
    return write_files(folder, {f"train/{n}/bad.png": b"" for n in range(5)} | {"val/3/bad.png": b""})


@pytest.mark.parametrize("ranks", [1, 2])
def test_plain_pytorch(tmp_path, digits, tiny_vit, ranks):
    # The ranks meet through files, so that nothing listens beyond the loopback address.
    meeting = ["--rdzv-backend=c10d", "--rdzv-conf=store_type=file", f"--rdzv-endpoint={tmp_path}/agents"]
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1", *meeting]
    options = ["--model", tiny_vit, "--epochs=8", "--batch-size=8", "--learning-rate=3e-3"]
    command = [
        sys.executable,
        *torchrun * (ranks - 1),
        FINETUNE,
        digits,
        *options,
        f"--init-method=file://{tmp_path}/ranks",
    ]
    output = subprocess.check_output(command, env=os.environ | ON_LOOPBACK, text=True, timeout=300)
    right = re.findall(r"epoch \d: (\d+) of 100 right, 5 training files rejected", output)
    assert len(right) == 8
    assert int(right[-1]) >= 50


@pytest.mark.parametrize(("name", "checkpoint"), [("lightning", "step={}.ckpt"), ("trainer", "checkpoint-{}")])
def test_a_resumed_run_ends_with_the_same_weights(tmp_path, digits, tiny_vit, name, checkpoint):
    def train(folder, *more):
        options = ["--model", tiny_vit, "--batch-size=52", "--save-every=2", *more]  # four steps in an epoch
        example = importlib.import_module(f"examples.finetune_{name}")
        data = digits if name == "trainer" else digits / "train"
        trained = example.main(list(map(str, [data, tmp_path / folder, *options])))
        if name == "trainer":
            assert 0 < [entry for entry in trained.state.log_history if "eval_loss" in entry][-1]["eval_accuracy"] <= 1
        return trained.model.state_dict() if name == "trainer" else trained.state_dict()

    whole = train("whole")
    for step in (2, 4, 6):
        resumed = train(f"from-{step}", "--resume", tmp_path / "whole" / checkpoint.format(step))
        torch.testing.assert_close(resumed, whole, rtol=0, atol=0)
        assert not (tmp_path / f"from-{step}" / checkpoint.format(step - 2)).exists()
        assert (tmp_path / f"from-{step}" / checkpoint.format(12)).exists()


def test_lightning_validates_and_predicts_in_true_bfloat16(digits, tiny_vit):
    import lightning

    from examples.finetune_lightning import Classifier

    class Validated(Classifier):
        def training_step(self, batch):
            return self.model(**batch.to_hf(self.dtype), labels=batch.labels).loss

        def validation_step(self, batch):
            self.log("images", float(len(batch)), reduce_fx="sum", batch_size=1)

        def predict_step(self, batch):
            return batch.ids

    module, val = Validated(digits / "train", tiny_vit, 52), patchline.Loader(digits / "val", tiny_vit, device="cpu")
    quiet = {"logger": False, "enable_checkpointing": False, "accelerator": "cpu"}
    trainer = lightning.Trainer(max_epochs=2, precision="bf16-true", **quiet)
    trainer.fit(module, val_dataloaders=val)
    assert trainer.callback_metrics["images"] == sum(map(len, trainer.predict(module, val))) == 100


def test_curating_trains_on_all_but_the_misfiled_images(tmp_path, tiny_vit, capsys):
    from examples import curate

    def plain(colour, shade):
        return encode(
            Image.new("RGB", (32, 32), (250 - shade, 9, 9) if colour == "red" else (9, 9, 250 - shade)), "PNG"
        )

    right = {f"{colour}/{shade}.png": plain(colour, shade) for colour in ("red", "blue") for shade in range(8)}
    wrong = {"red/misfiled.png": plain("blue", 9), "blue/misfiled.png": plain("red", 9), "red/empty.png": b""}
    data = write_files(tmp_path / "in", right | wrong)
    curate.main(list(map(str, [data, tmp_path / "it's out", "--model", tiny_vit, "--learning-rate=3e-3"])))
    assert set(pd.read_parquet(tmp_path / "it's out/kept.parquet")["id"]) == set(right)
    first, _, last = map(float, re.findall(r"loss (\S+) on 16 of 18 images", capsys.readouterr().out))
    assert last < first


@pytest.mark.hub
def test_dino_lowers_its_loss_on_ten_views(capsys):
    pytest.importorskip("nvidia.dali")
    from examples import dino

    dino.main([str(SAMPLES), "--sizes", "56", "28", "--epochs=2"])
    first, last = map(float, re.findall(r"loss (\S+)", capsys.readouterr().out))
    assert 0 < last < first


@pytest.fixture
def collages(tmp_path):
    """Four images with a photo pasted over one half, their masks, and an image without a mask."""
    files = {"images/unmasked.jpg": jpeg()}
    for n in range(4):
        image, mask = picture(3, (160, 120)), Image.new("P", (160, 120))
        corner = 80 * (n % 2), 0
        image.paste(picture(1 + 4 * n, (80, 120)), corner)
        mask.putpalette([0, 0, 0, 200, 30, 30])
        mask.paste(1, (*corner, corner[0] + 80, 120))
        files |= {f"images/{n}.jpg": encode(image), f"masks/{n}.png": encode(mask, "PNG")}
    return write_files(tmp_path / "collages", files)


@pytest.mark.hub
def test_segmentation_learns_where_a_photo_was_pasted(collages, capsys):
    from examples import segment

    segment.main([str(collages), "--classes=2", "--size=98", "--epochs=4", "--learning-rate=3e-3"])
    right = re.findall(r"(\S+)% of the pixels right, 1 samples rejected", capsys.readouterr().out)
    assert float(right[0]) < 75 < 85 < float(right[-1])


def test_segmentation_needs_no_hub_for_a_model_folder(collages, tmp_path, monkeypatch):
    from examples import segment

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    model = saved(tmp_path / "model", seeded("DINOv3ViTModel", **SMALL, num_register_tokens=4), "Bit")
    head = segment.main([str(collages), f"--model={model}", "--classes=3", "--size=64", "--epochs=1"])
    assert head.weight.shape == (3, SMALL["hidden_size"], 1, 1)


@pytest.mark.hub
def test_smolvlm_learns_answers_about_one_and_two_images(tmp_path, capsys, monkeypatch):
    from examples import finetune_vlm

    chats = [
        {"id": "one", "images": [f"{SAMPLES}/cat.jpg"], "question": "Who is this?", "answer": "Pixel, our cat."},
        {
            "id": "two",
            "images": [f"{SAMPLES}/coffee.jpg", f"{SAMPLES}/cat.jpg"],
            "question": "Cat?",
            "answer": "Second.",
        },
    ]
    write_files(tmp_path, {"chats.jsonl": "\n".join(map(json.dumps, chats))})
    inputs_of, learnt = finetune_vlm.inputs_of, set()

    def spy(batch, chat):
        inputs = inputs_of(batch, chat)
        learnt.update(chat.decode(labels[labels >= 0]) for labels in inputs["labels"])
        return inputs

    monkeypatch.setattr(finetune_vlm, "inputs_of", spy)
    finetune_vlm.main([f"{tmp_path}/chats.jsonl", "--longest-edge=128", "--tile=128", "--layers=2", "--epochs=2"])
    assert learnt == {f" {chat['answer']}<end_of_utterance>\n" for chat in chats}
    first, last = map(float, re.findall(r"loss (\S+)", capsys.readouterr().out))
    assert 0 < last < first


def rank_with_bad_files(rank, folder, processor):
    torch.distributed.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=2)
    loader = patchline.Loader(folder / "in", processor, batch_size=2, drop_last=True, device="cpu")
    seen = 0
    for batch in loader:
        batches = [torch.empty_like(batch.pixels) for _ in range(2)]
        torch.distributed.all_gather(batches, batch.pixels)
        seen += sum(map(len, batches))
    (folder / f"rank-{rank}").write_text(f"{seen} seen in {len(loader)} steps, {len(loader.rejects)} rejects")
    torch.distributed.destroy_process_group()  # Otherwise gloo's threads now and then abort the interpreter's exit.


def test_two_processes_finish_when_all_files_of_one_are_bad(tmp_path, vit, monkeypatch):
    for name, value in ON_LOOPBACK.items():
        monkeypatch.setenv(name, value)
    write_files(tmp_path / "in", {f"{n}.jpg": b"" if n % 2 else jpeg(n) for n in range(13)})
    torch.multiprocessing.spawn(rank_with_bad_files, (tmp_path, vit), 2)
    for rank in range(2):
        assert (tmp_path / f"rank-{rank}").read_text() == f"12 seen in 3 steps, {6 * rank} rejects"


@pytest.mark.hub
@pytest.mark.slow
def test_a_linear_probe_learns_as_well_as_on_dataloader(tmp_path):
    from torchvision.datasets import ImageFolder
    from transformers import AutoImageProcessor, AutoModel

    name = "facebook/dinov2-small"
    data, backbone, processor = (
        save_digits(tmp_path),
        AutoModel.from_pretrained(name),
        AutoImageProcessor.from_pretrained(name),
    )

    def ours(split):
        loader = patchline.Loader(data / split, name, batch_size=32, labels="folders", shuffle=True, device="cpu")
        return ((batch.to_hf()["pixel_values"], batch.labels) for batch in loader)

    def theirs(split):
        images = ImageFolder(data / split, lambda image: processor(image, return_tensors="pt")["pixel_values"][0])
        return torch.utils.data.DataLoader(images, 32, shuffle=True)

    def accuracy(batches):
        torch.manual_seed(0)
        with torch.no_grad():  # The backbone is frozen, so each batch goes through it once.
            train, val = ([(backbone(x).pooler_output, y) for x, y in batches(split)] for split in ("train", "val"))
        probe = torch.nn.Linear(384, 10)
        optimizer = torch.optim.AdamW(probe.parameters(), 3e-3)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 60 * len(train))
        for features, labels in train * 60:
            torch.nn.functional.cross_entropy(probe(features), labels).backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
        return float(torch.cat([probe(features).argmax(1) == labels for features, labels in val]).float().mean())

    scores = accuracy(ours), accuracy(theirs)
    print("\nlinear probe on digits: {:.2%} with patchline, {:.2%} with DataLoader".format(*scores))
    assert scores[0] > 0.9
    assert abs(scores[0] - scores[1]) <= 0.01
