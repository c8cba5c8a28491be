"""What an architecture is given to build its encoder, and what it gives the registry."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import pydantic
import torch

from patchline.configs.job import FeaturesConfig
from patchline.encoders.base import Encoder
from patchline.encoders.checkpoint import Checkpoint
from patchline.errors import PatchlineError, first_problem
from patchline.io.model_files import ModelFiles
from patchline.processors.plan import Processor

Config = TypeVar("Config", bound=pydantic.BaseModel)


@dataclass(frozen=True, kw_only=True)
class EncoderSpec:
    """A model and a job's choices for it, resolved before any weights are fetched."""

    files: ModelFiles
    config: Mapping[str, Any]  # config.json, or open_clip's config
    processor: Processor
    features: FeaturesConfig
    device: torch.device
    dtype: torch.dtype
    trust_remote_code: bool

    def checkpoint(self) -> Checkpoint:
        """Open the model's weights, which may download them."""
        return Checkpoint(self.files, self.device, self.dtype)

    def parse(self, schema: type[Config], values: Mapping[str, Any]) -> Config:
        """Validate values from config.json, and name the first key that the packed encoder does not implement."""
        try:
            return schema.model_validate(values)
        except pydantic.ValidationError as error:
            key, cause = first_problem(error)
            raise PatchlineError(
                f"{self.files.name}/config.json: {key} is not what patchline's encoder "
                f"implements ({cause}). Feed transformers from patchline.Loader and batch.to_hf()"
            ) from None


class FeatureSize(NamedTuple):
    dim: int
    patch_size: int | None = None  # the side of the patches that the model cuts from whole images, if it is known


class Architecture(NamedTuple):
    """A row of the registry."""

    route: str  # as `patchline info` prints it
    build: Callable[[EncoderSpec], Encoder]
    feature_size: Callable[[EncoderSpec], FeatureSize]  # For estimates: it loads no weights if it can avoid that.
    is_packed: bool = True  # False for an adapter
