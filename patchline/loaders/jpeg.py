"""What a JPEG's markers show: its size and orientation, damage, and whether DALI decodes it as Pillow would.

Both decoders turn a cut or corrupted scan into grey or garbage without an error, so the scan is checked here.
"""

import functools
import operator
import struct
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from patchline.errors import BadImageError

_SOF0, _SOF1, _SOF2, _DHT, _RST0, _EOI, _SOS, _DQT, _DRI = 0xC0, 0xC1, 0xC2, 0xC4, 0xD0, 0xD9, 0xDA, 0xDB, 0xDD
_APP0, _APP1, _APP14, _COM = 0xE0, 0xE1, 0xEE, 0xFE
_NOTES = frozenset({*range(_APP0, _APP0 + 16), _COM})
_HEADER_SEGMENTS = _NOTES | {_SOF0, _SOF1, _SOF2, _DHT, _DQT, _DRI, _SOS}
_BETWEEN_SCANS = _NOTES | {_DHT, _SOS, _DQT, _DRI, 0xDC}
_ORDINARY_SAMPLING = {b"\x11\x11\x11", b"\x21\x11\x11", b"\x22\x11\x11", b"\x11"}  # 4:4:4, 4:2:2, 4:2:0, grey
_YCBCR_IDS = {b"\1\2\3", b"\0\1\2"}
_CODE_SPACE = tuple(1 << bits for bits in range(15, -1, -1))
_ORIENTATION = 0x0112
_TYPE_BYTES = {1: 1, 2: 1, 3: 2, 4: 4, 6: 1, 7: 1, 8: 2, 9: 4, 11: 4, 13: 4}  # Other TIFF types take 8.
_TRUNCATED = "truncated: the JPEG ends before its end-of-image marker"


class OrdinaryJpeg(NamedTuple):
    height: int  # once upright
    width: int
    subsampled: bool  # its chroma
    data: bytes  # with no metadata but the orientation, so that DALI cannot read it differently
    turned: bool = False


@dataclass(slots=True)
class _Header:
    frame: bytes = b""
    progressive: bool = False
    restarts: bool = False
    ordinary: bool = True
    tables: set[int] = field(default_factory=set)  # 0x0n DC, 0x1n AC, 0x2n quantisation
    app1: list[tuple[int, int]] = field(default_factory=list)
    scan: bytes = b""
    scan_start: int = 0
    finished_coefficients: int = 0

    def add_tables(self, marker: int, body: bytes) -> None:
        tables = _table_ids(marker, body)
        self.ordinary &= bool(tables)
        self.tables.update(tables)

    def add_scan(self, scan: bytes) -> None:
        """The file stays ordinary if the scan's parameters are legal and its tables are defined."""
        if len(scan) < 6 or len(scan) != 4 + 2 * scan[0]:
            self.ordinary = False
            return
        ids, selectors, (first, last, bits) = scan[1:-3:2], scan[2:-3:2], scan[-3:]
        previous, shift = divmod(bits, 16)
        if self.progressive:
            band = last == 0 if first == 0 else first <= last < 64 and len(ids) == 1
            self.ordinary &= band and previous in (0, shift + 1) and shift <= 13 and ids in self.frame[6::3]
        else:
            self.ordinary &= (first, last, bits) == (0, 63, 0) and ids == self.frame[6::3]
        needed = {0x20 + slot for slot in self.frame[8::3]}
        needed.update(selector >> 4 for selector in selectors if first == previous == 0)
        needed.update(0x10 | selector & 15 for selector in selectors if last > 0)
        self.ordinary &= needed <= self.tables and max(selectors) < 0x40
        self.finished_coefficients += 0 if shift else len(ids) * (last - first + 1)


def probe_jpeg(data: bytes, last_marker: int) -> OrdinaryJpeg | None:
    """None leaves the file to Pillow. Raises BadImageError for damage.

    After `last_marker`, the only marker is a closing end-of-image. It is the file's length if no such offset is known.
    """
    header = _read_header(data)
    if header is None:
        return None
    frame = header.frame
    if frame[0] != 8:
        raise BadImageError(
            f"unsupported: a {frame[0]}-bit JPEG, which Pillow cannot read either. Convert it to 8 bits"
        )
    if last_marker >= header.scan_start or header.scan_start + 2 > len(data):
        _check_scans(data, header, several_scans=header.progressive or header.scan[0] != frame[5])
    height, width = struct.unpack_from(">HH", frame, 1)
    if not (height and width and _is_ordinary(header)):
        return None
    subsampled = frame[7] != 0x11
    if not header.app1:
        return OrdinaryJpeg(height, width, subsampled, data)
    orientation = _orientation([data[start + 4 : end] for start, end in header.app1])
    if orientation is None:
        return None
    edges = [2, *(edge for span in header.app1 for edge in span), len(data)]
    kept = (memoryview(data)[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True))
    plain = b"".join((b"\xff\xd8", _exif_segment(orientation), *kept))
    upright = (width, height) if orientation >= 5 else (height, width)
    return OrdinaryJpeg(*upright, subsampled, plain, orientation != 1)


def _read_header(data: bytes) -> _Header | None:
    """The segments up to the first scan, or None if they are not laid out in the plain way."""
    header, at = _Header(), 2
    while True:
        if at + 4 > len(data):
            raise BadImageError(_TRUNCATED)
        marker, end = data[at + 1], at + 2 + (data[at + 2] << 8 | data[at + 3])
        if data[at] != 0xFF or end < at + 4 or marker not in _HEADER_SEGMENTS:
            return None
        if end > len(data):
            raise BadImageError(_TRUNCATED)
        if marker == _APP1:
            header.app1.append((at, end))
        elif marker == _APP14:  # Adobe's: any transform but 1 means that the channels are not YCbCr.
            header.ordinary &= data[at + 4 : at + 9] != b"Adobe" or data[at + 15 : at + 16] == b"\1"
        elif marker in (_DHT, _DQT):
            header.add_tables(marker, data[at + 4 : end])
        elif marker in (_SOF0, _SOF1, _SOF2) and not header.frame:
            header.frame, header.progressive = data[at + 4 : end], marker == _SOF2
        elif marker == _DRI and end == at + 6:
            header.restarts = data[at + 4 : end] != b"\0\0"
        elif marker == _SOS:
            frame, scan = header.frame, data[at + 4 : end]
            header.scan, header.scan_start = scan, end
            whole = len(frame) > 6 and len(frame) == 6 + 3 * frame[5] and len(scan) > 4 and len(scan) == 4 + 2 * scan[0]
            if whole:
                header.add_scan(scan)
            return header if whole else None
        elif marker not in _NOTES:
            return None
        at = end


@functools.lru_cache(maxsize=1024)
def _table_ids(marker: int, body: bytes) -> tuple[int, ...]:
    """The tables that a segment defines; none if any is malformed, or is a 16-bit quantisation table."""
    if marker == _DQT:
        return () if len(body) % 65 or max(body[::65], default=4) > 3 else tuple(0x20 | slot for slot in body[::65])
    found, at = [], 0
    while at < len(body):
        counts = body[at + 1 : at + 17]
        end = at + 17 + sum(counts)
        overfull = sum(map(operator.mul, counts, _CODE_SPACE)) >= 1 << 16
        if body[at] & 0xEC or end > min(len(body), at + 17 + 256) or overfull:
            return ()
        if body[at] < 0x10 and max(body[at + 17 : end], default=0) > 15:
            return ()
        found.append(body[at])
        at = end
    return tuple(found)


def _is_ordinary(header: _Header) -> bool:
    ids, sampling = header.frame[6::3], header.frame[7::3]
    complete = header.finished_coefficients == 64 * len(ids)  # libjpeg smooths an unfinished progression.
    return header.ordinary and complete and sampling in _ORDINARY_SAMPLING and (len(ids) == 1 or ids in _YCBCR_IDS)


def _check_scans(data: bytes, header: _Header, several_scans: bool) -> None:
    """Inside a scan, 0xFF is followed by 0 or by the next restart marker. Whatever follows the image is ignored."""
    stream = np.frombuffer(data, np.uint8, offset=header.scan_start)
    positions = (stream[:-1] == 0xFF).nonzero()[0]
    codes = stream[1:][positions]
    markers = (codes != 0) & (codes != 0xFF)
    restarts, next_restart, segment_end = header.restarts, 0, 0
    for at, code in zip((positions[markers] + header.scan_start).tolist(), codes[markers].tolist(), strict=True):
        if at < segment_end:
            continue
        if code == _EOI:
            return
        if restarts and code == _RST0 + next_restart:
            next_restart = (next_restart + 1) % 8
            continue
        segment_end, next_restart = at + 2 + int.from_bytes(data[at + 2 : at + 4]), 0
        expected = code in (_BETWEEN_SCANS if several_scans else _NOTES)
        if expected and several_scans and max(segment_end, at + 4) >= len(data):
            break
        if not expected or (code != _SOS and data[segment_end : segment_end + 1] != b"\xff"):
            raise BadImageError(f"damaged: the JPEG's image data has a stray marker at byte {at}")
        if code == _SOS:
            header.add_scan(data[at + 4 : segment_end])
        elif code == _DHT:
            header.add_tables(code, data[at + 4 : segment_end])
        else:
            header.ordinary = False
            restarts |= code == _DRI
    raise BadImageError(_TRUNCATED)


def _orientation(segments: list[bytes]) -> int | None:
    """The orientation in APP1 segments, or None where it takes Pillow to say: in XMP alone, or oddly stored."""
    blocks = [segment[6:] for segment in segments if segment.startswith(b"Exif\0\0")]
    if len(blocks) > 1:
        return None
    for tiff in blocks:
        order = {b"II*\0": "<", b"MM\0*": ">"}.get(tiff[:4])
        if order is None or len(tiff) < 8:
            return None
        first = struct.unpack_from(f"{order}I", tiff, 4)[0] + 2
        end = first + 12 * int.from_bytes(tiff[first - 2 : first], "little" if order == "<" else "big")
        if end > len(tiff):
            return None
        entries = list(struct.iter_unpack(f"{order}HHII", tiff[first:end]))
        places = [index for index, entry in enumerate(entries) if entry[0] == _ORIENTATION]
        if places:
            # Pillow gives up at a tag whose value lies outside the block, and so misses an orientation after it.
            sizes = [(_TYPE_BYTES.get(kind, 8) * count, offset) for _, kind, count, offset in entries[: places[0]]]
            cut_off = any(size > 4 and offset + size > len(tiff) for size, offset in sizes)
            if cut_off or len(places) > 1 or entries[places[0]][1:3] != (3, 1):
                return None
            (value,) = struct.unpack_from(f"{order}H", tiff, first + 12 * places[0] + 8)
            return value if 1 <= value <= 8 else 1
    return None if any(b"tiff:Orientation" in segment for segment in segments) else 1


@functools.cache
def _exif_segment(orientation: int) -> bytes:
    body = b"Exif\0\0MM\0*" + struct.pack(">IHHHIH2xI", 8, 1, _ORIENTATION, 3, 1, orientation, 0)
    return b"" if orientation == 1 else struct.pack(">BBH", 0xFF, _APP1, len(body) + 2) + body
