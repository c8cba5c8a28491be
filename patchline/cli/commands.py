"""The subcommands of `patchline` and their flags.

Each imports `actions` only once its arguments have parsed, so that `--help` and a mistyped flag do not wait for torch.
"""

import importlib.metadata
import os
import sys
import warnings
from typing import Annotated

import typer

from patchline.errors import PatchlineError

# These libraries read their settings when they are imported. A user's own value is kept.
_QUIET_LIBRARIES = {
    "TRANSFORMERS_VERBOSITY": "error",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",  # transformers follows it too.
    "HF_DATASETS_DISABLE_PROGRESS_BARS": "1",
}

app = typer.Typer(
    help="Images to model-ready features at GPU speed, with the numbers Hugging Face would give.",
    no_args_is_help=True,
    add_completion=False,
    context_settings={"help_option_names": ["-h", "--help"]},
    pretty_exceptions_enable=False,
)

Sources = Annotated[
    list[str],
    typer.Argument(metavar="SOURCE...", help="Folders, globs, tar shards, Parquet files or lists of paths; or URLs."),
]
Model = Annotated[
    str | None,
    typer.Option(
        metavar="ID_OR_DIR",
        help="A Hugging Face model id, a local folder, or package.module:factory.",
        show_default="google/embeddinggemma-2",
    ),
]
Device = Annotated[str, typer.Option(metavar="auto|cpu|cuda[:N]", help="auto takes the GPU if there is one.")]
Media = Annotated[
    str | None, typer.Option(metavar="images|video|all", help="Which files are inputs.", show_default="images")
]
Dtype = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="What the model computes in: bfloat16, float16, float32 or float8."),
]
Assignments = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Any setting, such as processor.max_soft_tokens=70. Repeatable."),
]
Refresh = Annotated[
    bool, typer.Option("--refresh", help="Redo changed files, rejects and damaged parts; drop removed files' rows.")
]
Shard = Annotated[
    str | None, typer.Option(metavar="I/N|auto", help="Do only this process's share, under SLURM or torchrun.")
]
BatchSize = Annotated[
    int | None, typer.Option(metavar="N", min=1, help="Images in a batch. By default it suits the model and the GPU.")
]
Limit = Annotated[
    int | None,
    typer.Option(metavar="N", min=1, help="Stop once the output has N inputs. A run without it does the rest."),
]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Print the plan, the images and the output's size, and stop.")]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]


def _show_version(is_asked: bool) -> None:
    if is_asked:
        print(f"patchline {importlib.metadata.version('patchline')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Declare the flags that come before a subcommand."""


@app.command("embed")
def embed_command(
    sources: Sources,
    output: Annotated[
        str, typer.Option("--output", "-o", metavar="OUT", help="A new folder or URL, or an earlier run's.")
    ],
    model: Model = None,
    device: Device = "auto",
    media: Media = None,
    dtype: Dtype = None,
    strict: Annotated[bool, typer.Option("--strict", help="Stop at the first bad file.")] = False,
    batch_size: BatchSize = None,
    limit: Limit = None,
    refresh: Refresh = False,
    shard: Shard = None,
    dry_run: DryRun = False,
    as_json: Json = False,
    assignments: Assignments = None,
) -> None:
    """Write each image's features to Parquet. Run again, it does only what is missing."""
    from patchline.cli import actions

    flags = {
        "source": sources,
        "source.media": media,
        "output": output,
        "model": model,
        "model.dtype": dtype,
        "loader.batch_size": batch_size,
        "loader.strict": strict,
        "run.device": device,
        "run.limit": limit,
        "run.refresh": refresh,
        "run.shard": shard,
    }
    actions.extract(None, flags, assignments, dry_run=dry_run, as_json=as_json)


@app.command("run")
def run_command(
    config: Annotated[str, typer.Argument(metavar="CONFIG.yaml", help="A file with source, model and output.")],
    batch_size: BatchSize = None,
    limit: Limit = None,
    refresh: Refresh = False,
    shard: Shard = None,
    dry_run: DryRun = False,
    as_json: Json = False,
    assignments: Assignments = None,
) -> None:
    """Do the job in a YAML file."""
    from patchline.cli import actions

    flags = {"loader.batch_size": batch_size, "run.limit": limit, "run.refresh": refresh, "run.shard": shard}
    actions.extract(config, flags, assignments, dry_run=dry_run, as_json=as_json)


@app.command("search")
def search_command(
    output: Annotated[str, typer.Argument(metavar="OUT", help="The output of embed or run.")],
    text: Annotated[str | None, typer.Argument(metavar="[TEXT]", help="What to look for.")] = None,
    image: Annotated[
        str | None, typer.Option(metavar="FILE", help="Look for what is like this image or video.")
    ] = None,
    top: Annotated[int, typer.Option(metavar="K", min=1, help="How many to show.")] = 10,
    html: Annotated[str | None, typer.Option(metavar="FILE", help="Also write a page with thumbnails.")] = None,
    model: Annotated[
        str | None, typer.Option(metavar="DIR", help="Where the output's model is, if it has moved; or its factory.")
    ] = None,
    column: Annotated[str | None, typer.Option(metavar="KEY", help="Which of an output's models to use.")] = None,
    device: Device = "auto",
    as_json: Json = False,
) -> None:
    """Print the stored images or clips that are nearest to a text, an image or a video."""
    from patchline.cli import actions

    actions.search_output(
        output, text, image=image, column=column, html=html, as_json=as_json, top=top, model=model, device=device
    )


@app.command("verify")
def verify_command(
    sources: Sources,
    model: Model = None,
    device: Device = "auto",
    media: Media = None,
    dtype: Dtype = None,
    samples: Annotated[int, typer.Option(min=1, help="How many images to compare.")] = 16,
    assignments: Assignments = None,
) -> None:
    """Compare a sample of your images or videos with transformers. Exits with 1 past the tolerance."""
    from patchline.cli import actions

    flags = {"source": sources, "source.media": media, "model": model, "model.dtype": dtype, "run.device": device}
    actions.verify_source(flags, assignments, samples)


@app.command("info")
def info_command(
    name: Annotated[
        str | None, typer.Argument(metavar="[MODEL_OR_OUT]", help="A model's id or folder, or an output.")
    ] = None,
    check: Annotated[
        bool, typer.Option("--check", help="Read all of an output, and exit with 1 if a part is damaged or missing.")
    ] = False,
    as_json: Json = False,
    assignments: Assignments = None,
) -> None:
    """Print a model's plan or what an output holds. With neither, report this machine and what is slow on it."""
    from patchline.cli import actions

    actions.show_info(name, assignments, check=check, as_json=as_json)


@app.command("schema")
def schema_command() -> None:
    """Print the JSON Schema of the YAML files, for editors."""
    from patchline.cli import actions

    actions.show_schema()


def main(arguments: list[str] | None = None) -> None:
    for name, value in _QUIET_LIBRARIES.items():
        os.environ.setdefault(name, value)
    try:
        with warnings.catch_warnings():  # This puts `showwarning` back afterwards.
            warnings.showwarning = lambda message, *_, **__: _complain(f"warning: {message}")
            app(arguments, prog_name="patchline")
    except PatchlineError as error:
        _complain(str(error))
        sys.exit(2)


def _complain(text: str) -> None:
    from patchline.cli import display

    display.say(f"patchline: {text}", error=True)
