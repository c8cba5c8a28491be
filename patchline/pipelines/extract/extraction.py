"""One run of a job: claim the output, plan what it lacks, have the workers do it, and report."""

import contextlib
import itertools
import os
import time
import warnings
from collections import Counter
from collections.abc import Callable
from typing import Any

from patchline.configs.job import FeaturesConfig, Job, SourceConfig
from patchline.errors import PatchlineError, scrubbed
from patchline.io.waiting import url_timeout
from patchline.loaders.labels import Labels
from patchline.loaders.probe.video_formats import HOW_TO_INCLUDE_VIDEOS
from patchline.loaders.sample import no_usable_image
from patchline.loaders.sources import SourceSpec, open_configured
from patchline.loaders.sources.base import Source, total_count
from patchline.pipelines.extract.captions import check_captions
from patchline.pipelines.extract.description import describe
from patchline.pipelines.extract.guards import check_difference, check_ids
from patchline.pipelines.extract.launch import own_device, own_share
from patchline.pipelines.extract.limit import is_at_limit, within_limit
from patchline.pipelines.extract.local_ray import import_ray
from patchline.pipelines.extract.media import check_media
from patchline.pipelines.extract.models import OwnModels, pin_models
from patchline.pipelines.extract.origin import check_same_source
from patchline.pipelines.extract.planning import SourceDiff, SourceInputs
from patchline.pipelines.extract.ray_workers import RayWorkers
from patchline.pipelines.extract.report import Report
from patchline.pipelines.extract.termination import exit_on_sigterm
from patchline.pipelines.extract.worker import Tally, Worker
from patchline.pipelines.store.damage import clear_damage
from patchline.pipelines.store.folder import Folder
from patchline.pipelines.store.labels import label_stored_rows
from patchline.pipelines.store.ledger import Ledger
from patchline.pipelines.store.manifest import (
    check_output,
    check_same_features,
    mark_unfinished,
    require_manifest,
    stored_models,
    write_manifest,
)
from patchline.pipelines.store.reconcile import counts, reconcile
from patchline.pipelines.store.rows import ModelColumns, no_rows

Progress = Callable[[int, int | None], None]
_ATTEMPTS = 3


def run_job(job: Job, source: SourceSpec | None, progress: Progress | None, own: OwnModels | None = None) -> Report:
    """Run a job. `source` is a Python source, or None to read `job.source.paths`. `own` has Python's models."""
    with url_timeout(job.loader.url_timeout):
        extraction = Extraction(job, source, own)
        with exit_on_sigterm(), contextlib.closing(extraction):
            return extraction.run(progress or (lambda done, total: None))


def _class_folders(job: Job, source: Source) -> list[str]:
    """List the classes of `labels: folders`. A source without any only gets a warning: its features are still right."""
    if job.loader.labels != "folders":
        return []
    try:
        return Labels("folders", source).folder_ids
    except PatchlineError as error:
        warnings.warn(f"no labels are written: {error}", stacklevel=1)
        return []


def _no_rows_of(manifest: dict[str, Any]) -> Any:
    models = stored_models(manifest).items()
    return no_rows([ModelColumns(key, FeaturesConfig(**x["config"]["features"]), x["dim"]) for key, x in models])


