"""Tell a source that has moved from another source whose files have the same names."""

import os
import shlex
import warnings
from collections.abc import Sequence

from patchline.configs.job import Job, SourceConfig
from patchline.errors import PatchlineError
from patchline.io.files import File
from patchline.io.locations import content_of, within
from patchline.loaders.sample import Sample
from patchline.loaders.sources import open_configured
from patchline.loaders.sources.base import Shard
from patchline.loaders.sources.members import Member
from patchline.loaders.window import files_of
from patchline.pipelines.extract.planning import SourceDiff, SourceInputs
from patchline.pipelines.store.ledger import Ledger
from patchline.text import is_url, without_secrets

_COMPARED_FILES = 8
_COMPARED_BYTES = 2**20


def check_same_source(job: Job, stored: SourceConfig, inputs: SourceInputs, ledger: Ledger, diff: SourceDiff) -> None:
    """Refuse a source in a new place in which most of the ids that the output knows stand for other files."""
    there, here = _locations(stored), _locations(job.source)
    if job.run.moved or not diff.changed or not set(there).isdisjoint(here):
        return
    in_both = len(inputs.images.keys() & ledger.owners.keys()) + len(inputs.shards.keys() & ledger.shards.keys())
    may_replace_all = job.run.refresh and job.run.max_drop == 1
    if may_replace_all or 2 * len(diff.changed) <= in_both:
        return
    if not (there and here):  # A source in memory has no place that could show whether it is the same one.
        if not job.run.refresh:
            warnings.warn(
                f"{len(diff.changed):,} ids of {ledger.folder.name}, such as {diff.changed[0]}, now stand for other "
                "images, and keep their old features. Positions change when a table is shuffled or filtered: give it "
                "an id column, choose another output, or redo them with refresh=True",
                stacklevel=1,
            )
        return
    if _are_copies(stored, inputs, diff.changed):
        return
    old, new = shlex.join(map(_as_typed, there)), shlex.join(map(_as_typed, here))
    raise PatchlineError(
        f"{ledger.folder.name} holds the features of {old}, and {new} has other files under the same ids, such as "
        f"{diff.changed[0]}. To hold both, give the sources as `{old} {new}` with `--refresh --set run.max_drop=1`, "
        "which embeds everything anew under ids that start with their source. With those options and only the new "
        "source, it replaces the old one. If these are the same files, moved or copied without their times, "
        "run once with --set run.moved=true. Or choose another output"
    )


def _locations(source: SourceConfig) -> list[str]:
    """Spell a source's paths so that they do not depend on the working directory."""
    paths = (within(source.root, os.path.expanduser(path)) for path in source.paths)
    return [without_secrets(path).rstrip("/") if is_url(path) else os.path.abspath(path) for path in paths]


def _as_typed(location: str) -> str:
    """Shorten a location within the working directory, since ids start with the path as it is typed."""
    return location.removeprefix(os.getcwd() + os.sep)


def _are_copies(stored: SourceConfig, inputs: SourceInputs, names: Sequence[str]) -> bool:
    """Compare some inputs with those in the old place, because a copy need not keep the times that stamps go by."""
    try:
        originals = SourceInputs(open_configured(stored.paths, stored.without_subset()))
        for name in names[:: len(names) // (_COMPARED_FILES + 1) + 1]:
            original = _fingerprint(originals, name)
            if original is None or original != _fingerprint(inputs, name):
                return False
    except (PatchlineError, OSError):  # The old place is gone, so nothing shows that these are copies.
        return False
    return True


def _fingerprint(inputs: SourceInputs, name: str) -> list[tuple[int | None, bytes]] | None:
    """Read the size and the first bytes of each of an input's files or members. Returns None if one is neither."""
    item = inputs.images.get(name, inputs.shards.get(name))
    files = [item.file] if isinstance(item, Shard) else files_of(item) if isinstance(item, Sample) else [b""]
    found = []
    for file in map(content_of, files):
        if not isinstance(file, File | Member):
            return None
        found.append((file.size() if isinstance(file, File) else file.range[2], file.head(_COMPARED_BYTES)))
    return found
