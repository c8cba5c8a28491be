"""Masks that are files of their own, as `x.mask.png` is beside `x.jpg`. `source.mask_column` names them."""

from collections.abc import Iterable, Mapping
from typing import TypeVar

from patchline.errors import BadImageError
from patchline.loaders.sample import Reject, Sample
from patchline.loaders.sources import sidecars
from patchline.loaders.sources.members import Member

T = TypeVar("T")


def mask_key(name: str, column: str) -> str | None:
    """`x` if the name is `x.COLUMN.png`, with any extension, or `x.COLUMN`. None if it is no mask's."""
    for stem in (name.rpartition(".")[0], name):
        if stem.endswith(f".{column}"):
            return stem.removesuffix(f".{column}")
    return None


def pair_masks(files: Mapping[str, T], column: str) -> dict[str, T | None]:
    """Map the name of each file that is no mask to its mask, which it finds as it does a sidecar."""
    keys = {name: mask_key(name, column) for name in files}
    masks = {key: {column: files[name]} for name, key in keys.items() if key is not None}
    return {name: sidecars.of_image(name, masks).get(column) for name, key in keys.items() if key is None}


def used_masks(masks: Iterable[T | None]) -> int:
    """How many different masks some images have."""
    return len({id(mask) for mask in masks if mask is not None})


def with_mask(item: Sample | Reject, column: str, mask: Member | None) -> Sample | Reject:
    """The sample with the bytes of its mask, which is a member of an archive, under `column`."""
    if mask is None or isinstance(item, Reject):
        return item
    if mask.range[2] > sidecars.MAX_SIDECAR_BYTES:
        return Reject(item.id, f"too large: its mask has over {sidecars.MAX_SIDECAR_BYTES:,} bytes. Store it as a PNG")
    try:
        return Sample(item.id, item.image, {**item.metadata, column: mask.read(sidecars.MAX_SIDECAR_BYTES)})
    except BadImageError as error:
        return Reject(item.id, f"{error} (its mask)")
