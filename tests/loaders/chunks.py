"""Inputs for the tests of single stages."""

import struct
import zlib

import numpy as np

from patchline import Sample
from patchline.loaders.chunk import HEADER, Chunk, StepPart
from patchline.loaders.schedule.steps import Step


def chunk_of(contents):
    """One step's files as the read stage hands them over. Each id is its row."""
    samples = [Sample(str(row), content) for row, content in enumerate(contents)]
    steps = [StepPart(Step(samples), len(samples), True)]
    return Chunk(list(samples), list(contents), np.zeros(len(samples), HEADER), [], steps)


def png_chunk(kind, body):
    return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))
