"""Describe a job for its output's manifest."""

import os
from typing import Any

from patchline.configs.job import Job
from patchline.io.model_files import ModelFiles
from patchline.loaders.sources.base import Source
from patchline.pipelines.extract.worker import Setup
from patchline.pipelines.store.manifest import Manifest
from patchline.processors.load import resolve_processor
from patchline.text import without_secrets

_MAX_PATHS = 1000


def pin_model(job: Job) -> tuple[Job, Manifest]:
    """Fix the model's path or commit, so that all workers load the same. Also returns the manifest's keys for it."""
    files = ModelFiles(job.model.name, job.model.revision)
    plan = resolve_processor(files, job.processor).to_dict()
    name = files.name if files.folder is None else str(files.folder.resolve())
    model = job.model.model_copy(update={"name": name, "revision": files.revision})
    return job.model_copy(update={"model": model}), {"model": name, "revision": files.version(), "plan": plan}


def describe(job: Job, model: Manifest, source: Source, stored: Manifest | None, setup: Setup | None) -> Manifest:
    """Build the manifest of a job. If no worker has started, the feature width comes from the stored manifest."""
    config = job.model_dump(mode="json") | {"loader": job.loader.for_extraction().model_dump(exclude_unset=True)}
    paths = job.source.paths if len(job.source.paths) <= _MAX_PATHS else []
    root = without_secrets(job.source.root or os.getcwd())
    config["source"] |= {"paths": [without_secrets(path) for path in paths], "root": root}
    config["source"] |= {key: _stored_ids(getattr(job.source, key)) for key in ("include", "exclude")}
    config["output"]["path"] = None
    config["features"]["normalize"] = job.features.normalizes
    dim: Any = job.features.dim or (stored or {}).get("dim")
    if setup is not None:
        dim = setup.dim
        config["model"]["dtype"] = setup.dtype
        config["run"]["device"] = setup.device
        config["loader"] |= {"backend": setup.backend, "batch_size": setup.batch_size}
    counts = {"inputs": 0, "embedded": 0, "rejected": 0}
    about = {"dim": dim, "source": without_secrets(source.name), "config": config}
    return model | about | {"finished": False, "counts": counts}


def _stored_ids(ids: str | list[str] | None) -> str | list[str] | None:
    """A subset's file or ids, for the record. As with paths, a long list is left out."""
    if isinstance(ids, list):
        return ids if len(ids) <= _MAX_PATHS else []
    return ids and without_secrets(ids)
