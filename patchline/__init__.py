"""Images to model-ready tensors and features at GPU speed, with the numbers Hugging Face would give."""

import importlib
from typing import TYPE_CHECKING, Any

from patchline import work_queues

if TYPE_CHECKING:
    from patchline import ops
    from patchline.batch import Batch
    from patchline.encoders.base import Encoder, PatchTokens
    from patchline.encoders.fusion import fuse_qk_norm
    from patchline.encoders.load import load_encoder
    from patchline.errors import PatchlineError
    from patchline.loaders.loader import Loader
    from patchline.loaders.sample import Reject, Sample
    from patchline.loaders.sources import open_source
    from patchline.pipelines.extract.embed import embed, run
    from patchline.pipelines.extract.report import Report
    from patchline.pipelines.tools.search import search
    from patchline.processors.load import load_input_norm, load_processor
    from patchline.processors.plan import Processor
    from patchline.trainer import Trainer

__all__ = [
    "Batch",
    "Encoder",
    "Loader",
    "PatchTokens",
    "PatchlineError",
    "Processor",
    "Reject",
    "Report",
    "Sample",
    "Trainer",
    "embed",
    "fuse_qk_norm",
    "load_encoder",
    "load_input_norm",
    "load_processor",
    "open_source",
    "ops",
    "run",
    "search",
]

# Each name is imported on first use. The loader's worker processes import this package too, and must not load torch.
_MODULES = {
    "Batch": "batch",
    "Encoder": "encoders.base",
    "Loader": "loaders.loader",
    "PatchTokens": "encoders.base",
    "PatchlineError": "errors",
    "Processor": "processors.plan",
    "Reject": "loaders.sample",
    "Report": "pipelines.extract.report",
    "Sample": "loaders.sample",
    "Trainer": "trainer",
    "embed": "pipelines.extract.embed",
    "fuse_qk_norm": "encoders.fusion",
    "load_encoder": "encoders.load",
    "load_input_norm": "processors.load",
    "load_processor": "processors.load",
    "open_source": "loaders.sources",
    "run": "pipelines.extract.embed",
    "search": "pipelines.tools.search",
}


def __getattr__(name: str) -> Any:
    if name == "ops":
        return importlib.import_module("patchline.ops")
    if name not in _MODULES:
        raise AttributeError(f"module 'patchline' has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(f"patchline.{_MODULES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


work_queues.widen()
