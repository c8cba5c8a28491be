"""A call that runs the loader's stages in the calling thread, with decoders that stay open for the next call."""

import functools
import os
import weakref
from concurrent.futures import Executor

import torch

from patchline.configs.job import LoaderConfig
from patchline.loaders.collate import Collated
from patchline.loaders.decode.backend import Backend
from patchline.loaders.engine import Engine, StageFunctions
from patchline.loaders.sample import Reject, Sample
from patchline.loaders.schedule.steps import Step
from patchline.processors.plan import Processor

_KEPT_DECODERS = 8  # pairs of a processor and a device
_CHUNK_IMAGES = 64
_CPU_THREADS = 2  # With more, a call would start worker processes, which a program that calls it does not expect.


def load_in_stages(processor: Processor, samples: list[Sample | Reject], device: torch.device) -> Collated:
    """Load the samples as one batch, which is complete on the device when this returns.

    The stages leave `device` as the thread's current one.
    """
    collated = _open_stages(processor, device).load(Step(samples))
    for batch in collated.batches:
        batch.processor = processor  # The stages may have been opened for an equal one from another model.
    return collated


@functools.lru_cache(maxsize=_KEPT_DECODERS)
def _open_stages(processor: Processor, device: torch.device) -> StageFunctions:
    """The decoders live here and not in the processor, which therefore stays plain data that can be pickled."""
    is_cpu = device.type == "cpu"
    config = LoaderConfig(batch_size=_CHUNK_IMAGES, threads=_CPU_THREADS if is_cpu else None)
    engine = Engine([processor], config, Backend("pillow" if is_cpu else "auto", device))
    stages = engine.stage_functions()
    weakref.finalize(stages, _close, engine, [stages.remote_threads, stages.thread_pool], os.getpid()).atexit = False
    return stages


def _close(engine: Engine, executors: list[Executor], process: int) -> None:
    if os.getpid() == process:  # A forked child has none of the threads, and may have inherited their locks held.
        for executor in executors:
            executor.shutdown(wait=False)
        engine.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_open_stages.cache_clear)
