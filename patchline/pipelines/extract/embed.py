"""The main job from Python: a source of images to Parquet features."""

import os
from collections.abc import Mapping
from typing import Any

import torch

from patchline.configs.build import build_job
from patchline.configs.job_file import load_job
from patchline.io.model_files import DEFAULT_MODEL
from patchline.loaders.sources import SourceSpec
from patchline.pipelines.extract.extraction import Progress, run_job
from patchline.pipelines.extract.report import Report


def embed(
    source: SourceSpec,
    output: str | os.PathLike[str],
    *,
    model: str | os.PathLike[str] = DEFAULT_MODEL,
    device: str | torch.device = "auto",
    strict: bool = False,
    refresh: bool = False,
    settings: Mapping[str, Any] | None = None,
    progress: Progress | None = None,
) -> Report:
    """Write the features of every image in `source` that `output` lacks.

    `settings` takes the keys of `--set`, such as `{"processor.max_soft_tokens": 70}`. `progress` is called with the
    number of inputs that this run has done, and with how many it has to do, where that is known.
    """
    entries = source if isinstance(source, list | tuple) else [source]
    are_paths = bool(entries) and all(isinstance(entry, str | os.PathLike) for entry in entries)
    flags = {
        "model": model,
        "output": output,
        "run.device": str(device),
        "run.refresh": refresh,
        "loader.strict": strict,
    }
    paths = {"source": [os.fspath(entry) for entry in entries]} if are_paths else {}  # type: ignore[arg-type]
    return run_job(build_job(flags | paths, settings or {}), None if are_paths else source, progress)


def run(
    config: str | os.PathLike[str], settings: Mapping[str, Any] | None = None, *, progress: Progress | None = None
) -> Report:
    """Do the job in a YAML file. `settings` are dotted keys, and win over the file."""
    return run_job(load_job(config, settings or {}), None, progress)
