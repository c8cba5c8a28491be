"""Loading one side of a transformers model. The other sides' weights are never read."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from patchline.errors import PatchlineError, first_line
from patchline.io.model_files import ModelFiles

TEXT_SIDE = ("language_model", "text_model", "lm_head")
IMAGE_SIDE = ("vision_model", "vision_tower", "embed_vision")
_AUDIO_SIDE = ("audio_tower", "embed_audio")


@contextlib.contextmanager
def quietly(files: ModelFiles) -> Iterator[dict[str, Any]]:
    """Yield arguments for `from_pretrained`, silence its report on unused weights, and make its errors ours."""
    from transformers.utils import logging

    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield {"pretrained_model_name_or_path": files.folder or files.name, "revision": files.revision}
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
) -> tuple[Any, bool]:
    """Load the base model without its `unwanted` submodules.

    Also returns whether the checkpoint holds the model's pooler. Any other missing weight is an error.
    """
    import transformers

    with quietly(files) as origin:
        config = transformers.AutoConfig.from_pretrained(**origin, trust_remote_code=trust_remote_code)
        base: Any
        if "CLIPVisionModelWithProjection" in (config.architectures or ()):
            base = transformers.CLIPVisionModelWithProjection
        else:
            with torch.device("meta"):
                base = type(transformers.AutoModel.from_config(config, trust_remote_code=trust_remote_code))

        def build_and_prune(self: Any, *arguments: Any, **options: Any) -> None:
            base.__init__(self, *arguments, **options)  # on the meta device, so nothing is allocated yet
            for name in (*unwanted, *_AUDIO_SIDE):
                if hasattr(self, name):
                    setattr(self, name, None)

        # transformers finds a class's weight renamings and attention support by its name and module.
        pruned: Any = type(base.__name__, (base,), {"__init__": build_and_prune, "__module__": base.__module__})
        model, loading = pruned.from_pretrained(**origin, config=config, dtype=dtype, output_loading_info=True)
    gaps = sorted(name for name in loading["missing_keys"] if not name.endswith(("mask_token", "num_batches_tracked")))
    if serious := [name for name in gaps if not name.startswith("pooler.")]:
        raise PatchlineError(f"model {files.name}: the weights lack {serious[0]}, which would be random")
    return model.to(device).eval().requires_grad_(False), not gaps
