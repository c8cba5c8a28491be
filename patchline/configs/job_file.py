"""A job from a YAML file: environment variables expanded, paths relative to the file, and errors with their line."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from patchline.configs.build import build_job, flatten, full_key, split_entry, takes_text
from patchline.configs.job import Job
from patchline.configs.yaml_loader import YamlLoader
from patchline.errors import PatchlineError, first_line
from patchline.text import decode_text, is_url

_VARIABLE = re.compile(r"\$(?:(\$)|([A-Za-z_]\w*)|\{([A-Za-z_]\w*)(?::-([^}]*))?\})", re.ASCII)
_NULL = "tag:yaml.org,2002:null"
_PATH_KEYS = ("source.root", "source.include", "source.exclude", "output.path")
_MODEL_KEYS = ("model.name", "model.processor_from")  # Each holds a Hub id or a path.


def load_job(path: str | os.PathLike[str], overrides: Mapping[str, Any]) -> Job:
    """Read a YAML file and apply `overrides`, which are dotted keys whose paths start at the working directory."""
    file = _JobFile(os.fspath(path))
    folder = os.path.dirname(os.path.abspath(path))
    settings = file.settings
    typed = dict(flatten(overrides))

    def beside_the_file(written: str) -> str:
        return written if is_url(written) else os.path.join(folder, os.path.expanduser(written))

    if "source.paths" not in typed and settings.get("source.root") is None:
        settings["source.root"] = folder
    for key, written in settings.items():
        if written and isinstance(written, str):
            is_model = split_entry(key)[1] in _MODEL_KEYS
            if key in _PATH_KEYS or (is_model and (written.startswith(".") or os.path.isdir(beside_the_file(written)))):
                settings[key] = beside_the_file(written)
    job = build_job(settings, typed, places=file.places)
    if not job.source.paths:
        raise PatchlineError(f"{file.name} has no source: add a line such as `source: photos/`")
    return job


class _JobFile:
    """A YAML file's values by dotted key, with the line on which each was written."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.settings: dict[str, Any] = {}
        self.places: dict[str, str] = {}
        self._seen: set[str] = set()
        try:
            text = decode_text(name, Path(name).read_bytes())
        except OSError as error:
            raise PatchlineError(f"{name} cannot be read ({first_line(error)}): give the path of a YAML file") from None
        try:
            self._yaml = YamlLoader(text, name)
            document = self._yaml.get_single_node()
            if not isinstance(document, yaml.MappingNode):
                raise PatchlineError(f"{name} must hold keys and values, such as `source: photos/`")
            self._add(document, "")
        except yaml.MarkedYAMLError as error:
            mark = error.problem_mark or error.context_mark
            advice = "Indent with spaces, and put single quotes around a value with `*`, `{`, `: ` or backslashes"
            if "\u00a0" in text:
                advice = "It has no-break spaces, as text from a web page does: replace them with plain ones"
            raise PatchlineError(
                f"{name}, line {mark.line + 1 if mark else 1}: this is not YAML ({error.problem}). {advice}"
            ) from None
        except yaml.YAMLError as error:
            raise PatchlineError(f"{name} is not YAML ({first_line(error)}): save it as plain text") from None

    def _place(self, node: yaml.Node) -> str:
        return f"{self.name}, line {node.start_mark.line + 1}"

    def _add(self, mapping: yaml.MappingNode, prefix: str) -> None:
        written_here = {id(name) for name, _ in mapping.value}
        self._yaml.flatten_mapping(mapping)  # Merged keys come first, and may be overridden.
        for name, node in mapping.value:
            key = f"{prefix}{name.value}"
            if not isinstance(name, yaml.ScalarNode):
                raise PatchlineError(f"{self._place(name)}: a key must be a plain name")
            if key in self._seen:
                raise PatchlineError(f"{self._place(name)}: {key} is set twice. Keep one of them")
            if id(name) in written_here:
                self._seen.add(key)
            if isinstance(node, yaml.MappingNode):
                self._add(node, f"{key}.")
                continue
            for full, value in flatten({key: self._value(node, key)}):
                self.settings[full], self.places[full] = value, self._place(name)

    def _entry(self, node: yaml.Node, key: str) -> Any:
        """Read an item of a list whose items have keys of their own."""
        if not isinstance(node, yaml.MappingNode):
            raise PatchlineError(
                f"{self._place(node)}: each entry of {key} needs keys, such as {{count: 2, size: 224}}"
            )
        self._yaml.flatten_mapping(node)
        return {str(name.value): self._value(value, f"{key}.{name.value}") for name, value in node.value}

    def _value(self, node: yaml.Node, key: str) -> Any:
        if key == "loader.augment.views" and isinstance(node, yaml.SequenceNode):
            return [self._entry(item, key) for item in node.value]
        if isinstance(node, yaml.SequenceNode) and all(isinstance(item, yaml.ScalarNode) for item in node.value):
            return [self._value(item, key) for item in node.value]
        if not isinstance(node, yaml.ScalarNode):
            raise PatchlineError(f"{self._place(node)}: {full_key(key)} takes a plain value, or a list of them")
        text = _VARIABLE.sub(lambda match: self._variable(match, node), node.value)
        if node.style or (takes_text(key) and node.tag != _NULL):
            return text
        # A variable's content can be a number or a flag, but never more YAML.
        tag = node.tag if text == node.value else self._yaml.resolve(yaml.ScalarNode, text, (True, False))
        try:
            return self._yaml.construct_object(yaml.ScalarNode(tag, text, node.start_mark, node.end_mark))
        except (ValueError, KeyError):
            return text

    def _variable(self, match: re.Match[str], node: yaml.Node) -> str:
        dollar, name, default = match[1], match[2] or match[3], match[4]
        value = dollar or os.environ.get(name) or default
        if value is None:
            raise PatchlineError(
                f"{self._place(node)}: the environment variable {name} is not set, or is empty. "
                f"Set it, give a default with ${{{name}:-value}}, or write $$ for a dollar sign"
            )
        return value
