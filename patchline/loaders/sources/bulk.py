"""Build many small objects from columns, without running Python code for each."""

from collections.abc import Iterable
from typing import Any, TypeVar

from patchline.loaders.probe import compiled
from patchline.loaders.sample import Reject, Sample

T = TypeVar("T")


def build_objects(kind: type[T], count: int, **columns: list[Any]) -> list[T]:
    """Make `count` instances of a class with `__slots__`, filling each slot from the column of its name.

    The garbage collector does not track them, since thousands in flight would keep starting full collections. So their
    values must not refer back to them.
    """
    if compiled.extension is not None:
        return compiled.extension.build_objects(kind, count, columns)
    objects = [object.__new__(kind) for _ in range(count)]
    for name, values in columns.items():
        for instance, value in zip(objects, values, strict=True):
            object.__setattr__(instance, name, value)
    return objects


def build_metadata(count: int, columns: Iterable[tuple[str, list[Any]]]) -> list[dict[str, Any]]:
    """Make a dict for each of `count` rows from named columns."""
    metadata: list[dict[str, Any]] = [{} for _ in range(count)]
    for name, values in columns:
        for carried, value in zip(metadata, values, strict=True):
            carried[name] = value
    return metadata


def build_samples(ids: list[str], images: list[Any], metadata: list[Any]) -> list[Sample | Reject]:
    """Make a `Sample` of each row. The caller may then replace some of them by rejects."""
    return [*build_objects(Sample, len(ids), id=ids, image=images, metadata=metadata)]
