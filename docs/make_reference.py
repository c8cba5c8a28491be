"""Writes docs/reference.md from the docstrings of the public names. `make reference` runs it."""

import doctest
import functools
import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import patchline
from patchline.encoders.fusion import Fusion
from patchline.pipelines.tools.search import Match
from patchline.processors.video.plan import Clip

_INTRODUCTION = """# Reference

These are the public names of `patchline` and `patchline.ops`, and the results that they return. The commands are in
[Extraction](extraction.md), and the settings in [Configuration](configuration.md). `make reference` writes this page
from the docstrings.
"""
_RESULTS = (Match, Fusion, Clip)  # Public functions return these, but programs have no need to import them.
_MADE_BY_USERS = ("Loader", "Sample", "Reject", "InputNorm")
# The other members of these classes are private, or belong to transformers or torch.
_ONLY_MEMBERS = {
    "Processor": ("__call__", "is_native"),
    "Trainer": (),
    "Clip": (),
    "InputNorm": ("forward", "is_identity"),
}
_SECTION = re.compile(r"^(Args|Attributes|Returns|Raises|Example):\n", re.MULTILINE)
_TABLE_HEADS = {"Args": "argument", "Attributes": "attribute"}


class Entry(NamedTuple):
    """A function, class or method that has a heading in the reference."""

    name: str
    value: Any
    signature: inspect.Signature | None  # None for a class that programs do not construct
    is_method: bool = False


def entries() -> Iterator[Entry]:
    """Yield the public names in the order of the page. A class is followed by its methods."""
    named = {name: getattr(patchline, name) for name in patchline.__all__ if name != "ops"}
    named |= {result.__name__: result for result in _RESULTS}
    named = dict(sorted(named.items(), key=lambda item: item[0].lower()))
    named |= {f"ops.{name}": getattr(patchline.ops, name) for name in patchline.ops.__all__}
    for name, value in named.items():
        if not inspect.isclass(value):
            yield Entry(name, value, _signature(value))
            continue
        yield Entry(name, value, _signature(value) if value.__name__ in _MADE_BY_USERS else None)
        for key, member in _members(value).items():
            if not _is_property(member) and callable(member):
                yield Entry(f"{name}.{key}", member, _signature(member), is_method=True)


def _members(owner: type) -> dict[str, Any]:
    keys = _ONLY_MEMBERS.get(owner.__name__, [key for key in vars(owner) if not key.startswith("_")])
    return {key: getattr(owner, key) for key in keys}


def _is_property(member: Any) -> bool:
    return isinstance(member, property | functools.cached_property)


def _signature(function: Any) -> inspect.Signature:
    """Return a signature without `self` and the arguments' types, whose aliases expand to many lines."""
    signature = inspect.signature(function)
    kept = [x.replace(annotation=x.empty) for x in signature.parameters.values() if x.name != "self"]
    return signature.replace(parameters=kept)


def parse(value: Any) -> tuple[str, dict[str, str]]:
    """Split a Google-style docstring into its description and its sections."""
    description, *rest = _SECTION.split(inspect.getdoc(value) or "")
    bodies = (textwrap.dedent(body).strip() for body in rest[1::2])
    return description.strip(), dict(zip(rest[::2], bodies, strict=True))


def rows(section: str) -> list[tuple[str, str]]:
    """Read the names and texts of a section such as `Args`. An indented line continues the one above it."""
    return re.findall(r"^(\S+): (.*)", re.sub(r"\n +", " ", section), re.MULTILINE)


def example_code(section: str) -> str:
    """Take the prompts off the lines of an example."""
    return "".join(example.source for example in doctest.DocTestParser().get_examples(section))


def _table(head: str, cells: list[tuple[str, str]]) -> str:
    escaped = [(name, text.replace("|", r"\|")) for name, text in cells]
    return "\n".join([f"| {head} | meaning |", "|---|---|", *(f"| `{name}` | {text} |" for name, text in escaped)])


def _blocks(entry: Entry) -> Iterator[str]:
    """Yield an entry's heading, signature, paragraphs, tables and example."""
    yield f"{'###' if entry.is_method else '##'} {entry.name}".replace("__", r"\_\_")
    if entry.signature is not None:
        call = entry.name + str(entry.signature.replace(return_annotation=inspect.Signature.empty))
        yield f"```py\n{textwrap.fill(call, 110, subsequent_indent='    ', break_on_hyphens=False)}\n```"
    description, sections = parse(entry.value)
    yield description
    tables = {title: rows(sections.get(title, "")) for title in _TABLE_HEADS}
    if inspect.isclass(entry.value):
        properties = {key: member for key, member in _members(entry.value).items() if _is_property(member)}
        tables["Attributes"] += [(key, " ".join(parse(member)[0].split())) for key, member in properties.items()]
    yield from (_table(_TABLE_HEADS[title], cells) for title, cells in tables.items() if cells)
    if "Returns" in sections:
        yield f"**Returns:** {sections['Returns']}"
    yield from (f"**Raises** `{name}`: {text}" for name, text in rows(sections.get("Raises", "")))
    if "Example" in sections:
        yield f"```py\n{example_code(sections['Example'])}```"


def page() -> str:
    """Return the text of docs/reference.md."""
    headings = [entry.name for entry in entries() if not entry.is_method]
    index = " · ".join(f"[{name}](#{name.lower().replace('.', '')})" for name in headings)
    blocks = [block for entry in entries() for block in _blocks(entry)]
    return "\n\n".join([_INTRODUCTION.strip(), index, *blocks]) + "\n"


if __name__ == "__main__":
    Path(__file__).with_name("reference.md").write_text(page(), encoding="utf-8")
