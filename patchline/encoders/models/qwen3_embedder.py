"""What the publisher's embedder adds to Qwen3-VL-Embedding's files: the conversation, and its own pixel range."""

from patchline.configs.job import Job
from patchline.encoders.text import check_lengths
from patchline.errors import PatchlineError, first_line
from patchline.io.model_files import ModelFiles

_OPENING = "<|im_start|>system\nRepresent the user's input.<|im_end|>\n<|im_start|>"
_ROLE = "user\n"
_CLOSING = "<|im_end|>\n<|im_start|>assistant\n"
_CONTEXT = 8192
_PIXEL_RANGE = {"min_pixels": 4 * 32**2, "max_pixels": 1800 * 32**2}
_EMBEDDER = "scripts/qwen3_vl_embedding.py"  # It is never run. Only its presence counts.


def with_embedder_defaults(files: ModelFiles, job: Job, stored_pooling: str | None = None) -> Job:
    """For Qwen3-VL-Embedding, make the pooling `model` into `last`, and give `last` the embedder's pixel range.

    Its config is that of any Qwen3-VL, whose pooling `model` is the vision tower's mean. An output whose
    `stored_pooling` is `model` holds those means, and so goes on with them.
    """
    features = job.features
    if features.pooling == "model" and features.layer is None and stored_pooling != "model" and _is_embedder(files):
        features = features.model_copy(update={"pooling": "last"})
    if features.pooling != "last" or not is_qwen3_vl(files):
        return job
    processor = job.processor if "size" in job.processor else _PIXEL_RANGE | job.processor
    return job.model_copy(update={"features": features, "processor": processor})


def is_qwen3_vl(files: ModelFiles) -> bool:
    return (files.json("config.json") or {}).get("model_type") == "qwen3_vl"


def _is_embedder(files: ModelFiles) -> bool:
    if not is_qwen3_vl(files):
        return False
    return bool(files.find(_EMBEDDER) or (files.json("1_Pooling/config.json") or {}).get("pooling_mode_lasttoken"))


class Prompt:
    """Token ids. `before` and `after` stand around an image, and the embedding is read at the last of `after`."""

    def __init__(self, files: ModelFiles) -> None:
        from tokenizers import Tokenizer

        path = files.find("tokenizer.json")
        if path is None:
            raise files.missing("tokenizer (tokenizer.json)")
        try:
            self._tokenizer = Tokenizer.from_file(str(path))
        except Exception as error:  # The library has no error class of its own.
            raise PatchlineError(f"{path} is damaged ({first_line(error)}): fetch it again") from error
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        self._opening = self._ids(_OPENING)
        self.before = self._opening + self._ids(_ROLE)
        self.after: list[int] = self._tokenizer.encode(_CLOSING).ids  # with the end token that the tokenizer may add
        self._tokenizer.encode_special_tokens = True  # From here on, a query that spells one stays text.

    def query(self, text: str, truncate: bool) -> list[int]:
        """The whole conversation for a text. One that is too long is an error, or with `truncate` is cut."""
        own = self._ids(_ROLE + text)
        room = _CONTEXT - len(self._opening) - len(self.after)
        if not truncate:
            check_lengths([text], [own], room)
        return self._opening + own[:room] + self.after

    def timestamp(self, seconds: float) -> list[int]:
        """What stands before a video's frames from that time."""
        return self._ids(f"<{seconds:.1f} seconds>")

    def _ids(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False).ids
