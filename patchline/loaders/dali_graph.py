"""The DALI graph: decode, resize as Pillow does, crop and patchify. It is the same on the GPU and on the CPU."""

import ctypes
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from nvidia.dali import Pipeline, backend, fn, types

from patchline.errors import PatchlineError
from patchline.loaders.dali_augment import Augmenter
from patchline.loaders.graph_pool import DaliError
from patchline.loaders.prepare import Ready
from patchline.processors.kinds.images import Exactly, ShortestEdge
from patchline.processors.plan import Patches, Processor

_FILTERS = {
    "nearest": types.INTERP_NN,
    "bilinear": types.INTERP_LINEAR,
    "bicubic": types.INTERP_CUBIC,
    "lanczos": types.INTERP_LANCZOS3,
}
_WORDS = {1: types.UINT8, 2: types.UINT16, 4: types.UINT32, 8: types.UINT64}
# DALI rounds halves to even and the reference rounds them up. At ratios such as 2 or 3/4, many pixels are halves.
_ROUND_HALF_UP = 1e-3
# From this many JPEGs of mixed samplings, nvImageCodec's fancy upsampling goes image by image, at half the speed.
_SLOW_MIXTURE = 13
# Otherwise each thread reserves its buffers at the start, which takes 0.1 s.
_NO_RESERVE = {"device_memory_padding": 0, "host_memory_padding": 0}


