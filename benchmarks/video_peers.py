"""The usual ways to load a frame a second from videos, each as an unbroken pass."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import av
import numpy as np
import torch
import transformers

from benchmarks.common import DEVICE, DTYPE
from benchmarks.peers import data_loader
from patchline.devices import usable_cores


def pyav_frames(path: Path) -> np.ndarray:
    """Decode a frame a second. It trusts the header, and seeks wherever a key frame lies before the next one."""
    with av.open(str(path)) as container:
        stream = container.streams.video[0]
        stream.codec_context.thread_count = 1
        keys = np.array([entry.timestamp for entry in stream.index_entries if entry.is_keyframe])
        pictures, frames, position = [], iter(()), None
        for second in range(max(int(stream.duration * stream.time_base), 1)):
            wanted = (stream.start_time or 0) + int(second / stream.time_base)
            if position is None or ((position < keys) & (keys <= wanted)).any():
                container.seek(wanted, stream=stream)
                frames = container.decode(stream)
            frame = next(frame for frame in frames if frame.pts >= wanted)
            position = frame.pts
            pictures.append(frame.to_ndarray(format="rgb24", threads=1))
    return np.stack(pictures)


def _stacks(paths: list[Path]) -> list[torch.Tensor]:
    return [torch.from_numpy(pyav_frames(path)) for path in paths]


def pyav_alone(paths: Sequence[Path], window: int) -> Iterator[int]:
    """PyAV in a process for each core. Its frames reach the device, but are neither resized nor normalised."""
    for clips in data_loader(paths, 1, window, collate_fn=_stacks):
        yield len([clip.to(DEVICE, non_blocking=True) for clip in clips])


def dali_alone(paths: Sequence[Path], batch_size: int, fps: int) -> Iterator[int]:
    """DALI's reader and its decoder on NVDEC, round and round. Its frames are neither resized nor normalised."""
    from nvidia.dali import Pipeline, fn

    pipeline = Pipeline(batch_size, usable_cores(), device_id=0)
    with pipeline:
        encoded, _ = fn.readers.file(files=list(map(str, paths)))
        pipeline.set_outputs(fn.decoders.video(encoded, device="mixed", stride=fps))
    while True:
        yield len(pipeline.run()[0])


def _process(processor: Any, paths: list[Path]) -> dict[str, torch.Tensor]:
    inputs = processor([pyav_frames(path) for path in paths], do_sample_frames=False, return_tensors="pt")
    return dict(inputs) | {"pixel_values_videos": inputs["pixel_values_videos"].to(DTYPE)}


def hugging_face(paths: Sequence[Path], model: str, batch_size: int, window: int) -> Iterator[dict[str, torch.Tensor]]:
    """Batches from DataLoader with PyAV and EmbeddingGemma 2's video processor. They are joined on the device."""
    process = functools.partial(_process, transformers.EmbeddingGemma2VideoProcessor.from_pretrained(model))
    clips = iter(data_loader(paths, 1, window + batch_size, collate_fn=process))
    while batch := list(itertools.islice(clips, batch_size)):
        yield {key: torch.cat([_for_the_model(clip[key]) for clip in batch]) for key in batch[0]}


def _for_the_model(values: torch.Tensor) -> torch.Tensor:
    """Counts stay on the host, where the prompt is made of them."""
    return values.to(DEVICE, non_blocking=True) if values.ndim > 1 else values
