"""The stored images nearest to a text or to an image, streaming over the parts."""

import functools
import os
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from patchline.configs.build import build_job
from patchline.devices import resolve_device
from patchline.encoders.load import build_encoder
from patchline.errors import PatchlineError
from patchline.io.model_files import ModelFiles
from patchline.loaders.loader import Loader
from patchline.loaders.sample import Sample
from patchline.pipelines.store.damage import missing_parts
from patchline.pipelines.store.folder import Folder
from patchline.pipelines.store.ledger import missing_error
from patchline.pipelines.store.manifest import Manifest, require_manifest
from patchline.pipelines.store.parts import part_numbers, read_verified

_ROWS_AT_ONCE = 4096


@dataclass(frozen=True)
class Match:
    """One result of `search`."""

    id: str
    score: float  # the cosine
    part: str  # the name of the file that holds its row


def search(
    output: str | os.PathLike[str],
    text: str | None = None,
    *,
    image: str | os.PathLike[str] | bytes | None = None,
    top: int = 10,
    model: str | os.PathLike[str] | None = None,
    device: str | torch.device = "auto",
) -> list[Match]:
    """Find the images of an output that are nearest to a text or to an image, by cosine.

    Args:
        output: The output of `embed` or `run`.
        text: What to look for. The output's model must have a text side.
        image: An image's path or bytes, in place of `text`.
        top: How many matches to return.
        model: The folder of the output's model, if it is local and has been moved.
        device: Where the query is encoded.

    Returns:
        The matches, the best first, each with its `id`, `score` and `part`.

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
    if manifest["config"]["features"]["pooling"] == "tokens":
        raise PatchlineError(f"{folder.name} holds patch tokens: search needs one vector for each image")
    return nearest(folder, _query(manifest, text, image, model, resolve_device(device)), top)


def nearest(folder: Folder, query: np.ndarray, top: int) -> list[Match]:
    """Scan every part for the `top` rows with the highest cosine to `query`. A damaged or deleted part raises."""

    def best(matches: list[Match]) -> list[Match]:
        return sorted(matches, key=lambda match: -match.score)[:top]

    def best_in(name: str, parquet: Any) -> tuple[list[Match], int]:
        found: list[Match] = []
        for rows in parquet.iter_batches(_ROWS_AT_ONCE, columns=["id", "embedding"]):
            values = rows["embedding"].flatten().to_numpy().reshape(len(rows), -1).astype(np.float32, copy=False)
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


def _query(
    manifest: Manifest,
    text: str | None,
    image: str | os.PathLike[str] | bytes | None,
    model: str | os.PathLike[str] | None,
    device: torch.device,
) -> np.ndarray:
    """Encode a query with the model and the processor that made the output, and refuse any other."""
    config = manifest["config"]
    if config["model"]["trust_remote_code"] and model is None:
        raise PatchlineError(f"{manifest['model']} runs code of its own: name it with --model to allow that")
    if config["model"]["revision"] is None and not os.path.isdir(model or manifest["model"]):
        raise PatchlineError(f"the output's model is not at {model or manifest['model']}: name its folder with --model")
    files = ModelFiles(model or manifest["model"], config["model"]["revision"])
    if files.version() != manifest["revision"]:
        raise PatchlineError(
            f"model {files.name} is {files.version()}, but the output was made with {manifest['revision']}: "
            "name that one with --model"
        )
    job = build_job({key: config[key] for key in ("model", "processor", "features")}, {"model.dtype": "auto"})
    encoder = build_encoder(files, device, job)
    if image is not None and encoder.processor.to_dict() != manifest["plan"]:
        raise PatchlineError(f"the processor of {files.name} is not the one that the output was made with: restore it")
    if image is None:
        return encoder.encode_text(text or "")[0].cpu().numpy()
    name = "the query" if isinstance(image, bytes) else os.fspath(image)
    # For one image, Pillow is done before DALI has started.
    options = {"device": device, "backend": "pillow", "rank": 0, "world_size": 1}
    with Loader([Sample(name, image)], encoder.processor, **options) as loader:  # type: ignore[arg-type]
        try:
            (batch,) = loader
        except PatchlineError:
            raise PatchlineError(f"{name}: {loader.rejects[0].reason}. Give another image") from None
    return encoder(batch)[0].cpu().numpy()
