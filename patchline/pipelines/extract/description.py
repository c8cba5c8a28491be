"""Describe a job for its output's manifest."""

import os
from collections.abc import Sequence

from patchline.configs.job import INPUT_RULES, Job
from patchline.loaders.sources.base import Source
from patchline.pipelines.extract.models import PinnedModel
from patchline.pipelines.extract.worker import Setup
from patchline.pipelines.store.manifest import Manifest, stored_models
from patchline.text import without_secrets

_MAX_PATHS = 1000


def describe(
    job: Job, models: Sequence[PinnedModel], source: Source, stored: Manifest | None, setup: Setup | None
) -> Manifest:
    """Build the manifest of a job. If no worker has started, the feature widths come from the stored manifest."""
    config = job.model_dump(mode="json", include={"source", "output", "run"})
    config["loader"] = job.loader.for_extraction().model_dump(exclude_unset=True)
    paths = job.source.paths if len(job.source.paths) <= _MAX_PATHS else []
    root = without_secrets(job.source.root or os.getcwd())
    config["source"] |= {"paths": [without_secrets(path) for path in paths], "root": root}
    config["source"] |= {key: _stored_ids(getattr(job.source, key)) for key in ("include", "exclude")}
    for key in INPUT_RULES.keys() - job.source.rules.keys():  # Earlier versions refuse a key that they do not know.
        del config["source"][key]
    config["output"]["path"] = None
    if setup is not None:
        config["run"]["device"] = setup.device
        config["loader"] |= {"backend": setup.backend, "batch_size": setup.batch_size}
    earlier = stored_models(stored) if stored else {}
    described = {model.key: _describe_model(model, earlier.get(model.key, {}), setup) for model in models}
    about = described.get(None, {"models": described})
    counts = {"inputs": 0, "embedded": 0, "rejected": 0}
    config = about.get("config", {}) | config
    return about | {"source": without_secrets(source.name), "config": config, "finished": False, "counts": counts}


def _describe_model(model: PinnedModel, stored: Manifest, setup: Setup | None) -> Manifest:
    job = model.job
    config = job.model_dump(mode="json", include={"model", "processor", "features"})
    config["features"]["normalize"] = job.features.normalizes
    dim = job.features.dim or stored.get("dim")
    if setup is not None:
        dim = setup.dims[model.key]
        config["model"]["dtype"] = setup.dtypes[model.key]
    return model.identity | {"dim": dim, "config": config}


def _stored_ids(ids: str | list[str] | None) -> str | list[str] | None:
    """A subset's file or ids, for the record. As with paths, a long list is left out."""
    if isinstance(ids, list):
        return ids if len(ids) <= _MAX_PATHS else []
    return ids and without_secrets(ids)