class DaliGraph:
    """One batch at a time, so that a failure belongs to that batch alone. Run several graphs to overlap batches."""

    def __init__(
        self, processor: Processor, device: torch.device, batch_size: int, threads: int, augmenter: Augmenter | None
    ) -> None:
        self._processor, self._device, self._augmenter = processor, device, augmenter
        self._crops = augmenter is not None and augmenter.config.crop
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._serial = 0
        self._smooth = processor.resample != "nearest"
        self._batch_size, self._threads = batch_size, threads
        self._pipeline: Any = None
        self._inputs: list[str] = []
        self._splits = False

    def _build(self, *, splits: bool) -> None:
        self._pipeline, self._inputs, self._splits = None, [], splits
        options = {"batch_size": self._batch_size, "num_threads": self._threads, "device_id": self._device.index}
        options |= {"prefetch_queue_depth": 1}
        if self._augmenter is None:
            pipeline = Pipeline(**options)
            with pipeline:
                pipeline.set_outputs(*self._define())
        else:
            pipeline = self._augmenter.pipeline(self._define, options)
        pipeline.build()
        self._pipeline = pipeline

    def _input(self, name: str, dtype: Any = types.FLOAT, ndim: int = 1) -> Any:
        self._inputs.append(name)
        return fn.external_source(name=name, ndim=ndim, dtype=dtype, no_copy=True)

    def _define(self) -> tuple[Any, ...]:
        processor, decoded = self._processor, self._decode()
        image = self._resize(self._window(decoded, "crop") if self._crops else decoded)
        if _may_pad(processor):
            image = self._window(image, "canvas")
        checks = [decoded.shape(), self._input("serial", types.INT64)]
        if self._augmenter is not None:
            image, *kept = self._augmenter.define(image, self._input)
            checks += [image.shape(), *kept]
        if processor.patches is None:
            image = fn.transpose(image, perm=[2, 0, 1])
        else:
            image = self._patchify(image, processor.patches)
        return image, *checks

    def _patchify(self, image: Any, patches: Patches) -> Any:
        image = fn.reshape(image, shape=self._input("split", types.INT32))
        if patches.channels_first or self._augmenter is not None:  # The type that dali_ops returned must show.
            return fn.transpose(image, perm=patches.order)
        # A patch's rows stay whole, and a transpose costs by the element, so it moves them as the widest that fit.
        width = math.gcd(3 * patches.size, max(_WORDS))
        rows = fn.reshape(image, src_dims=[0, 1, 2, 3, 4, 5], rel_shape=[1, 1, 1, 1, 1, 3])
        return fn.transpose(fn.reinterpret(rows, dtype=_WORDS[width]), perm=patches.order[:-1])

    def _decode(self) -> Any:
        """With `_splits`, only subsampled JPEGs go to the decoder with fancy upsampling. The others need none."""
        inputs = [self._input("encoded", types.UINT8)]
        if not self._splits:
            return self._decoder(inputs, fancy=True)
        inputs += [self._input(name, types.INT32) for name in ("region_start", "region_end") if self._crops]
        subsampled = self._input("subsampled", types.BOOL, 0)
        halves = [fn._conditional.split(node, predicate=subsampled) for node in inputs]  # as behind DALI's `if`
        upsampled = self._decoder([half[0] for half in halves], fancy=True)
        others = self._decoder([half[1] for half in halves], fancy=False)
        return fn._conditional.merge(upsampled, others, predicate=subsampled)

    def _decoder(self, inputs: list[Any], *, fancy: bool) -> Any:
        options: dict[str, Any] = {"device": "cpu"}
        if self._stream is not None:
            options = {"device": "mixed", "jpeg_fancy_upsampling": fancy, "affine": False} | _NO_RESERVE
            # nvImageCodec multiplies the load by the size of its first batch, and never gives the hardware decoder more
            # images than that. The rest would go to the CUDA decoder, which rounds differently.
            options["hw_decoder_load"] = float(self._batch_size)
        if not self._crops or (fancy and self._stream is not None):
            return fn.decoders.image(inputs[0], **options)
        return fn.decoders.image_slice(inputs[0], start=inputs[1], end=inputs[2], axes=[0, 1], **options)

    def _should_split(self, images: Sequence[Ready]) -> bool:
        """A second decoder takes as long to start as the first, so it waits for a batch that needs it."""
        kinds = [image.subsampled for image in images if not image.is_finished]
        return self._crops or (len(kinds) >= _SLOW_MIXTURE and len(set(kinds)) > 1)

    def _window(self, image: Any, name: str, start: Any = None) -> Any:
        """A part of the image, black where it reaches outside."""
        start, shape = start or self._input(f"{name}_start", types.INT32), self._input(f"{name}_shape", types.INT32)
        return fn.slice(image, start=start, shape=shape, axes=[0, 1], out_of_bounds_policy="pad", fill_values=0)

    def _resize(self, image: Any) -> Any:
        """Pillow and torchvision resize the width first, and round to uint8 before the height."""
        interpolation: dict[str, Any] = {"interp_type": _FILTERS[self._processor.resample], "antialias": self._smooth}
        interpolation["minibatch_size"] = self._batch_size  # Beside a model, each launch waits for its turn.
        steps = {"both": (0, 1)} if self._processor.resizes_in_float else {"width": (1,), "height": (0,)}
        if self._smooth:
            image = self._window(image, "frame", start=[-1, -1])
        for step, axes in steps.items():
            region = {key: self._input(f"{step}_{key}") for key in ("size", "roi_start", "roi_end")}
            image = fn.resize(image, dtype=types.FLOAT if self._smooth else types.UINT8, **interpolation, **region)
            for axis in axes if self._smooth else ():
                inside = self._input(f"edges_{axis}", ndim=3)
                rounding = {"shift": _ROUND_HALF_UP, "dtype": types.UINT8} if axis == axes[-1] else {}
                image = fn.normalize(image, mean=0.0, stddev=inside, axes=[1 - axis, 2], **rounding)
        return image

    def __call__(self, images: Sequence[Ready], feeds: dict[str, Any]) -> torch.Tensor:
        """The images' bytes, flat and one after the other, complete and in memory that torch owns."""
        splits = self._splits or self._should_split(images)
        if self._pipeline is None or splits != self._splits:
            self._build(splits=splits)
        self._serial += 1
        feeds["serial"] = np.full((len(images), 1), self._serial, np.int64)  # DALI reads all of these in place.
        try:
            for name in self._inputs:
                self._pipeline.feed_input(name, feeds[name])
            pixels, shapes, serial, *augmented = self._pipeline.run()
        except RuntimeError as error:
            raise DaliError(str(error)) from error
        if serial.at(0)[0] != self._serial:
            raise RuntimeError("DALI returned another batch than the one it was given")
        if not np.array_equal(shapes.as_array()[:, :2], feeds["decoded"]):
            raise DaliError("an image decoded to another size than its header states")
        if augmented and (pixels.dtype != types.UINT8 or not np.array_equal(augmented[0].as_array(), feeds["canvas"])):
            raise PatchlineError("dali_ops must return uint8 images of the shape that it was given, channels last")

        if self._stream is None:
            return torch.from_numpy(np.concatenate([np.asarray(sample).ravel() for sample in pixels]).view(np.uint8))
        with torch.cuda.stream(self._stream):
            size = 3 * int(feeds["canvas_shape"].prod(1, dtype=np.int64).sum())
            out = torch.empty(size, dtype=torch.uint8, device=self._device)
        stream = ctypes.c_void_p(self._stream.cuda_stream)
        pixels.copy_to_external(ctypes.c_void_p(out.data_ptr()), stream, non_blocking=True, use_copy_kernel=True)
        self._stream.synchronize()
        return out


def release_unused_memory() -> None:
    """DALI's pool keeps the GPU memory of dropped graphs until it is asked for it."""
    backend.ReleaseUnusedMemory()


def _may_pad(processor: Processor) -> bool:
    """Whether some image can come out of the resize smaller than a crop."""
    rule, smallest = processor.size_rule, (0, 0)
    if isinstance(rule, Exactly):
        smallest = rule.height, rule.width
    elif isinstance(rule, ShortestEdge) and rule.longest is None:
        smallest = rule.shortest, rule.shortest
    for crop in processor.crops:
        if crop[0] > smallest[0] or crop[1] > smallest[1]:
            return True
        smallest = crop
    return False
