"""WebDataset tar shards: images with their sidecars, which may come in any order."""

from collections import defaultdict
from collections.abc import Iterator

from patchline.errors import BadImageError, PatchlineError
from patchline.io.files import unreadable
from patchline.loaders import native
from patchline.loaders.probe.formats import HEAD_BYTES, is_named_as_image, sniff
from patchline.loaders.sample import Reject, Sample, as_id
from patchline.loaders.sources.base import Shard
from patchline.loaders.sources.tar_archive import Archive, Member, index

_SIDECARS = ("cls", "txt", "json")
_MAX_SIDECAR_BYTES = 2**24
_IMAGES_AT_ONCE, _SMALL_SIDECAR_BYTES = 256, 2**16  # whose sidecars one call reads, if they are small
_Sidecars = dict[str, dict[str, Member]]  # by the name before the extension, then by the extension


class TarShard(Shard):
    """An image's id is `shard name/member name`."""

    def measure(self) -> int:
        """How many inputs it has. Every rank must find the same number, so what may be a passing failure is raised."""
        try:
            archive = Archive(self.file)
            members, damage = index(archive)
        except Exception as error:
            raise PatchlineError(f"{self.name} cannot be counted ({unreadable(error)}): check your access") from error
        if archive.lost_connection:
            raise PatchlineError(f"{self.name} cannot be counted ({archive.cut_short_by}): try again")
        return sum(_is_image(name, member) for name, member in members) + len(damage)

    def __iter__(self) -> Iterator[Sample | Reject]:
        try:
            archive = Archive(self.file)
            members, damage = index(archive)
        except Exception as error:
            yield Reject(self.name, unreadable(error))
            return
        sidecars: _Sidecars = defaultdict(dict)
        images = []
        for name, member in members:
            key, _, extension = name.rpartition(".")
            if extension.lower() in _SIDECARS:
                sidecars[key][extension.lower()] = member
            elif _is_image(name, member):
                images.append((name, member))
        self.skipped = len(members) - len(images) - sum(map(len, sidecars.values()))
        for start in range(0, len(images), _IMAGES_AT_ONCE):
            yield from self._samples(images[start : start + _IMAGES_AT_ONCE], sidecars)
        for offset, reason in damage:
            yield Reject(f"{self.name}@{offset}", reason)

    def _samples(self, images: list[tuple[str, Member]], sidecars: _Sidecars) -> Iterator[Sample | Reject]:
        chosen = [_sidecars_of(name, sidecars) for name, _ in images]
        needed = [sidecar for own in chosen for sidecar in own.values()]
        ranges = [sidecar.range for sidecar in needed]
        contents, _ = native.Reader().read_ranges(ranges, _SMALL_SIDECAR_BYTES, inspect=False)
        known = {member: data.tobytes() for member, data in zip(needed, contents, strict=True) if data is not None}
        for (name, member), own in zip(images, chosen, strict=True):
            id_ = f"{self.name}/{as_id(name)}"
            try:
                yield Sample(id_, member, {key: _column(key, x, known.get(x)) for key, x in own.items()})
            except BadImageError as error:
                yield Reject(id_, str(error))


def _is_image(name: str, member: Member) -> bool:
    if name.rpartition(".")[2].lower() in _SIDECARS:
        return False
    return is_named_as_image(name) or bool(sniff(member.archive.read(member.offset, min(member.size, HEAD_BYTES))))


def _sidecars_of(name: str, sidecars: _Sidecars) -> dict[str, Member]:
    """`a.left.jpg` takes `a.left.jpg.txt`, or else `a.left.txt`, or else `a.txt`."""
    chosen: dict[str, Member] = {}
    folder, slash, key = name.rpartition("/")
    while key:
        for extension, member in sidecars.get(folder + slash + key, {}).items():
            chosen.setdefault(extension, member)
        key = key.rpartition(".")[0]
    return chosen


def _column(extension: str, sidecar: Member, content: bytes | None) -> int | str:
    if sidecar.size > _MAX_SIDECAR_BYTES:
        raise BadImageError(f"too large: its .{extension} sidecar has over {_MAX_SIDECAR_BYTES:,} bytes")
    text = (content or sidecar.read(_MAX_SIDECAR_BYTES)).decode("utf-8", "backslashreplace").removeprefix("\ufeff")
    if extension != "cls":
        return text
    text = text.strip()
    return int(text) if text.removeprefix("-").isdecimal() and len(text) < 19 else text
