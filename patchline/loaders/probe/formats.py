"""Telling image formats apart by their first bytes."""

import re

HEAD_BYTES = 64
SHARD_EXTENSIONS = frozenset(
    {"jpg", "jpeg", "jpe", "jfif", "mpo", "png", "apng", "gif", "webp", "avif", "heic", "heif", "hif", "jxl"}
    | {"tif", "tiff", "bmp", "jp2", "j2k", "j2c", "jpf", "jpx", "pbm", "pgm", "ppm", "pnm", "qoi"}
)
# These make a file an input, but not a member of a shard, where saved positions count the members of the kinds above.
LOOSE_EXTENSIONS = frozenset({"tga", "ico", "dds"})
_EXTENSIONS = SHARD_EXTENSIONS | LOOSE_EXTENSIONS

# Pillow's names. AVIF comes before HEIF, with which it shares the brands mif1 and msf1.
_SIGNATURES = {
    "JPEG": rb"\xff\xd8\xff",
    "PNG": rb"\x89PNG\r\n\x1a\n",
    "GIF": rb"GIF8[79]a",
    "WEBP": rb"RIFF....WEBP",
    "AVIF": rb"....ftyp(?:(?:mif1|msf1)(?:....)+?)?avi[fs]",
    "HEIF": rb"....ftyp(?:hei[cxms]|hev[cxms]|mif1|msf1)",
    "TIFF": rb"II[*+]\0|MM\0[*+]",
    "BMP": rb"BM.{12}[\x0c\x28\x34\x38\x40\x6c\x7c]\0\0\0",
    "JPEG2000": rb"\0\0\0\x0cjP  \r\n\x87\n|\xff\x4f\xff\x51",
    "PPM": rb"P[1-6]\s+(?:#|\d+\s+\d)",
    "QOI": rb"qoif",
    "JXL": rb"\xff\x0a|\0\0\0\x0cJXL \r\n\x87\n",
}
_ANY = re.compile(b"|".join(b"(?P<%s>%s)" % (name.encode(), rule) for name, rule in _SIGNATURES.items()), re.DOTALL)


def sniff(data: bytes) -> str | None:
    """Pillow's name for the common format that `data` starts as, if there is one."""
    match = _ANY.match(data, 0, HEAD_BYTES)
    return match.lastgroup if match else None


def has_image_extension(name: str, extensions: frozenset[str] = _EXTENSIONS) -> bool:
    _, dot, extension = name.rpartition(".")
    return bool(dot) and extension.lower() in extensions


def is_named_as_image(path: str, extensions: frozenset[str] = _EXTENSIONS) -> bool:
    """Whether a name alone makes a file an input. A hidden one, such as macOS's `._photo.jpg`, does not."""
    return has_image_extension(path, extensions) and not path.rpartition("/")[2].startswith(".")


def why_not_an_image(data: bytes) -> str:
    """The reject's reason for a file in no known format."""
    start = data[:512].removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if not data:
        return "empty: the file has no bytes"
    if start.startswith(b"<"):
        return "not an image: it holds HTML or XML, often an error page saved by a failed download"
    if start.startswith(b"version https://git-lfs"):
        return "not an image: it is a Git LFS pointer. Run `git lfs pull`"
    return f"not an image: no supported format starts with the bytes {data[:8].hex(' ')}"
