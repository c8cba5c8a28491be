"""The manifest: whose output a folder is, and whether a job's features may join it."""

import json
from collections.abc import Mapping
from typing import Any

from patchline.errors import BadImageError, PatchlineError
from patchline.pipelines.store.folder import Folder

FORMAT_VERSION = 1
MANIFEST = "_manifest.json"
_KEYS = {"model", "revision", "dim", "plan", "config", "finished", "counts"}
_LITTER = {".DS_Store", "Thumbs.db", "lost+found"}

Manifest = dict[str, Any]


def read_manifest(folder: Folder) -> Manifest | None:
    """None if the folder has none."""
    file = folder.file(MANIFEST)
    if not file.exists() and MANIFEST not in folder.files():  # Listing tells a folder that cannot be read.
        return None
    try:
        manifest = json.loads(file.read(2**30))
    except BadImageError as error:
        raise PatchlineError(f"{file.location}: {error}. Check your access") from error
    except ValueError:
        manifest = None
    version = manifest.get("format_version") if isinstance(manifest, dict) else None
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise PatchlineError(f"{folder.name} has output format {version}, and this patchline knows 1: upgrade it")
    if version != FORMAT_VERSION or not _is_whole(manifest):
        raise PatchlineError(f"{file.location} is damaged, or is not patchline's: restore it, or choose another folder")
    return manifest


def _is_whole(manifest: Manifest) -> bool:
    try:
        _identity(manifest)
        return manifest.keys() >= _KEYS and manifest["config"].keys() >= {"model", "processor", "loader", "run"}
    except (KeyError, TypeError, AttributeError):
        return False


def require_manifest(folder: Folder) -> Manifest:
    if (manifest := read_manifest(folder)) is None:
        raise PatchlineError(f"{folder.name} has no {MANIFEST}: give the output of `patchline embed`")
    return manifest


def check_output(folder: Folder) -> Manifest | None:
    """The manifest of an output that is ours, or None for a new or empty folder."""
    folder.check_writable()
    others = folder.files().keys() - _LITTER  # First: another run writes its manifest before anything else.
    manifest = read_manifest(folder)
    if manifest is None and others:
        raise PatchlineError(
            f"output {folder.name} already holds other files, such as {min(others)}: choose a new or empty folder"
        )
    return manifest


def write_manifest(folder: Folder, manifest: Mapping[str, Any], *, replace: bool) -> bool:
    text = json.dumps({"format_version": FORMAT_VERSION, **manifest}, indent=2, default=str) + "\n"
    return folder.write(MANIFEST, text.encode(), replace=replace)


def _identity(manifest: Mapping[str, Any]) -> dict[str, Any]:
    """Whatever changes the features or the ids. A local model is known by its files' hash, wherever it lies."""
    features, source = manifest["config"]["features"], manifest["config"]["source"]
    is_local = str(manifest["revision"]).startswith("sha256:")
    return {
        "model": "a local folder" if is_local else manifest["model"],
        "revision": manifest["revision"],
        **{f"processor {key}": value for key, value in manifest["plan"].items()},
        **{f"features.{key}": features[key] for key in ("pooling", "normalize", "dtype")},
        "features.dim": manifest["dim"],
        **{f"source.{key}": source[key] for key in ("image_column", "id_column")},
    }


def check_same_features(folder: Folder, stored: Mapping[str, Any], wanted: Mapping[str, Any]) -> None:
    there, here = _identity(stored), _identity(wanted)
    different = [key for key in there if there[key] != here.get(key)]
    if "model" in different or ("revision" in different and stored["model"] != wanted["model"]):
        there["model"], here["model"], different = stored["model"], wanted["model"], ["model"]
    if different:
        listed = "; ".join(f"{key} is {there[key]} there and {here.get(key)} here" for key in different)
        pin = (
            f" (model.revision={stored['revision']})"
            if "revision" in different and wanted["config"]["model"]["revision"]
            else ""
        )
        raise PatchlineError(
            f"output {folder.name} holds other features: {listed}. Use its settings{pin}, or choose another output"
        )