class Extraction:
    """A job that has passed its checks, with its source, its output and its workers."""

    def __init__(self, job: Job, source: SourceSpec | None, own: OwnModels | None = None) -> None:
        """Check the job without writing anything. Quick checks come first, so that a typo waits for no download."""
        if job.output.path is None:
            raise PatchlineError("the job has no output: add a line such as `output: features/`")
        self._share = own_share(job.run)
        self._device = None if job.run.ray else own_device(job.run)
        if job.run.ray:
            import_ray()
            job = job.model_copy(
                update={"source": job.source.model_copy(update={"root": job.source.root or os.getcwd()})}
            )
        self.folder = Folder(job.output.path or "")
        self.stored = check_output(self.folder)
        self.source = open_configured(job.source.paths if source is None else source, job.source)
        job = job.model_copy(update={"source": job.source.model_copy(update=self.source.rules)})
        check_media(job)
        self.inputs = SourceInputs(self.source, _class_folders(job, self.source))
        if job.run.ray and self.inputs.is_stream:
            raise PatchlineError("a Python stream cannot be sent to Ray's workers: pass a list, or drop run.ray")
        if self.stored is None:
            for column in filter(None, {alone.features.match for alone in job.per_model().values()}):
                check_captions(column, self.source)
        self.job = job
        self.models = pin_models(job, own or {}, self.stored)
        self._workers: Worker | RayWorkers | None = None
        self._loading_seconds = 0.0
        if self.stored is not None:
            check_same_features(self.folder, self.stored, self._description())

    def run(self, progress: Progress) -> Report:
        started = time.perf_counter()
        self._claim()
        if self.job.run.refresh and self.stored is not None:
            clear_damage(self.folder, _no_rows_of(self.stored))
        ledger = Ledger(self.folder)
        if self.job.run.moved:
            self._renew_stamps(ledger)
        difference, own_units = self._plan(ledger)
        try:
            if self.inputs.classes:
                label_stored_rows(ledger, self.inputs.classes)
            tally = self._work(ledger, own_units, progress)
        except BaseException:
            with contextlib.suppress(PatchlineError):  # The first error is the one to show.
                reconcile(ledger)
            raise
        self.folder.sweep()
        self._check_result(ledger, tally)
        last_run = self._remember_source()["config"]
        in_shards = sum(part.skipped for unit, part in ledger.parts() if not (unit.is_dropped or unit.is_retried))
        return Report(
            output=self.folder.name,
            embedded=ledger.rows,
            rejects=ledger.rejects,
            written=tally.rows,
            finished=ledger.is_finished and self.inputs.are_planned(ledger),
            stopped_at_limit=is_at_limit(ledger, self.job.run.limit, self._share[1]),
            failed=[f"{task}: {cause}" for task, cause in tally.failures],
            changed=difference.changed,
            removed=difference.removed,
            media=self.job.source.media,
            refreshed=self.job.run.refresh,
            skipped=self.source.skipped + in_shards,
            seconds=time.perf_counter() - started - self._loading_seconds,
            stage_seconds=tally.seconds,
            shrunk_batches=tally.shrunk,
            device=self._workers.setup.device if self._workers else last_run["run"]["device"],
            backend=self._workers.setup.backend if self._workers else last_run["loader"]["backend"],
        )

    def compare(self, ledger: Ledger) -> SourceDiff:
        """Compare the source with the output, and refuse a difference that looks like a mistake."""
        difference = self.inputs.compare(ledger, self.job.output.rows_per_part, refresh=self.job.run.refresh)
        if self.stored is not None:
            origin = SourceConfig(**self.stored["config"]["source"])
            check_same_source(self.job, origin, self.inputs, ledger, difference)
        check_difference(self.inputs, ledger, difference, self.job.run)
        return difference

    def close(self) -> None:
        if self._workers is not None:
            self._workers.close()

    def _description(self) -> dict[str, Any]:
        return describe(self.job, self.models, self.source, self.stored, self._workers.setup if self._workers else None)

    def _remember_source(self) -> dict[str, Any]:
        """Record where the source is now, for search's thumbnails, even if the run had nothing to do."""
        stored = require_manifest(self.folder)
        source = self._description()["config"]["source"]
        if self._workers is None and stored["config"]["source"] != source and stored["finished"]:
            stored["config"]["source"] = source
            write_manifest(self.folder, stored, replace=True)
        return stored

    def _start_workers(self) -> Worker | RayWorkers:
        if self._workers is None:
            started = time.perf_counter()
            if self._device is None:
                self._workers = RayWorkers(self.job, self.models, self.folder)
            else:
                self._workers = Worker(self.job, self.models, self._device, self.folder)
            self._loading_seconds = time.perf_counter() - started
        return self._workers

    def _claim(self) -> None:
        """Create the manifest, or check the job against the existing one.

        The models are loaded first for a new output, because only models that load may claim a folder.
        """
        if self.stored is None or self._may_have_other_width(self.stored):
            self._start_workers()
        if self.stored is not None or not write_manifest(self.folder, self._description(), replace=False):
            check_same_features(self.folder, require_manifest(self.folder), self._description())

    def _may_have_other_width(self, stored: dict[str, Any]) -> bool:
        """Only a loaded model knows its full width. And the code of a user's module may change, with equal weights."""
        was_cut = {key: model["config"]["features"]["dim"] for key, model in stored_models(stored).items()}
        return any(x.job.features.dim is None and (was_cut[x.key] or x.module is not None) for x in self.models)

    def _renew_stamps(self, ledger: Ledger) -> None:
        """Store the stamps of a source that was only moved or copied, so that later runs see no change either."""
        while rows := self.inputs.renewed_stamps(ledger):
            warnings.warn(
                f"run.moved keeps the rows of all inputs that seem changed, such as {scrubbed(rows[0].name)}. "
                "Leave it out of later runs, or they will miss real changes",
                stacklevel=1,
            )
            mark_unfinished(self.folder)
            ledger.add_plan(rows)
            ledger.reload()

    def _plan(self, ledger: Ledger) -> tuple[SourceDiff, set[int | None]]:
        """Store a plan for the inputs that the output lacks, and retry if another run stores one first.

        Also returns the units that this process does whatever its share. Those are the retries of rejects, which the
        other shards may have ended too early to see.
        """
        while True:
            difference = self.compare(ledger)
            if difference.plan:
                mark_unfinished(self.folder)
            if not difference.plan or ledger.add_plan(difference.plan):
                own_units = {row.unit for row in difference.plan} if difference.only_retries else set()
                difference.plan = []
                return difference, own_units
            ledger.reload()

    def _work(self, ledger: Ledger, own_units: set[int | None], progress: Progress) -> Tally:
        """Do this process's units in rounds until none is pending: one may fail, or be left to a run that dies."""
        index, shares = self._share
        tally = Tally()
        done = 0
        total = None
        failures: Counter[int] = Counter()

        def advance(count: int) -> None:
            nonlocal done
            done += count
            progress(done if total is None else min(done, total), total)

        for round_ in itertools.count():
            reconcile(ledger)
            ours = (
                unit
                for number, unit in ledger.units.items()
                if (number % shares == index or number in own_units) and failures[number] < _ATTEMPTS
            )
            due = self.inputs.tasks(ledger, ours, stream_again=not round_)
            tasks = list(within_limit(due, ledger, self.job.run.limit, self._share))
            if not tasks:
                break
            workers = self._start_workers()
            if not round_:
                write_manifest(self.folder, self._description() | {"counts": counts(ledger)}, replace=True)
                total = total_count(task.count for task in tasks)
                advance(0)
            result = workers.run(tasks, advance)
            if result.overtaken and self.inputs.is_stream:
                raise PatchlineError(f"another run is writing to {self.folder.name}: run again when it has ended")
            failures.update(task.target.unit for task, _ in result.failures)
            result.failures = [failure for failure in result.failures if failures[failure[0].target.unit] >= _ATTEMPTS]
            tally.add(result)
        return tally

    def _check_result(self, ledger: Ledger, tally: Tally) -> None:
        rejects = ledger.rejects
        check_ids(ledger, self.source.name)
        if rejects and self.job.loader.strict:
            raise PatchlineError(
                f"{rejects[0].id} is a reject of an earlier run ({rejects[0].reason}), and this one is strict: "
                "mend or remove it, and run with --refresh"
            )
        if ledger.is_finished and not ledger.rows:
            problem = no_usable_image(f"{self.source.name} gave", rejects, self.job.source.media)
            if tally.skipped_videos:
                raise PatchlineError(f"{problem}. {HOW_TO_INCLUDE_VIDEOS}, and choose a new output")
            raise PatchlineError(
                f"{problem}. Mend that, then run with --refresh, or with a new output if the model changes"
            )
