"""Facts about a model, an output or a job that has not run, for `info` and `--dry-run`."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import torch

from patchline.configs.build import flatten
from patchline.configs.job import DecodeConfig, Job
from patchline.encoders.load import describe_route, feature_shape, with_model_defaults
from patchline.errors import PatchlineError, scrubbed
from patchline.io.model_files import ModelFiles
from patchline.loaders.sample import Reject
from patchline.loaders.sources.counts import count_shards
from patchline.pipelines.extract.extraction import Extraction
from patchline.pipelines.extract.models import PinnedModel, pin_model
from patchline.pipelines.store.damage import inspect_parts, missing_parts
from patchline.pipelines.store.folder import Folder
from patchline.pipelines.store.ledger import Ledger, list_parts
from patchline.pipelines.store.manifest import MANIFEST, Manifest, require_manifest, stored_models
from patchline.pipelines.store.parts import part_name
from patchline.pipelines.store.reconcile import counts
from patchline.processors.description import describe_plan
from patchline.processors.load import resolve_processor
from patchline.processors.plan import Processor
from patchline.processors.video.load import with_video
from patchline.text import is_url

_OTHER_BYTES = 40  # a row's id, width and height
_COUNTED_SHARDS = 4


def causes(rejects: Iterable[Reject]) -> dict[str, int]:
    """Count rejects by the cause that starts their reason, the commonest first."""
    return dict(Counter(reject.reason.partition(":")[0] for reject in rejects).most_common())


def is_output(name: str) -> bool:
    return is_url(name) or (bool(name) and Folder(name).file(MANIFEST).exists())


def describe_model(job: Job) -> dict[str, Any]:
    """Describe a model's processor and encoder, without fetching its weights."""
    if job.model.is_factory:
        return _describe_own_model(pin_model(job))
    files = ModelFiles(job.model.name, job.model.revision)
    return _describe_named_model(files, with_model_defaults(files, job))


def _describe_named_model(files: ModelFiles, job: Job) -> dict[str, Any]:
    processor = resolve_processor(files, job.processor, job.model.trust_remote_code)
    origin = {"model": files.name, "revision": files.revision or "none (a local folder)"}
    return origin | _describe_processor(processor) | {"encoder": describe_route(files, job.features.pooling, processor)}


def _describe_processor(processor: Processor) -> dict[str, str]:
    route = "yes" if processor.is_native else "no: patchline decodes, and transformers does the rest on the CPU"
    try:
        words = with_video(processor, "video").describe()
    except PatchlineError as error:
        words = {"video": f"not available: {error}"}
    of_images = {name: text for name, text in processor.describe().items() if not name.startswith("video")}
    of_clips = {name: text for name, text in words.items() if name.startswith("video")}
    return _without_repeats(of_images | of_clips) | {"native": route}


def _without_repeats(words: dict[str, str]) -> dict[str, str]:
    """Leave out what the plan for video says just as the plan for images does."""
    repeats = {(f"video {name}", text) for name, text in words.items()}
    return {name: text for name, text in words.items() if (name, text) not in repeats}


def _describe_own_model(model: PinnedModel) -> dict[str, Any]:
    origin = {key: model.identity[key] for key in ("model", "revision")}
    return origin | _describe_processor(model.processor) | {"encoder": f"your own {type(model.module).__name__}"}


def _describe_stored_model(model: Manifest) -> dict[str, Any]:
    origin = {key: model[key] for key in ("model", "revision", "dim")}
    return origin | {"plan": _without_repeats(describe_plan(model["plan"])), "config": model["config"]}


def _by_model(facts: dict[str | None, dict[str, Any]]) -> dict[str, Any]:
    """Put each model's facts under its key. Those of a job's only `model` stand alone."""
    return facts.get(None, {"models": facts})


def describe_output(output: str) -> dict[str, Any]:
    """Describe an output. The counts come from its parts, so they are right during a run and after a crash."""
    folder = Folder(output)
    manifest = require_manifest(folder)
    ledger = Ledger(folder)
    return {
        "output": folder.name,
        "finished": ledger.is_finished,
        "units_left": sum(unit.is_pending for unit in ledger.units.values()),
        **counts(ledger),
        "rejects_by_cause": causes(ledger.rejects),
        "format_version": manifest["format_version"],
        **_by_model({key: _describe_stored_model(model) for key, model in stored_models(manifest).items()}),
        "config": manifest["config"],
    }


def check_parts(output: str) -> dict[str, Any]:
    """Read all of an output's parts, and name those that are damaged or deleted."""
    folder = Folder(output)
    finished = require_manifest(folder)["finished"]
    conditions = inspect_parts(list_parts(folder)[0])
    damaged = [key for key, condition in conditions.items() if condition == "damaged"]
    missing = missing_parts(folder, damaged)
    return {
        "output": folder.name,
        "intact": not (damaged or missing),
        "finished": finished and not (damaged or missing),
        "parts": len(conditions),
        "without_checksum": Counter(conditions.values())["readable"],
        "damaged": [part_name(*key) for key in damaged],
        "missing": [part_name(*key) for key in missing],
    }


def describe_job(job: Job) -> dict[str, Any]:
    """Make the checks that a run starts with, and estimate the output's size, without writing anything."""
    extraction = Extraction(job, None)
    job = extraction.job
    parts = extraction.source.parts
    uncounted = [part for part in parts if part.count is None]
    sample = uncounted[:: len(uncounted) // (_COUNTED_SHARDS + 1) + 1]
    count_shards(sample)
    typical = sum(part.count or 0 for part in sample) // max(len(sample), 1)
    images = sum(typical if part.count is None else part.count for part in parts)
    models = {}
    row_bytes = _OTHER_BYTES
    for model in extraction.models:
        models[model.key], feature_bytes = _describe_features(model)
        row_bytes += feature_bytes
    ledger = Ledger(extraction.folder)
    difference = extraction.compare(ledger)
    for_training = job.loader.model_dump(exclude_defaults=True, exclude=set(DecodeConfig.model_fields))
    if extraction.inputs.classes:
        del for_training["labels"]
    return _by_model(models) | {
        "source": scrubbed(extraction.source.name),
        "media": job.source.media,
        "images": images,
        "images_are_estimated": len(sample) < len(uncounted),
        "output": extraction.folder.name,
        "output_bytes": images * row_bytes,
        "stored": counts(ledger)["inputs"],
        "changed": len(difference.changed),
        "removed": len(difference.removed),
        "run": job.run.model_dump(exclude_none=True),
        "for_training_only": [key for key, _ in flatten(for_training, "loader.")],
    }


def _describe_features(model: PinnedModel) -> tuple[dict[str, Any], int]:
    """Describe one of a job's models with what it extracts, and estimate the bytes of that for an image."""
    job = model.job
    if model.module is None:
        files = ModelFiles(job.model.name, job.model.revision)
        facts = _describe_named_model(files, job)
        dim, tokens = feature_shape(files, job)
    else:
        facts = _describe_own_model(model)
        with model.loaded(torch.device("cpu")) as encoder:
            dim = encoder.dim
        typical_tokens = model.processor.area(480, 640) // 16**2
        tokens = typical_tokens if job.features.pooling == "tokens" else 1
    if job.model.dtype != "auto":
        facts["model_dtype"] = job.model.dtype
    facts["features"] = f"{job.features.pooling}, {dim} x {job.features.dtype}"
    return facts, tokens * dim * (4 if job.features.dtype == "float32" else 2)
