"""Loading one side of a transformers model. The other sides' weights are never read, nor their shards fetched."""

import contextlib
import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from patchline.encoders.checkpoint import Checkpoint, wrong_shape
from patchline.errors import PatchlineError, first_line
from patchline.io.model_files import ModelFiles

TEXT_SIDE = ("language_model", "text_model", "lm_head")
IMAGE_SIDE = ("vision_model", "vision_tower", "embed_vision")
_AUDIO_SIDE = ("audio_tower", "embed_audio")
_CLASSIFIER = re.compile(r"\w*classifier\.")
# Qwen2-VL and others store their language model without its name, which transformers adds as it loads.
_UNNAMED_LANGUAGE_MODEL = re.compile(r"model\.(layers|embed_tokens|norm)\.")


class Loaded(NamedTuple):
    """A transformers model, and what its checkpoint turned out to hold."""

    model: Any
    has_pooler: bool
    left_out_a_classifier: bool


@contextlib.contextmanager
def quietly(files: ModelFiles) -> Iterator[dict[str, Any]]:
    """Yield arguments for `from_pretrained`, silence its report on unused weights, and make its errors ours."""
    from transformers.utils import logging

    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield files.origin()
    except (PatchlineError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        if "trust_remote_code" in str(error):
            raise PatchlineError(
                f"model {files.name} needs code from its own repository: read it, then set model.trust_remote_code=true"
            ) from error
        raise PatchlineError(f"transformers cannot load {files.name}: {first_line(error)}") from error
    finally:
        logging.set_verbosity(verbosity)


def load_without(
    files: ModelFiles,
    unwanted: Sequence[str],
    device: torch.device,
    dtype: torch.dtype,
    trust_remote_code: bool = False,
    as_classifier: bool = False,
) -> Loaded:
    """Load the base model, or the image classifier, without its `unwanted` submodules.

    A missing weight is an error, unless it is the pooler's.
    """
    import transformers

    unwanted = (*unwanted, *_AUDIO_SIDE)
    with quietly(files) as origin:
        config = transformers.AutoConfig.from_pretrained(**origin, trust_remote_code=trust_remote_code)
        skeleton = _skeleton(config, trust_remote_code, as_classifier)
        base: Any = type(skeleton)

        def build_and_prune(self: Any, *arguments: Any, **options: Any) -> None:
            base.__init__(self, *arguments, **options)  # on the meta device, so nothing is allocated yet
            for name in unwanted:
                if hasattr(self, name):
                    setattr(self, name, None)

        # transformers finds a class's weight renamings and attention support by its name and module.
        pruned: Any = type(base.__name__, (base,), {"__init__": build_and_prune, "__module__": base.__module__})
        source = _source(files, [name for name in unwanted if hasattr(skeleton, name)])
        # transformers' own error for a wrong shape names no tensor, so ours is raised below.
        options = {"output_loading_info": True, "ignore_mismatched_sizes": True}
        model, loading = pruned.from_pretrained(**source, config=config, dtype=dtype, **options)
    if loading["mismatched_keys"]:
        raise wrong_shape(files, *min(loading["mismatched_keys"]))
    gaps = sorted(name for name in loading["missing_keys"] if not name.endswith(("mask_token", "num_batches_tracked")))
    if serious := [name for name in gaps if not (name.startswith("pooler.") or _CLASSIFIER.match(name))]:
        raise _missing_weight(files, serious[0], loading["unexpected_keys"])
    if any(map(_CLASSIFIER.match, gaps)):
        raise _no_classifier()
    left_out = any(map(_CLASSIFIER.match, loading["unexpected_keys"]))
    return Loaded(model.to(device).eval().requires_grad_(False), not gaps, left_out)


def _missing_weight(files: ModelFiles, name: str, unused: Collection[str]) -> PatchlineError:
    """An unused name shows the user a prefix or a nesting that transformers does not know."""
    others = f", and have names that it does not use, such as {min(unused)}" if unused else ""
    return PatchlineError(
        f"model {files.name}: the weights lack {name}{others}. Save the whole model again, with save_pretrained"
    )


def _no_classifier() -> PatchlineError:
    return PatchlineError("pooling is 'logits', but this model has no trained classifier: choose another pooling")


def _skeleton(config: Any, trust_remote_code: bool, as_classifier: bool) -> Any:
    """Build the model without weights, which shows its class and its parts."""
    import transformers

    is_for_video = type(config) in transformers.MODEL_FOR_VIDEO_CLASSIFICATION_MAPPING
    classifier = "AutoModelForVideoClassification" if is_for_video else "AutoModelForImageClassification"
    auto = getattr(transformers, classifier if as_classifier else "AutoModel")
    is_known = is_for_video or type(config) in transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING
    if as_classifier and not (is_known or auto.__name__ in getattr(config, "auto_map", ())):
        raise _no_classifier()
    with torch.device("meta"):
        if "CLIPVisionModelWithProjection" in (config.architectures or ()):
            return transformers.CLIPVisionModelWithProjection(config)
        return auto.from_config(config, trust_remote_code=trust_remote_code)


def _source(files: ModelFiles, unwanted: Sequence[str]) -> dict[str, Any]:
    """Tell `from_pretrained` where the weights are. It would fetch every shard, so it gets the wanted tensors."""
    weights = files.weights()
    if weights is None or not (weights.is_index and unwanted):
        return files.origin() | {"variant": weights and weights.variant}
    checkpoint = Checkpoint(files, torch.device("cpu"), torch.float32)
    names = [name for name in checkpoint.names if not {*unwanted, "lm_head"} & set(name.split("."))]
    if "language_model" in unwanted:
        names = [name for name in names if not _UNNAMED_LANGUAGE_MODEL.match(name)]
    return {"pretrained_model_name_or_path": None, "state_dict": checkpoint.as_stored(names)}
