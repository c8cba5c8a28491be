"""The public iterator over batches."""

import atexit
import functools
import numbers
import os
import threading
import time
import warnings
import weakref
from collections import Counter
from collections.abc import Generator, Iterator, Mapping, Sequence
from typing import Any, Self

import torch

from patchline.batch import Batch
from patchline.batch_ops import replaced
from patchline.configs.build import build_job
from patchline.configs.job import (
    MAX_BATCH_PIXELS,
    MAX_FILE_BYTES,
    MAX_IMAGE_PIXELS,
    SHUFFLE_BUFFER,
    BoxFormat,
    Job,
    LoaderConfig,
    Media,
)
from patchline.configs.job import Backend as BackendName
from patchline.configs.job_file import load_job
from patchline.devices import resolve_device, resolve_ranks
from patchline.errors import PatchlineError
from patchline.io import waiting
from patchline.io.model_files import ModelFiles
from patchline.loaders.decode.backend import Backend
from patchline.loaders.decode.decoders import DaliOps
from patchline.loaders.engine import WAITS, Engine, Pass
from patchline.loaders.labels import Labels
from patchline.loaders.probe.video_formats import HOW_TO_INCLUDE_VIDEOS
from patchline.loaders.sample import Reject, no_usable_image, strict_error
from patchline.loaders.schedule.order import Order, Position
from patchline.loaders.schedule.state import (
    Cuts,
    DataSet,
    State,
    check_cuts,
    check_order,
    parse_state,
    without_loose_formats,
)
from patchline.loaders.sources import SourceSpec, open_configured, open_mixture, open_source
from patchline.loaders.stages import in_background
from patchline.processors.load import ProcessorSource, load_processor, resolve_processor
from patchline.processors.plan import Processor
from patchline.processors.video.load import with_video

_BATCH_SIZE = 64
_OPEN_PASSES: weakref.WeakSet[Generator[Batch, None, None]] = weakref.WeakSet()


def _close_open_passes() -> None:
    """Close unfinished iterators at exit, while their threads can still be joined."""
    for batches in list(_OPEN_PASSES):
        if not batches.gi_running:  # type: ignore[attr-defined]
            batches.close()


