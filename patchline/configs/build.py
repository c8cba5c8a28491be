"""From dotted keys and their values to a checked `Job`, with errors that name the key and where it was written."""

import difflib
import os
from collections.abc import Iterator, Mapping
from typing import Any

import pydantic
import yaml

from patchline.configs.job import Job, keys, sections
from patchline.configs.yaml_loader import MAX_DEPTH, YamlLoader
from patchline.errors import PatchlineError
from patchline.processors.families import FAMILIES
from patchline.processors.settings import NORM_KEYS
from patchline.processors.timm_transforms import TRANSFORM_KEYS

_SECTIONS = sections()
_KEYS = keys()
_LISTS_OF_TEXT = (list[str], list[str] | None, str | list[str] | None)
_MISSPELT = 0.9  # A key that is so similar to a known one is taken for a misspelling of it.
_PROCESSOR_KEYS = sorted(
    {*NORM_KEYS, *TRANSFORM_KEYS, "image_processor_type"}.union(*(f.defaults for f in FAMILIES.values()))
)


def split_entry(key: str) -> tuple[str, str]:
    """Split a key within `models` into its entry and the job's key of the same meaning. Any other key has no entry.

    So `models.dino.dtype` gives `models.dino.` and `model.dtype`, and `models.dino.features.dim` has `features.dim`.
    """
    first, *others = key.split(".")
    if first != "models" or not others:
        return "", key
    name, *rest = others
    return f"models.{name}.", ".".join(rest if rest[:1] in (["features"], ["processor"]) else ["model", *rest])


def _join_entry(entry: str, key: str) -> str:
    return entry + key.removeprefix("model.") if entry else key


def full_key(key: str) -> str:
    """Expand a section's name to its main key: `model` stands for `model.name`."""
    plain = split_entry(key)[1]
    main_key = _SECTIONS[plain].main_key if plain in _SECTIONS else None
    return key if main_key is None else f"{key}.{main_key}"


def _type_of(key: str) -> Any:
    return _KEYS.get(split_entry(full_key(key))[1])


def takes_text(key: str) -> bool:
    """Return whether a value such as `1.10` or `2024` is text under this key."""
    return _type_of(key) in (str, str | None, *_LISTS_OF_TEXT)


def parse_assignment(text: str) -> tuple[str, Any]:
    """Parse `KEY=VALUE`. The value is read as YAML, except where the key takes text."""
    key, equals, value = text.partition("=")
    if not (equals and key):
        raise PatchlineError(f"--set {text!r} must be KEY=VALUE, such as processor.max_soft_tokens=70")
    is_list = _type_of(key) in _LISTS_OF_TEXT and value.startswith("[") and value.endswith("]")
    if takes_text(key) and value != "null" and not is_list:
        return key, value
    try:
        loader = YamlLoader(value, f"--set {key}")
        return key, yaml.load(value, yaml.BaseLoader) if is_list else loader.get_single_data()
    except PatchlineError:
        raise
    except (yaml.YAMLError, ValueError, KeyError) as error:
        raise PatchlineError(f"--set {key}: {value!r} is not a YAML value, such as 70, true or [1, 2]") from error


def flatten(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each plain value of nested settings under its full dotted key."""
    for name, value in settings.items():
        key = f"{prefix}{name}"
        if key.count(".") > MAX_DEPTH:
            raise PatchlineError(f"setting {key[:60]}...: keys may be nested at most {MAX_DEPTH} deep. Check its name")
        if isinstance(value, Mapping):
            yield from flatten(value, f"{key}.")
        elif not (value is None and split_entry(key)[1] in (*_SECTIONS, "processor", "models")):
            yield full_key(key), os.fspath(value) if isinstance(value, os.PathLike) else value


def build_job(*layers: Mapping[str, Any], places: Mapping[str, str] | None = None) -> Job:
    """Merge layers of settings into a job, with later ones winning. `places` locates the first layer's keys."""
    tree: dict[str, Any] = {}
    origins: dict[str, str] = {}
    for index, layer in enumerate(layers):
        for key, value in flatten(layer):
            origins[key] = f"{places[key]}: " if places and not index and key in places else ""
            *parents, last = key.split(".")
            branch = tree
            for parent in parents:
                if not isinstance(branch.get(parent), dict):
                    branch[parent] = {}
                branch = branch[parent]
            branch[last] = value
            if value is None and split_entry(key)[1] in _KEYS:
                del branch[last]
    try:
        job = Job.model_validate(tree)
    except pydantic.ValidationError as error:
        raise PatchlineError("; ".join(_explain(problem, origins) for problem in error.errors())) from None
    for name, alone in job.per_model().items():
        _check_processor_keys(alone, "" if name is None else f"models.{name}.", origins)
    return job


def _check_processor_keys(job: Job, entry: str, origins: Mapping[str, str]) -> None:
    """Refuse a misspelt key here, where its place is known. Any other key is for the processor's class to judge."""
    for name in () if job.model.trust_remote_code else job.processor:
        if name not in _PROCESSOR_KEYS and difflib.get_close_matches(name, _PROCESSOR_KEYS, 1, _MISSPELT):
            own = f"{entry}processor.{name}"
            is_own = any(f"{given}.".startswith(f"{own}.") for given in origins)
            raise PatchlineError(_unknown(own if is_own else f"processor.{name}", origins))


def _given(key: str, origins: Mapping[str, str]) -> str:
    """Find the key that the user wrote, when an error names a section above it or an element within it."""
    related = (given for given in origins if given.startswith(f"{key}.") or key.startswith(f"{given}."))
    return key if key in origins else next(related, key)


def _explain(problem: Mapping[str, Any], origins: Mapping[str, str]) -> str:
    """Reword one of pydantic's errors, with the key's place and the nearest valid value."""
    key = ".".join(map(str, problem["loc"]))
    if problem["type"] == "extra_forbidden":
        return _unknown(key, origins)
    place = origins.get(_given(key, origins), "")
    cause = problem["msg"].removeprefix("Value error, ")
    plain = split_entry(key)[1]
    if not key:
        return cause
    if key == "models":
        return f"{place}models needs a key for each model, such as models.dino=facebook/dinov2-small"
    if problem["type"] == "model_type":
        return f"{place}{key} is a section: set one of {', '.join(k for k in _KEYS if k.startswith(f'{plain}.'))}"
    if plain in _SECTIONS:
        return f"{place}{key}: {cause}"
    choices = problem["ctx"]["expected"].split("'")[1::2] if problem["type"] == "literal_error" else []
    hint = "".join(f" (did you mean {near}?)" for near in difflib.get_close_matches(str(problem["input"]), choices, 1))
    return f"{place}setting {key} is {problem['input']!r}: {cause}{hint}"


def _unknown(key: str, origins: Mapping[str, str]) -> str:
    """Word the error for an unknown key, with the nearest valid one."""
    given = _given(key, origins)
    valid = [*_KEYS, *(f"processor.{name}" for name in _PROCESSOR_KEYS), *_SECTIONS, "processor", "models"]
    if entry := split_entry(given)[0]:
        valid = [_join_entry(entry, name) for name in valid if name.startswith(("model.", "features.", "processor."))]
    same_ending = [name for name in valid if name.endswith(f".{given.rpartition('.')[2]}")]
    near = difflib.get_close_matches(given, same_ending or valid, 1, cutoff=0)[0]
    return f"{origins.get(given, '')}there is no setting {given} (did you mean {near}?)"
