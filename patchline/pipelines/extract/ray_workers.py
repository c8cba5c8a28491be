"""Workers as Ray actors, one for each GPU. No pixels or features cross processes."""

import contextlib
import logging
import math
import pickle
import socket
import warnings
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from patchline.configs.job import Job
from patchline.devices import default_threads, resolve_device, torch_misses_the_gpu
from patchline.errors import JobError, PatchlineError, first_line
from patchline.pipelines.extract.local_ray import import_ray, start_local_ray, without_upload
from patchline.pipelines.extract.models import PinnedModel
from patchline.pipelines.extract.planning import Task
from patchline.pipelines.extract.termination import keep_sigterm_handler
from patchline.pipelines.extract.worker import Setup, Tally, Worker
from patchline.pipelines.extract.worker_warnings import WarningCollector, WarningRepeater, WorkerWarning
from patchline.pipelines.store.folder import Folder

_POLL_SECONDS = 0.5
_CONNECT_SECONDS = 10
_MAX_STARTS = 3  # A worker is given up after this many failed starts in a row.


@dataclass(frozen=True)
class _Reply:
    """What an actor's `start` or `run` returns. A PatchlineError is returned too, so that Ray does not wrap it."""

    result: Setup | Tally | PatchlineError
    done: int  # how many inputs the actor has done in all
    warnings: list[WorkerWarning]


class _Actor:
    """A `Worker` in one of Ray's processes."""

    def __init__(self) -> None:
        self._done = 0
        self._warnings = WarningCollector()

    def start(self, job: Job, models: Sequence[PinnedModel], device: str, folder: Folder, neighbours: int) -> _Reply:
        """Load the models. `neighbours` is how many workers share this node's cores."""
        threads = job.loader.threads or default_threads(neighbours)
        torch.set_num_threads(threads)
        job = job.model_copy(update={"loader": job.loader.model_copy(update={"threads": threads})})
        try:
            self._worker = Worker(job, models, resolve_device(device), folder)
        except PatchlineError as error:
            return self._reply(error)
        return self._reply(self._worker.setup)

    def run(self, task: Task) -> _Reply:
        try:
            return self._reply(self._worker.run([task], self._advance))
        except PatchlineError as error:
            return self._reply(error)

    def _reply(self, result: Setup | Tally | PatchlineError) -> _Reply:
        return _Reply(result, self._done, self._warnings.take())

    def _advance(self, count: int) -> None:
        self._done += count

    def done(self) -> int:
        return self._done


@dataclass(eq=False)
class _WorkerState:
    """What the driver knows about one actor."""

    actor: Any = None
    call: Any = None  # the pending call of its `start` or `run`
    task: Task | None = None
    poll: Any = None  # the pending call of its `done`
    done: int = 0  # how many inputs it has done, as of the last poll
    done_before_task: int = 0
    failed_starts: int = 0


