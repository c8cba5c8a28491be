"""The compiled JPEG probe, with Pillow as the judge."""

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from PIL import Image

from patchline.loaders.chunk import HEADER, Flaw, Route
from patchline.loaders.decode.cpu import pillow
from patchline.loaders.probe import compiled
from patchline.loaders.probe.prober import flaw_reason
from tests.helpers import encode, jpeg, picture

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # Pillow warns of damaged EXIF.

TAGS = Image.Exif()
TAGS.update({0x0112: 6, 0x010F: "camera"})
SEEDS = [
    jpeg(size=(40, 24), **options)
    for options in ({}, {"exif": TAGS}, {"progressive": True}, {"restart_marker_blocks": 1})
]


def probe(files):
    headers = np.zeros(len(files), HEADER)
    compiled.extension.probe_files(files, headers)
    return headers


def check_against_pillow(files):
    """Whatever goes to DALI, Pillow decodes to the same stored size and orientation. Returns how many files do."""
    for_dali = [(data, x) for data, x in zip(files, probe(files), strict=True) if x["route"] != Route.PILLOW]
    for data, header in for_dali:
        if 0 < header["size"].prod() < 10**6:  # The prober leaves a file without a size to Pillow.
            pixels, orientation = pillow.decode(data, False)
            assert (*pixels.shape[:2], orientation) == (*header["size"], header["orientation"])
    return len(for_dali)


def with_exif(orientation, endian=">", **options):
    tags = Image.Exif()
    tags.endian = endian
    tags.update({0x010F: "camera"} | ({0x0112: orientation} if orientation else {}))
    return jpeg(size=(40, 24), exif=tags, **options)


def test_ordinary_files_go_to_dali_by_their_kind():
    kinds = {
        Route.FULL_CHROMA: [jpeg(size=(40, 24), subsampling=0), encode(picture(size=(40, 24)).convert("L"))],
        Route.SUBSAMPLED: [jpeg(size=(40, 24), subsampling=1), jpeg(size=(40, 24), optimize=True), SEEDS[0] + b"\0"],
        Route.HYBRID: [SEEDS[2]],
    }
    kinds[Route.SUBSAMPLED] += [SEEDS[0], SEEDS[1], SEEDS[3]]
    for route, files in kinds.items():
        headers = probe(files)
        assert headers["route"].tolist() == [route] * len(files)
        assert headers["size"].tolist() == [[24, 40]] * len(files)
    assert probe(SEEDS)["orientation"].tolist() == [1, 6, 1, 1]


def test_other_files_are_left_to_pillow():
    files = [jpeg(keep_rgb=True), encode(picture().convert("CMYK")), jpeg(xmp=b'tiff:Orientation="6"')]
    headers = probe([*files, b"", b"\xff\xd9", encode(picture(), "PNG")])
    assert headers[["route", "flaw"]].tolist() == [(Route.PILLOW, Flaw.SOUND)] * 6


@pytest.mark.parametrize("data", [SEEDS[0], SEEDS[3]], ids=["plain", "restarts"])
def test_pillow_agrees_on_every_changed_byte(data):
    changes = [(at, value) for at in range(2, len(data)) for value in {0, 4, 0x10, 0xFF, data[at] ^ 1, data[at] ^ 2}]
    assert check_against_pillow([data[:at] + bytes([value]) + data[at + 1 :] for at, value in changes]) > 100


def test_restart_markers_go_round():
    (header,) = probe([jpeg(size=(160, 160), restart_marker_blocks=1)])
    assert (header["route"], *header["size"]) == (Route.SUBSAMPLED, 160, 160)


@pytest.mark.parametrize("data", SEEDS, ids=range(len(SEEDS)))
def test_every_cut_is_noticed(data):
    headers = probe([data[:length] for length in range(3, len(data))])
    assert set(headers[["route", "flaw"]].tolist()) == {(Route.PILLOW, Flaw.NO_END)}
    assert flaw_reason(headers[0]).startswith("truncated")


def test_a_lost_restart_interval_is_noticed():
    data = SEEDS[3]
    (header,) = probe([data[: data.index(b"\xff\xd1")] + data[data.index(b"\xff\xd2") :]])
    assert header["route"] == Route.PILLOW
    assert "stray marker" in flaw_reason(header)


def test_a_marker_is_found_at_any_place_in_the_scan():
    start = SEEDS[0][:-2]
    fillers = [b"\xff\0\1" * (n // 3) + bytes(n % 3) for n in range(600)]
    for split in (lambda filler: (filler, b""), lambda filler: (b"", filler)):
        pairs = list(map(split, fillers))
        headers = probe([start + before + b"\xff\xc4" + after + b"\xff\xd9" for before, after in pairs])
        assert headers[["flaw", "flaw_at"]].tolist() == [(Flaw.STRAY_MARKER, len(start + x)) for x, _ in pairs]


@pytest.mark.parametrize("endian", "<>")
def test_exif_gives_the_orientation_and_xmp_that_turns_is_left_to_pillow(endian):
    spellings = (b'<a tiff:Orientation="%d"/>', b"<a><tiff:Orientation>%d</tiff:Orientation></a>")
    upright = [with_exif(1, endian), with_exif(None, endian), *(with_exif(1, xmp=xmp % 1) for xmp in spellings)]
    files = upright + [with_exif(n, endian) for n in range(2, 9)]
    assert probe(files)["orientation"].tolist() == [1, 1, 1, 1, *range(2, 9)]
    assert check_against_pillow(files) == len(files)
    assert check_against_pillow([with_exif(None, xmp=xmp % 6) for xmp in spellings]) == 0


@pytest.mark.parametrize("orientation", [1, 6])
def test_no_changed_byte_of_the_metadata_loses_an_orientation(orientation):
    data = with_exif(orientation)
    places = range(2, data.index(b"\xff\xdb"))
    files = [data[:at] + bytes([value]) + data[at + 1 :] for at in places for value in {0, 1, 6, 0xE1, 0xFF}]
    assert check_against_pillow(files) > 100


@settings(max_examples=500)
@given(
    st.sampled_from(SEEDS),
    st.lists(st.tuples(st.integers(3, 700), st.integers(0, 2), st.binary(max_size=2)), max_size=3),
)
@example(SEEDS[1], [(48, 1, b"\x01")])  # An EXIF value out of bounds hides the orientation from Pillow.
@example(SEEDS[2], [(304, 0, b"\x00")])  # A malformed Huffman table between two scans.
def test_mutations(data, edits):
    for at, removed, inserted in edits:
        data = data[:at] + inserted + data[at + removed :]
    check_against_pillow([data])
