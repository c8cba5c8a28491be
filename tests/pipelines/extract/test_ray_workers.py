"""A real Ray cluster on this machine, with CPU workers."""

import os
import signal
import socket
import subprocess
import sys
import threading

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import patchline
from patchline import PatchlineError, Sample
from patchline.io.files import LocalFile
from patchline.pipelines.extract.local_ray import LOCAL_ONLY, start_local_ray
from tests.clips import clip
from tests.encoders.test_heads import classifier
from tests.helpers import SAMPLES, jpeg, tar_of, write_files
from tests.outputs import QUICK, assert_same, embed, photos, stored
from tests.own_models import network
from tests.pipelines.extract.test_several_models import saved_siglip

ON_RAY = {"run.ray": "auto", "run.workers": 2}


@pytest.fixture(scope="module")
def cluster():
    import ray

    # The workers inherit the environment now, before any test has set this. Without it they would run Triton's
    # interpreter, which fails when two threads use it at once, as the threads that decode videos do.
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATCHLINE_FORCE_REFERENCE", "1")
        start_local_ray(num_cpus=2, num_gpus=0, object_store_memory=2**27)
    yield ray
    ray.shutdown()


class Deadly(LocalFile):
    """Reading it kills the process, `lives` times."""

    def __init__(self, path, lives):
        super().__init__(str(path))
        self.lives = lives

    def read(self, limit):
        with open(f"{self.location}.deaths", "a+") as deaths:
            if deaths.tell() < self.lives:
                print(end="x", file=deaths, flush=True)
                os.kill(os.getpid(), signal.SIGKILL)
        return super().read(limit)


def samples(folder, deadly=None):
    paths = sorted(folder.glob("*.jpg"))
    return [Sample(p.name, Deadly(p, deadly[p.name]) if p.name in (deadly or {}) else p) for p in paths]


def test_a_local_cluster_is_on_the_loopback_address_and_has_no_dashboard(cluster):
    assert [node["NodeManagerAddress"] for node in cluster.nodes()] == ["127.0.0.1"]
    assert "dashboard" not in cluster._private.worker.global_worker.node.all_processes


def test_a_dead_workers_unit_is_retried_and_one_that_keeps_failing_is_reported(cluster, tmp_path, tiny_vit):
    folder, out, calls = write_files(tmp_path / "in", photos(40, bad_every=9)), tmp_path / "out", []
    source = samples(folder, {"013.jpg": 1, "022.jpg": 99})
    report = embed(source, out, tiny_vit, ON_RAY, progress=lambda *call: calls.append(call))
    assert report.failed == ["unit 5 (020.jpg to 023.jpg): its worker died"]
    assert (report.inputs, report.finished, calls[0], calls[-1]) == (36, False, (0, 40), (36, 40))
    assert [(folder / f"{name}.jpg.deaths").read_text() for name in ("013", "022")] == ["x", "xxx"]

    assert embed(samples(folder), out, tiny_vit).written == 4
    embed(samples(folder), tmp_path / "undisturbed", tiny_vit)
    assert_same(out, tmp_path / "undisturbed")


def test_a_job_of_shards_moves_to_ray_half_way(cluster, tmp_path, tiny_vit, monkeypatch):
    monkeypatch.chdir(write_files(tmp_path, {f"in/{n}.tar": tar_of(photos(5, 4, 5 * n)) for n in range(6)}))
    assert not embed("in/{0..5}.tar", "out", tiny_vit, {"run.shard": "1/3"}).finished
    report = embed("in/{0..5}.tar", "out", tiny_vit, ON_RAY)
    assert (report.finished, report.inputs, cluster.is_initialized()) == (True, 30, True)
    embed("in", "undisturbed", tiny_vit)
    assert_same("out", "undisturbed")
    assert stored("out")[1].index[0] == "0.tar/001.jpg"


def test_samples_of_several_images_reach_the_workers(cluster, tmp_path, tiny_vit):
    shard = write_files(
        tmp_path, {"x.tar": tar_of({"a.0.jpg": jpeg(0), "a.1.jpg": jpeg(1), "b.mp4": b"\0\0\0\x18ftypisom"})}
    )
    source = [shard / "x.tar", pa.table({"images": [[jpeg(0), jpeg(1)], []]})]
    with pytest.warns(UserWarning, match="holds videos"):
        embed(source, tmp_path / "out", tiny_vit, ON_RAY | {"source.group_by_key": True, "run.workers": 1})
    rows, rejects = stored(tmp_path / "out")
    assert (len(rows), list(rejects.index)) == (2, ["1"])
    assert rows["embedding"].iloc[0] == pytest.approx(rows["embedding"].iloc[1], abs=1e-5)


def test_what_every_worker_warns_of_reaches_the_caller_once(cluster, tmp_path):
    _, model = classifier(tmp_path / "model", "ViT")
    source = write_files(tmp_path / "in", photos(40))
    with pytest.warns(UserWarning, match="has a trained classifier") as caught:
        assert embed(source, tmp_path / "out", model, ON_RAY).embedded == 40
    assert sum("has a trained classifier" in str(warning.message) for warning in caught) == 1


