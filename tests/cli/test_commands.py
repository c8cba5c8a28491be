import importlib.metadata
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

from patchline.io.model_files import DEFAULT_MODEL
from patchline.loaders.decode.cpu import pillow
from tests.helpers import SAMPLES, encode, jpeg, picture, tar_of, write_files
from tests.seeded_models import SMALL, saved, seeded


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


def test_run_again_refresh_info_and_json(run, tmp_path, tiny_vit):
    job = f"source: in\nmodel: {tiny_vit}\noutput: out\n"
    write_files(tmp_path / "job", {"job.yaml": job, "in/a.jpg": jpeg(), "in/b.jpg": jpeg(1), "in/c.jpg": b""})
    assert re.search(r"Embedded 2 of 3(.|\n)*\nLimited by .* \(\d+% of the time\): \w", run("run", "job/job.yaml")[1])
    write_files(tmp_path / "job", {"in/a.jpg": jpeg(2)})
    code, out, _ = run("run", "job/job.yaml")
    assert (code, out.startswith("Nothing new"), "1 changed since (a.jpg): --refresh" in out) == (0, True, True)
    facts = json.loads(run("run", "job/job.yaml", "--refresh", "--json")[1])
    expected = {"inputs": 3, "written": 1, "changed": ["a.jpg"], "rejects_by_cause": {"empty": 1}, "finished": True}
    assert {key: facts[key] for key in expected} == expected
    assert facts["limited_by"] in facts["stage_seconds"]
    out = run("info", "job/out")[1]
    for line in ("finished +yes", "embedded +2", r"rejects_by_cause\.empty +1", r"features\.pooling +model"):
        assert re.search(f"^{line}$", out, re.MULTILINE)
    assert json.loads(run("info", "job/out", "--json")[1])["config"]["source"]["paths"] == ["in"]


@pytest.mark.parametrize(
    ("arguments", "status", "expected"),
    [
        ("--help", 0, "search"),
        ("embed --help", 0, DEFAULT_MODEL),
        ("search -h", 0, "--html"),
        ("--version", 0, f"patchline {importlib.metadata.version('patchline')}\n"),
        ("embed photos -o out --limti 3", 2, "No such option"),
        ("run job.yaml --batch-size 0", 2, "Invalid value"),
    ],
)
def test_help_and_mistyped_flags_load_no_large_library(arguments, status, expected):
    program = (
        "import atexit, sys, patchline.cli\n"
        "atexit.register(lambda: print(sys.modules.keys() & {'torch', 'transformers', 'huggingface_hub', 'pyarrow'}))\n"
        "patchline.cli.main()"
    )
    command = [sys.executable, "-c", program, *arguments.split()]
    environment = os.environ | {"COLUMNS": "200"}
    result = subprocess.run(command, cwd=SAMPLES.parent, env=environment, capture_output=True, text=True)
    assert (result.returncode, result.stdout.splitlines()[-1]) == (status, "set()")
    assert expected in result.stdout + result.stderr


