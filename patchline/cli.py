"""The `patchline` command. It only parses and prints."""

import os
import sys
from typing import Annotated, Any

import typer

from patchline import display
from patchline.configs.job import build_job, parse_assignment
from patchline.configs.model_files import DEFAULT_MODEL
from patchline.errors import PatchlineError
from patchline.pipelines.embed import embed
from patchline.pipelines.info import describe_model
from patchline.pipelines.verify import verify

app = typer.Typer(
    help="Images to model-ready features at GPU speed, with the numbers Hugging Face would give.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

Sources = Annotated[
    list[str],
    typer.Argument(metavar="SOURCE...", help="Folders, globs, tar shards, Parquet files or lists of paths; or URLs."),
]
Model = Annotated[str, typer.Option(metavar="ID_OR_DIR", help="A Hugging Face model id, or a local folder.")]
Device = Annotated[str, typer.Option(metavar="auto|cpu|cuda[:N]", help="auto takes the GPU if there is one.")]
Assignments = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Any setting, such as processor.max_soft_tokens=70. Repeatable."),
]


def _settings(assignments: list[str] | None) -> dict[str, Any]:
    return dict(map(parse_assignment, assignments or ()))


@app.command("embed")
def embed_command(
    sources: Sources,
    output: Annotated[str, typer.Option("--output", "-o", metavar="OUT", help="A new or empty folder.")],
    model: Model = DEFAULT_MODEL,
    device: Device = "auto",
    strict: Annotated[bool, typer.Option("--strict", help="Stop at the first bad file.")] = False,
    assignments: Assignments = None,
) -> None:
    """Write each image's features to Parquet."""
    settings = _settings(assignments)
    with display.progress_bar() as progress:
        source = sources[0] if len(sources) == 1 else sources
        report = embed(source, output, model=model, device=device, strict=strict, settings=settings, progress=progress)
    display.show_report(report)


@app.command("verify")
def verify_command(
    sources: Sources,
    model: Model = DEFAULT_MODEL,
    device: Device = "auto",
    samples: Annotated[int, typer.Option(min=1, help="How many images to compare.")] = 16,
    assignments: Assignments = None,
) -> None:
    """Compare a sample of your images with transformers. Exits with 1 past the tolerance."""
    job = build_job({"model.name": model, "run.device": device, **_settings(assignments)})
    with display.progress_bar() as progress:
        verdict = verify(sources[0] if len(sources) == 1 else sources, job, samples, progress)
    display.show_verdict(verdict)
    if not all(comparison.passed for comparison in verdict.comparisons):
        raise typer.Exit(1)


@app.command("info")
def info_command(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A Hugging Face model id, or a local folder.")],
    assignments: Assignments = None,
) -> None:
    """Print the plan that a model's processor resolves to."""
    display.show_pairs(describe_model(build_job({"model.name": model, **_settings(assignments)})))


def main(arguments: list[str] | None = None) -> None:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    try:
        app(arguments, prog_name="patchline")
    except PatchlineError as error:
        display.say(f"patchline: {error}", error=True)
        sys.exit(2)
