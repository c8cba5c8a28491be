"""The main job from Python: a source of images to Parquet features."""

import os
from collections.abc import Mapping
from typing import Any

import torch

from patchline.configs.build import build_job
from patchline.configs.job_file import load_job
from patchline.io.model_files import DEFAULT_MODEL
from patchline.loaders.sources import SourceSpec
from patchline.loaders.sources.id_lists import IdSpec, read_ids
from patchline.pipelines.extract.extraction import Progress, run_job
from patchline.pipelines.extract.report import Report


def embed(
    source: SourceSpec,
    output: str | os.PathLike[str],
    *,
    model: str | os.PathLike[str] = DEFAULT_MODEL,
    device: str | torch.device = "auto",
    include: IdSpec | None = None,
    exclude: IdSpec | None = None,
    strict: bool = False,
    refresh: bool = False,
    settings: Mapping[str, Any] | None = None,
    progress: Progress | None = None,
) -> Report:
    """Write the features of every image in `source` that `output` lacks.

    Args:
        source: Folders, globs, shards or lists of paths; or a Python list or stream of images or `Sample`s.
        output: A new folder or fsspec URL, or the output of an earlier run, which is then resumed.
        model: A Hugging Face model id, or a local folder.
        device: `auto`, `cpu`, `cuda` or `cuda:N`. `auto` takes the GPU if there is one.
        include: Embeds only these ids, given as for `open_source`.
        exclude: Leaves these ids out.
        strict: Whether to stop at the first bad file, instead of recording it as a reject.
        refresh: Whether to redo changed inputs and rejects, and to drop the rows of removed inputs.
        settings: Any keys of `--set`, such as `{"processor.max_soft_tokens": 70}`.
        progress: Called with the number of inputs that this run has done, and its total where that is known.

    Returns:
        What the run did, and what the output now holds.

    Example:
        >>> report = patchline.embed("samples/", "features/", model="facebook/dinov2-small")
        >>> frame = pandas.read_parquet(report.output)
    """
    entries = source if isinstance(source, list | tuple) else [source]
    are_paths = bool(entries) and all(isinstance(entry, str | os.PathLike) for entry in entries)
    flags = {
        "model": model,
        "output": output,
        "run.device": str(device),
        "run.refresh": refresh,
        "loader.strict": strict,
        "source.include": _as_setting(include, "include"),
        "source.exclude": _as_setting(exclude, "exclude"),
    }
    paths = {"source": [os.fspath(entry) for entry in entries]} if are_paths else {}  # type: ignore[arg-type]
    return run_job(build_job(flags | paths, settings or {}), None if are_paths else source, progress)


def _as_setting(ids: IdSpec | None, key: str) -> IdSpec | None:
    """A job holds ids as a path or as a list, whichever collection they came in."""
    return ids if ids is None or isinstance(ids, str | os.PathLike) else sorted(read_ids(ids, key))


def run(
    config: str | os.PathLike[str], settings: Mapping[str, Any] | None = None, *, progress: Progress | None = None
) -> Report:
    """Do the job in a YAML file.

    Args:
        config: The path of the file.
        settings: Dotted keys that override the file, such as `{"run.refresh": True}`.
        progress: As in `embed`.

    Returns:
        What the run did, and what the output now holds.

    Example:
        >>> report = patchline.run("job.yaml", {"run.device": "cpu"})
    """
    return run_job(load_job(config, settings or {}), None, progress)