class RayWorkers:
    """A pool of Ray actors with the interface of one `Worker`."""

    def __init__(self, job: Job, models: Sequence[PinnedModel], folder: Folder) -> None:
        self._ray = import_ray()
        self._owns_ray = not self._ray.is_initialized()
        self._workers: list[_WorkerState] = []
        self._setups: list[Setup] = []
        self._warnings = WarningRepeater()
        self._last_failure = ""
        self._unreported = 0  # inputs done since progress was last reported
        try:
            with keep_sigterm_handler():
                self._connect(job)
            self._start(job, models, folder)
        except BaseException:
            self.close()
            raise
        self.setup = self._setups[0]

    def _connect(self, job: Job) -> None:
        if self._owns_ray and job.run.ray == "local":
            start_local_ray(object_store_memory=2**28)
        elif self._owns_ray:
            try:
                host, _, port = (job.run.ray or "").removeprefix("ray://").rpartition(":")
                if host:  # Check the address first, because Ray would keep trying for many minutes.
                    socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
                with without_upload():
                    self._ray.init(job.run.ray, logging_level=logging.ERROR, log_to_driver=False)
            except (OSError, OverflowError) as error:
                raise PatchlineError(
                    f"run.ray: there is no cluster at {job.run.ray} ({first_line(error)}). Start one, or use local"
                ) from error

    def _start(self, job: Job, models: Sequence[PinnedModel], folder: Folder) -> None:
        """Start the actors, and wait until the first has loaded the model."""
        gpus = int(self._ray.cluster_resources().get("GPU", 0))
        device = job.run.device
        if device == "auto":  # Ray counts GPUs that PyTorch cannot use too.
            device = "cuda" if gpus and not (job.run.ray == "local" and torch_misses_the_gpu()) else "cpu"
        nodes = [
            n for n in self._ray.nodes() if n["Alive"] and n["Resources"].get("GPU" if device == "cuda" else "CPU")
        ]
        count = job.run.workers or (gpus if device == "cuda" else max(len(nodes), 1))
        # A cluster may still grow, but this machine will not.
        if device == "cuda" and (not count or (job.run.ray == "local" and count > gpus)):
            raise PatchlineError(
                f"Ray has {gpus} GPUs, and each worker needs one: lower run.workers, or use the device cpu"
            )
        self._actor_class = self._ray.remote(_Actor).options(
            num_cpus=0, num_gpus=int(device == "cuda"), max_concurrency=2, scheduling_strategy="SPREAD"
        )
        self._arguments = (job, self._share(models), device, folder, math.ceil(count / max(len(nodes), 1)))
        if device == "cuda" and self._ray.available_resources().get("GPU", 0) < 1:
            warnings.warn("none of Ray's GPUs is free, so the job waits for one", stacklevel=1)
        self._workers = [_WorkerState() for _ in range(count)]
        for worker in self._workers:
            self._replace(worker)
        while not self._setups:
            self._collect(Tally())

    def _share(self, models: Sequence[PinnedModel]) -> Any:
        """Put the models in Ray's object store, once for all actors."""
        try:
            return self._ray.put([model.for_another_process() for model in models])
        except (TypeError, RuntimeError, pickle.PicklingError) as error:
            raise PatchlineError(
                f"the model cannot be sent to Ray's workers ({first_line(error)}): "
                "name a function that makes it, as package.module:factory"
            ) from error

    def run(self, tasks: Sequence[Task], advance: Callable[[int], None]) -> Tally:
        """Hand each task to an idle worker. One that dies or raises is replaced, and its task counts as failed."""
        tally = Tally()
        waiting = deque(tasks)
        while waiting or any(worker.task for worker in self._workers):
            for worker in self._workers:
                if waiting and worker.call is None:
                    worker.task = waiting.popleft()
                    worker.call = worker.actor.run.remote(worker.task)
            self._collect(tally)
            for worker in self._workers:
                self._poll(worker)
            advance(self._unreported)
            self._unreported = 0
        return tally

    def close(self) -> None:
        for worker in self._workers:
            self._ray.kill(worker.actor)
        self._workers = []
        if self._owns_ray:
            self._ray.shutdown()

    def _replace(self, worker: _WorkerState) -> None:
        """Start a new actor for a worker, and take back the progress of its unfinished task."""
        if worker.actor is not None:
            self._ray.kill(worker.actor)
        worker.actor = self._actor_class.remote()
        worker.call = worker.actor.start.remote(*self._arguments)
        worker.task = None
        worker.poll = None
        self._unreported -= worker.done - worker.done_before_task
        worker.done = worker.done_before_task = 0

    def _collect(self, tally: Tally) -> None:
        """Wait briefly for a call to end, and handle its result."""
        if not self._workers:
            raise PatchlineError(f"no Ray worker could start ({self._last_failure}): is patchline on every node?")
        busy = {worker.call: worker for worker in self._workers if worker.call is not None}
        for call in self._ray.wait(list(busy), timeout=_POLL_SECONDS)[0]:
            worker = busy[call]
            try:
                reply: _Reply = self._ray.get(call)
            except self._ray.exceptions.RayError as error:
                cause = getattr(error, "cause", None)
                self._handle_failure(
                    worker, f"{type(cause).__name__}: {first_line(cause)}" if cause else "its worker died", tally
                )
                continue
            self._warnings.repeat(reply.warnings)
            result = reply.result
            if isinstance(result, JobError) or (isinstance(result, PatchlineError) and not self._setups):
                raise result
            if isinstance(result, PatchlineError):
                self._handle_failure(worker, str(result), tally)
                continue
            worker.call = None
            worker.task = None
            worker.failed_starts = 0
            if isinstance(result, Setup):
                self._setups.append(result)
            else:
                tally.add(result)
                self._record_progress(worker, reply.done)
                worker.done_before_task = worker.done

    def _handle_failure(self, worker: _WorkerState, cause: str, tally: Tally) -> None:
        self._last_failure = cause
        if worker.task is not None:
            tally.failures.append((worker.task, self._last_failure))
        else:
            worker.failed_starts += 1
        if worker.failed_starts < _MAX_STARTS:
            self._replace(worker)
        else:
            self._ray.kill(worker.actor)
            self._workers.remove(worker)

    def _poll(self, worker: _WorkerState) -> None:
        """Ask a worker for its progress, without waiting for the answer."""
        worker.poll = worker.poll or worker.actor.done.remote()
        if self._ray.wait([worker.poll], timeout=0)[0]:
            with contextlib.suppress(self._ray.exceptions.RayError):
                self._record_progress(worker, self._ray.get(worker.poll))
            worker.poll = None

    def _record_progress(self, worker: _WorkerState, done: int) -> None:
        self._unreported += max(done - worker.done, 0)
        worker.done = max(done, worker.done)