def test_no_librarys_progress_bar_is_shown(tmp_path):
    model = saved(tmp_path / "model", seeded("DeiTModel", **SMALL, image_size=64), "ViT", size=64)
    command = [sys.executable, "-m", "patchline", "embed", SAMPLES, "-o", tmp_path / "out", "--model", model]
    environment = {name: value for name, value in os.environ.items() if "PROGRESS_BARS" not in name}
    result = subprocess.run(command, cwd=SAMPLES.parent, env=environment, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.filterwarnings("default:.*has a trained classifier")
def test_a_warning_gets_one_line(run, tmp_path):
    model = saved(tmp_path / "model", seeded("ViTForImageClassification", **SMALL, image_size=32), "ViT", size=32)
    status, _, errors = run("embed", SAMPLES / "cat.jpg", "-o", "out", "--model", model)
    assert status == 0
    (line,) = (line for line in errors.splitlines() if "warn" in line.lower())
    assert line.startswith(f"patchline: warning: model {model} has a trained classifier")


def test_a_first_try_with_a_limit_and_a_batch_size(run, tmp_path, tiny_vit):
    command = ("embed", SAMPLES, "-o", "out", "--model", tiny_vit)
    code, out, _ = run(*command, "--limit", 1, "--batch-size", 3)
    assert (code, out.startswith("Embedded 1 of the first 1"), "Stopped at the limit" in out) == (0, True, True)
    assert re.search(r"finished +no\n(.|\n)*run\.limit +1\n(.|\n)*batch_size +3\n", run("info", "out")[1])
    code, _, err = run(*command, "--limit", 1, "--refresh")
    assert (code, "leave out one of the two" in err) == (2, True)
    job = f"source: {SAMPLES}\nmodel: {tiny_vit}\noutput: out\nrun: {{limit: 2}}\n"
    write_files(tmp_path, {"job.yaml": job})
    assert "now holds 2 of the first 2" in run("run", "job.yaml")[1]
    code, out, _ = run("run", "job.yaml", "--limit", 9)
    assert (code, "now holds 4 of 4" in out, "Stopped" in out) == (0, True, False)


def test_shards_share_a_job(run, tiny_vit, monkeypatch):
    command = ("embed", SAMPLES, "-o", "out", "--model", tiny_vit, "--set", "output.rows_per_part=1", "--shard")
    assert "neither torchrun nor srun" in run(*command, "auto")[2]
    code, out, _ = run(*command, "0/3")
    assert (code, "Embedded 2 of 2" in out, "not finished" in out) == (0, True, True)
    assert re.search(r"finished +no\nunits left +2", run("info", "out")[1])
    monkeypatch.setenv("SLURM_PROCID", "1")
    monkeypatch.setenv("SLURM_NTASKS", "3")
    assert "now holds 3 of 3" in run(*command, "auto")[1]
    assert "not finished" not in run(*command, "0/1")[1]


@pytest.mark.parametrize("pooling", ["model", "tokens"])
def test_a_dry_run_writes_nothing_and_estimates_the_output(run, tmp_path, tiny_model, pooling):
    write_files(tmp_path / "in", {f"{n}.tar": tar_of({f"{i}.jpg": jpeg(i) for i in range(10)}) for n in range(3)})
    command = ("embed", "in", "-o", "out", "--model", tiny_model, "--set", f"features.pooling={pooling}")
    out = run(*command, "--dry-run", "--set", "loader.shuffle=true")[1]
    assert re.search(r"max_tokens=70(.|\n)*images +30\n(.|\n)*output size +about (.|\n)*only +loader.shuffle", out)
    assert re.search(r"model dtype +bfloat16\n", run(*command, "--dry-run", "--dtype", "bfloat16")[1])
    estimate = json.loads(run(*command, "--dry-run", "--json")[1])["output_bytes"]
    assert not Path("out").exists()
    run(*command)
    assert estimate == pytest.approx(sum(path.stat().st_size for path in Path("out").glob("part-*")), rel=0.1)


def test_names_that_are_not_utf_8_can_be_typed(run, tmp_path, tiny_vit):
    write_files(tmp_path, {"caf\udce9/a.jpg": jpeg()})
    assert "Embedded 1 of 1" in run("embed", "caf\udce9", "-o", "f\udce9e", "--model", tiny_vit)[1]
    assert run("search", "f\udce9e", "--image", "caf\udce9/a.jpg", "--html", "page.html")[:2] == (0, " 1.0000  a.jpg\n")
    assert "not found" not in Path("page.html").read_text()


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


def test_verify_on_an_output_names_the_command_that_checks_one(run, tiny_vit):
    assert run("embed", SAMPLES, "-o", "features", "--model", tiny_vit)[0] == 0
    code, _, err = run("verify", "features", "--model", tiny_vit)
    assert code == 2
    assert "patchline info OUTPUT --check" in " ".join(err.split())


def test_verify_names_the_worst_file_and_fails_past_the_tolerance(run, tmp_path, vit, monkeypatch):
    write_files(tmp_path, {"fine.jpg": jpeg(), "turned.png": encode(picture(), "PNG"), "empty.jpg": b""})
    code, out, _ = run("verify", ".", "--model", vit)
    assert (code, "cosine" in out, "Rejected empty.jpg" in out) == (0, False, True)
    decode, upside_down = pillow.decode, 3
    monkeypatch.setattr(
        pillow,
        "decode",
        lambda data, whiten: decode(data, whiten)._replace(orientation=upside_down if b"PNG" in data[:4] else 1),
    )
    code, out, _ = run("verify", ".", "--model", vit)
    assert code == 1
    assert re.search(r"Worst files:\n  turned\.png.*\n  fine\.jpg(.|\n)*FAILED: 1 of 2", out)
