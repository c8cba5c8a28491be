import re

import pandas as pd
import pytest
import torch
from huggingface_hub import constants

from patchline import cli
from patchline.loaders import pillow_path
from tests.helpers import SAMPLES, encode, jpeg, picture, write_files
from tests.seeded_models import SMALL, saved, seeded


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run_command(*arguments):
        with pytest.raises(SystemExit) as stop:
            cli.main([str(argument) for argument in arguments])
        return stop.value.code, *capsys.readouterr()

    return run_command


def test_embed(run, tmp_path, tiny_model, device):
    write_files(tmp_path / "in", {"a.jpg": jpeg(), "[red]\x1b[2J.jpg": b"", "notes.txt": "x"})
    code, out, _ = run(
        "embed", "in", "-o", "out", "--model", tiny_model, "--device", device, "--set", "features.dim=256"
    )
    assert code == 0
    assert re.match(r"Embedded 1 of 2 images in .* images/s.* to out\nPassed over 1 .*\nRejected 1 \(1 empty\)", out)
    assert "[red]\\x1b[2J.jpg: empty" in out
    assert len(pd.read_parquet("out")["embedding"][0]) == 256
    assert run("embed", "in", "-o", "strict", "--model", tiny_model, "--strict")[0] == 2


def test_the_progress_bar_shows_rate_and_time_left(run, tiny_model, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    assert re.search(r"4/4.* images/s .*\d:\d\d.* left", run("embed", SAMPLES, "-o", "out", "--model", tiny_model)[2])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["phtos"], "phtos does not exist"),
        (["."], "holds no images (it is empty)"),
        ([SAMPLES, "--model", "nobody/nothing"], "model nobody/nothing"),
        ([SAMPLES, "--model", "./no/such/folder"], "neither a folder nor a Hub id"),
        ([SAMPLES, "--device", "cuda"], "finds no CUDA GPU"),
        ([SAMPLES, "--set", "loader.batchsize=1"], "did you mean loader.batch_size"),
    ],
)
def test_a_mistake_gets_one_line(run, tmp_path, monkeypatch, arguments, message):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    code, out, err = run("embed", *arguments, "-o", "out")
    assert (code, out, err.count("\n")) == (2, "", 1)
    assert message in err
    assert not (tmp_path / "out").exists()


def test_info(run, tiny_model, vit):
    code, out, _ = run("info", tiny_model, "--set", "processor.max_soft_tokens=140")
    assert code == 0
    assert all(
        part in out
        for part in ("max_tokens=140", "16 x 16 patches, channels last", "0.00392157", "packed EmbeddingGemma 2")
    )
    assert "Exactly(height=96, width=96)" in run("info", vit)[1]


@pytest.mark.parametrize(
    ("class_name", "route"),
    [("ViTModel", "packed vision transformer (ViT)"), ("DeiTModel", "transformers adapter (deit)")],
)
def test_every_command_on_the_other_routes(run, tmp_path, class_name, route):
    model = saved(tmp_path / "model", seeded(class_name, **SMALL, image_size=64), "ViT", size=64)
    assert route in run("info", model)[1]
    assert "Embedded 4 of 4" in run("embed", SAMPLES, "-o", "out", "--model", model)[1]
    code, out, _ = run("verify", SAMPLES, "--model", model, "--set", "features.pooling=tokens")
    assert (code, "Embedding cosine" in out) == (0, True)


def test_verify(run, tiny_model, device):
    code, out, _ = run("verify", SAMPLES, "--model", tiny_model, "--samples", 3, "--device", device)
    assert code == 0
    assert re.search(r"Compared 3 .*\nPixel error.*\nEmbedding cosine: mean (0\.999|1\.000)", out)


def test_verify_names_the_worst_file_and_fails_past_the_tolerance(run, tmp_path, vit, monkeypatch):
    write_files(tmp_path, {"fine.jpg": jpeg(), "turned.png": encode(picture(), "PNG"), "empty.jpg": b""})
    code, out, _ = run("verify", ".", "--model", vit)
    assert (code, "cosine" in out, "Rejected empty.jpg" in out) == (0, False, True)
    decode = pillow_path.decode
    monkeypatch.setattr(pillow_path, "decode", lambda file: decode(file).rotate(180 * (file.format == "PNG")))
    code, out, _ = run("verify", ".", "--model", vit)
    assert code == 1
    assert re.search(r"Worst files:\n  turned\.png.*\n  fine\.jpg(.|\n)*FAILED: 1 of 2", out)
