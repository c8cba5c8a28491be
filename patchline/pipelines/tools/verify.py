"""Compare patchline with a model's own library on a sample of the user's own images or videos."""

import math
import random
from collections.abc import Callable, Iterable, Iterator, Mapping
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
from patchline.loaders.sources.videos import fetch_video, is_video
from patchline.loaders.window import Window
from patchline.pipelines.extract.media import check_media, check_model_media
from patchline.pipelines.tools import reference
from patchline.pipelines.tools.reference_video import OtherFramesError, ReferenceClips
from patchline.processors.load import resolve_processor
from patchline.processors.plan import Processor
from patchline.processors.video.load import with_video
from patchline.processors.video.plan import Clip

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
    media: str = "images"


def verify(job: Job, count: int, progress: Callable[[int, int | None], None], *, pixels_only: bool = False) -> Verdict:
    """Compare the pixels of `count` images, and their features too if the model has weights."""
    device = resolve_device(job.run.device)
    check_media(job)
    media = job.source.media
    images = open_configured(job.source.paths, job.source)
    files = ModelFiles(job.model.name, job.model.revision)
    if not pixels_only:
        check_model_media(files, job)
    job = with_model_defaults(files, job)
    processor = with_video(resolve_processor(files, job.processor, job.model.trust_remote_code), media)
    process = _ReferenceProcessors(files, job, processor)
    encoder = None
    if not pixels_only and model_config(files) is not None and files.has_weights():
        pooling: Pooling = job.features.pooling if job.features.pooling in ("logits", "last") else "model"
        dim = job.features.dim if job.features.pooling == pooling and job.features.layer is None else None
        job = job.model_copy(update={"features": FeaturesConfig(pooling=pooling, dim=dim)})
        encoder = build_encoder(files, device, job)
        their_encoder = reference.reference_encoder(files, job, encoder)

    chosen = [_in_memory(item, job) for item in _one_by_one(_choose(images, count))]
    contents = {item.id: item for item in chosen if isinstance(item, Sample)}
    comparisons: list[Comparison] = []
    min_cosine = MIN_FLOAT8_COSINE if job.model.dtype == "float8" else MIN_COSINE
    options: dict[str, Any] = job.loader.for_extraction().model_dump() | {"batch_size": 1, "rank": 0, "world_size": 1}
    listed = Listed(images.name, chosen)
    listed.set_rules(job.source.rules)
    with Loader(listed, processor, device=device, **options) as loader:
        for batch in loader:
            progress(len(comparisons) + len(loader.rejects), len(chosen))
            try:
                theirs = process(contents[batch.ids[0]], next(iter(batch.clips), None))
            except Exception as error:
                is_refusal = not isinstance(error, OtherFramesError)
                problem = f"{files.library} refuses it ({first_line(error)})" if is_refusal else str(error)
                comparisons.append(Comparison(batch.ids[0], float("inf"), float("inf"), None, problem, min_cosine))
                continue
            errors = reference.pixel_error(batch, theirs)
            cosine = None
            if encoder is not None and math.isfinite(errors[0]):
                cosine = float(torch.cosine_similarity(encoder(batch), their_encoder(theirs, batch)))
            comparisons.append(Comparison(batch.ids[0], *errors, cosine, min_cosine=min_cosine))
    comparisons.sort(key=lambda comparison: (comparison.passed, -comparison.mean_error))
    return Verdict(comparisons, loader.rejects, str(device), loader.backend, files.library, media)


class _ReferenceProcessors:
    """The library's processors for the media that a job reads."""

    def __init__(self, files: ModelFiles, job: Job, processor: Processor) -> None:
        self._limit = job.loader.max_file_bytes
        plan = None if job.source.media == "images" else processor.video
        self._images = None
        if job.source.media != "video" or not (plan and plan.family):
            overrides = {key: value for key, value in job.processor.items() if key != "video"}
            self._images = reference.reference_processor(files, overrides, job.model.trust_remote_code)
        self._clips = None if plan is None else ReferenceClips(plan, self._images)

    def __call__(self, sample: Sample, clip: Clip | None) -> Mapping[str, Any]:
        if clip is None:
            assert self._images is not None
            return self._images(reference.reference_image(read_bytes(sample, self._limit)), return_tensors="pt")
        assert self._clips is not None
        video = fetch_video(sample.image, self._limit)
        return self._clips(video.location, sample.image if isinstance(sample.image, Window) else None, clip)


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


def _in_memory(item: Sample | Reject, job: Job) -> Sample | Reject:
    """Read a sample's bytes once, so that both sides of the comparison see the same. A video is left where it is."""
    try:
        if isinstance(item, Reject) or is_video(item, job.source.media):
            return item
        return Sample(item.id, read_bytes(item, job.loader.max_file_bytes))
    except BadImageError as error:
        return Reject(item.id, str(error))
