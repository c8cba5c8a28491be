"""The `images` of a call: how they group into samples, and what transformers would see in each."""

import os
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from patchline.errors import BadImageError, PatchlineError
from patchline.loaders.pixels import Pixels
from patchline.loaders.probe.pillow_header import blame_the_file, orientation_of
from patchline.loaders.sample import Reject, Sample
from patchline.loaders.sources.in_memory import is_in_memory, is_stack
from patchline.loaders.sources.streams import as_item, path_as_id


class NamedImage(NamedTuple):
    """An image as the caller gave it, with what an error calls it: its path, or its place among the arguments."""

    name: str
    image: Any

    @property
    def is_array(self) -> bool:
        """Whether the image is an array or a tensor of pixels. One with a single axis holds an encoded file."""
        return isinstance(self.image, np.ndarray | torch.Tensor) and self.image.ndim != 1

    @property
    def is_file(self) -> bool:
        """Whether the image is still encoded: a path, a URL, bytes or a file object."""
        return not self.is_array and not isinstance(self.image, Image.Image)


def group_images(images: Any) -> tuple[list[list[NamedImage]], bool]:
    """Return each sample's images, and whether the caller has grouped them. If not, each image is a sample."""
    if not _is_list(images):
        return [[_named(images, "images")]], False
    samples = [
        [_named(image, f"images[{at}][{place}]") for place, image in enumerate(entry)]
        if _is_list(entry)
        else [_named(entry, f"images[{at}]")]
        for at, entry in enumerate(images)
    ]
    if not any(samples):
        raise PatchlineError("images has no image: give at least one")
    return samples, any(map(_is_list, images))


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple) or is_stack(value)


def _named(image: Any, place: str) -> NamedImage:
    if isinstance(image, str | os.PathLike):
        return NamedImage(path_as_id(os.fspath(image)), image)
    if not is_in_memory(image):
        raise PatchlineError(
            f"{place} is a {type(image).__name__}, but must be a PIL image, an array, a tensor, a path, a URL, "
            "encoded bytes or a binary file object"
        )
    return NamedImage(place, image)


def count_channels(image: Any) -> int | None:
    """Count an array's channels, which come first or last. None if its shape is not that of one image."""
    if image.ndim != 3:
        return 1 if image.ndim == 2 else None
    counts = [side for side in (image.shape[0], image.shape[2]) if side in (1, 3, 4)]
    return counts[0] if len(counts) == 1 else None


def as_sample(images: list[NamedImage], index: int, whitens: bool) -> Sample | Reject:
    """Make the sample at `index` of a call. With `whitens`, the transparent parts of decoded images become white."""
    name = images[0].name if len(images) == 1 else f"images[{index}]"
    try:
        seen = [_as_transformers_sees(named, whitens) for named in images]
    except BadImageError as error:
        return Reject(name, str(error))
    return as_item(Sample(name, seen[0] if len(seen) == 1 else seen), index)


def _as_transformers_sees(named: NamedImage, whitens: bool) -> Any:
    """Unlike a loader, transformers does not turn a PIL image upright, and `do_convert_rgb` puts it on white."""
    image = named.image
    if isinstance(image, str | os.PathLike):
        return os.path.expanduser(image)
    if whitens and named.is_array and count_channels(image) == 4 and image.dtype in (np.uint8, torch.uint8):
        rgba = image.numpy(force=True) if isinstance(image, torch.Tensor) else image
        image = Image.fromarray(np.moveaxis(rgba, 0, 2) if len(rgba) == 4 else rgba)
    if not isinstance(image, Image.Image) or _is_closed_unread(image):
        return image
    with blame_the_file(image.format or "PIL image"):
        if whitens and image.has_transparency_data:
            return Pixels(Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")))
        if orientation_of(image.getexif()) == 1:
            return image
        image.load()
    return Pixels(image)


def _is_closed_unread(image: Image.Image) -> bool:
    """Whether a PIL image's file was closed before its pixels were loaded. `as_item` has the message for that."""
    return bool(getattr(image, "tile", None)) and getattr(image, "fp", None) is None
