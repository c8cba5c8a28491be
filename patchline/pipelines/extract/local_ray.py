"""Import Ray, and start a cluster that talks to nothing beyond this machine.

This is the only file that uses Ray's private names. pyproject.toml bounds Ray to the versions in which they were
checked, and if one is missing, the start fails before Ray runs.
"""

import contextlib
import importlib
import logging
import os
from collections.abc import Iterator, Mapping
from typing import Any

from patchline.errors import PatchlineError

LOCAL_ONLY = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Ray then stays on the loopback address, and looks for no public one.
}
_UV_UPLOAD = "RAY_ENABLE_UV_RUN_RUNTIME_ENV"  # both an environment variable and a constant of Ray's


def import_ray() -> Any:
    try:
        import ray
    except ImportError:
        raise PatchlineError("run.ray needs patchline's `ray` extra: pip install ray") from None
    return ray


@contextlib.contextmanager
def without_upload() -> Iterator[None]:
    """Keep `ray.init` from uploading the working directory under `uv run`, unless the user has asked for that.

    The directory often holds the photos, and Ray refuses one over 512 MiB. Its workers have patchline already.
    """
    if _UV_UPLOAD in os.environ:
        yield
        return
    # Ray has read the variable when it was imported.
    with _replaced(importlib.import_module("ray._private.ray_constants"), _UV_UPLOAD, False):
        yield


def start_local_ray(**resources: Any) -> None:
    """Start a cluster on the loopback address, with no dashboard, usage statistics or cloud detection."""
    with _environment(LOCAL_ONLY):
        ray = import_ray()
        node = importlib.import_module("ray._private.node")
        constants = importlib.import_module("ray._private.ray_constants")
        with (
            # Even with no dashboard and no usage statistics, Ray's API server asks the clouds' metadata services where
            # it runs, and no option turns that off. patchline needs nothing of that server.
            _replaced(node.Node, "start_api_server", lambda *arguments, **options: None),
            # Ray reads this from the environment when it is imported, which the program may have done already.
            _replaced(constants, "ENABLE_RAY_CLUSTER", False),
            without_upload(),
        ):
            ray.init("local", include_dashboard=False, logging_level=logging.ERROR, log_to_driver=False, **resources)


@contextlib.contextmanager
def _environment(variables: Mapping[str, str]) -> Iterator[None]:
    """Set environment variables for a block. Afterwards, undo those and any that the block itself has set."""
    before = dict(os.environ)
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)


@contextlib.contextmanager
def _replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """Replace an attribute for a block. Raises AttributeError if there is none to replace."""
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)
