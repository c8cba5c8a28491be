"""The schema of a job. Flags, `--set`, YAML files and Python arguments all build this one object."""

import difflib
import os
import re
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationInfo,
    field_validator,
    model_validator,
)

from patchline.devices import DEVICE_NAME
from patchline.io.model_files import DEFAULT_MODEL
from patchline.io.waiting import URL_TIMEOUT

Count = Annotated[int, Field(gt=0, strict=True)]
Pooling = Literal["model", "cls", "mean", "tokens", "logits", "last"]
Backend = Literal["auto", "dali", "pillow"]
BoxFormat = Literal["xyxy", "xywh", "cxcywh"]
Media = Literal["images", "video", "all"]

MAX_IMAGE_PIXELS = 250_000_000  # A 200 MP phone photo is 16320 x 12240.
MAX_FILE_BYTES = 2**30
MAX_BATCH_PIXELS = 250_000_000
SHUFFLE_BUFFER = 2048
# The keys of `source` that decide what one input is, with their defaults. States and outputs record any other value.
INPUT_RULES: dict[str, Any] = {"media": "images", "clip_seconds": None, "mask_column": None, "group_by_key": False}
JITTERS = ("brightness", "contrast", "saturation", "hue")

_MAX_VIEWS = 64  # in an entry of `views`, and entries in it
_FACTORY = re.compile(r"[^\W\d]\w*(\.\w+)*:[^\W\d]\w*(\.\w+)*")
_MODEL_KEY = re.compile(r"[A-Za-z][A-Za-z0-9_-]*")
_SHARED_COLUMNS = ("id", "width", "height", "label")
_COLUMN_ENDINGS = ("", "_grid_rows", "_grid_columns", "_top_label", "_top_score", "_match_score")  # after a model's key


def _ascending(pair: tuple[float, float]) -> tuple[float, float]:
    if pair[0] > pair[1]:
        raise ValueError("the lower bound must come first")
    return pair


def _square(size: Any) -> Any:
    return size if size is None or isinstance(size, list | tuple) else (size, size)


def _about(description: str, default: Any = None, **limits: Any) -> Any:
    return Field(default, description=description, **limits)


_Share = Annotated[float, Field(gt=0, le=1)]
_Weight = Annotated[float, Field(ge=0, allow_inf_nan=False)]
_Ratio = Annotated[float, Field(gt=0, allow_inf_nan=False)]
_Sigma = Annotated[float, Field(ge=0.01, le=20)]
_Side = Annotated[int, Field(gt=0, le=8192, strict=True)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)
    main_key: ClassVar[str | None] = None  # what a plain value in the section's place means


