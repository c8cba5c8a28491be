"""A loader's saved state: its format, and the checks that it belongs to this data set and these settings."""

import hashlib
import warnings
import zlib
from collections.abc import Mapping
from typing import Any, Literal

import pydantic

from patchline.configs.job import INPUT_RULES
from patchline.errors import BadImageError, PatchlineError, first_problem
from patchline.loaders.probe.formats import LOOSE_EXTENSIONS, has_image_extension
from patchline.loaders.sample import Reject, Sample, read_bytes
from patchline.loaders.sources.base import Listed, Shard, Source
from patchline.loaders.sources.members import head_of
from patchline.loaders.sources.mixture import Mixture
from patchline.loaders.sources.subsets import ShardSubset, StreamSubset
from patchline.loaders.window import files_of

_SPOT_CHECKS = 8
_CHECKED_BYTES = 2**18


class DataSet(pydantic.BaseModel):
    """What tells one source from another, wherever it is stored."""

    names: str  # a hash of the ids, or of the shards' names and sizes
    spot_checks: list[int]  # checksums of a few images
    members: list["DataSet"] = []  # only in a mixture, whose own two fields are empty
    rules: dict[str, Any] = {}  # the settings that decide what one input is, where they are not the defaults

    @classmethod
    def of(cls, source: Source, max_file_bytes: int) -> "DataSet":
        if isinstance(source, Mixture):
            return cls(names="", spot_checks=[], members=[cls.of(x, max_file_bytes) for x in source.members])
        names = hashlib.sha256()
        for part in source.parts:
            if isinstance(part, Listed):
                names.update(ascii([item.id for item in part.items]).encode())
            else:
                names.update(ascii((part.name, _size(part)) if isinstance(part, Shard) else part.count).encode())
            if isinstance(part, Shard) and part.rules:  # A list may join sources that were opened under other rules.
                names.update(ascii(sorted(part.rules.items())).encode())
            if isinstance(part, ShardSubset | StreamSubset):
                names.update(part.digest().encode())
        items = source.items if isinstance(source, Listed) else []
        spots = items[:: len(items) // _SPOT_CHECKS + 1]
        checksums = [_checksum(item, max_file_bytes, has_videos=source.media != "images") for item in spots]
        return cls(names=names.hexdigest()[:32], spot_checks=checksums, rules=dict(source.rules))

    def matches(self, other: "DataSet") -> bool:
        """Whether this is the same data set. Mending a few files does not make it another."""
        changed = sum(ours != theirs for ours, theirs in zip(self.spot_checks, other.spot_checks, strict=False))
        same_members = len(self.members) == len(other.members) and all(
            map(DataSet.matches, self.members, other.members)
        )
        is_listed_alike = self.names == other.names and self.rules == other.rules
        return is_listed_alike and 2 * changed <= len(self.spot_checks) and same_members

    def other_rules(self, other: "DataSet") -> list[str]:
        """Word each rule that this data set or one of its members has, where `other` has another."""
        ours, theirs = INPUT_RULES | self.rules, INPUT_RULES | other.rules
        found = [f"{key}={ours[key]}, not {theirs.get(key)}" for key in ours if ours[key] != theirs.get(key)]
        found += (text for texts in map(DataSet.other_rules, self.members, other.members) for text in texts)
        return list(dict.fromkeys(found))


def _size(shard: Shard) -> int | None:
    try:
        return shard.file.size()
    except OSError:
        return None


def _checksum(item: Sample | Reject, limit: int, *, has_videos: bool) -> int:
    """A checksum of a sample's images. Among videos, which may be huge, it covers only the start of each file."""
    checksum = 0
    try:
        for file in files_of(item):
            data = head_of(file, _CHECKED_BYTES) if has_videos else read_bytes(Sample(item.id, file), limit)
            checksum = zlib.crc32(data, checksum)
    except BadImageError:
        return 0
    return checksum


class Cuts(pydantic.BaseModel):
    """How an evaluation pass was cut into steps. Its ranks need not keep pace, so each one's state is its own."""

    rank: int
    world_size: int
    batch_size: int | None
    max_patches: int | None


class State(pydantic.BaseModel):
    """Format 1. `consumed`, `last_id` and `within` are those of a `Position`."""

    format_version: Literal[1]
    data_set: DataSet
    order: dict[str, Any]
    epoch: pydantic.NonNegativeInt
    consumed: pydantic.NonNegativeInt
    last_id: str | None
    within: pydantic.NonNegativeInt
    cuts: Cuts | None = None  # only without even steps, and not in the states of 0.1.0


def parse_state(stored: Mapping[str, Any]) -> State:
    try:
        return State.model_validate(stored)
    except pydantic.ValidationError as error:
        key, cause = first_problem(error)
        raise PatchlineError(
            f"this is not a loader's state ({key or 'it'}: {cause}): "
            "pass what state_dict() returned, or upgrade patchline if a later version saved it"
        ) from None


def check_order(state: State, name: str, data_set: DataSet, terms: Mapping[str, Any]) -> None:
    """Refuse a state that does not fit the data set of the source `name`, or the order's `terms`."""
    if rules := state.data_set.other_rules(data_set):
        raise PatchlineError(
            f"the state was saved with {'; '.join(rules)}. Use the same, or start an epoch with set_epoch instead"
        )
    if not state.data_set.matches(data_set):
        raise PatchlineError(
            f"the state is from another data set or subset than {name}, or files were added or removed since. "
            f"To go on with this one from the start of an epoch, call set_epoch({state.epoch + 1}) instead"
        )
    saved, current = ({"world_size": 1, **order} for order in (state.order, terms))
    keys = saved.keys() & current.keys() if state.consumed else {"shuffle", "seed", "weights"} & current.keys()
    if different := [
        f"{key}={saved.get(key)}, not {current[key]}" for key in sorted(keys) if saved.get(key) != current[key]
    ]:
        raise PatchlineError(
            f"the state was saved with {'; '.join(different)}. Use the same, or start an epoch with set_epoch instead"
        )


def without_loose_formats(source: Source) -> Listed | None:
    """The source as 0.1.0 listed it, which passed over TGA, ICO and DDS files. None if that is no different."""
    if not isinstance(source, Listed) or source.rules:
        return None
    items = [item for item in source.items if not has_image_extension(item.id, LOOSE_EXTENSIONS)]
    left_out = len(source.items) - len(items)
    return Listed(source.name, items, source.skipped + left_out) if left_out else None


def check_cuts(state: State, current: Cuts, is_even: bool) -> None:
    """Refuse an evaluation state from which these ranks and batches would lose or repeat images."""
    saved = state.cuts
    if saved is None:
        if state.consumed and current.world_size > 1 and not is_even:
            warnings.warn(
                "this state does not say how many ranks saved it: unless they were all at the same step, resuming "
                "with another world_size or batch_size loses and repeats images",
                stacklevel=3,
            )
        return
    if state.within:  # That counts one rank's inputs of one step.
        keys = list(Cuts.model_fields)
    elif state.consumed and saved.world_size > 1:  # Each rank may have stopped at another step.
        keys = ["world_size", "batch_size", "max_patches"]
    else:
        return
    different = [
        f"{key}={getattr(saved, key)}, not {getattr(current, key)}"
        for key in keys
        if getattr(saved, key) != getattr(current, key)
    ]
    if state.within and is_even:
        different.append("even_steps=False, not True")
    if different:
        raise PatchlineError(
            f"the state was saved in the middle of an evaluation pass with {'; '.join(different)}, so images would be "
            "lost or repeated. Use the same, or start an epoch with set_epoch instead"
        )
