"""The schema of an extraction job. Flags, `--set` and Python arguments all build this one object."""

import difflib
import os
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import pydantic
import yaml
from pydantic import BaseModel, ConfigDict, Field

from patchline.configs.model_files import DEFAULT_MODEL
from patchline.errors import PatchlineError

Count = Annotated[int, Field(gt=0, strict=True)]
Pooling = Literal["model", "cls", "mean", "tokens"]
Backend = Literal["auto", "dali", "pillow"]

MAX_IMAGE_PIXELS = 250_000_000  # A 200 MP phone photo is 16320 x 12240.
MAX_FILE_BYTES = 2**30
MAX_BATCH_PIXELS = 250_000_000


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class SourceConfig(_Section):
    image_column: str | None = None
    id_column: str | None = None


class ModelConfig(_Section):
    name: str = DEFAULT_MODEL
    revision: str | None = None
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = "auto"
    trust_remote_code: bool = False


class LoaderConfig(_Section):
    batch_size: Count | None = None
    backend: Backend = "auto"
    strict: bool = False
    threads: Count | None = None
    max_image_pixels: Count = MAX_IMAGE_PIXELS
    max_file_bytes: Count = MAX_FILE_BYTES
    max_batch_pixels: Count = MAX_BATCH_PIXELS


class FeaturesConfig(_Section):
    pooling: Pooling = "model"
    normalize: bool | None = None
    dim: Count | None = None
    dtype: Literal["float32", "float16"] = "float32"


class OutputConfig(_Section):
    rows_per_part: Count = 8192


class RunConfig(_Section):
    device: str = "auto"


class Job(_Section):
    source: SourceConfig = SourceConfig()
    model: ModelConfig = ModelConfig()
    processor: dict[str, Any] = {}
    loader: LoaderConfig = LoaderConfig()
    features: FeaturesConfig = FeaturesConfig()
    output: OutputConfig = OutputConfig()
    run: RunConfig = RunConfig()


def parse_assignment(text: str) -> tuple[str, Any]:
    """`KEY=VALUE`, with the value read as YAML, except where the key takes text."""
    key, equals, value = text.partition("=")
    if not (equals and key):
        raise PatchlineError(f"--set {text!r} must be KEY=VALUE, such as processor.max_soft_tokens=70")
    if _fields(Job).get(key) in (str, str | None):
        return key, value
    try:
        return key, yaml.safe_load(value)
    except yaml.YAMLError as error:
        raise PatchlineError(f"--set {key}: {value!r} is not a YAML value, such as 70, true or [1, 2]") from error


def build_job(settings: Mapping[str, Any]) -> Job:
    """A job from dotted keys. Later keys win."""
    tree: dict[str, Any] = {}
    for key, value in settings.items():
        _assign(tree, key.split("."), os.fspath(value) if isinstance(value, os.PathLike) else value)
    try:
        return Job.model_validate(tree)
    except pydantic.ValidationError as error:
        raise PatchlineError("; ".join(_explain(problem, settings) for problem in error.errors())) from None


def _assign(tree: dict[str, Any], path: list[str], value: Any) -> None:
    if len(path) > 1:
        value = {".".join(path[1:]): value}
    if isinstance(value, Mapping):
        if not isinstance(tree.get(path[0]), dict):
            tree[path[0]] = {}
        for key, inner in value.items():
            _assign(tree[path[0]], str(key).split("."), inner)
    else:
        tree[path[0]] = value


def _fields(section: type[BaseModel], prefix: str = "") -> dict[str, Any]:
    """Every dotted key, with its type."""
    found: dict[str, Any] = {}
    for name, field in section.model_fields.items():
        if isinstance(field.default, BaseModel):
            found |= _fields(type(field.default), f"{prefix}{name}.")
        else:
            found[prefix + name] = field.annotation
    return found


def _explain(problem: Mapping[str, Any], settings: Mapping[str, Any]) -> str:
    key = ".".join(map(str, problem["loc"]))
    if problem["type"] == "model_type":
        return f"{key} is a section: set one of {', '.join(k for k in _fields(Job) if k.startswith(f'{key}.'))}"
    if problem["type"] != "extra_forbidden":
        return f"setting {key} is {problem['input']!r}: {problem['msg']}"
    key = next((given for given in settings if given.startswith(f"{key}.")), key)
    valid = [*(name for name in _fields(Job) if name != "processor"), f"processor.{key.rpartition('.')[2]}"]
    same_ending = [name for name in valid[:-1] if name.endswith(f".{key}")]
    near = same_ending or difflib.get_close_matches(key, valid[:-1], 1) or valid[-1:]
    return f"there is no setting {key} (did you mean {near[0]}?)"
