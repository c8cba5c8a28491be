"""The main job: a source of images to Parquet features."""

import itertools
import math
import os
import re
import time
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from patchline.batch import Batch
from patchline.configs.job import Job, build_job
from patchline.configs.model_files import DEFAULT_MODEL, ModelFiles
from patchline.devices import resolve_device
from patchline.encoders.base import Encoder, PatchTokens
from patchline.encoders.load import build_encoder
from patchline.errors import PatchlineError
from patchline.loaders.loader import Loader
from patchline.loaders.sample import Reject
from patchline.loaders.sources import SourceSpec, open_source
from patchline.pipelines.rows import feature_rows
from patchline.pipelines.store import Store, check_output

Grids = list[tuple[int, int]]
Progress = Callable[[int, int | None], None]

_GPU_BATCH_PATCHES = 164_000  # 65 images at 280 tokens: enough to fill an H100, in under 3 GB of activations
_CPU_BATCH_SIZE = 1  # A larger batch gains nothing there, and the progress bar would stand still.
_BATCHES_IN_FLIGHT = 2


@dataclass(frozen=True, kw_only=True)
class Report:
    """What `embed` did. `inputs == embedded + len(rejects)`."""

    output: Path
    embedded: int
    rejects: list[Reject]
    skipped: int  # entries of the source that are not images
    seconds: float  # from the first read to the last write; loading the model is not in it
    device: str
    backend: str

    @property
    def inputs(self) -> int:
        return self.embedded + len(self.rejects)


def embed(
    source: SourceSpec,
    output: str | os.PathLike[str],
    *,
    model: str | os.PathLike[str] = DEFAULT_MODEL,
    device: str | torch.device = "auto",
    strict: bool = False,
    settings: Mapping[str, Any] | None = None,
    progress: Progress | None = None,
) -> Report:
    """Write the features of every image in `source` to the new folder `output`.

    `settings` takes the keys of `--set`, such as `{"processor.max_soft_tokens": 70}`. `progress` is called with the
    number of inputs done, and their total where it is known.
    """
    job = build_job({"model.name": model, "run.device": str(device), "loader.strict": strict, **(settings or {})})
    # The quick checks come first: a typo should not wait for a download.
    target, folder = resolve_device(job.run.device), check_output(output)
    images = open_source(source, **job.source.model_dump())
    files = ModelFiles(job.model.name, job.model.revision)
    encoder = build_encoder(files, target, job)
    options: dict[str, Any] = job.loader.model_dump() | {
        "batch_size": job.loader.batch_size or _default_batch_size(encoder)
    }

    started = time.perf_counter()
    with Loader(images, encoder.processor, device=target, **options) as loader:
        description = _describe(images.name, job, files, encoder, loader, options)
        store = Store(folder, description, job.output.rows_per_part, images.column_types)
        report = progress or (lambda done, total: None)
        rejects = _extract(loader, encoder, store, job, lambda done: report(done, images.count))
    return Report(
        output=folder,
        embedded=store.written,
        rejects=rejects,
        skipped=loader.skipped,
        seconds=time.perf_counter() - started,
        device=str(target),
        backend=loader.backend,
    )


def _default_batch_size(encoder: Encoder) -> int:
    patches = encoder.processor.patches
    if encoder.device.type == "cpu":
        return _CPU_BATCH_SIZE
    if patches is None:
        return max(1, min(_GPU_BATCH_PATCHES * 16**2 // math.prod(encoder.processor.geometry(512, 512).canvas), 256))
    return max(1, min(_GPU_BATCH_PATCHES // patches.limit, 256)) if patches.limit else 16


def _describe(
    source: str, job: Job, files: ModelFiles, encoder: Encoder, loader: Loader, options: Mapping[str, Any]
) -> dict[str, Any]:
    """The manifest's fixed part, with every `auto` resolved."""
    config = job.model_dump()
    name = files.name if files.folder is None else str(files.folder.resolve())
    config["model"] |= {"name": name, "revision": files.revision, "dtype": str(encoder.dtype).removeprefix("torch.")}
    config["loader"] = {**options, "backend": loader.backend}
    config["features"] |= {"dim": encoder.dim, "normalize": encoder.normalize}
    config["run"]["device"] = str(loader.device)
    without_password = re.sub(r"(?<=://)[^/]*@", "", source)
    return {
        "model": name,
        "revision": files.revision,
        "source": without_password.partition("?")[0] if source.startswith("http") else without_password,
        "config": config,
        "plan": encoder.processor.describe(),
    }


def _extract(loader: Loader, encoder: Encoder, store: Store, job: Job, progress: Callable[[int], None]) -> list[Reject]:
    """This thread only queues work for the device; another waits for the features and writes them."""
    non_finite: list[Reject] = []

    def write(batch: Batch, features: torch.Tensor, grids: Grids | None, copied: torch.cuda.Event | None) -> int:
        if copied is not None:
            copied.synchronize()
        rows, finite = feature_rows(batch, features.numpy(), grids)
        reason = f"non-finite: the model gave NaN or infinity, or more than {job.features.dtype} holds"
        non_finite.extend(Reject(id_, reason) for id_ in itertools.compress(batch.ids, ~finite))
        store.add(rows if finite.all() else rows.filter(finite), list(itertools.compress(batch.metadata, finite)))
        return len(batch)

    pending: deque[Future[int]] = deque()
    done, finished = 0, False

    def settle(leave: int) -> None:
        nonlocal done
        while len(pending) > leave:
            done += pending.popleft().result()
            if non_finite and job.loader.strict:
                raise PatchlineError(
                    f"{non_finite[0].id}: {non_finite[0].reason}. Without strict, it would be a reject"
                )
        progress(done + len(loader.rejects))

    progress(0)
    try:
        with ThreadPoolExecutor(1, "patchline-writer") as writer:
            for batch in loader:
                pending.append(writer.submit(write, batch, *_to_host(encoder, batch, job)))
                settle(_BATCHES_IN_FLIGHT if batch.pixels.is_cuda else 0)
            settle(0)
        if len(non_finite) == done:
            raise PatchlineError(
                f"model {job.model.name} gave NaN or infinity for every image: check its weights and dtype"
            )
        finished = True
    finally:
        store.close(loader.rejects + non_finite, loader.skipped, finished=finished)
    return loader.rejects + non_finite


def _to_host(encoder: Encoder, batch: Batch, job: Job) -> tuple[torch.Tensor, Grids | None, torch.cuda.Event | None]:
    """The batch's features as they are stored, their grids if they are tokens, and the event that completes them."""
    try:
        result = encoder(batch)
    except torch.OutOfMemoryError as error:
        raise PatchlineError(
            f"the GPU ran out of memory on a batch of {len(batch)}: set a smaller loader.batch_size"
        ) from error
    features, grids = (result.values, result.grids) if isinstance(result, PatchTokens) else (result, None)
    features = features.to(getattr(torch, job.features.dtype))
    if not features.is_cuda:
        return features, grids, None
    on_host, copied = features.to("cpu", non_blocking=True), torch.cuda.Event(blocking=True)
    copied.record(torch.cuda.current_stream(features.device))
    return on_host, grids, copied
