"""Telling video containers apart by their first bytes, and whether a file is as long as its container says."""

import re
from collections.abc import Callable

from patchline.errors import BadImageError
from patchline.loaders.probe.formats import sniff, why_not_an_image

HOW_TO_INCLUDE_VIDEOS = "To include videos, set media (--media) to video or all"
VIDEO_HEAD_BYTES = 512
VIDEO_EXTENSIONS = frozenset(
    {"mp4", "m4v", "mov", "qt", "3gp", "3g2", "mkv", "webm", "avi", "flv", "f4v", "ogv", "wmv", "asf"}
    | {"ts", "mts", "m2ts", "mpg", "mpeg", "vob", "mxf"}
)

# The names are those of FFmpeg's demuxers, and no other demuxer is ever run. So a playlist cannot be followed.
_SIGNATURES = {
    "mov": rb"....ftyp|\0...(?:moov|free|skip|wide|pnot)|....mdat",
    "matroska": rb"\x1a\x45\xdf\xa3",
    "avi": rb"RIFF....AVI ",
    "flv": rb"FLV\x01",
    "ogg": rb"OggS\0",
    "asf": rb"\x30\x26\xb2\x75\x8e\x66\xcf\x11",
    "mxf": rb"\x06\x0e\x2b\x34\x02\x05\x01\x01\x0d\x01\x02",
    "mpeg": rb"\0\0\x01\xba",
    # Packets of 188 bytes start with a G, and Blu-ray puts 4 bytes before each. The lookahead rules out text.
    "mpegts": rb"(?=.*[\0\xff])(?:(?:G.{187}){2}G|(?:....G.{187}){2}....G)",
}
_ANY = re.compile(b"|".join(b"(?P<%s>%s)" % (name.encode(), rule) for name, rule in _SIGNATURES.items()), re.DOTALL)
# Sound files and Canon's raw photos, which come in the containers of video.
_OTHER_MEDIA = re.compile(rb"....ftyp(?:M4[ABP] |crx )|OggS\0(?!.*\x80theora)(?!.*OVP80)", re.DOTALL)
_PLAYLIST = re.compile(rb"#EXTM3U|ffconcat |file ['\"/]|\[playlist\]|v=0\s|<.*<(?:MPD|smil|asx)\b", re.DOTALL)
_MP4_BOXES = (b"mdat", b"moov", b"moof")
_MOST_BOXES = 2**20
_ASF_FILE_PROPERTIES = bytes.fromhex("a1dcab8c47a9cf118ee400c00c205365")

ReadAt = Callable[[int, int], bytes]  # takes an offset and a length


def demuxer_of(head: bytes) -> str | None:
    """FFmpeg's name for the container that a file starts as, if it is a supported one."""
    match = _ANY.match(head, 0, VIDEO_HEAD_BYTES)
    return match.lastgroup if match and sniff(head) is None else None


def is_video(head: bytes) -> bool:
    """Whether a file starts as a video does. MPEG-TS and Ogg take `VIDEO_HEAD_BYTES` to tell, and the others 64."""
    return demuxer_of(head) is not None and not _OTHER_MEDIA.match(head, 0, VIDEO_HEAD_BYTES)


def why_not_a_video(head: bytes) -> str:
    """The reject's reason for a file in no supported container."""
    if _PLAYLIST.match(head.removeprefix(b"\xef\xbb\xbf").lstrip()):
        return "unsupported: a playlist, which is never followed. Give the videos that it names"
    if name := sniff(head):
        return f"not a video: it is a {name} image"
    return why_not_an_image(head).replace("not an image", "not a video")


def is_cut_short(demuxer: str, read_at: ReadAt, length: int) -> bool:
    """Whether a file of `length` bytes ends before its container does. FFmpeg would take it for a shorter video.

    Raises:
        BadImageError: If it is several MP4 files in a row, of which FFmpeg would drop frames without an error.
    """
    check = _LENGTH_CHECKS.get(demuxer)
    return check is not None and check(read_at, length)


def _mp4_is_cut_short(read_at: ReadAt, length: int) -> bool:
    """Only the boxes that hold or index frames count, since phones append data of their own after the last box."""
    at = 0
    for _ in range(_MOST_BOXES):
        header = read_at(at, 16)
        size = int.from_bytes(header[:4])
        if size == 1:
            size = int.from_bytes(header[8:])
        if size < 8:
            break
        if at and header[4:8] == b"ftyp":
            raise BadImageError("unsupported: it is several MP4 files joined byte for byte. Give them one by one")
        at += size
        if at >= length:
            return at > length and header[4:8] in _MP4_BOXES
    return False


def _matroska_is_cut_short(read_at: ReadAt, length: int) -> bool:
    """A file is a header and a segment. Each has an id of 4 bytes, then a size whose leading zeros give its width."""
    at = 0
    for _ in range(2):
        field = read_at(at + 4, 8)
        if not field:
            return True
        width = 9 - field[0].bit_length()
        unknown = (1 << 7 * width) - 1
        size = int.from_bytes(field[:width]) & unknown
        if size == unknown:  # A live recording states no size.
            return False
        at += 4 + width + size
    return at > length


def _avi_is_cut_short(read_at: ReadAt, length: int) -> bool:
    at = 0
    while (header := read_at(at, 8)).startswith(b"RIFF"):
        size = int.from_bytes(header[4:], "little")
        if size in (0, 2**32 - 1):  # It was written to a pipe.
            return False
        if at + 8 + size > length:
            return True
        at += 8 + size + size % 2
    return False


def _mpegts_is_cut_short(read_at: ReadAt, length: int) -> bool:
    packet_bytes = 188 if read_at(0, 377)[::188] == b"GGG" else 192
    return length % packet_bytes != 0


def _flv_is_cut_short(read_at: ReadAt, length: int) -> bool:
    """Each tag is followed by its length, which its own header of 11 bytes must bear out."""
    tag_bytes = int.from_bytes(read_at(length - 4, 4))
    at = length - 4 - tag_bytes
    return at < 0 or int.from_bytes(read_at(at + 1, 3)) + 11 != tag_bytes


def _ogg_is_cut_short(read_at: ReadAt, length: int) -> bool:
    """A page's header of 27 bytes ends with the number of its segments, and their lengths follow."""
    tail = read_at(max(length - 2**16, 0), 2**16)
    page = tail[tail.rfind(b"OggS\0") :]
    count = int.from_bytes(page[26:27])
    return len(page) < 27 + count + sum(page[27 : 27 + count])


def _asf_is_cut_short(read_at: ReadAt, length: int) -> bool:
    """The header's File Properties object states the file's length, unless its flags mark a broadcast."""
    _, _, properties = read_at(0, 2**16).partition(_ASF_FILE_PROPERTIES)
    is_broadcast = int.from_bytes(properties[72:73]) & 1
    return not is_broadcast and int.from_bytes(properties[24:32], "little") > length


def _mxf_is_cut_short(read_at: ReadAt, length: int) -> bool:
    """The first partition says where the footer starts. Before that come a key, a size, and 24 bytes of fields."""
    size_byte = int.from_bytes(read_at(16, 1))
    fields_at = 17 + max(size_byte - 128, 0)
    return int.from_bytes(read_at(fields_at + 24, 8)) >= length


_LENGTH_CHECKS = {
    "mov": _mp4_is_cut_short,
    "matroska": _matroska_is_cut_short,
    "avi": _avi_is_cut_short,
    "mpegts": _mpegts_is_cut_short,
    "flv": _flv_is_cut_short,
    "ogg": _ogg_is_cut_short,
    "asf": _asf_is_cut_short,
    "mxf": _mxf_is_cut_short,
}
