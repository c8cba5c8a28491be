"""A job's models: pinned to their weights before the job starts, and loaded as encoders by each worker."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from patchline.configs.job import Job
from patchline.encoders.base import Encoder
from patchline.encoders.borrowing import borrowed, compiled_layers
from patchline.encoders.clip_module import encoder_class_for
from patchline.encoders.custom import OwnModel, call_factory, labels_hash, weights_hash
from patchline.encoders.float8 import check_device, no_float8, precision
from patchline.encoders.load import build_encoder, with_model_defaults
from patchline.errors import PatchlineError
from patchline.io.model_files import ModelFiles
from patchline.pipelines.extract.media import check_model_media
from patchline.pipelines.store.manifest import Manifest, stored_models
from patchline.processors.load import resolve_processor
from patchline.processors.plan import Processor
from patchline.processors.video.load import with_video

OwnModels = Mapping[str | None, OwnModel]  # Python objects by their key in `models`, or under None for `model`


@dataclasses.dataclass(frozen=True)
class PinnedModel:
    """One of a job's models, fixed so that all workers load the same."""

    key: str | None  # in `models`, or None for a job's only model
    job: Job  # the job as if this were its only model
    identity: Manifest  # the manifest's keys for it
    processor: Processor
    module: nn.Module | None = None  # the user's own

    def for_another_process(self) -> "PinnedModel":
        """Leave out a module that the other process can make itself."""
        return dataclasses.replace(self, module=None) if self.job.model.is_factory else self

    @contextlib.contextmanager
    def loaded(self, device: torch.device) -> Iterator[Encoder]:
        """Give the model's encoder on `device`. A module of the user's is afterwards as it was before."""
        config = self.job.model
        module = self._call_factory_again() if self.module is None and config.is_factory else self.module
        with contextlib.ExitStack() as stack:
            if module is None:
                module = build_encoder(ModelFiles(config.name, config.revision), device, self.job)
            else:
                if config.dtype == "float8":
                    check_device(device)
                keeps_dtype = config.dtype == "auto" or isinstance(module, Encoder)
                stack.enter_context(borrowed(module, device, None if keeps_dtype else getattr(torch, config.dtype)))
            if not isinstance(module, Encoder):
                processor = with_video(self.processor, self.job.source.media)
                wrap = encoder_class_for(module, processor)
                module = wrap(module, processor, self.job.features, device, compile=config.compile)
            elif config.compile:
                stack.enter_context(compiled_layers(module))
            yield module

    def _call_factory_again(self) -> nn.Module | None:
        again = pin_model(self.job)
        if again.identity != self.identity:
            raise PatchlineError(
                f"model {self.job.model.name} gave a worker other weights or another processor than it gave the "
                "driver: have it load all its weights from a file"
            )
        return again.module


def pin_models(job: Job, own: OwnModels, stored: Manifest | None) -> list[PinnedModel]:
    earlier = stored_models(stored) if stored else {}
    return [pin_model(alone, own.get(key), key, earlier.get(key)) for key, alone in job.per_model().items()]


def pin_model(
    job: Job, own: OwnModel | None = None, key: str | None = None, stored: Manifest | None = None
) -> PinnedModel:
    """Pin the model of a job that has one: to its commit, or to the hash of its files or of its weights.

    `stored` is what an existing output's manifest says of the model.
    """
    config = job.model
    if own is not None:
        return _pin_own_model(job, own, key)
    if config.is_factory:
        if not config.trust_remote_code:
            raise PatchlineError(
                f"model {config.name} is Python code: if you trust it, allow it with "
                f"{'model' if key is None else f'models.{key}'}.trust_remote_code=true"
            )
        return _pin_own_model(job, call_factory(config.name), key)
    if config.processor_from is not None:
        raise PatchlineError(
            f"model.processor_from is only for a module of your own, and {config.name} is a Hub id or a folder: "
            "write a factory as package.module:factory, or change a processor with settings such as processor.size"
        )
    files = ModelFiles(config.name, config.revision)
    check_model_media(files, job)
    job = with_model_defaults(files, job, stored["config"]["features"]["pooling"] if stored else None)
    processor = resolve_processor(files, job.processor, job.model.trust_remote_code)
    name = files.name if files.folder is None else str(files.folder.resolve())
    pinned = job.model_copy(update={"model": config.model_copy(update={"name": name, "revision": files.revision})})
    return PinnedModel(
        key, pinned, {"model": name, "revision": files.version(), "plan": _stored_plan(processor, job)}, processor
    )


def _pin_own_model(job: Job, own: Any, key: str | None) -> PinnedModel:
    name = job.model.name
    module, given = own if isinstance(own, tuple) and len(own) == 2 else (own, job.model.processor_from)
    if not isinstance(module, nn.Module):
        raise PatchlineError(
            f"the model is {module!r:.80}, but must be a Hub id, a folder, an encoder, an nn.Module, "
            "or a pair of a module and its processor"
        )
    if job.model.revision is not None:
        raise PatchlineError(f"model {name} is your own, which has no revision {job.model.revision!r}: drop it")
    processor = _processor_of(module, given, job)
    if isinstance(module, Encoder):
        job = _with_settings_of(module, processor, job)
    elif job.model.dtype == "float8":
        raise no_float8(name, "is a module of your own")
    plan = _stored_plan(processor, job)
    identity = {"model": name, "revision": weights_hash(module), "own_model": True, "plan": plan}
    if job.features.pooling == "logits":
        identity["labels"] = labels_hash(module)
    return PinnedModel(key, job, identity, processor, module)


def _stored_plan(processor: Processor, job: Job) -> dict[str, Any]:
    return with_video(processor, job.source.media).to_dict()


def _processor_of(module: nn.Module, given: Any, job: Job) -> Processor:
    if isinstance(given, str | os.PathLike):
        return resolve_processor(ModelFiles(given), job.processor, job.model.trust_remote_code)
    processor = module.processor if given is None and isinstance(module, Encoder) else given
    if not isinstance(processor, Processor):
        if given is None:
            raise PatchlineError(
                f"model {job.model.name} needs a processor: pass processor=, or set model.processor_from"
            )
        raise PatchlineError(
            f"the processor of model {job.model.name} is a {type(given).__name__}: "
            "give it to patchline.load_processor first, or give the Hub id or folder of a model that has it"
        )
    if job.processor:
        raise PatchlineError(
            f"processor.{min(job.processor)} cannot change the processor of {job.model.name}, which is already "
            "loaded: give the setting to load_processor or load_encoder"
        )
    return processor


def _with_settings_of(encoder: Encoder, processor: Processor, job: Job) -> Job:
    """Record what a loaded encoder extracts, and refuse a job that asks it for something else."""
    fixed = {name: getattr(encoder, name) for name in ("pooling", "layer", "normalize", "dim")}
    asked = job.features.model_dump(exclude_unset=True, include=set(fixed))
    different = [name for name in asked if asked[name] != fixed[name]]
    if job.model.dtype not in ("auto", precision(encoder)):
        different.append("dtype")
    if processor != encoder.processor:
        different.append("processor")
    if different:
        raise PatchlineError(
            f"the encoder was loaded with another {different[0]} than the one asked for: give that to load_encoder"
        )
    model = job.model.model_copy(update={"dtype": precision(encoder)})
    return job.model_copy(update={"model": model, "features": job.features.model_copy(update=fixed)})