class Loader:
    """Iterates over a source as uint8 batches on a device. Each iteration is this rank's share of one epoch.

    `len(loader)` is this rank's number of steps. It raises TypeError for a stream whose length is not known.

    Args:
        source: Whatever `open_source` takes: folders, globs, archives, tables, images in memory or `Sample`s.
        processor: The result of `load_processor`, or whatever that takes, such as a Hub id.
        batch_size: Images in a batch, on each rank. 64 by default, and only a cap with `max_patches`.
        device: `auto`, `cpu`, `cuda` or `cuda:N`.
        media: Which files are inputs: `images`, `video` or `all`. By default images, or what an opened source has.
        clip_seconds: Cuts each video into windows of this many seconds, each of which is a sample.
        labels: `folders` for class folders, a column of the source, or a key within a column, as in `json.label`.
        masks: A column of segmentation masks, as files, paths, URLs, PIL images or arrays. It gives `batch.masks`.
        boxes: A column of boxes in pixels. It gives `batch.boxes` and `batch.box_indices`.
        box_format: What the column's four numbers are: `xyxy`, COCO's `xywh`, or `cxcywh`.
        upright_targets: Whether masks and boxes were drawn after the image's EXIF turn. If not, they turn with it.
        weights: Mixes a list of sources, each of which gives this share of the images.
        shuffle: Gives each epoch a new order.
        seed: Decides the order and the augmentation. Every rank needs the same.
        drop_last: Leaves out the last step unless it is full on every rank.
        augment: Such as `{"crop": True, "flip": True}`. Its `views` give several crops of each image, as
            `batch.views`. docs/augmentation.md has the keys.
        dali_ops: A function of `(images, random)` that adds DALI operations of your own.
        max_patches: Fills each batch up to this many patches, for native-resolution processors.
        rank: This process's rank. By default torch.distributed's.
        world_size: The number of ranks. By default torch.distributed's.
        even_steps: Gives every rank the same number of steps. On by default with `shuffle` or `drop_last`.
        shuffle_buffer: How many images of shards or of a stream are mixed.
        backend: What decodes: `auto`, `dali` or `pillow`.
        strict: Raises at the first file that gives no image, which otherwise goes to `rejects`.
        threads: How many cores decode. By default this process's share.
        max_image_pixels: A larger image is a reject.
        max_file_bytes: A larger file is a reject.
        max_batch_pixels: Bounds the pixels that are decoded together, and that an evaluation batch holds.
        url_timeout: A request fails once its web server has been silent for this many seconds.
        url_concurrency: How many images are fetched from URLs at once. By default up to 192.

    Attributes:
        processor: The `Processor` in use.
        device: The device that the batches are on.
        backend: What decodes JPEGs: `dali` or `pillow`.
        rejects: A `Reject` for each input of the latest pass that gave no image.

    Raises:
        PatchlineError: For a source, processor or option that cannot be used.

    Example:
        >>> with patchline.Loader("samples/", "facebook/dinov2-small", batch_size=2) as loader:
        ...     for batch in loader:
        ...         inputs = batch.to_hf(torch.bfloat16)
    """

    batch_sampler = None  # Lightning asks for it wherever there is a `sampler`.

    def __init__(
        self,
        source: SourceSpec,
        processor: Processor | ProcessorSource,
        *,
        batch_size: int | None = None,
        device: str | torch.device = "auto",
        media: Media | None = None,
        clip_seconds: float | None = None,
        labels: str | None = None,
        masks: str | None = None,
        boxes: str | None = None,
        box_format: BoxFormat = "xyxy",
        upright_targets: bool | None = None,
        weights: Sequence[float] | None = None,
        shuffle: bool = False,
        seed: int = 0,
        drop_last: bool = False,
        augment: Mapping[str, Any] | None = None,
        dali_ops: DaliOps | None = None,
        max_patches: int | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        even_steps: bool | None = None,
        shuffle_buffer: int = SHUFFLE_BUFFER,
        backend: BackendName = "auto",
        strict: bool = False,
        threads: int | None = None,
        max_image_pixels: int = MAX_IMAGE_PIXELS,
        max_file_bytes: int = MAX_FILE_BYTES,
        max_batch_pixels: int = MAX_BATCH_PIXELS,
        url_timeout: float = waiting.URL_TIMEOUT,
        url_concurrency: int | None = None,
    ) -> None:
        batch_size = _BATCH_SIZE if batch_size is None and max_patches is None else batch_size
        batching = {"batch_size": batch_size, "max_patches": max_patches, "drop_last": drop_last, "labels": labels}
        order = {"shuffle": shuffle, "seed": seed, "even_steps": even_steps, "shuffle_buffer": shuffle_buffer}
        decoding = {"backend": backend, "strict": strict, "threads": threads, "augment": augment}
        targets = {"masks": masks, "boxes": boxes, "box_format": box_format, "upright_targets": upright_targets}
        limits = {"image_pixels": max_image_pixels, "file_bytes": max_file_bytes, "batch_pixels": max_batch_pixels}
        options = (
            {"weights": weights, "url_timeout": url_timeout, "url_concurrency": url_concurrency}
            | batching
            | order
            | decoding
            | targets
            | {f"max_{name}": value for name, value in limits.items()}
        )
        self._config = config = build_job({"loader": options}).loader
        self._ranks = functools.partial(resolve_ranks, rank, world_size)
        self._ranks()
        self.device = resolve_device(device)
        self._process = os.getpid()
        backend_in_use = Backend(config.backend, self.device)  # It starts in the background while the source is listed.
        # The latest exit handler runs first, and ours must stop the threads before DALI's, which is now imported.
        atexit.unregister(_close_open_passes)
        atexit.register(_close_open_passes)
        with waiting.url_timeout(config.url_timeout):
            opener = open_source if config.weights is None else functools.partial(open_mixture, weights=config.weights)
            self._source = opener(source, media=media, clip_seconds=clip_seconds, mask_column=config.masks)
        self.processor = with_video(load_processor(processor), self._source.media)
        _check_fit(config, self.processor, self._source.media)
        self._labels = None if labels is None else Labels(labels, self._source)
        self._order = Order(self._source, self.processor, config)
        self._engine = Engine([self.processor], config, backend_in_use, dali_ops, self._source.media)
        self.backend = backend_in_use.name
        self.rejects: list[Reject] = []
        self._at = 0, Position()  # the epoch and position that were reached
        self._next = self._at  # where the next pass starts
        self._was_peek = False
        self._passes: set[Pass] = set()
        self._latest: Pass | None = None  # the pass that moves the state
        self._counts: Counter[str] = Counter()
        self._seconds = dict.fromkeys(("consumer", *WAITS), 0.0)

    @classmethod
    def from_config(
        cls, path: str | os.PathLike[str], settings: Mapping[str, Any] | None = None, **options: Any
    ) -> Self:
        """Make the loader that a job's YAML file describes.

        Args:
            path: The YAML file.
            settings: Values that replace the file's, by dotted key, such as `{"loader.seed": 1}`.
            **options: Arguments of `Loader`, which win over both.

        Returns:
            A loader over the file's source, with the processor of the file's model.

        Raises:
            PatchlineError: If the file cannot be read, or has an unknown key or a wrong value.

        Example:
            >>> loader = patchline.Loader.from_config("job.yaml", {"loader.batch_size": 256}, shuffle=True)
        """
        job = load_job(path, settings or {})
        with waiting.url_timeout(job.loader.url_timeout):
            mask_column = options.get("masks", job.loader.masks) or job.source.mask_column
            source = open_configured(job.source.paths, job.source.model_copy(update={"mask_column": mask_column}))
        processor = options.get("processor") or _processor_of(job)
        from_file: dict[str, Any] = {"processor": processor, "device": job.run.device, **job.loader.model_dump()}
        return cls(source, **from_file | options)

    @property
    def skipped(self) -> int:
        """How many entries of the source were passed over as not being images."""
        return self._source.skipped

    @property
    def classes(self) -> list[str] | None:
        """With `labels="folders"`, each label's folder."""
        return self._labels.classes if self._labels else None

    @property
    def epoch(self) -> int:
        """The epoch under way, or else the one that comes next."""
        return (self._at if self._latest in self._passes else self._next)[0]

    @property
    def sampler(self) -> Self:
        """Where Lightning, and loops written for `DistributedSampler`, look for `set_epoch`."""
        return self

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next pass. Without this call, each pass is the next epoch.

        The pass starts at the epoch's beginning, unless you have just loaded a state from within that epoch.

        Args:
            epoch: A whole number from 0.

        Raises:
            PatchlineError: For any other value.

        Example:
            >>> loader.set_epoch(3)
        """
        if not isinstance(epoch, numbers.Integral) or epoch < 0:
            raise PatchlineError(f"epoch is {epoch!r}, but must be a whole number from 0")
        if epoch != self._next[0]:
            self._next = int(epoch), Position()
        # Lightning sets the epoch of a stream after it has taken the first batch.
        if not (self._latest in self._passes and epoch == self._at[0]):
            self._at, self._latest = self._next, None

    def state_dict(self) -> dict[str, Any]:
        """Describe the position after the last batch that you were given. Prefetched batches do not count.

        Returns:
            A dict that takes a few hundred bytes as JSON, for `load_state_dict`.

        Example:
            >>> torch.save({"model": model.state_dict(), "loader": loader.state_dict()}, "checkpoint.pt")
        """
        epoch, position = self._at
        cuts = self._cuts()
        state = State(
            format_version=1,
            data_set=self._data_set,
            order=self._order.terms(cuts.world_size),
            epoch=epoch,
            cuts=None if self._config.is_even else cuts,
            **position._asdict(),
        )
        return state.model_dump(exclude_defaults=True)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass go on where `state_dict` was called.

        Args:
            state: What `state_dict` returned.

        Raises:
            PatchlineError: If the state is from another data set, or from settings under which it would lose images.

        Example:
            >>> loader.load_state_dict(torch.load("checkpoint.pt")["loader"])
        """
        saved, cuts = parse_state(state), self._cuts()
        if not saved.data_set.matches(self._data_set):
            self._adopt_earlier_listing(saved.data_set)
        check_order(saved, self._source.name, self._data_set, self._order.terms(cuts.world_size))
        check_cuts(saved, cuts, self._config.is_even)
        self._at = self._next = saved.epoch, Position(saved.consumed, saved.last_id, saved.within)
        self._latest = None
        self._was_peek = False

    def _adopt_earlier_listing(self, saved: DataSet) -> None:
        """Go on without the files that 0.1.0 passed over, if the saved data set is this one without them."""
        earlier = without_loose_formats(self._source)
        if earlier is not None and saved.matches(data_set := DataSet.of(earlier, self._config.max_file_bytes)):
            warnings.warn(
                f"the state was saved without the TGA, ICO and DDS files of {earlier.name}, so this loader skips them",
                stacklevel=3,
            )
            self._source, self._data_set = earlier, data_set
            self._order = Order(earlier, self.processor, self._config)

    def _cuts(self) -> Cuts:
        rank, world_size = self._ranks()
        config = self._config
        return Cuts(rank=rank, world_size=world_size, batch_size=config.batch_size, max_patches=config.max_patches)

    @functools.cached_property
    def _data_set(self) -> DataSet:
        with waiting.url_timeout(self._config.url_timeout):
            return DataSet.of(self._source, self._config.max_file_bytes)

    def stats(self) -> dict[str, Any]:
        """Count the work of all passes so far, and say where their time went.

        Returns:
            The numbers of `batches`, `images`, `rejects` and `repeats`. `seconds` has the time that your loop took, as
            `consumer`, and the time that it waited for each stage. `limited_by` names the largest of those.

        Example:
            >>> print(loader.stats()["limited_by"])
        """
        seconds = dict(self._seconds)
        for running in self._passes:
            seconds |= {stage: seconds[stage] + waited for stage, waited in running.waited.items()}
        counts = {name: self._counts[name] for name in ("batches", "images", "rejects", "repeats")}
        return {**counts, "seconds": seconds, "limited_by": max(seconds, key=seconds.__getitem__)}

    def __len__(self) -> int:
        with waiting.url_timeout(self._config.url_timeout):
            length = self._order.length(self.epoch, *self._ranks())
        if length is None:
            raise TypeError(f"{self._source.name} is a stream whose number of batches is not known")
        return length

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Batch]:
        _OPEN_PASSES.add(batches := self._one_pass())
        return batches

    def _one_pass(self) -> Generator[Batch, None, None]:
        rank, world_size = self._ranks()
        self._check_data_loader_worker(rank, world_size)
        self._at = epoch, start = self._next
        self.rejects = rejects = []
        delivered = 0
        completed = False
        consumer = threading.current_thread()
        stop = threading.Event()
        steps = self._order.steps(epoch, start, rank, world_size, stop)
        self._latest = run = self._engine.run(steps, epoch, self._labels, stop, join_steps=not self._order.is_live)
        self._passes.add(run)
        try:
            for collated in run:
                rejects += collated.rejects
                self._counts["rejects"] += len(collated.rejects)
                if rejects and self._config.strict:
                    raise strict_error(rejects[0])
                completed = collated.tag.is_last
                delivered += collated.batch is not None
                if self._latest is run:
                    self._at = epoch, collated.tag
                    # One look at a first batch uses up no epoch, but a loop made of such looks must move on.
                    if delivered > 1 or completed or self._was_peek:
                        self._next = epoch + 1, Position()
                if collated.batch is not None:
                    handed_out = self._hand_out(collated.batches)
                    try:
                        yield collated.batch
                        consumer = threading.current_thread()
                    finally:
                        self._seconds["consumer"] += time.perf_counter() - handed_out
            if stop.is_set():
                raise PatchlineError("the loader was closed in the middle of this pass: start a new one")
            completed = True
        finally:
            collated = None  # type: ignore[assignment]  # A traceback would keep the batch's memory.
            self._was_peek = delivered == 1 and not completed
            if threading.current_thread() in (consumer, threading.main_thread()):
                self._end_pass(run, completed)
            else:  # The garbage collector runs in any thread, also in one that the pass's threads are waiting for.
                in_background(functools.partial(self._end_pass, run, completed))
        if self._latest is run:
            self._at = self._next = epoch + 1, Position()
        if not delivered and start == Position():
            self._report_empty_epoch(rank, world_size, rejects)

    def _check_data_loader_worker(self, rank: int, world_size: int) -> None:
        """Each worker of a `DataLoader` would yield every image, unless the program has made each a rank of its own."""
        worker = torch.utils.data.get_worker_info()
        if worker is None or (world_size % worker.num_workers == 0 and rank % worker.num_workers == worker.id):
            return
        problem = (
            f"each of this DataLoader's {worker.num_workers} workers would yield every image of {self._source.name}: "
            "iterate over the patchline.Loader itself, which has workers of its own, or set num_workers=0"
        )
        if os.getpid() != self._process:
            raise PatchlineError(problem)
        warnings.warn(problem, stacklevel=3)  # This worker made the loader, and may have a source of its own.

    def _report_empty_epoch(self, rank: int, world_size: int, rejects: list[Reject]) -> None:
        if world_size == 1 and (rejects or not self._config.drop_last):
            hint = f". {HOW_TO_INCLUDE_VIDEOS}" if any(part.skipped_videos for part in self._source.parts) else ""
            raise PatchlineError(no_usable_image(f"{self._source.name} gave", rejects, self._source.media) + hint)
        if rejects:  # The other ranks may have images, and an error here would leave them waiting.
            warnings.warn(
                no_usable_image(f"{self._source.name} gave rank {rank}", rejects, self._source.media), stacklevel=3
            )

    def _hand_out(self, batches: list[Batch]) -> float:
        """Count the first batch, give it its views, and tie its memory to the consumer's stream. Returns the time."""
        batch = batches[0]
        self._counts.update(batches=1, images=len(batch), repeats=batch.repeats)
        for tensor in (tensor for view in batches for tensor in _tensors_of(view)):
            if tensor.is_cuda:
                tensor.record_stream(torch.cuda.current_stream(self.device))
        if self._labels is not None and batch.labels is not None:
            batch.labels = self._labels.like_earlier(batch.labels)
        if self._config.augment.views:
            batch.views = [replaced(view, labels=batch.labels) for view in batches]
        return time.perf_counter()

    def _end_pass(self, run: Pass, completed: bool) -> None:
        """Stop a pass. The decoders stay for the next one only if this one ran to its end."""
        self._stop(run)
        if not (completed or self._passes):
            self._engine.release()

    def _stop(self, run: Pass) -> None:
        if run in self._passes:
            run.close()
            self._passes.discard(run)
            for stage, waited in run.waited.items():
                self._seconds[stage] += waited

    def close(self) -> None:
        """Stop all threads and worker processes, and free the decoders. A later pass starts them again.

        Example:
            >>> loader.close()  # or use the loader in a `with` block
        """
        for run in list(self._passes):
            self._stop(run)
        self._engine.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _tensors_of(batch: Batch) -> list[torch.Tensor]:
    """List a loader's batch's tensors. The boxes of its images share their memory, so the first stand for all."""
    fields = batch.pixels, batch.labels, batch.masks, *(batch.boxes or [])[:1], *(batch.box_indices or [])[:1]
    return [field for field in fields if isinstance(field, torch.Tensor)]


def _check_fit(config: LoaderConfig, processor: Processor, media: Media) -> None:
    """Refuse an option that cannot work with this processor or these media."""
    if config.max_patches and not processor.is_native:
        raise PatchlineError(
            f"max_patches needs a native processor, and transformers runs {processor.family}: use batch_size"
        )
    if config.max_patches and processor.patches is None:
        raise PatchlineError(
            f"max_patches is for native-resolution processors, and {processor.family} gives whole images "
            "of one size: use batch_size"
        )
    if media != "images" and (config.has_targets or config.augment.views):
        raise PatchlineError(
            "masks, boxes and views are for still images, not video: leave them out, or use media='images'"
        )
    if media == "images" and config.augment.window_seconds:
        raise PatchlineError("augment.window_seconds has no effect unless media is video or all")


def _processor_of(job: Job) -> Processor:
    """Load the processor that a job's file names."""
    model = job.model
    if job.models or (model.is_factory and model.processor_from is None):
        raise PatchlineError("the file names no single processor, which a Loader needs: pass processor= as well")
    files = ModelFiles(model.processor_from or model.name, model.revision)
    return resolve_processor(files, job.processor, model.trust_remote_code)
