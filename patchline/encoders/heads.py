"""A checkpoint's trained head: the names of its classes, and a warning where the features leave it out."""

import re
import warnings
from collections.abc import Mapping
from typing import Any

from patchline.configs.job import FeaturesConfig
from patchline.errors import PatchlineError
from patchline.io.model_files import ModelFiles

_OTHER_TASK = re.compile(r"For\w*(Segmentation|Detection|Estimation)$")


def label_list(owner: str, names: Any) -> list[str]:
    """Read the class names of a config file or a module, which has them as a list, or by their numbers."""
    if isinstance(names, Mapping) and set(map(str, names)) == set(map(str, range(len(names)))):
        names = [names[number] for number in sorted(names, key=int)]
    if not isinstance(names, list):
        raise PatchlineError(f"{owner}: the classes must be numbered from 0 with no gaps. Fix them")
    return [str(name) for name in names]


def unnamed_labels(count: int) -> list[str]:
    return [f"LABEL_{index}" for index in range(count)]


def stored_labels(files: ModelFiles, config: Mapping[str, Any]) -> list[str]:
    """Return the classes in transformers' config.json, which leaves out its default of two unnamed ones."""
    if config.get("id2label"):
        return label_list(f"{files.name}/config.json", config["id2label"])
    return unnamed_labels(config.get("num_labels", 2))


def names_a_classifier(config: Mapping[str, Any]) -> bool:
    """Return whether config.json, transformers' or timm's, is that of a classifier."""
    if "architecture" in config:
        return bool(config.get("num_classes"))
    return any(re.search("For(Image|Video)Classification", str(name)) for name in config.get("architectures") or ())


def names_a_projection(config: Mapping[str, Any]) -> bool:
    """Return whether config.json is that of a whole CLIP, or of its vision tower with the projection."""
    return config.get("model_type") == "clip" or "CLIPVisionModelWithProjection" in (config.get("architectures") or ())


def _is_the_default(features: FeaturesConfig) -> bool:
    """Whoever chose a pooling or a layer has asked for features from before the head, and needs no warning."""
    return features.pooling == "model" and features.layer is None


def warn_of_classifier(files: ModelFiles, features: FeaturesConfig) -> None:
    if _is_the_default(features):
        warnings.warn(
            f"model {files.name} has a trained classifier, and its embedding comes from before that: "
            "set pooling to logits for the scores of its classes",
            stacklevel=1,
        )


def warn_of_lost_projection(files: ModelFiles, features: FeaturesConfig, name: str) -> None:
    if _is_the_default(features):
        warnings.warn(
            f"model {files.name}: the weights lack {name}, so its embedding comes from before that and shares no "
            "space with text. Save the whole model again",
            stacklevel=1,
        )


def warn_of_other_heads(files: ModelFiles, features: FeaturesConfig) -> None:
    """Warn if the checkpoint is for a task, such as segmentation, whose head patchline does not run."""
    classes = (files.json("config.json") or {}).get("architectures") or ()
    tasks = [name for name in map(str, classes) if _OTHER_TASK.search(name)]
    if tasks and _is_the_default(features):
        warnings.warn(
            f"model {files.name} is a {tasks[0]}, and its embedding comes from before that head: "
            "for the head's output, call the model yourself with patchline.Loader and batch.to_hf()",
            stacklevel=1,
        )
