"""The main job from Python: a source of images to Parquet features."""

import os
from collections.abc import Mapping
from typing import Any

import torch

from patchline.configs.build import build_job
from patchline.configs.job import Media
from patchline.configs.job_file import load_job
from patchline.encoders.base import Encoder
from patchline.encoders.custom import OwnModel, ProcessorSpec
from patchline.errors import PatchlineError
from patchline.io.model_files import DEFAULT_MODEL
from patchline.loaders.sources import SourceSpec
from patchline.loaders.sources.id_lists import IdSpec, read_ids
from patchline.pipelines.extract.extraction import Progress, run_job
from patchline.pipelines.extract.report import Report

ModelSpec = str | os.PathLike[str] | OwnModel


def embed(
    source: SourceSpec,
    output: str | os.PathLike[str],
    *,
    model: ModelSpec = DEFAULT_MODEL,
    models: Mapping[str, ModelSpec] | None = None,
    processor: ProcessorSpec | None = None,
    device: str | torch.device = "auto",
    media: Media | None = None,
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
        model: A Hugging Face model id or a local folder; an encoder from `load_encoder`; or any `nn.Module` that maps
            normalised pixels to `[images, dim]`, with `processor` or as a pair `(module, processor)`.
        models: Several such models in place of `model`, each under the name of its column. Files are decoded once.
        processor: For a module that has none: a processor, or the id or folder of a model that has the right one.
        device: `auto`, `cpu`, `cuda` or `cuda:N`. `auto` takes the GPU if there is one.
        media: Which files are inputs: `images`, `video` or `all`. By default images, or what an opened source has.
        include: Embeds only these ids, given as for `open_source`.
        exclude: Leaves these ids out.
        strict: Whether to stop at the first bad file, instead of recording it as a reject.
        refresh: Whether to redo changed inputs and rejects, and to drop the rows of removed inputs.
        settings: Any keys of `--set`, such as `{"processor.max_soft_tokens": 70}`.
        progress: Called with the number of inputs that this run has done, and its total where that is known.

    Returns:
        What the run did, and what the output now holds.

    Raises:
        PatchlineError: For a source, model or setting that cannot be used, or one that differs from the output's. With
            `strict`, also for a bad file. The rows that were written before the error are kept.

    Example:
        >>> report = patchline.embed("samples/", "features/", model="facebook/dinov2-small")
        >>> frame = pandas.read_parquet(report.output)
        >>> patchline.embed("samples/", "mine/", model=my_module, processor="microsoft/resnet-50")
    """
    entries = source if isinstance(source, list | tuple) else [source]
    are_paths = bool(entries) and all(isinstance(entry, str | os.PathLike) for entry in entries)
    names, own = _model_settings(model, models, processor)
    flags = {
        **names,
        "output": output,
        "run.device": str(device),
        "run.refresh": refresh,
        "loader.strict": strict,
        "source.media": media,
        "source.include": _as_setting(include, "include"),
        "source.exclude": _as_setting(exclude, "exclude"),
    }
    paths = {"source": [os.fspath(entry) for entry in entries]} if are_paths else {}  # type: ignore[arg-type]
    job = build_job(flags | paths, settings or {})
    jobs = job.per_model()
    for key in own:
        if key not in jobs or jobs[key].model.name != _name_of(own[key]):
            raise PatchlineError("settings names another model than the one that was passed: give only one of them")
    return run_job(job, None if are_paths else source, progress, own)


def _model_settings(
    model: ModelSpec, models: Mapping[str, ModelSpec] | None, processor: ProcessorSpec | None
) -> tuple[dict[str, Any], dict[str | None, Any]]:
    """Split the arguments into the settings that name the models, and those models that are Python objects."""
    if models is not None and not (isinstance(models, Mapping) and models and all(map(_is_key, models))):
        raise PatchlineError(f"models is {models!r:.80}, but must map the names of columns, without dots, to models")
    given: dict[str | None, Any] = dict((models or {}).items())
    if not (isinstance(model, str) and model == DEFAULT_MODEL):
        given[None] = model
    names = {"model" if key is None else f"models.{key}": _name_of(value) for key, value in given.items()}
    own = {key: value for key, value in given.items() if not isinstance(value, str | os.PathLike | Mapping)}
    if processor is not None:
        modules = [key for key, value in own.items() if not isinstance(value, tuple)]
        takers = [key for key in modules if key is None or not isinstance(own[key], Encoder)]
        if not takers:
            raise PatchlineError(
                "processor is for a module of your own that has none: "
                'change that of a named model with settings such as {"processor.size": 256}'
            )
        own |= {key: (own[key], processor) for key in takers}
    return names, own


def _is_key(key: Any) -> bool:
    return isinstance(key, str) and "." not in key


def _name_of(model: Any) -> Any:
    """A Python object is named by its class. A name, a path or a model's settings stay as they are."""
    if isinstance(model, str | os.PathLike | Mapping):
        return model
    return type(model[0] if isinstance(model, tuple) and model else model).__name__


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

    Raises:
        PatchlineError: For an unknown key or a bad value, with its line in the file, and wherever `embed` raises it.

    Example:
        >>> report = patchline.run("job.yaml", {"run.device": "cpu"})
    """
    return run_job(load_job(config, settings or {}), None, progress)
