"""Encode a search query with the model and the processor that made an output, and refuse any other."""

import functools
import os

import numpy as np
import torch

from patchline.configs.build import build_job
from patchline.configs.job import Job, Media
from patchline.devices import resolve_device
from patchline.encoders.base import Encoder
from patchline.encoders.custom import OwnModel
from patchline.encoders.load import build_encoder
from patchline.errors import BadImageError, PatchlineError
from patchline.io.model_files import ModelFiles
from patchline.loaders.loader import Loader
from patchline.loaders.sample import Sample
from patchline.loaders.sources.in_memory import is_in_memory
from patchline.loaders.sources.streams import ImageInput
from patchline.loaders.sources.videos import is_video
from patchline.loaders.window import video_id_of, window_of
from patchline.pipelines.extract.models import PinnedModel, pin_model
from patchline.pipelines.store.manifest import Manifest
from patchline.processors.plan import Processor
from patchline.processors.video.load import with_video

Name = str | os.PathLike[str]


def encode_query(
    stored: Manifest,
    text: str | None,
    image: ImageInput | None,
    model: Name | OwnModel | None,
    device: str | torch.device,
) -> np.ndarray:
    """Encode a text, an image or a video. `stored` is what the manifest says of the model that is searched by."""
    if isinstance(model, Encoder) and str(device) == "auto":
        device = model.device
    resolved = resolve_device(device)
    if stored.get("own_model"):
        pinned = _own_model(stored, model, resolved)
    elif model is None or isinstance(model, str | os.PathLike):
        pinned = _named_model(stored, model)
    else:
        pinned = _loaded_encoder(stored, model)
    if pinned.identity["revision"] != stored["revision"]:
        raise PatchlineError(
            f"model {pinned.identity['model']} is {pinned.identity['revision']}, but the output was made with "
            f"{stored['model']} ({stored['revision']}): give that one, as --model or model="
        )
    if image is not None and with_video(pinned.processor, _media(stored)).to_dict() != stored["plan"]:
        raise PatchlineError(
            f"the processor of {pinned.identity['model']} is not the one that the output was made with: restore it"
        )
    with pinned.loaded(resolved) as encoder:
        _check_features(stored, encoder)
        query = encoder.encode_text(text or "") if image is None else _encode_image(encoder, image)
        return query[0].cpu().numpy()


def _job(stored: Manifest, **settings: object) -> Job:
    """Rebuild the job of the stored model, with other settings for its section `model`."""
    config = {key: stored["config"][key] for key in ("model", "processor", "features")}
    return build_job(config, {"model": {"dtype": "auto", "compile": False} | settings, "source.media": _media(stored)})


def _media(stored: Manifest) -> Media:
    """`all` stores the plan that `video` does."""
    return "video" if "video" in stored["plan"] else "images"


def _named_model(stored: Manifest, name: Name | None) -> PinnedModel:
    config = stored["config"]["model"]
    if config["trust_remote_code"] and name is None:
        raise PatchlineError(f"{stored['model']} runs code of its own: name it with --model to allow that")
    if config["revision"] is None and not os.path.isdir(name or stored["model"]):
        raise PatchlineError(f"the output's model is not at {name or stored['model']}: name its folder with --model")
    return pin_model(_job(stored, name=name or stored["model"]), stored=stored)


def _loaded_encoder(stored: Manifest, encoder: OwnModel) -> PinnedModel:
    """An output that was made from a model's name knows a loaded encoder by the files that it came from."""
    files = encoder._origin if isinstance(encoder, Encoder) else None
    if files is None or not isinstance(encoder, Encoder):
        raise PatchlineError(f"the output was made with {stored['model']}: pass an encoder from load_encoder, or none")
    identity = {"model": files.name, "revision": _version(files)}
    return PinnedModel(None, _job(stored), identity, encoder.processor, encoder)


@functools.lru_cache(maxsize=8)
def _version(files: ModelFiles) -> str | None:
    """Hash a local model's files once, and not for each query."""
    return files.version()


def _own_model(stored: Manifest, model: Name | OwnModel | None, device: torch.device) -> PinnedModel:
    """The manifest's word alone never runs a factory: the user has to name it."""
    if model is None:
        raise PatchlineError(
            f"the output was made with a model of your own, {stored['model']}: "
            "pass it as model=, or name its factory with --model"
        )
    if isinstance(model, str | os.PathLike):
        job = _job(stored, name=model, trust_remote_code=True)
        if job.model.is_factory:
            return pin_model(job)
        as_stored = _job(stored, dtype=stored["config"]["model"]["dtype"], trust_remote_code=False)
        model = build_encoder(ModelFiles(model), device, as_stored)
    module = model[0] if isinstance(model, tuple) and model else model
    job = _job(stored, name=type(module).__name__)
    if not isinstance(model, tuple | Encoder) and job.model.processor_from is None:
        raise PatchlineError("a module needs its processor: pass model=(module, processor)")
    if isinstance(module, Encoder) or (isinstance(model, tuple) and isinstance(model[-1], Processor)):
        job = job.model_copy(update={"processor": {}})  # A loaded processor has its overrides already.
    return pin_model(job, model)


def _check_features(stored: Manifest, encoder: Encoder) -> None:
    features = stored["config"]["features"]
    for name, value in {"pooling": features["pooling"], "layer": features.get("layer"), "dim": stored["dim"]}.items():
        if getattr(encoder, name) != value:
            raise PatchlineError(
                f"the encoder's {name} is {getattr(encoder, name)}, but the output's is {value}: load it with that"
            )


def query_sample(image: ImageInput) -> tuple[Sample, Media]:
    """Make a sample of a query, and tell whether it is a video. A name such as `a.mp4#t=10,20` gives a window."""
    if isinstance(image, bytes):
        sample = Sample("the query", image)
    elif isinstance(image, str | os.PathLike):
        name = os.fspath(image)
        file = name if os.path.exists(name) else video_id_of(name)
        sample = window_of(Sample(file, file), name)
    elif is_in_memory(image):
        return Sample("the query", image), "images"
    else:
        raise PatchlineError(f"the query is a {type(image).__name__}: give one path, bytes, PIL image or uint8 array")
    try:
        return sample, "video" if is_video(sample, "all") else "images"
    except BadImageError:  # Loading it says what is wrong.
        return sample, "images"


def _encode_image(encoder: Encoder, image: ImageInput) -> torch.Tensor:
    sample, media = query_sample(image)
    # For one image, Pillow is done before DALI has started.
    options = {"device": encoder.device, "backend": "pillow", "media": media, "rank": 0, "world_size": 1}
    with Loader([sample], encoder.processor, **options) as loader:  # type: ignore[arg-type]
        try:
            (batch,) = loader
        except PatchlineError:
            if not loader.rejects:
                raise
            raise PatchlineError(f"{sample.id}: {loader.rejects[0].reason}. Give another file") from None
    return encoder(batch)
