"""A model's files from a Hub on the loopback address that fails, and from the cache."""

import hashlib
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch
from huggingface_hub import constants, hf_hub_download

import patchline
from patchline import PatchlineError
from patchline.io.model_files import ModelFiles
from tests.helpers import jpeg
from tests.seeded_models import SMALL, saved, seeded

MODEL = "someone/model"
HANG_UP = 0


def vit(size):
    return {"image_processor_type": "ViTImageProcessor", "size": size}


class Hub(BaseHTTPRequestHandler):
    """Serves `server.files`, in which a number stands for that status."""

    def do_HEAD(self):
        content = self.server.files.get(self.path.partition("/resolve/")[2].partition("/")[2], 404)
        if content == HANG_UP:
            return
        body = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(content if isinstance(content, int) else 200)
        self.send_header("X-Repo-Commit", "a" * 40)
        self.send_header("ETag", hashlib.sha256(body).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        if content == 404 and not self.server.files.get("is_a_mirror"):
            self.send_header("X-Error-Code", "EntryNotFound")
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def do_GET(self):
        self.do_HEAD()


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files = {"preprocessor_config.json": vit(224)}
        threading.Thread(target=server.serve_forever, daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(time, "sleep", lambda seconds: None)  # The Hub's client backs off between its tries.
        yield server.files
        server.shutdown()


def height():
    return patchline.load_processor(MODEL).to_dict()["size"]["height"]


@pytest.mark.parametrize("status", [403, 429, 500, 503])
def test_an_error_from_the_hub_is_not_an_absent_file(hub, status):
    hf_hub_download(MODEL, "preprocessor_config.json")
    hub["processor_config.json"] = status
    with pytest.raises(PatchlineError, match=rf"did not supply processor_config\.json .*{status}.*Try again"):
        height()
    hub["processor_config.json"] = {"image_processor": vit(384)}
    assert height() == 384


def test_a_mirrors_bare_404_is_an_absent_file(hub):
    hub["is_a_mirror"] = True
    assert height() == 224


def test_no_other_file_is_fetched_in_place_of_one_whose_connection_broke(hub):
    hub["processor_config.json"] = HANG_UP
    with pytest.raises(PatchlineError, match="the Hugging Face Hub did not supply any"):
        height()


def test_a_model_that_was_loaded_before_needs_no_working_hub(hub):
    assert height() == 224
    hub.update({"processor_config.json": 503, "preprocessor_config.json": 503})
    assert height() == 224


@pytest.mark.parametrize("is_declared", [True, False])
def test_a_downloaded_model_loads_offline(hub, monkeypatch, is_declared):
    hf_hub_download(MODEL, "preprocessor_config.json")
    hub.update({"processor_config.json": HANG_UP, "preprocessor_config.json": HANG_UP})
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", is_declared)
    assert height() == 224


@pytest.mark.parametrize("filename", ["processor_config.json", "preprocessor_config.json", "config.json"])
@pytest.mark.parametrize("depth", [64, 500, 100_000])
def test_json_that_is_nested_too_deep_is_named(tmp_path, filename, depth):
    (tmp_path / "preprocessor_config.json").write_text('{"size": 224, "do_resize": true, "image_mean": [0, 0, 0]}')
    (tmp_path / filename).write_text('{"size": ' + "[" * depth + "]" * depth + "}")
    with pytest.raises(PatchlineError, match=f"/{filename} may be nested at most 64 deep"):
        patchline.load_processor(tmp_path)


@pytest.mark.parametrize("class_name", ["ViTModel", "DeiTModel"])
def test_a_model_in_a_subfolder(hub, tmp_path, class_name):
    folder = saved(tmp_path / "model", seeded(class_name, **SMALL, image_size=32), "ViT", size=32)
    hub.update({f"parts/vision/{path.name}": path.read_bytes() for path in folder.iterdir()})
    local, remote = (patchline.load_encoder(name, device="cpu") for name in (folder, f"{MODEL}/parts/vision"))
    (batch,) = patchline.Loader([jpeg()], remote.processor, device="cpu", backend="pillow")
    assert torch.equal(remote(batch), local(batch))
    assert ModelFiles(f"{MODEL}/parts/vision").version() == "a" * 40


@pytest.mark.parametrize("status", [403, 404])
def test_timms_ways_of_naming_a_model(hub, status):
    assert patchline.load_processor(f"hf-hub:{MODEL}") == patchline.load_processor(MODEL)
    hub.update({"config.json": status, "preprocessor_config.json": status})
    with pytest.raises(PatchlineError, match=r"a timm model is timm/resnet18\.a1_in1k\)"):
        patchline.load_encoder("resnet18.a1_in1k")
