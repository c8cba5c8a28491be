"""Compare patchline with a model's own library on a sample of the user's own images."""

import math
import random
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from patchline.configs.job import FeaturesConfig, Job, Pooling
from patchline.devices import resolve_device
from patchline.encoders.load import build_encoder, model_config, with_model_defaults
from patchline.errors import BadImageError, first_line
from patchline.io.model_files import ModelFiles
from patchline.loaders.loader import Loader
from patchline.loaders.sample import Reject, Sample, read_bytes
from patchline.loaders.sources import open_configured
from patchline.loaders.sources.base import Listed
from patchline.pipelines.tools import reference
from patchline.processors.load import resolve_processor

MAX_PIXEL_ERROR = 0.5  # for one image, on average, in 8-bit levels
MIN_COSINE = 0.999
MIN_FLOAT8_COSINE = 0.995


@dataclass(frozen=True)
class Comparison:
    """How far one image's pixels and features are from the reference's."""

    id: str
    mean_error: float
    max_error: float
    cosine: float | None = None
    problem: str | None = None  # why there is nothing to compare with
    min_cosine: float = MIN_COSINE

    @property
    def passed(self) -> bool:
        return self.mean_error <= MAX_PIXEL_ERROR and (self.cosine is None or self.cosine >= self.min_cosine)


@dataclass(frozen=True)
class Verdict:
    """The result of `verify`."""

    comparisons: list[Comparison]  # the worst first
    rejects: list[Reject]
    device: str
    backend: str
    library: str  # what patchline was compared with


def verify(job: Job, count: int, progress: Callable[[int, int | None], None], *, pixels_only: bool = False) -> Verdict:
    """Compare the pixels of `count` images, and their features too if the model has weights."""
    device = resolve_device(job.run.device)
    images = open_configured(job.source.paths, job.source)
    files = ModelFiles(job.model.name, job.model.revision)
    job = with_model_defaults(files, job)
    processor = resolve_processor(files, job.processor, job.model.trust_remote_code)
    their_processor = reference.reference_processor(files, job.processor, job.model.trust_remote_code)
    encoder = None
    if not pixels_only and model_config(files) is not None and files.has_weights():
        pooling: Pooling = job.features.pooling if job.features.pooling in ("logits", "last") else "model"
        dim = job.features.dim if job.features.pooling == pooling and job.features.layer is None else None
        job = job.model_copy(update={"features": FeaturesConfig(pooling=pooling, dim=dim)})
        encoder = build_encoder(files, device, job)
        their_encoder = reference.reference_encoder(files, job, encoder)

    chosen = [_in_memory(item, job.loader.max_file_bytes) for item in _one_by_one(_choose(images, count))]
    contents = {item.id: item for item in chosen if isinstance(item, Sample)}
    comparisons: list[Comparison] = []
    min_cosine = MIN_FLOAT8_COSINE if job.model.dtype == "float8" else MIN_COSINE
    options: dict[str, Any] = job.loader.for_extraction().model_dump() | {"batch_size": 1, "rank": 0, "world_size": 1}
    with Loader(Listed(images.name, chosen), processor, device=device, **options) as loader:
        for batch in loader:
            progress(len(comparisons) + len(loader.rejects), len(chosen))
            try:
                image = reference.reference_image(read_bytes(contents[batch.ids[0]], job.loader.max_file_bytes))
                theirs = their_processor(image, return_tensors="pt")
            except Exception as error:
                problem = f"{files.library} refuses it ({first_line(error)})"
                comparisons.append(Comparison(batch.ids[0], float("inf"), float("inf"), None, problem, min_cosine))
                continue
            errors = reference.pixel_error(batch, theirs)
            cosine = None
            if encoder is not None and math.isfinite(errors[0]):
                cosine = float(torch.cosine_similarity(encoder(batch), their_encoder(theirs, batch)))
            comparisons.append(Comparison(batch.ids[0], *errors, cosine, min_cosine=min_cosine))
    comparisons.sort(key=lambda comparison: (comparison.passed, -comparison.mean_error))
    return Verdict(comparisons, loader.rejects, str(device), loader.backend, files.library)


def _choose(items: Iterable[Sample | Reject], count: int) -> list[Sample | Reject]:
    """Draw a uniform sample, the same on every run, from a source whose length need not be known."""
    generator = random.Random(0)
    chosen: list[Sample | Reject] = []
    for index, item in enumerate(items):
        if index < count:
            chosen.append(item)
        elif (slot := generator.randrange(index + 1)) < count:
            chosen[slot] = item
    return chosen


def _one_by_one(items: Iterable[Sample | Reject]) -> Iterator[Sample | Reject]:
    """Make each image of a sample that has several an input of its own."""
    for item in items:
        if isinstance(item, Reject) or type(item.image) is not tuple:
            yield item
        elif not item.image:
            yield Reject(item.id, "empty: the sample has no image")
        else:
            count = len(item.image)
            yield from (Sample(f"{item.id} (image {n} of {count})", image) for n, image in enumerate(item.image, 1))


def _in_memory(item: Sample | Reject, limit: int) -> Sample | Reject:
    """Read a sample's bytes once, so that both sides of the comparison see the same."""
    try:
        return Sample(item.id, read_bytes(item, limit)) if isinstance(item, Sample) else item
    except BadImageError as error:
        return Reject(item.id, str(error))
