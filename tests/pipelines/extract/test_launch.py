"""Two processes that share a job and a device."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest

from tests.helpers import SAMPLES, write_files
from tests.outputs import embed, photos, stored
from tests.test_examples import ON_LOOPBACK


@pytest.mark.parametrize(
    ("device", "launcher"),
    [
        pytest.param("cpu", "by hand", marks=pytest.mark.slow),
        ("cpu", "torchrun"),
        pytest.param("cuda", "by hand", marks=pytest.mark.gpu),
        pytest.param("cuda", "torchrun", marks=pytest.mark.gpu),
    ],
)
def test_two_shards_share_one_device(tmp_path, tiny_vit, device, launcher):
    large = {photo.name: photo.read_bytes() for photo in SAMPLES.glob("*.jpg")}  # DALI decodes only these.
    source = write_files(tmp_path / "in", photos(12, bad_every=7) | large)
    job = ["-m", "patchline", "embed", source, "-o", tmp_path / "out", "--model", tiny_vit, "--device", device]
    job += ["--set", "output.rows_per_part=2", "--set", "model.dtype=float32", "--json", "--shard"]
    commands = [[*job, f"{index}/2"] for index in range(2)]
    if launcher == "torchrun":  # Its agents meet through a file, so that nothing listens beyond the loopback address.
        meeting = ["--rdzv-backend=c10d", "--rdzv-conf=store_type=file", f"--rdzv-endpoint={tmp_path}/agents"]
        logs = [f"--log-dir={tmp_path}/logs", "--redirects=1"]
        torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1", *meeting, *logs]
        commands = [[*torchrun, *job, "auto"]]
    first_gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
    environment = os.environ | ON_LOOPBACK | {"CUDA_VISIBLE_DEVICES": first_gpu}
    options = {"cwd": SAMPLES.parent, "env": environment, "stdout": subprocess.PIPE, "text": True}
    processes = [subprocess.Popen([sys.executable, *command], **options) for command in commands]
    outputs = [process.communicate(timeout=600)[0] for process in processes]
    assert [process.returncode for process in processes] == [0] * len(commands)
    if launcher == "torchrun":
        outputs = [log.read_text() for log in tmp_path.glob("logs/**/stdout.log")]
    reports = list(map(json.loads, outputs))
    assert sorted(report["written"] for report in reports) == [6, 8]
    assert {report["device"].partition(":")[0] for report in reports} == {device}
    assert json.loads((tmp_path / "out/_manifest.json").read_text())["finished"]

    embed(source, tmp_path / "alone", tiny_vit, {"loader.backend": "auto", "model.dtype": "float32"}, device=device)
    (rows, rejects), (expected, expected_rejects) = stored(tmp_path / "out"), stored(tmp_path / "alone")
    assert (list(rows.index), list(rejects.index)) == (list(expected.index), list(expected_rejects.index))
    assert (np.stack(rows["embedding"]) * np.stack(expected["embedding"])).sum(1).min() > 0.99999
