"""What Ray finds when patchline starts it. `ray.init` is replaced, so no cluster starts here."""

import os

import pytest
import ray
from ray._private import ray_constants, services, worker
from ray._private.node import Node
from ray._private.runtime_env import uv_runtime_env_hook

from patchline.pipelines.extract.local_ray import start_local_ray
from tests.helpers import SAMPLES
from tests.outputs import embed


def settings_of_ray():
    return dict(os.environ), Node.start_api_server, ray_constants.ENABLE_RAY_CLUSTER


def test_statistics_the_api_server_and_the_search_for_an_address_are_off(monkeypatch):
    seen = {}

    def init(address, include_dashboard, **options):
        seen["start"] = (address, include_dashboard)
        seen["statistics"] = os.environ["RAY_USAGE_STATS_ENABLED"]
        seen["cluster"] = (os.environ[ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR], ray_constants.ENABLE_RAY_CLUSTER)
        Node.start_api_server(None, include_dashboard=False, raise_on_failure=False)

    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "1")
    monkeypatch.setattr(ray_constants, "ENABLE_RAY_CLUSTER", True)
    monkeypatch.setattr(services, "start_api_server", lambda *_, **__: pytest.fail("the API server was started"))
    monkeypatch.setattr(ray, "init", init)
    before = settings_of_ray()
    start_local_ray()
    assert seen == {"start": ("local", False), "statistics": "0", "cluster": ("0", False)}
    assert settings_of_ray() == before


def test_a_failed_start_leaves_the_program_as_it_was(monkeypatch):
    def init(*arguments, **options):
        os.environ["SET_BY_RAY"] = "1"
        raise ConnectionError

    monkeypatch.setattr(ray, "init", init)
    before = settings_of_ray()
    with pytest.raises(ConnectionError):
        start_local_ray()
    assert settings_of_ray() == before


@pytest.mark.parametrize(("owner", "name"), [(Node, "start_api_server"), (ray_constants, "ENABLE_RAY_CLUSTER")])
def test_a_ray_without_one_of_the_private_names_is_not_started(monkeypatch, owner, name):
    monkeypatch.setattr(ray, "init", lambda *_, **__: pytest.fail("Ray was started"))
    monkeypatch.delattr(owner, name)
    with pytest.raises(AttributeError, match=name):
        start_local_ray()


@pytest.mark.parametrize("address", ["local", "auto"])
@pytest.mark.parametrize("is_asked_for", [False, True])
def test_under_uv_run_the_working_directory_is_not_uploaded(tmp_path, tiny_vit, monkeypatch, address, is_asked_for):
    class Stopped(Exception):
        pass

    def init(*arguments, **options):
        raise Stopped(worker._maybe_modify_runtime_env(None, False))

    monkeypatch.setattr(uv_runtime_env_hook, "_get_uv_run_cmdline", lambda: ["uv", "run", "patchline"])
    monkeypatch.setattr(uv_runtime_env_hook, "hook", lambda runtime_env: {"working_dir": "."})
    monkeypatch.setattr(ray_constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", True)
    monkeypatch.setenv("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "1")
    if not is_asked_for:
        monkeypatch.delenv("RAY_ENABLE_UV_RUN_RUNTIME_ENV")
    monkeypatch.setattr(ray, "init", init)
    monkeypatch.setattr(ray, "is_initialized", lambda: False)
    monkeypatch.setattr(ray, "shutdown", lambda: None)
    with pytest.raises(Stopped) as stopped:
        embed(SAMPLES, tmp_path, tiny_vit, {"run.ray": address})
    assert stopped.value.args == ({"working_dir": "."} if is_asked_for else None,)
    assert ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV
