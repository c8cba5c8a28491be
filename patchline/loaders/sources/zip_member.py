"""Reading one member of a zip file. extension/zip.c does the same for many local ones, and leaves its failures here."""

import struct
import zipfile
import zlib

from patchline.errors import BadImageError
from patchline.io.files import File, check_length, unreadable
from patchline.io.remote_files import RemoteFile
from patchline.loaders.sources.media import Kinds
from patchline.loaders.sources.members import Member

ENCRYPTED, OVERLAPPING = -1, -2  # These stand in place of a compression method.
_READABLE = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
_REFUSALS = {
    ENCRYPTED: "unsupported: this member of the zip file is encrypted. Unpack it with its password",
    OVERLAPPING: "damaged: this member of the zip file shares its bytes with another, as those of a zip bomb do",
}
_DAMAGED = "damaged: this member of the zip file fails its checksum or does not unpack"
_LOCAL_HEADER = struct.Struct("<4s22xHH")  # the signature, and the lengths of the name and of the extra field
_USUAL_HEADER_BYTES = 1024
_PACKED_HEAD_BYTES = 4096  # enough of a deflated member to give its first bytes


class ZipMember(Member):
    """A member of the zip file `archive`. It keeps nothing open, so there can be any number, in any process.

    Its `range` is the file's path, the offset of its header, its size, its packed size, its method and its CRC.
    """

    __slots__ = ()
    archive: File

    def read(self, limit: int) -> bytes:
        _, _, size, packed_size, method, crc = self.range
        if method not in _READABLE:
            unknown = f"unsupported: zip's compression method {method}. Unpack the file, or pack it with `zip -r`"
            raise BadImageError(_REFUSALS.get(method, unknown))
        check_length(size, limit)
        if packed_size > 2 * size + 1024:  # Deflate never adds so much.
            raise BadImageError(_DAMAGED)
        data = self._unpack(packed_size, size + 1)
        if len(data) != size or zlib.crc32(data) != crc:
            raise BadImageError(_DAMAGED)
        return data

    def stamp(self) -> str:
        _, _, size, _, _, crc = self.range
        return f"{size}:{crc}"

    def place(self) -> tuple[str, int, int] | None:
        path, offset, size, _, method, _ = self.range
        if self.remote or method != zipfile.ZIP_STORED:
            return None
        try:
            signature, name_length, extra_length = _LOCAL_HEADER.unpack(self._read(offset, _LOCAL_HEADER.size))
        except (struct.error, BadImageError):  # Reading it then gives the reject.
            return None
        start = offset + _LOCAL_HEADER.size + name_length + extra_length
        return (path, start, size) if signature == b"PK\3\4" else None

    def head(self, count: int) -> bytes:
        _, _, _, packed_size, method, _ = self.range
        if method not in _READABLE:
            return self.read(0)  # This raises the reason.
        return self._unpack(min(packed_size, 2 * count + _PACKED_HEAD_BYTES), count)[:count]

    def starts_as(self, kinds: Kinds) -> bool:
        """Whether its first bytes make it an input."""
        try:
            return self.range[4] in _READABLE and bool(kinds.sniff(self.head(kinds.head_bytes)))
        except BadImageError:  # It may be one, and reading it gives the reject.
            return True

    def _unpack(self, packed_size: int, max_size: int) -> bytes:
        """Unpack the member's first `packed_size` bytes. One read nearly always gets both them and its header."""
        _, offset, _, _, method, _ = self.range
        data = self._read(offset, _USUAL_HEADER_BYTES + packed_size)
        try:
            signature, name_length, extra_length = _LOCAL_HEADER.unpack_from(data)
            if signature != b"PK\3\4":
                raise BadImageError(_DAMAGED)
            start = _LOCAL_HEADER.size + name_length + extra_length
            is_complete = start <= _USUAL_HEADER_BYTES
            data = data[start : start + packed_size] if is_complete else self._read(offset + start, packed_size)
            return data if method == zipfile.ZIP_STORED else zlib.decompressobj(-15).decompress(data, max_size)
        except (struct.error, zlib.error) as error:
            raise BadImageError(_DAMAGED) from error

    def _read(self, offset: int, size: int) -> bytes:
        try:
            end = min(offset + size, self.archive.size() or offset + size)
            if not 0 <= offset < end:
                return b""
            if isinstance(self.archive, RemoteFile):
                return self.archive.range(offset, end)
            with self.archive.open() as stream:
                stream.seek(offset)
                return stream.read(end - offset)
        except Exception as error:
            raise BadImageError(unreadable(error)) from error


class RemoteZipMember(ZipMember):
    """A member that takes a request to read. Its `range` has no path."""

    __slots__ = ()
    remote = True
