"""The manifest, which records the job that an output belongs to, and the check that another run matches that job."""

import json
from collections.abc import Mapping
from typing import Any

from patchline.errors import BadImageError, PatchlineError
from patchline.pipelines.store.folder import Folder
from patchline.pipelines.store.migration import migrate_plan
from patchline.processors.description import describe_plan

FORMAT_VERSION = 1
MANIFEST = "_manifest.json"
_KEYS = {"model", "revision", "dim", "plan", "config", "finished", "counts"}
_LITTER = {".DS_Store", "Thumbs.db", "lost+found"}

Manifest = dict[str, Any]


def read_manifest(folder: Folder) -> Manifest | None:
    """Read and check the folder's manifest, with its plan migrated. Returns None if the folder has no manifest."""
    file = folder.file(MANIFEST)
    if not file.exists() and MANIFEST not in folder.files():  # The listing raises if the folder is unreadable.
        return None
    try:
        manifest = json.loads(file.read(2**30))
    except BadImageError as error:
        raise PatchlineError(f"{file.location}: {error}. Check your access") from error
    except (ValueError, RecursionError):
        manifest = None
    version = manifest.get("format_version") if isinstance(manifest, dict) else None
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise PatchlineError(f"{folder.name} has output format {version}, and this patchline knows 1: upgrade it")
    if version != FORMAT_VERSION or not _is_whole(manifest):
        raise PatchlineError(f"{file.location} is damaged, or is not patchline's: restore it, or choose another folder")
    return manifest | {"plan": migrate_plan(manifest["plan"])}


def _is_whole(manifest: Manifest) -> bool:
    try:
        _identity(manifest)
        describe_plan(migrate_plan(manifest["plan"]))
        return manifest.keys() >= _KEYS and manifest["config"].keys() >= {"model", "processor", "loader", "run"}
    except (KeyError, TypeError, AttributeError, ValueError):
        return False


def require_manifest(folder: Folder) -> Manifest:
    if (manifest := read_manifest(folder)) is None:
        raise PatchlineError(f"{folder.name} has no {MANIFEST}: give the output of `patchline embed`")
    return manifest


def check_output(folder: Folder) -> Manifest | None:
    """Refuse a folder that a job must not write to. Returns its manifest, or None if it is new or empty."""
    folder.check_writable()
    # List before reading: another run writes its manifest first, so its files are never mistaken for foreign ones.
    others = folder.files().keys() - _LITTER
    manifest = read_manifest(folder)
    if manifest is None and others:
        raise PatchlineError(
            f"output {folder.name} already holds other files, such as {min(others)}: choose a new or empty folder"
        )
    return manifest


def write_manifest(folder: Folder, manifest: Mapping[str, Any], *, replace: bool) -> bool:
    text = json.dumps({"format_version": FORMAT_VERSION, **manifest}, indent=2, default=str) + "\n"
    return folder.write(MANIFEST, text.encode(), replace=replace)


def mark_unfinished(folder: Folder) -> None:
    """Call this before giving an output more to do. A finished output that lacks a part has then surely lost it."""
    manifest = require_manifest(folder)
    if manifest["finished"]:
        write_manifest(folder, manifest | {"finished": False}, replace=True)


def _identity(manifest: Mapping[str, Any]) -> dict[str, Any]:
    """Collect the settings that change features or ids. A local model is known by its files' hash, not its path."""
    features = manifest["config"]["features"]
    source = manifest["config"]["source"]
    is_local = str(manifest["revision"]).startswith("sha256:")
    return {
        "model": "a local folder" if is_local else manifest["model"],
        "revision": manifest["revision"],
        "processor": manifest["plan"],
        **{f"features.{key}": features[key] for key in ("pooling", "normalize", "dtype")},
        "features.dim": manifest["dim"],
        **{f"source.{key}": source[key] for key in ("image_column", "id_column")},
    }


def check_same_features(folder: Folder, stored: Mapping[str, Any], wanted: Mapping[str, Any]) -> None:
    """Refuse a job whose features would not be comparable with the stored ones, and say what differs."""
    there, here = _identity(stored), _identity(wanted)
    different = {key: (there[key], here[key]) for key in there if there[key] != here[key]}
    if "model" in different or ("revision" in different and stored["model"] != wanted["model"]):
        different = {"model": (stored["model"], wanted["model"])}
    if not different:
        return
    listed = "; ".join(_describe_difference(key, *values) for key, values in different.items())
    can_pin = "revision" in different and wanted["config"]["model"]["revision"]
    pin = f" (model.revision={stored['revision']})" if can_pin else ""
    raise PatchlineError(
        f"output {folder.name} holds other features: {listed}. Use its settings{pin}, or choose another output"
    )


def _describe_difference(key: str, there: Any, here: Any) -> str:
    """Word one difference. For two plans, name only the parts that differ, if their descriptions show any."""
    if key == "processor":
        old, new = describe_plan(there), describe_plan(here)
        parts = [
            _describe_difference(f"processor {name}", old[name], new[name]) for name in old if old[name] != new[name]
        ]
        if parts:
            return "; ".join(parts)
    return f"{key} is {there} there and {here} here"
