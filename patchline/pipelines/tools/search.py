"""The stored images or clips nearest to a text, an image or a video, streaming over the parts."""

import functools
import os
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from patchline.encoders.custom import OwnModel
from patchline.errors import PatchlineError
from patchline.loaders.sample import Sample
from patchline.loaders.sources.streams import ImageInput
from patchline.loaders.window import Window, video_id_of, window_of
from patchline.pipelines.store.damage import missing_parts
from patchline.pipelines.store.folder import Folder
from patchline.pipelines.store.ledger import missing_error
from patchline.pipelines.store.manifest import Manifest, require_manifest, stored_models
from patchline.pipelines.store.parts import part_numbers, read_verified
from patchline.pipelines.store.rows import column_name
from patchline.pipelines.tools.query import encode_query

_ROWS_AT_ONCE = 4096


@dataclass(frozen=True)
class Match:
    """One result of `search`.

    Attributes:
        id: The row's id.
        score: Its cosine to the query.
        part: The name of the Parquet file that holds the row.
        start: Where a window of a video starts, in seconds. It is None for any other row.
        end: Where that window ends.

    Example:
        >>> (best,) = patchline.search("features/", "a rocket", top=1)
        >>> print(best.id, best.score)
    """

    id: str
    score: float
    part: str
    start: float | None = None
    end: float | None = None


def search(
    output: str | os.PathLike[str],
    text: str | None = None,
    *,
    image: ImageInput | None = None,
    top: int = 10,
    model: str | os.PathLike[str] | OwnModel | None = None,
    column: str | None = None,
    device: str | torch.device = "auto",
) -> list[Match]:
    """Find the images or clips of an output that are nearest to a text, an image or a video, by cosine.

    Args:
        output: The output of `embed` or `run`.
        text: What to look for. The output's model must have a text side.
        image: In place of `text`, an image's or a video's path or bytes, a PIL image, or a uint8 array or tensor.
            `a.mp4#t=10,20` is a window of a video.
        top: How many matches to return.
        model: The output's model: a loaded encoder, which saves loading it for each query; its folder, if it has been
            moved; or a model of your own, as `embed` took it.
        column: Which of an output's `models` to search by.
        device: Where the query is encoded. `auto` leaves a loaded model where it is.

    Returns:
        The matches, with the best first.

    Raises:
        PatchlineError: If the output is empty or damaged, or if the model is not the output's or cannot read the query.

    Example:
        >>> for match in patchline.search("features/", "a rocket on its launch pad", top=3):
        ...     print(match.id, match.score)
    """
    if (text is None) == (image is None) or (text is not None and not text.strip()):
        raise PatchlineError('search for either a text, such as "a red kite", or an image (--image FILE)')
    if not isinstance(top, int) or top < 1:
        raise PatchlineError(f"top is {top!r}, but must be a whole number above zero")
    folder = Folder(os.fspath(output))
    manifest = require_manifest(folder)
    key = choose_model(folder, manifest, column)
    stored = stored_models(manifest)[key]
    if stored["config"]["features"]["pooling"] == "tokens":
        raise PatchlineError(f"{folder.name} holds patch tokens: search needs one vector for each image")
    matches = nearest(folder, encode_query(stored, text, image, model, device), top, column_name(key))
    return [*map(_with_times, matches)] if manifest["config"]["source"].get("clip_seconds") else matches


def _with_times(match: Match) -> Match:
    window = window_of(Sample(video_id_of(match.id), b""), match.id).image
    return replace(match, start=window.start, end=window.end) if isinstance(window, Window) else match


def time_span(match: Match) -> str:
    """Give a window's times as a player shows them, such as `1:05 - 1:07.5`. Any other match has none."""
    return "" if match.start is None or match.end is None else f"{_on_a_clock(match.start)} - {_on_a_clock(match.end)}"


def _on_a_clock(seconds: float) -> str:
    minutes, milliseconds = divmod(round(seconds * 1000), 60_000)
    whole = f"{minutes // 60}:{minutes % 60:02d}" if minutes >= 60 else str(minutes)
    return f"{whole}:{milliseconds / 1000:06.3f}".rstrip("0").rstrip(".")


def choose_model(folder: Folder, manifest: Manifest, column: str | None) -> str | None:
    """Return the key of the model whose features are in `column`. An output with one model needs no column."""
    keys = {column_name(key): key for key in stored_models(manifest)}
    if column is None and len(keys) == 1:
        return next(iter(keys.values()))
    if column is None or column not in keys:
        unknown = "" if column is None else f", and none under {column!r}"
        raise PatchlineError(
            f"{folder.name} has features under {', '.join(keys)}{unknown}: name one with --column or column="
        )
    return keys[column]


def nearest(folder: Folder, query: np.ndarray, top: int, column: str) -> list[Match]:
    """Scan every part for the `top` rows with the highest cosine to `query`. A damaged or deleted part raises."""

    def best(matches: list[Match]) -> list[Match]:
        return sorted(matches, key=lambda match: -match.score)[:top]

    def best_in(name: str, parquet: Any) -> tuple[list[Match], int]:
        found: list[Match] = []
        for rows in parquet.iter_batches(_ROWS_AT_ONCE, columns=["id", column]):
            values = rows[column].flatten().to_numpy().reshape(len(rows), -1).astype(np.float32, copy=False)
            scores = values @ query / np.maximum(np.linalg.norm(values, axis=1) * np.linalg.norm(query), 1e-30)
            chosen = np.argsort(-scores, kind="stable")[:top]
            found = best(found + [Match(rows["id"][index].as_py(), float(scores[index]), name) for index in chosen])
        return found, parquet.metadata.num_rows

    matches: list[Match] = []
    searched = 0
    for name, file in folder.files().items():
        if part_numbers(name) is not None:
            found, count = read_verified(file, functools.partial(best_in, name))
            matches = best(matches + found)
            searched += count
    if searched < require_manifest(folder)["counts"]["embedded"] and (missing := missing_parts(folder)):
        raise missing_error(folder, missing)
    if not matches:
        raise PatchlineError(f"{folder.name} has no rows yet: run the job that fills it")
    return matches


def is_finished(output: str) -> bool:
    return bool(require_manifest(Folder(output))["finished"])
