"""What programs may rely on. A line of `promised.txt` is never changed or removed; something new gets a new line."""

import inspect
from pathlib import Path

import typer

import patchline
from patchline import cli
from patchline.configs.job import keys
from patchline.encoders.base import Encoder
from patchline.pipelines.tools.search import Match

PROMISED = Path(__file__).with_name("promised.txt")


def arguments(name, function):
    yield name
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    for place, parameter in enumerate(parameters):
        position = f" at {place}" if parameter.kind is parameter.POSITIONAL_OR_KEYWORD else ""
        default = "" if parameter.default is parameter.empty else f"={parameter.default!r}"
        yield f"{name}({parameter.name}{default}){position}"


def members(name, owner, *, is_made_by_users=True):
    yield from arguments(name, owner) if is_made_by_users else [name]
    yield from (f"{name}.{field}" for field in inspect.get_annotations(owner) if not field.startswith("_"))
    for key in (key for key in vars(owner) if not key.startswith("_")):
        value = getattr(owner, key)
        yield from arguments(f"{name}.{key}", value) if callable(value) else [f"{name}.{key}"]


def public_surface():
    for module in (patchline, patchline.ops):
        for name in module.__all__:
            value, full = getattr(module, name), f"{module.__name__}.{name}"
            if inspect.isclass(value):
                yield from members(full, value, is_made_by_users=name in ("Loader", "Sample", "Reject", "InputNorm"))
            else:
                yield from arguments(full, value) if callable(value) else [full]
    yield from members("an encoder", Encoder, is_made_by_users=False)
    yield from members("a match", Match, is_made_by_users=False)
    for name, command in typer.main.get_command(cli.app).commands.items():
        yield from (f"$ patchline {name} {flag}" for parameter in command.params for flag in parameter.opts)
    yield from (f"setting {key}" for key in keys())


def test_every_promise_is_kept_and_nothing_is_public_by_accident():
    promised, public = set(PROMISED.read_text().splitlines()), set(public_surface())
    assert sorted(promised - public) == []
    assert sorted(public - promised) == []
