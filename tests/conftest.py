import contextlib
import os
import signal
from pathlib import Path

import pytest
import torch
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=100)
settings.load_profile("seeded")


def pytest_configure(config):
    # Triton reads this when patchline is imported, which is why this file imports patchline only inside fixtures.
    if not _asked_for(config, "gpu"):
        os.environ["TRITON_INTERPRET"] = "1"


def _asked_for(config, marker):
    return marker in config.getoption("markexpr").replace(f"not {marker}", "")


def pytest_collection_modifyitems(config, items):
    unwanted = [marker for marker in ("gpu", "slow") if not _asked_for(config, marker)]
    left_out = {item for item in items if any(item.get_closest_marker(marker) for marker in unwanted)}
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]


@pytest.fixture(autouse=True)
def _backend(request, monkeypatch):
    """The interpreter is slow, so on the CPU only tests that take `kernel_device` run the kernels."""
    monkeypatch.delenv("PATCHLINE_FORCE_REFERENCE", raising=False)
    if request.node.get_closest_marker("gpu"):
        if not torch.cuda.is_available():
            pytest.fail("GPU tests were asked for, but PyTorch finds no CUDA GPU", pytrace=False)
    elif "kernel_device" not in request.fixturenames:
        monkeypatch.setenv("PATCHLINE_FORCE_REFERENCE", "1")


@pytest.fixture(autouse=True, scope="session")
def _own_cache(tmp_path_factory):
    """Shard counts go to a folder of the test run. The Hub's cache stays where it is."""
    from huggingface_hub import constants

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HOME", constants.HF_HOME)
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True, scope="session")
def _loaded_jpeg_driver(request):
    """On a GPU, each test's loader would spend a second on loading the hardware decoder's driver anew."""
    from patchline.loaders.decode.dali.driver import NvjpegHandle

    on_gpu = _asked_for(request.config, "gpu") and torch.cuda.is_available()
    with contextlib.closing(NvjpegHandle(torch.device("cuda", 0), wanted=on_gpu)):
        yield


@pytest.fixture
def ctrl_c():
    """A shell starts its background jobs with SIGINT ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def kernel_device(device):
    """Where the Triton kernels run: under the interpreter, and on the GPU."""
    pytest.importorskip("triton")
    return device


@pytest.fixture(params=["dali-cpu", "pillow-cpu", pytest.param("dali-cuda", marks=pytest.mark.gpu)])
def route(request):
    """`Loader` arguments for each way that an image can take."""
    backend, device = request.param.split("-")
    if request.param == "dali-cpu":
        pytest.importorskip("nvidia.dali")
    return {"backend": backend, "device": device}


@pytest.fixture(scope="session")
def outside_data():
    """Other people's files, which the repository cannot hold: see docs/development.md."""
    if not os.environ.get("PATCHLINE_TEST_DATA"):
        pytest.skip("PATCHLINE_TEST_DATA is not set")
    return Path(os.environ["PATCHLINE_TEST_DATA"]).resolve()


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    from benchmarks.seeded import save_embedding_gemma

    return save_embedding_gemma(tmp_path_factory.mktemp("tiny-model"), tiny=True)


@pytest.fixture(scope="session")
def tiny_vit(tmp_path_factory):
    """A model that embeds hundreds of images in a second."""
    from tests.seeded_models import SMALL, saved, seeded

    return saved(tmp_path_factory.mktemp("tiny-vit"), seeded("ViTModel", **SMALL, image_size=32), "ViT", size=32)


@pytest.fixture(scope="session")
def vit(tmp_path_factory):
    """A model folder whose processor resizes to 96 x 96."""
    from tests.helpers import processor_folder

    return processor_folder(tmp_path_factory.mktemp("vit"), "ViT", size=96, resample=3)


@pytest.fixture(scope="session")
def s3_mock():
    """What `s3://` means during the tests: moto, on the loopback address."""
    import fsspec
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        endpoint = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
        patch.setitem(fsspec.config.conf, "s3", {"endpoint_url": endpoint, "key": "test", "secret": "test"})
        yield fsspec.filesystem("s3")
    server.stop()


@pytest.fixture
def site(monkeypatch):
    """A web server on the loopback address, with no pauses between a request's tries."""
    from patchline.io import retries
    from tests.web import serving

    monkeypatch.setattr(retries, "_RETRY_PAUSES", (0, 0, 0))
    with serving() as served:
        yield served


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    """The command, in a folder of its own: its exit status, output and errors."""
    from patchline import cli

    monkeypatch.chdir(tmp_path)

    def run_command(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            cli.main([str(argument) for argument in arguments])
        return stop.value.code, *capsys.readouterr()

    return run_command
