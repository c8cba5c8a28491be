"""Colour, blur, automatic policies and a user's own operations: a DALI pipeline that runs on resized views.

Its random numbers are inputs, because DALI's own follow the batch and the iteration, and would change on resume.
"""

import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from nvidia.dali import fn, math, pipeline_def, types
from nvidia.dali.auto_aug import rand_augment, trivial_augment
from nvidia.dali.auto_aug.core import augmentation, select, signed_bin
from nvidia.dali.pipeline import DataNode, do_not_convert

from patchline.configs.job import JITTERS, Augmentation, ViewConfig
from patchline.errors import PatchlineError
from patchline.loaders.decode.dali.tensors import to_torch
from patchline.loaders.draws import BLUR_SIGMA, BLURRED, CHOICES, GRAYSCALE, JITTER, JITTERED, ONE, SOLARIZED
from patchline.loaders.side_stream import SideStream

_DEFINING = threading.Lock()  # DALI's conditionals rewrite Python code through global state.
_MAGNITUDE_BINS = 31
_USERS_NUMBERS = 8
_NO_BLUR = 0.01  # This standard deviation gives a pixel's neighbours no weight at all.


class Augmenter:
    """Call it from any thread. Its pipeline starts on first use."""

    def __init__(
        self,
        config: Augmentation,
        users_ops: Callable[[Any, Any], Any] | None,
        stream: SideStream,
        max_samples: int,
        threads: int,
    ) -> None:
        self._config = config
        self._users_ops = users_ops
        self._stream = stream
        self._max_samples = max_samples = max_samples * (config.count if isinstance(config, ViewConfig) else 1)
        self._options = {"batch_size": max_samples, "num_threads": threads, "device_id": stream.device.index}
        self._rounds = {None: 0, "trivialaugment": 1, "randaugment": config.policy_ops}[config.policy]
        self._suite: list[Any] = []
        if config.policy == "randaugment":
            self._suite = rand_augment.get_rand_augment_suite(use_shape=True)
        elif config.policy == "trivialaugment":
            self._suite = trivial_augment.get_trivial_augment_wide_suite()
        self._suite = list(map(_with_current_operator, self._suite))
        self._pipeline: Any = None
        self._lock = threading.Lock()

    def __call__(self, pixels: torch.Tensor, canvases: np.ndarray, numbers: np.ndarray) -> torch.Tensor:
        """Augment `[height, width, 3]` images that lie back to back in `pixels`. Each has a row of `numbers`."""
        if len(canvases) > (fitting := self._max_samples):
            cut = 3 * int(canvases[:fitting].prod(1).sum())
            first = self(pixels[:cut], canvases[:fitting], numbers[:fitting])
            return torch.cat([first, self(pixels[cut:], canvases[fitting:], numbers[fitting:])])
        shapes = np.pad(canvases, ((0, 0), (0, 1)), constant_values=3)
        flat: Any = pixels if pixels.is_cuda else pixels.numpy()  # DALI opens CUDA for any torch tensor.
        if (shapes == shapes[0]).all():
            images = flat.reshape(len(shapes), *shapes[0].tolist())
        else:
            ends = shapes.prod(1).cumsum().tolist()
            images = [flat[a:b].reshape(shape) for a, b, shape in zip([0, *ends], ends, shapes.tolist(), strict=False)]
        with self._lock:
            pipeline, self._pipeline = self._pipeline or self._build(), None  # After an error, a new one is built.
            pipeline.feed_input("images", images, "HWC", cuda_stream=self._stream.cuda)
            for name, values in self._random_inputs(numbers).items():
                pipeline.feed_input(name, values)
            augmented, augmented_shapes, *_ = pipeline.run(self._stream.cuda)
            self._pipeline = pipeline
        if augmented.dtype != types.UINT8 or not np.array_equal(augmented_shapes.as_array(), shapes):
            raise PatchlineError("dali_ops must return uint8 images of the shape that it was given, channels last")
        return to_torch(augmented, len(pixels), self._stream)

    def _build(self) -> Any:
        """A policy sends each image to its own operation, which takes DALI's conditionals."""

        def outputs() -> tuple[Any, ...]:
            return self._define()

        with _DEFINING:
            pipeline = pipeline_def(enable_conditionals=bool(self._suite))(outputs)(
                prefetch_queue_depth=1, **self._options
            )
            pipeline.build()
        return pipeline

    def _define(self) -> tuple[Any, ...]:
        """The images, their shapes, and the user's random numbers, since DALI drops an input that nothing uses."""
        place = "cpu" if self._stream.cuda is None else "gpu"
        images = fn.external_source(name="images", device=place, ndim=3, dtype=types.UINT8, layout="HWC")
        if self._config.jitters or self._config.grayscale:
            images = fn.color_twist(images, **{name: _scalar_input(name, types.FLOAT) for name in JITTERS})
        if self._config.blur:
            images = fn.gaussian_blur(images, sigma=_scalar_input("sigma", types.FLOAT))
        if self._config.solarize:  # A value's inverse is the smaller of the two from 128 up.
            images = math.min(images, images ^ _scalar_input("inverted_bits", types.UINT8))
        for turn in range(self._rounds):
            choice, magnitude, sign = (_scalar_input(f"{name}_{turn}", types.INT32) for name in ("op", "bin", "sign"))
            arguments = {"num_magnitude_bins": _MAGNITUDE_BINS, "shape": images.shape(), "fill_value": 128}
            images = select(self._suite, choice, images, magnitude_bin=signed_bin(magnitude, sign), **arguments)
        if self._users_ops is None:
            return images, images.shape()
        random = fn.external_source(name="random", ndim=1, dtype=types.FLOAT)
        images = do_not_convert(self._users_ops)(images, random)
        if not isinstance(images, DataNode):
            raise PatchlineError(f"dali_ops returned {images!r:.80}, but must return the images as one DALI node")
        return images, images.shape(), random

    def _random_inputs(self, numbers: np.ndarray) -> dict[str, np.ndarray]:
        config = self._config
        inputs: dict[str, np.ndarray] = {}
        uniform = numbers / ONE
        if config.jitters or config.grayscale:
            spread = (2 * uniform[:, JITTER] - 1) * [getattr(config, name) for name in JITTERS]
            spread[uniform[:, JITTERED] >= config.jitter_probability] = 0
            values = np.ascontiguousarray((spread * [1, 1, 1, 360] + [1, 1, 1, 0]).T, np.float32)
            inputs |= dict(zip(JITTERS, values, strict=True))
            inputs["saturation"][uniform[:, GRAYSCALE] < config.grayscale] = 0
        if config.blur:
            sigmas = np.interp(uniform[:, BLUR_SIGMA], (0, 1), config.blur_sigma)
            inputs["sigma"] = np.where(uniform[:, BLURRED] < config.blur, sigmas, _NO_BLUR).astype(np.float32)
        if config.solarize:
            inputs["inverted_bits"] = np.where(uniform[:, SOLARIZED] < config.solarize, 255, 0).astype(np.uint8)
        choices = numbers[:, CHOICES].astype(np.float32) / ONE
        for turn in range(self._rounds):
            magnitude, sign = np.divmod((choices[:, 2 * turn + 1] * 2 * _MAGNITUDE_BINS).astype(np.int32), 2)
            if config.policy == "randaugment":
                magnitude[:] = config.policy_magnitude
            operation = (choices[:, 2 * turn] * len(self._suite)).astype(np.int32)
            inputs |= {f"op_{turn}": operation, f"bin_{turn}": magnitude, f"sign_{turn}": sign}
        if self._users_ops is not None:
            inputs["random"] = np.ascontiguousarray(choices[:, -_USERS_NUMBERS:])
        return inputs


def _with_current_operator(operation: Any) -> Any:
    """DALI's policies call two operators by deprecated names, with a warning that no filter can silence."""
    current = {"sharpness": lambda data, kernel: fn.filter(data, kernel), "equalize": lambda data, _: fn.equalize(data)}
    if operation.name not in current:
        return operation
    settings = ("name", "mag_range", "randomly_negate", "mag_to_param", "param_device")
    return augmentation(current[operation.name], **{name: getattr(operation, name) for name in settings})


def _scalar_input(name: str, dtype: Any) -> Any:
    return fn.external_source(name=name, ndim=0, dtype=dtype)
