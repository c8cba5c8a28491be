"""The YAML of job files and of `--set`: its limits, and how it spells numbers."""

import re
from dataclasses import dataclass
from typing import Any

import yaml

from patchline.errors import PatchlineError

MAX_DEPTH = 8
MAX_ALIASED_CHARACTERS = 100_000
_DECIMAL = re.compile(r"[-+]?[0-9]{1,30}((?:\.[0-9]*)?[eE][-+]?[0-9]+)?")


class YamlLoader(yaml.SafeLoader):
    """A safe loader for text within the limits. `name` says in an error where the text is from."""

    def __init__(self, text: str, name: str) -> None:
        _check_limits(text, name)
        super().__init__(text)

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        """Read decimal numbers as people mean them. PyYAML takes 1e-3 for text, and 010 for octal."""
        if isinstance(node, yaml.ScalarNode) and not node.style and (number := _DECIMAL.fullmatch(node.value)):
            return float(node.value) if number[1] else int(node.value)
        return super().construct_object(node, deep)


@dataclass
class _Extent:
    """How large a value is with its aliases written out."""

    characters: int = 1
    depth: int = 0
    is_open: bool = False  # It is a list or a mapping whose end has not been read yet.


def _check_limits(text: str, name: str) -> None:
    """Measure a document from the parser's events, which takes no recursion and expands no alias."""
    anchors: dict[str | None, _Extent] = {}
    parents: list[_Extent] = []
    aliased = 0
    for event in yaml.parse(text, yaml.SafeLoader):
        if isinstance(event, yaml.CollectionStartEvent):
            value = anchors[event.anchor] = _Extent(depth=1, is_open=True)
        elif isinstance(event, yaml.CollectionEndEvent):
            value = parents.pop()
            value.is_open = False
        elif isinstance(event, yaml.ScalarEvent):
            value = anchors[event.anchor] = _Extent(len(event.value) + 1)
        elif isinstance(event, yaml.AliasEvent) and event.anchor in anchors:
            value = anchors[event.anchor]
            aliased += value.characters
        else:
            continue
        place = f"{name}, line {event.start_mark.line + 1 if event.start_mark else 1}"
        contains_itself = value.is_open and isinstance(event, yaml.AliasEvent)
        if contains_itself or len(parents) + value.depth > MAX_DEPTH:
            raise PatchlineError(
                f"{place}: values may be nested at most {MAX_DEPTH} deep. Check the brackets and aliases"
            )
        if aliased > MAX_ALIASED_CHARACTERS:
            raise PatchlineError(
                f"{place}: aliases may stand for at most {MAX_ALIASED_CHARACTERS:,} characters in all. Use fewer"
            )
        if value.is_open:
            parents.append(value)
        elif parents:
            parents[-1].characters += value.characters
            parents[-1].depth = max(parents[-1].depth, value.depth + 1)