class SourceConfig(Section):
    main_key = "paths"
    paths: list[str] = _about("Folders, globs, tar shards, Parquet files or lists of paths; or URLs of them.", [])
    root: str | None = _about("Where relative paths start. By default the YAML file's folder.")
    image_column: str | None = _about("The column of a list or Parquet file that holds the images.")
    id_column: str | None = _about("The column that holds the ids.")
    mask_column: str | None = _about("The column of masks, and their name in files such as x.mask.png.", min_length=1)
    include: str | list[str] | None = _about("Keeps only these ids: a list, or the path of a file of ids or an output.")
    exclude: str | list[str] | None = _about("Leaves these ids out: a list, or the path of a file of ids or an output.")
    media: Media = _about("Which files are inputs: images, video or all.", "images")
    clip_seconds: float | None = _about("Cuts each video into windows of this length.", ge=0.01, le=1e9, strict=True)
    group_by_key: bool = _about("In tar shards, makes one sample of all the images that share a key.", False)

    @field_validator("paths", mode="before")
    @classmethod
    def _one_or_many(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value

    @field_validator("include", "exclude", mode="before")
    @classmethod
    def _numbers_as_ids(cls, value: Any) -> Any:
        return [str(id_) if type(id_) is int else id_ for id_ in value] if isinstance(value, list) else value

    @model_validator(mode="after")
    def _rules_fit_together(self) -> Self:
        if self.group_by_key and (self.media != "images" or self.mask_column):
            raise ValueError("group_by_key is for still images without masks: leave out media and mask_column")
        if self.clip_seconds is not None and self.media == "images":
            raise ValueError("clip_seconds has no effect unless media is video or all")
        return self

    @property
    def rules(self) -> dict[str, Any]:
        """Those of `INPUT_RULES` that are not at their defaults."""
        return self.model_dump(include=set(INPUT_RULES), exclude_defaults=True)

    def without_subset(self) -> Self:
        """The settings with which to look up an output's inputs. Stating `media` spares a warning about videos."""
        return self.model_copy(update={"include": None, "exclude": None, "media": self.media})


class ModelConfig(Section):
    main_key = "name"
    name: str = _about("A Hugging Face model id, a folder, or package.module:factory.", DEFAULT_MODEL)
    revision: str | None = _about("A branch, tag or commit on the Hub.")
    dtype: Literal["auto", "bfloat16", "float16", "float32", "float8"] = _about("What the model computes in.", "auto")
    trust_remote_code: bool = _about("Lets a factory run, or code from the model's repository.", False)
    processor_from: str | None = _about("For a module of your own: the Hub id or folder whose processor it needs.")
    compile: bool = _about("Runs torch.compile on a model that has no packed encoder.", False)

    @property
    def is_factory(self) -> bool:
        """Whether the name is that of a Python function that makes the model."""
        return _FACTORY.fullmatch(self.name) is not None and not os.path.isdir(self.name)


class Augmentation(Section):
    """The keys that `augment` shares with each entry of its `views`."""

    crop: bool = _about("A random resized crop, in place of the processor's resize and crop.", False)
    crop_scale: Annotated[tuple[_Share, _Share], AfterValidator(_ascending)] = _about(
        "The crop's share of the image's area.", (0.08, 1.0)
    )
    crop_ratio: Annotated[tuple[_Ratio, _Ratio], AfterValidator(_ascending)] = _about(
        "The crop's aspect ratio, over that of the output.", (3 / 4, 4 / 3)
    )
    flip: bool = _about("Mirrors half of the images.", False)
    brightness: float = _about("The factor is within this of 1.", 0.0, ge=0, le=1)
    contrast: float = _about("The factor is within this of 1.", 0.0, ge=0, le=1)
    saturation: float = _about("The factor is within this of 1.", 0.0, ge=0, le=1)
    hue: float = _about("The largest turn, as a share of the colour circle.", 0.0, ge=0, le=0.5)
    jitter_probability: float = _about("The share of the images whose colours are jittered.", 1.0, ge=0, le=1)
    grayscale: float = _about("The share of the images that lose their colour.", 0.0, ge=0, le=1)
    blur: float = _about("The share of the images that get a Gaussian blur.", 0.0, ge=0, le=1)
    blur_sigma: Annotated[tuple[_Sigma, _Sigma], AfterValidator(_ascending)] = _about(
        "The blur's standard deviation, in pixels.", (0.1, 2.0)
    )
    solarize: float = _about("The share of the images whose values from 128 up are inverted.", 0.0, ge=0, le=1)
    policy: Literal["randaugment", "trivialaugment"] | None = _about("An automatic policy.")
    policy_ops: Count = _about("How many operations RandAugment applies.", 2, le=8)
    policy_magnitude: int = _about("RandAugment's magnitude, of 30.", 9, ge=0, le=30, strict=True)

    @property
    def jitters(self) -> bool:
        return any((self.brightness, self.contrast, self.saturation, self.hue))

    @property
    def needs_dali(self) -> bool:
        return any((self.jitters, self.grayscale, self.blur, self.solarize, self.policy))

    @model_validator(mode="after")
    def _nothing_without_effect(self) -> Self:
        for name, switch in _switched_off(dict(self)).items():
            if getattr(self, name) != Augmentation.model_fields[name].default:
                raise ValueError(f"{name} has no effect without {switch}")
        return self


def _switched_off(settings: Mapping[str, Any]) -> dict[str, str]:
    """Map each key of `Augmentation` that has no effect under these settings to what would give it one."""
    switches = {
        "crop_": (settings.get("crop"), "crop: true"),
        "jitter_": (any(map(settings.get, JITTERS)), "brightness, contrast, saturation or hue"),
        "blur_": (settings.get("blur"), "blur"),
        "policy_": (settings.get("policy") == "randaugment", "policy: randaugment"),
    }
    return {
        name: switch
        for prefix, (is_on, switch) in switches.items()
        for name in Augmentation.model_fields
        if name.startswith(prefix) and not is_on
    }


class ViewConfig(Augmentation):
    """An entry of `views`. What it does not set comes from the keys beside `views`."""

    count: Count = _about("How many such views each image gets.", 1, le=_MAX_VIEWS)
    size: Annotated[tuple[_Side, _Side] | None, BeforeValidator(_square, _Side | tuple[_Side, _Side] | None)] = _about(
        "A side, or a height and a width. By default the processor's."
    )


class AugmentConfig(Augmentation):
    views: tuple[ViewConfig, ...] = _about(
        "Several crops of each image, each augmented by itself. This turns crop on.", (), max_length=_MAX_VIEWS
    )
    window_seconds: float | None = _about("Takes a random window of this length from each video.", gt=0, le=86400)

    @property
    def in_use(self) -> tuple[Augmentation, ...]:
        """The settings of each entry of `views`, or these if there is none."""
        return self.views or (self,)

    @model_validator(mode="before")
    @classmethod
    def _views_are_crops(cls, given: Any) -> Any:
        return {"crop": True} | given if isinstance(given, dict) and given.get("views") else given

    @field_validator("views", mode="before")
    @classmethod
    def _complete_entries(cls, entries: Any, info: ValidationInfo) -> Any:
        if not isinstance(entries, list | tuple) or not all(isinstance(entry, Mapping) for entry in entries):
            raise ValueError("use a list of entries, such as [{count: 2, size: 224}, {count: 8, size: 96}]")
        for name in (name for entry in entries for name in entry if name not in ViewConfig.model_fields):
            [near] = difflib.get_close_matches(str(name), ViewConfig.model_fields, 1, cutoff=0)
            raise ValueError(f"an entry has no key {name} (did you mean {near}?)")
        complete = []
        for entry in entries:
            unused = _switched_off({**info.data, **entry})
            complete.append({name: value for name, value in info.data.items() if name not in unused} | dict(entry))
        return complete


class DecodeConfig(Section):
    """The loader's keys that apply to extraction too."""

    batch_size: Count | None = _about("Images in a batch, on each rank.")
    backend: Backend = _about("What decodes and resizes.", "auto")
    strict: bool = _about("Stops at the first bad file.", False)
    threads: Count | None = _about("Threads for decoding on the CPU.")
    max_image_pixels: Count = _about("A larger image is a reject.", MAX_IMAGE_PIXELS)
    max_file_bytes: Count = _about("A larger file is a reject.", MAX_FILE_BYTES)
    max_batch_pixels: Count = _about("How many pixels are decoded at a time, or held by a batch.", MAX_BATCH_PIXELS)
    url_timeout: float = _about("Seconds for which a web server may be silent.", URL_TIMEOUT, gt=0, le=86400)
    url_concurrency: Count | None = _about("How many images are fetched from URLs at once.", le=4096)


class LoaderConfig(DecodeConfig):
    labels: str | None = _about("Labels from `folders`, a column of the source, or a key within one: `json.label`.")
    weights: list[_Weight] | None = _about("Training: mixes the sources, each with this share of the images.")
    shuffle: bool = _about("Training: a new order in each epoch.", False)
    seed: int = _about("Training: decides the order and the augmentations.", 0, ge=0, lt=2**64, strict=True)
    shuffle_buffer: Count = _about("Training: how many images of a stream are mixed.", SHUFFLE_BUFFER)
    drop_last: bool = _about("Training: leaves out the last step if it is not full.", False)
    even_steps: bool | None = _about("Training: the same number of steps on every rank. On with shuffle or drop_last.")
    max_patches: Count | None = _about("Training: fills batches by patches.")
    masks: str | None = _about("Training: the column that holds each image's segmentation mask.", min_length=1)
    boxes: str | None = _about("Training: the column that holds each image's boxes, in pixels.", min_length=1)
    box_format: BoxFormat = _about("Training: what the four numbers of a box in that column are.", "xyxy")
    upright_targets: bool | None = _about("Training: masks and boxes were drawn after the image's EXIF turn.")
    augment: AugmentConfig = AugmentConfig()

    @field_validator("weights")
    @classmethod
    def _some_weight(cls, value: list[float] | None) -> list[float] | None:
        if value is not None and not any(value):
            raise ValueError("at least one weight must be above 0")
        return value

    @model_validator(mode="after")
    def _format_needs_boxes(self) -> Self:
        if self.boxes is None and self.box_format != "xyxy":
            raise ValueError("box_format has no effect without boxes")
        return self

    @property
    def has_targets(self) -> bool:
        return self.masks is not None or self.boxes is not None

    @property
    def is_even(self) -> bool:
        return self.shuffle or self.drop_last if self.even_steps is None else self.even_steps

    def for_extraction(self) -> "LoaderConfig":
        """Return these settings with the keys that are only for training at their defaults."""
        return LoaderConfig(**self.model_dump(include=set(DecodeConfig.model_fields)))


class FeaturesConfig(Section):
    pooling: Pooling = _about("What to extract.", "model")
    layer: int | None = _about("A hidden state to pool, numbered as in transformers: -1 is the last.", strict=True)
    normalize: bool | None = _about("L2-normalises. On by default, except for tokens and logits.")
    dim: Count | None = _about("A shorter width that the model is trained for.")
    dtype: Literal["float32", "float16"] = _about("As stored.", "float32")
    match: str | None = _about("A column of captions. Each image's cosine to its own is stored.", min_length=1)
    classes: list[str] | None = _about("Texts to choose a zero-shot label from.", min_length=1)

    @field_validator("classes")
    @classmethod
    def _distinct(cls, value: list[str] | None) -> list[str] | None:
        if value is not None and (len(set(value)) < len(value) or not all(map(str.strip, value))):
            raise ValueError("each class needs a text of its own")
        return value

    @property
    def normalizes(self) -> bool:
        return self.pooling not in ("tokens", "logits") if self.normalize is None else self.normalize

    @model_validator(mode="after")
    def _logits_have_no_layer(self) -> Self:
        if self.pooling == "logits" and self.layer is not None:
            raise ValueError("logits come from the last layer: drop layer, or choose another pooling")
        return self


class ModelEntry(ModelConfig):
    """One of `models`. What it does not set comes from the job's `model`, `processor` and `features`."""

    name: str = _about("A Hugging Face model id, a folder, or package.module:factory.", "")
    processor: dict[str, Any] = _about("Overrides of the keys in this model's processor JSON.", {})
    features: FeaturesConfig = FeaturesConfig()

    @model_validator(mode="after")
    def _has_name(self) -> Self:
        if not self.name:
            raise ValueError("it has no name: give a Hub id or a folder, or check the spelling of its key")
        return self


class OutputConfig(Section):
    main_key = "path"
    path: str | None = _about("A folder or an fsspec URL.")
    rows_per_part: Count | None = _about("Inputs in a work unit. By default 1,024 to 8,192, by the size of the job.")


class RunConfig(Section):
    device: str = _about("auto, cpu, cuda or cuda:N.", "auto")
    limit: Count | None = _about("Stops once the output has this many inputs. A run without it does the rest.")
    refresh: bool = _about("Redoes changed inputs and rejects, and drops the rows of removed inputs.", False)
    max_drop: float = _about("The share of the rows that a refresh may drop for want of their inputs.", 0.5, ge=0, le=1)
    moved: bool = _about("The source was only moved or copied, so inputs that seem changed keep their rows.", False)
    shard: str | None = _about("I/N, with I from 0, or auto under torchrun or SLURM: this process's share.")
    ray: str | None = _about("local for all GPUs of this machine; auto or HOST:PORT for a running cluster.")
    workers: Count | None = _about("How many Ray workers. By default one for each GPU.")

    @field_validator("device")
    @classmethod
    def _known_device(cls, value: str) -> str:
        if not DEVICE_NAME.fullmatch(value):
            raise ValueError("use auto, cpu, cuda or cuda:N")
        return value

    @field_validator("shard")
    @classmethod
    def _share(cls, value: str | None) -> str | None:
        match = re.fullmatch(r"([0-9]{1,9})/([0-9]{1,9})", value or "")
        if value not in (None, "auto") and not (match and int(match[1]) < int(match[2])):
            raise ValueError("use I/N with I from 0 to N - 1, such as 0/8, or auto")
        return value

    @field_validator("ray")
    @classmethod
    def _address(cls, value: str | None) -> str | None:
        if value is not None and not re.fullmatch(r"local|auto|\S+:[0-9]+", value):
            raise ValueError("use local, auto, or a cluster's HOST:PORT")
        return value

    @model_validator(mode="after")
    def _workers_need_ray(self) -> Self:
        if self.ray is None and (self.workers or 1) > 1:
            raise ValueError("several workers need run.ray, such as local")
        if self.ray is not None and ":" in self.device:
            raise ValueError("Ray gives each worker its GPU: use the device auto, cuda or cpu")
        return self

    @model_validator(mode="after")
    def _refresh_is_whole(self) -> Self:
        if self.refresh and self.limit is not None:
            raise ValueError("a refresh drops rows that a run with a limit might not redo: leave out one of the two")
        return self


class Job(Section):
    """A patchline job."""

    source: SourceConfig = SourceConfig()
    model: ModelConfig = ModelConfig()
    models: dict[str, ModelEntry] = _about("Several models for one pass, each under the name of its column.", {})
    processor: dict[str, Any] = _about("Overrides of the keys in the model's processor JSON.", {})
    loader: LoaderConfig = LoaderConfig()
    features: FeaturesConfig = FeaturesConfig()
    output: OutputConfig = OutputConfig()
    run: RunConfig = RunConfig()

    def per_model(self) -> dict[str | None, "Job"]:
        """Map each key of `models` to the job of that model alone. A job without `models` is itself, under None."""
        jobs: dict[str | None, Job] = {}
        for key, entry in self.models.items():
            shared = self.model_dump(exclude_unset=True, include={"model", "features"})
            own = entry.model_dump(exclude_unset=True, exclude={"processor"})
            features = FeaturesConfig(**shared.get("features", {}) | own.pop("features", {}))
            model = ModelConfig(**shared.get("model", {}) | own)
            alone = {"model": model, "processor": self.processor | entry.processor, "features": features, "models": {}}
            jobs[key] = self.model_copy(update=alone)
        return jobs or {None: self}

    @model_validator(mode="after")
    def _models_fit_together(self) -> Self:
        if self.models and {"name", "revision"} & self.model.model_fields_set:
            raise ValueError("the job has both a model and models: move that model and its revision into models")
        taken = set(_SHARED_COLUMNS)
        for key in self.models:
            columns = {key.lower() + ending for ending in _COLUMN_ENDINGS}  # SQL engines ignore the case.
            if not _MODEL_KEY.fullmatch(key):
                raise ValueError(f"models.{key}: the key names a column, so use a letter, then letters, digits, _ or -")
            if columns & taken:
                raise ValueError(f"models.{key}: the column {min(columns & taken)} is taken. Choose another key")
            taken |= columns
        self.per_model()  # A model's own settings may not go with the shared ones.
        return self


def sections(section: type[Section] = Job, prefix: str = "") -> dict[str, type[Section]]:
    """Map each section's dotted name to its class, the outermost first."""
    found: dict[str, type[Section]] = {}
    for name, field in section.model_fields.items():
        if isinstance(field.default, Section):
            found |= {prefix + name: type(field.default)} | sections(type(field.default), f"{prefix}{name}.")
    return found


def keys() -> dict[str, Any]:
    """Map each dotted key that holds a value to its type. The processor's keys depend on the model, so are absent."""
    return {
        f"{prefix}.{name}": field.annotation
        for prefix, section in sections().items()
        for name, field in section.model_fields.items()
        if not isinstance(field.default, Section)
    }


def json_schema() -> dict[str, Any]:
    """Build the JSON Schema of a YAML file, including short forms such as `source: photos/`."""
    schema = Job.model_json_schema()
    text, properties = {"type": "string"}, schema["properties"]
    paths = schema["$defs"]["SourceConfig"]["properties"]["paths"]
    paths["type"] = ["string", "array"]
    for name, short in {"source": paths, "model": text, "output": text}.items():
        properties[name] = {"anyOf": [short, properties[name]]}
    entry = properties["models"]["additionalProperties"]
    properties["models"]["additionalProperties"] = {"anyOf": [text, entry]}
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}
