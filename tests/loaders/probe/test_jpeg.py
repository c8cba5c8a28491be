import contextlib

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from patchline.loaders.jpeg import probe_jpeg
from patchline.loaders.pillow_decode import decode, open_image
from PIL import Image

from patchline.errors import BadImageError
from patchline.loaders import native
from tests.helpers import encode, jpeg, picture

TAGS = Image.Exif()
TAGS.update({0x0112: 6, 0x010F: "camera"})
SEEDS = [
    jpeg(size=(40, 24), **options)
    for options in ({}, {"exif": TAGS}, {"progressive": True}, {"restart_marker_blocks": 1})
]


def probe(data):
    """The C code's shortcuts must agree with walking the whole file."""
    ((height, width, subsampled, last_marker),) = native.inspect_jpegs([data])
    if height and width:
        assert verdict(data, len(data)) == (height, width, subsampled, data, False)
    assert verdict(data, last_marker) == verdict(data, len(data))
    return probe_jpeg(data, last_marker)


def verdict(data, last_marker):
    try:
        return probe_jpeg(data, last_marker)
    except BadImageError as error:
        return str(error)


def test_the_c_code_recognises_plain_files_and_leaves_the_rest():
    plain = [jpeg(size=(40, 24), **options) for options in ({"subsampling": 0}, {"subsampling": 1}, {"optimize": True})]
    plain += [SEEDS[0], SEEDS[3], encode(picture(size=(40, 24)).convert("L"))]
    others = [*SEEDS[1:3], b"", b"\xff\xd9", SEEDS[0] + b"\0", encode(picture(), "PNG")]
    assert [found[:2] for found in native.inspect_jpegs(plain + others)] == [[24, 40]] * 6 + [[0, 0]] * 6


@pytest.mark.parametrize("data", [SEEDS[0], SEEDS[3]], ids=["plain", "restarts"])
def test_the_c_code_agrees_on_every_changed_byte(data):
    for at in range(2, len(data)):
        for value in {0, 4, 0x10, 0xFF, data[at] ^ 1, data[at] ^ 2}:
            with contextlib.suppress(BadImageError):
                probe(data[:at] + bytes([value]) + data[at + 1 :])


def test_restart_markers_go_round():
    data = jpeg(size=(160, 160), restart_marker_blocks=1)
    assert native.inspect_jpegs([data])[0][:2] == [160, 160]


def test_ordinary_files_go_to_dali_and_others_do_not():
    assert [probe(data)[:2] for data in SEEDS] == [(24, 40), (40, 24), (24, 40), (24, 40)]
    assert b"camera" not in probe(SEEDS[1]).data
    for data in (jpeg(keep_rgb=True), encode(picture().convert("CMYK")), jpeg(xmp=b'tiff:Orientation="6"')):
        assert probe(data) is None


@pytest.mark.parametrize("data", SEEDS, ids=range(len(SEEDS)))
def test_every_cut_is_noticed(data):
    for length in range(3, len(data)):
        with pytest.raises(BadImageError, match="truncated"):
            probe(data[:length])


def test_a_lost_restart_interval_is_noticed():
    data = SEEDS[3]
    with pytest.raises(BadImageError, match="stray marker"):
        probe(data[: data.index(b"\xff\xd1")] + data[data.index(b"\xff\xd2") :])


def check_against_pillow(data):
    """Whatever the probe passes, Pillow decodes too, to the same upright picture with and without the metadata."""
    try:
        found = probe(data)
    except BadImageError:
        return
    if found is not None and found.height * found.width < 10**6:
        original, plain = (decode(open_image(content)) for content in (data, found.data))
        assert original.size == (found.width, found.height)
        assert original.tobytes() == plain.tobytes()


@pytest.mark.filterwarnings("ignore::UserWarning")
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
    check_against_pillow(data)
