"""Images to model-ready tensors and features at GPU speed, with the numbers Hugging Face would give."""

from patchline import ops, work_queues
from patchline.batch import Batch
from patchline.encoders.base import PatchTokens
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

__all__ = [
    "Batch",
    "Loader",
    "PatchTokens",
    "PatchlineError",
    "Reject",
    "Report",
    "Sample",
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

work_queues.widen()
