"""Which library decodes, and the life of its decoders: their start in the background, their end, and forks."""

import contextlib
import functools
import os
import threading
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Literal

import numpy as np
import torch

from patchline.configs import job
from patchline.drivers import dali_problem
from patchline.errors import PatchlineError
from patchline.loaders.decode.dali.driver import NvjpegHandle, hardware_is_off
from patchline.loaders.decode.decoders import DaliOps, Decoders
from patchline.loaders.decode.render import layout_of
from patchline.loaders.probe import compiled
from patchline.loaders.side_stream import SideStream
from patchline.ops._resize_views import resize_views
from patchline.ops._views import whole_views
from patchline.processors.plan import Processor

_BACKENDS: weakref.WeakSet["Backend"] = weakref.WeakSet()
_INHERITED: list[object] = []


class Backend:
    """Make it early: on a GPU, the decoder's driver then loads while the source is listed or the weights are read."""

    def __init__(self, wanted: job.Backend, device: torch.device) -> None:
        compiled.warn_if_missing()
        self.stream = SideStream(device)
        self._process = os.getpid()
        self._wants_nvjpeg = wanted != "pillow" and compiled.extension is not None
        self._wants_nvdec = wanted != "pillow" and not hardware_is_off()
        self._nvjpeg: NvjpegHandle | None = NvjpegHandle(device, wanted=self._wants_nvjpeg)
        self._new_decoders: Callable[[NvjpegHandle], Decoders]
        self._decoders: Decoders | None = None
        self._compiling: threading.Thread | None = None
        self.uses_dali = _choose(wanted, device) == "dali"
        # Without the extension, Pillow decodes every file, and DALI is left with the augmentation.
        self.name = "dali" if self.uses_dali and compiled.extension is not None else "pillow"
        _BACKENDS.add(self)

    def configure(
        self,
        processors: Sequence[Processor],
        max_samples: int,
        threads: int,
        augment: job.AugmentConfig,
        dali_ops: DaliOps | None,
    ) -> None:
        """Say what the decoders are for. On a GPU, the resize kernels then compile in the background."""
        if not self.uses_dali and (dali_ops or any(settings.needs_dali for settings in augment.in_use)):
            raise PatchlineError(
                "changes of colour, blur, policies and dali_ops need the backend dali: "
                "with Pillow, augment has crop, flip and views"
            )
        if dali_ops is not None and not callable(dali_ops):
            raise PatchlineError(f"dali_ops is {dali_ops!r:.80}, but must be a function of (images, random)")
        self._new_decoders = functools.partial(
            Decoders,
            processors,
            self.stream,
            use_dali=self.uses_dali,
            use_nvdec=self._wants_nvdec,
            max_samples=max_samples,
            threads=threads,
            augment=augment,
            dali_ops=dali_ops,
        )
        if self.stream.device.type == "cuda":
            self._compiling = threading.Thread(
                target=_compile_resize, args=[processors, self.stream], name="patchline-compile"
            )
            self._compiling.start()

    def decoders(self) -> Decoders:
        device = self.stream.device
        if device.type == "cuda" and os.getpid() != self._process:
            raise PatchlineError(
                "this loader was made before the process forked, and CUDA does not survive a fork: "
                "start the process with `spawn` and make the loader there, or use the loader in the main process"
            )
        if self._decoders is None:
            self._nvjpeg = self._nvjpeg or NvjpegHandle(device, wanted=self._wants_nvjpeg)
            self._decoders = self._new_decoders(self._nvjpeg)
        return self._decoders

    def release(self) -> None:
        """Free the decoders, with their threads, processes and GPU memory."""
        decoders, self._decoders = self._decoders, None
        nvjpeg, self._nvjpeg = self._nvjpeg, None
        if self._compiling is not None:
            self._compiling.join()
        if decoders is not None:
            decoders.close()
        if nvjpeg is not None:
            nvjpeg.close()

    def disown(self) -> None:
        """In a forked child, let go of the parent's decoders. Freeing them would wait for threads that are gone."""
        _INHERITED.append((self._decoders, self._nvjpeg))
        self._decoders = None
        self._nvjpeg = None


def _choose(wanted: job.Backend, device: torch.device) -> Literal["dali", "pillow"]:
    if wanted == "pillow":
        return wanted
    problem = dali_problem(device)
    if problem is None:
        return "dali"
    if wanted == "dali":
        raise PatchlineError(f"{problem}. Or use the backend pillow")
    if device.type == "cuda":
        warn_of_cpu_decoding(problem)
    return "pillow"


@functools.cache
def warn_of_cpu_decoding(problem: str) -> None:
    """Warn once in a process that a GPU's loader has to do without DALI."""
    warnings.warn(f"images are decoded on the CPU, which is slower, because {problem}", stacklevel=1)


def _compile_resize(processors: Sequence[Processor], stream: SideStream) -> None:
    """Resize a blank view for each. If that fails, the first real batch raises the error where the consumer sees it."""
    for processor in processors:
        layout = layout_of(processor)
        side = max(layout.patch * layout.merge, 1)
        with contextlib.suppress(Exception), stream.completed():
            blank = torch.empty(3 * side * side, dtype=torch.uint8, device=stream.device)
            views = whole_views(np.array([[side, side]]))
            resize_views([blank], views, processor.resample, processor.resizes_in_float, layout)


def _disown_all() -> None:
    for backend in _BACKENDS:
        backend.disown()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_all)
