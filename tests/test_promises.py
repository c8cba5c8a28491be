"""What programs may rely on. A line of `promised.txt` is never changed or removed; something new gets a new line."""

import inspect
from pathlib import Path

import pytest
import torch
import typer

import patchline
from patchline import cli
from patchline.configs.job import FeaturesConfig, keys
from patchline.encoders.base import Encoder
from patchline.encoders.fusion import Fusion
from patchline.pipelines.tools.search import Match
from tests.helpers import jpeg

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


def instances(model):
    """Real objects by their promised names, for the attributes that only `__init__` creates."""
    encoder = patchline.load_encoder(model, device="cpu")
    with patchline.Loader([jpeg()], encoder.processor, device="cpu", backend="pillow") as loader:
        (batch,) = loader
    return {
        "patchline.Batch": batch,
        "patchline.Loader": loader,
        "patchline.ops.InputNorm": patchline.load_input_norm(model),
        "an encoder": encoder,
    }


def attributes(name, instance):
    """An instance's own attributes, without those of every `nn.Module`. An encoder's layers are not promised."""
    inherited = vars(torch.nn.Module())
    keys = [key for key in vars(instance) if not key.startswith("_") and key not in inherited]
    if isinstance(instance, Encoder):
        shared = vars(Encoder(instance.processor, FeaturesConfig(), instance.dim))
        keys = [key for key in keys if key in shared]
    return (f"{name}.{key}" for key in keys)


def public_surface(model):
    for module in (patchline, patchline.ops):
        for name in module.__all__:
            value, full = getattr(module, name), f"{module.__name__}.{name}"
            if name == "Processor":  # Its other members are the plan, which is not promised.
                yield from (full, *arguments(f"{full}.__call__", value.__call__), f"{full}.is_native")
            elif name in ("Encoder", "Trainer"):  # One's members follow under an older name, one's are transformers'.
                yield full
            elif inspect.isclass(value):
                yield from members(full, value, is_made_by_users=name in ("Loader", "Sample", "Reject", "InputNorm"))
            else:
                yield from arguments(full, value) if callable(value) else [full]
    yield from members("an encoder", Encoder, is_made_by_users=False)
    yield from members("a match", Match, is_made_by_users=False)
    yield from members("a fusion", Fusion, is_made_by_users=False)
    for name, instance in instances(model).items():
        yield from attributes(name, instance)
    for name, command in typer.main.get_command(cli.app).commands.items():
        yield from (f"$ patchline {name} {flag}" for parameter in command.params for flag in parameter.opts)
    yield from (f"setting {key}" for key in keys())


def test_every_promise_is_kept_and_nothing_is_public_by_accident(tiny_vit):
    promised, public = set(PROMISED.read_text().splitlines()), set(public_surface(tiny_vit))
    assert sorted(promised - public) == []
    assert sorted(public - promised) == []


@pytest.mark.parametrize(("model", "dim"), [("tiny_vit", 32), ("tiny_model", 768)])
def test_promised_attributes_hold_what_they_did(request, model, dim):
    model = request.getfixturevalue(model)
    encoder = patchline.load_encoder(model, device="cpu", pooling="mean", normalize=False)
    assert (encoder.dim, encoder.pooling, encoder.normalize) == (dim, "mean", False)
    assert encoder.processor == patchline.load_processor(model)
    with patchline.Loader([jpeg(), b""], encoder.processor, device="cpu", backend="pillow") as loader:
        assert loader.rejects == []
        list(loader)
    assert (loader.backend, loader.device, loader.processor) == ("pillow", torch.device("cpu"), encoder.processor)
    assert [reject.id for reject in loader.rejects] == ["1"]
