"""The manifest, which records the job that an output belongs to, and the check that another run matches that job."""

import json
from collections.abc import Mapping
from typing import Any

from patchline.configs.job import INPUT_RULES
from patchline.errors import BadImageError, PatchlineError
from patchline.pipelines.store.folder import Folder
from patchline.pipelines.store.migration import migrate_plan
from patchline.processors.description import describe_plan

FORMAT_VERSION = 1
MANIFEST = "_manifest.json"
_KEYS = {"config", "finished", "counts"}
_MODEL_KEYS = {"model", "revision", "dim", "plan", "config"}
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
    return manifest if "models" in manifest else manifest | {"plan": migrate_plan(manifest["plan"])}


def stored_models(manifest: Mapping[str, Any]) -> dict[str | None, Manifest]:
    """Map each key of `models` to what the manifest says of that model. An output of one `model` has it under None."""
    return dict(manifest["models"]) if "models" in manifest else {None: dict(manifest)}


def _is_whole(manifest: Manifest) -> bool:
    try:
        models = stored_models(manifest).values()
        for model in models:
            _identity(model)
            describe_plan(migrate_plan(model["plan"]))
        _source_identity(manifest)
        has_models = all(x.keys() >= _MODEL_KEYS and x["config"].keys() >= {"model", "processor"} for x in models)
        return (
            bool(models) and has_models and manifest.keys() >= _KEYS and manifest["config"].keys() >= {"loader", "run"}
        )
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


def _identity(model: Mapping[str, Any]) -> dict[str, Any]:
    """Collect the settings that change a model's columns. A local model is known by its hash, and not by its name."""
    features = model["config"]["features"]
    is_local = str(model["revision"]).startswith("sha256:")
    return {
        "model": "a local model" if is_local else model["model"],
        "revision": model["revision"],
        "processor": model["plan"],
        # The other dtypes give features that can be mixed.
        "model.dtype": "float8" if model["config"]["model"]["dtype"] == "float8" else "a wider dtype",
        **{f"features.{key}": features[key] for key in ("pooling", "normalize", "dtype")},
        **{f"features.{key}": features.get(key) for key in ("layer", "match", "classes")},  # 0.1.0 stored none of them.
        "features.dim": model["dim"],
        "the hash of the labels": model.get("labels"),
    }


def _source_identity(manifest: Mapping[str, Any]) -> dict[str, Any]:
    """Collect the settings that change the ids."""
    source = INPUT_RULES | manifest["config"]["source"]
    return {f"source.{key}": source[key] for key in ("image_column", "id_column", *INPUT_RULES)}


def _differences(there: Mapping[str, Any], here: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    return {key: (there[key], here[key]) for key in there if there[key] != here[key]}


def check_same_features(folder: Folder, stored: Mapping[str, Any], wanted: Mapping[str, Any]) -> None:
    """Refuse a job whose features would not be comparable with the stored ones, and say what differs."""
    there, here = stored_models(stored), stored_models(wanted)
    listed, pin = [], ""
    if there.keys() != here.keys():
        keys = (", ".join(filter(None, models)) or "not set" for models in (there, here))
        listed.append(_describe_difference("models", *keys))
    for key in (key for key in there if key in here):
        different = _model_differences(there[key], here[key])
        prefix = "" if key is None else f"for {key}, "
        listed += (prefix + _describe_difference(name, *values) for name, values in different.items())
        if "revision" in different and here[key]["config"]["model"]["revision"]:
            pin += f" ({'model' if key is None else f'models.{key}'}.revision={there[key]['revision']})"
    different = _differences(_source_identity(stored), _source_identity(wanted))
    listed += (_describe_difference(name, *values) for name, values in different.items())
    if listed:
        raise PatchlineError(
            f"output {folder.name} holds other features: {'; '.join(listed)}. "
            f"Use its settings{pin}, or choose another output"
        )


def _model_differences(stored: Mapping[str, Any], wanted: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    """Compare two models' settings. Of another model altogether, only that is worth saying."""
    different = _differences(_identity(stored), _identity(wanted))
    if stored.get("own_model") != wanted.get("own_model"):
        ways = ("loaded in Python" if model.get("own_model") else "given by name" for model in (stored, wanted))
        return {"model": (f"{stored['model']}, {next(ways)},", f"{wanted['model']}, {next(ways)},")}
    if "model" in different or ("revision" in different and stored["model"] != wanted["model"]):
        return {"model": (stored["model"], wanted["model"])}
    if "revision" in different and stored.get("own_model"):
        return {f"the hash of the weights of {stored['model']}": different["revision"]}
    return different


def _describe_difference(key: str, there: Any, here: Any) -> str:
    """Word one difference. For two plans, name only the parts that differ, if their descriptions show any."""
    if key == "processor":
        old, new = describe_plan(there), describe_plan(here)
        parts = [
            _describe_difference(f"processor {name}", old[name], new.get(name, "not set"))
            for name in old
            if old[name] != new.get(name)
        ]
        if parts:
            return "; ".join(parts)
    return f"{key} is {there} there and {here} here"
