"""Workers as Ray actors, one for each GPU. Only tasks and counts cross processes."""

import contextlib
import logging
import math
import os
import socket
import warnings
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch

from patchline.configs.job import Job
from patchline.devices import default_threads, resolve_device
from patchline.errors import JobError, PatchlineError, first_line
from patchline.pipelines.extract.planning import Task
from patchline.pipelines.extract.worker import Setup, Tally, Worker
from patchline.pipelines.store.folder import Folder

_POLL_SECONDS = 0.5
_CONNECT_SECONDS = 10
_MAX_STARTS = 3  # in a row that fail
# The second keeps Ray on the loopback address, and so from looking for a public one.
_LOCAL_ONLY = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


class _Actor:
    def __init__(self) -> None:
        self._done = 0

    def start(self, job: Job, device: str, folder: Folder, neighbours: int) -> Setup | PatchlineError:
        threads = job.loader.threads or default_threads(neighbours)
        torch.set_num_threads(threads)
        job = job.model_copy(update={"loader": job.loader.model_copy(update={"threads": threads})})
        try:
            self._worker = Worker(job, resolve_device(device), folder)
        except PatchlineError as error:
            return error
        return self._worker.setup

    def run(self, task: Task) -> tuple[Tally, int] | PatchlineError:
        """Our own errors come back as values, so that their types and messages arrive as they are."""
        try:
            return self._worker.run([task], self._advance), self._done
        except PatchlineError as error:
            return error

    def _advance(self, count: int) -> None:
        self._done += count

    def done(self) -> int:
        return self._done


@dataclass(eq=False)
class _Slot:
    actor: Any = None
    call: Any = None  # its start, or its task
    task: Task | None = None
    poll: Any = None
    done: int = 0  # its count of inputs, as last heard
    done_before_task: int = 0
    failed_starts: int = 0


def start_local_ray(**resources: Any) -> None:
    """A cluster on this machine that talks to nothing else."""
    with mock.patch.dict(os.environ, _LOCAL_ONLY):
        ray = import_ray()
        # Even with no dashboard and no usage statistics, Ray's API server asks the clouds' metadata services where it
        # runs, and no option turns that off. We need nothing of that server.
        with (
            mock.patch("ray._private.node.Node.start_api_server"),
            mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
        ):
            ray.init("local", include_dashboard=False, logging_level=logging.ERROR, log_to_driver=False, **resources)


def import_ray() -> Any:
    try:
        import ray
    except ImportError:
        raise PatchlineError("run.ray needs patchline's `ray` extra: pip install ray") from None
    return ray


class RayWorkers:
    def __init__(self, job: Job, folder: Folder) -> None:
        self._ray = import_ray()
        self._owns_ray = not self._ray.is_initialized()
        self._slots: list[_Slot] = []
        self._setups: list[Setup] = []
        self._last_failure = ""
        self._news = 0  # inputs done that the progress bar has not been told of
        try:
            self._connect(job)
            self._start(job, folder)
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
                if host:  # Ray itself would keep trying for many minutes.
                    socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
                self._ray.init(job.run.ray, logging_level=logging.ERROR, log_to_driver=False)
            except (OSError, OverflowError) as error:
                raise PatchlineError(
                    f"run.ray: there is no cluster at {job.run.ray} ({first_line(error)}). Start one, or use local"
                ) from error

    def _start(self, job: Job, folder: Folder) -> None:
        gpus = int(self._ray.cluster_resources().get("GPU", 0))
        device = ("cuda" if gpus else "cpu") if job.run.device == "auto" else job.run.device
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
        self._arguments = (job, device, folder, math.ceil(count / max(len(nodes), 1)))
        if device == "cuda" and self._ray.available_resources().get("GPU", 0) < 1:
            warnings.warn("none of Ray's GPUs is free, so the job waits for one", stacklevel=1)
        self._slots = [_Slot() for _ in range(count)]
        for slot in self._slots:
            self._replace(slot)
        while not self._setups:
            self._collect(Tally())

    def run(self, tasks: Sequence[Task], advance: Callable[[int], None]) -> Tally:
        """A task whose worker dies or raises is among the tally's failures, and the worker is replaced."""
        tally, waiting = Tally(), deque(tasks)
        while waiting or any(slot.task for slot in self._slots):
            for slot in self._slots:
                if waiting and slot.call is None:
                    slot.task = waiting.popleft()
                    slot.call = slot.actor.run.remote(slot.task)
            self._collect(tally)
            for slot in self._slots:
                self._poll(slot)
            news, self._news = self._news, 0
            advance(news)
        return tally

    def close(self) -> None:
        for slot in self._slots:
            self._ray.kill(slot.actor)
        self._slots = []
        if self._owns_ray:
            self._ray.shutdown()

    def _replace(self, slot: _Slot) -> None:
        if slot.actor is not None:
            self._ray.kill(slot.actor)
        slot.actor = self._actor_class.remote()
        slot.call, slot.task, slot.poll = slot.actor.start.remote(*self._arguments), None, None
        self._news -= slot.done - slot.done_before_task
        slot.done = slot.done_before_task = 0

    def _collect(self, tally: Tally) -> None:
        if not self._slots:
            raise PatchlineError(f"no Ray worker could start ({self._last_failure}): is patchline on every node?")
        busy = {slot.call: slot for slot in self._slots if slot.call is not None}
        for call in self._ray.wait(list(busy), timeout=_POLL_SECONDS)[0]:
            slot = busy[call]
            try:
                result = self._ray.get(call)
            except self._ray.exceptions.RayError as error:
                cause = getattr(error, "cause", None)
                self._failed(
                    slot, f"{type(cause).__name__}: {first_line(cause)}" if cause else "its worker died", tally
                )
                continue
            if isinstance(result, JobError) or (isinstance(result, PatchlineError) and not self._setups):
                raise result
            if isinstance(result, PatchlineError):
                self._failed(slot, str(result), tally)
                continue
            slot.call, slot.task, slot.failed_starts = None, None, 0
            if isinstance(result, Setup):
                self._setups.append(result)
            else:
                tally.add(result[0])
                self._hear(slot, result[1])
                slot.done_before_task = slot.done

    def _failed(self, slot: _Slot, cause: str, tally: Tally) -> None:
        self._last_failure = cause
        if slot.task is not None:
            tally.failures.append((slot.task, self._last_failure))
        else:
            slot.failed_starts += 1
        if slot.failed_starts < _MAX_STARTS:
            self._replace(slot)
        else:
            self._ray.kill(slot.actor)
            self._slots.remove(slot)

    def _poll(self, slot: _Slot) -> None:
        slot.poll = slot.poll or slot.actor.done.remote()
        if self._ray.wait([slot.poll], timeout=0)[0]:
            with contextlib.suppress(self._ray.exceptions.RayError):
                self._hear(slot, self._ray.get(slot.poll))
            slot.poll = None

    def _hear(self, slot: _Slot, done: int) -> None:
        self._news += max(done - slot.done, 0)
        slot.done = max(done, slot.done)