def test_a_workers_warning_about_the_data_reaches_the_caller(cluster, tmp_path):
    _, model = saved_siglip(tmp_path / "model")
    source = [Sample("a", jpeg(0), {"caption": "a dog"}), Sample("b", jpeg(1), {"caption": ""})]
    with pytest.warns(UserWarning, match="no text under 'caption', such as b"):
        embed(source, tmp_path / "out", model, ON_RAY | {"features.match": "caption", "run.workers": 1})


def test_workers_cut_a_shards_videos_and_get_a_folders_windows(cluster, tmp_path, tiny_vit):
    video = clip(10, fps=5)
    write_files(tmp_path, {"x.tar": tar_of({"a.mp4": video}), "loose/a.mp4": video})
    settings = ON_RAY | {"source.media": "video", "source.clip_seconds": 1, "run.workers": 1}
    assert embed([tmp_path / "x.tar", tmp_path / "loose"], tmp_path / "out", tiny_vit, settings).failed == []
    rows, _ = stored(tmp_path / "out")
    assert list(rows["start"]) == [0, 1, 0, 1]
    assert rows["embedding"].iloc[1] == pytest.approx(rows["embedding"].iloc[3], abs=1e-5)


def test_a_command_joins_a_running_cluster_by_its_address(cluster, tmp_path, tiny_vit):
    def embed_at(address):
        command = [sys.executable, "-m", "patchline", "embed", SAMPLES, "-o", tmp_path, "--model", tiny_vit]
        environment = os.environ | LOCAL_ONLY
        return subprocess.run(
            [*command, "--set", f"run.ray={address}"], env=environment, capture_output=True, text=True
        )

    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        assert "there is no cluster at 127.0.0.1" in embed_at(f"127.0.0.1:{deaf.getsockname()[1]}").stderr
    assert "Embedded 4 of 4" in embed_at(cluster.get_runtime_context().gcs_address).stdout


def test_a_shard_that_is_refused_costs_only_its_unit(cluster, tmp_path, tiny_vit):
    for name, ids in {"bad": "xx", "good": "ab"}.items():
        pq.write_table(pa.table({"id": list(ids), "image": [jpeg()] * 2}), tmp_path / f"{name}.parquet")
    report = embed(tmp_path, tmp_path / "out", tiny_vit, ON_RAY | {"run.workers": 1})
    assert (report.embedded, report.finished, len(report.failed)) == (2, False, 1)
    assert "bad.parquet has duplicate ids: 'x'" in report.failed[0]


@pytest.mark.parametrize(
    ("source", "settings", "message"),
    [
        ([jpeg()], {"features.dim": 7}, "dim is 7"),
        ([jpeg(), b""], {"loader.strict": True, "run.workers": 1}, "1: empty"),
        ([jpeg()], {"run.device": "cuda", "run.workers": None}, "Ray has 0 GPUs"),
        (iter([jpeg()]), {}, "stream cannot be sent"),
    ],
)
def test_mistakes_reach_the_caller(cluster, tmp_path, tiny_vit, source, settings, message):
    with pytest.raises(PatchlineError, match=message):
        embed(source, tmp_path, tiny_vit, ON_RAY | settings)


def test_without_ray_the_extra_is_named(tmp_path, tiny_vit, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(PatchlineError, match="`ray` extra"):
        embed([jpeg()], tmp_path, tiny_vit, ON_RAY)


def test_several_models_of_every_kind_run_on_workers(cluster, tmp_path, tiny_vit):
    source = write_files(tmp_path / "in", photos(6))
    encoder = patchline.load_encoder(tiny_vit, device="cpu")
    models = {
        "named": tiny_vit,
        "loaded": encoder,
        "module": (network(1), tiny_vit),
        "made": "tests.own_models:network",
    }
    settings = QUICK | {"models.made": {"processor_from": tiny_vit, "trust_remote_code": True}, "run.device": "cpu"}
    patchline.embed(source, tmp_path / "here", models=models, settings=settings)
    assert patchline.embed(source, tmp_path / "ray", models=models, settings=settings | {"run.ray": "auto"}).finished
    for key in models:
        np.testing.assert_allclose(*(np.stack(stored(tmp_path / x)[0][key]) for x in ("here", "ray")), atol=1e-5)
    encoder.lock = threading.Lock()
    with pytest.raises(PatchlineError, match="cannot be sent to Ray's workers"):
        embed(source, tmp_path / "locked", encoder, ON_RAY)


@pytest.mark.usefixtures("cluster")
def test_the_windows_of_videos(tmp_path, tiny_vit):
    source = write_files(tmp_path / "in", {"a.mp4": clip(60, fps=10), "b.tar": tar_of({"b.mp4": clip(30, fps=10)})})
    settings = {"source.media": "video", "source.clip_seconds": 1.0, "processor.video.fps": 2}
    paths = [source / "a.mp4", source / "b.tar"]
    report = embed(paths, tmp_path / "ray", tiny_vit, settings | ON_RAY | {"run.workers": 1})
    assert (report.failed, report.embedded) == ([], 9)
    embed(paths, tmp_path / "alone", tiny_vit, settings)
    assert_same(tmp_path / "ray", tmp_path / "alone")
