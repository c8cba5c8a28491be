"""Build many small objects from columns, without running Python code for each."""

import itertools
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeVar

from patchline.loaders.probe import compiled
from patchline.loaders.sample import Reject, Sample

T = TypeVar("T")


def build_objects(kind: type[T], count: int, **columns: Iterable[Any]) -> list[T]:
    """Make `count` instances of a class with `__slots__`, filling each slot from the column of its name.

    The garbage collector does not track them, since thousands in flight would keep starting full collections. So their
    values must not refer back to them.
    """
    objects = list(map(object.__new__, itertools.repeat(kind, count)))
    if compiled.extension is not None:
        compiled.extension.untrack(objects)
    for name, values in columns.items():
        deque(map(getattr(kind, name).__set__, objects, values), maxlen=0)
    return objects


def build_samples(
    ids: Sequence[str], images: Iterable[Any], metadata: Iterable[Mapping[str, Any]]
) -> list[Sample | Reject]:
    """Make a `Sample` of each row. The caller may then replace some of them by rejects."""
    return [*build_objects(Sample, len(ids), id=ids, image=images, metadata=metadata)]
