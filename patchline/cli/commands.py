"""The subcommands of `patchline`. They only parse arguments and print results."""

import os
import sys
from typing import Annotated, Any

import typer

from patchline.cli import display
from patchline.configs.build import build_job, parse_assignment
from patchline.configs.job import Job, ModelConfig, json_schema
from patchline.configs.job_file import load_job
from patchline.errors import PatchlineError
from patchline.io.model_files import DEFAULT_MODEL
from patchline.io.waiting import url_timeout
from patchline.pipelines.extract.extraction import Progress, run_job
from patchline.pipelines.tools.info import check_parts, describe_job, describe_model, describe_output, is_output
from patchline.pipelines.tools.page import check_page_path, write_page
from patchline.pipelines.tools.search import is_finished, search
from patchline.pipelines.tools.verify import Verdict, verify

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
Model = Annotated[
    str, typer.Option(metavar="ID_OR_DIR", help="A Hugging Face model id, a local folder, or package.module:factory.")
]
Device = Annotated[str, typer.Option(metavar="auto|cpu|cuda[:N]", help="auto takes the GPU if there is one.")]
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
DryRun = Annotated[bool, typer.Option("--dry-run", help="Print the plan, the images and the output's size, and stop.")]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]


def _settings(assignments: list[str] | None) -> dict[str, Any]:
    return dict(map(parse_assignment, assignments or ()))


def _model_flag(model: str) -> dict[str, Any]:
    """The default is left out, so that it does not clash with `--set models.KEY=...`."""
    return {} if model == DEFAULT_MODEL else {"model": model}


def _switches(refresh: bool, shard: str | None) -> dict[str, Any]:
    """Turn the flags that were given into settings. A flag that was left out must not override the YAML file."""
    return {
        key: value for key, value in {"run.refresh": refresh, "run.shard": shard}.items() if value not in (False, None)
    }


def _extract(job: Job, dry_run: bool, as_json: bool) -> None:
    if dry_run:
        with url_timeout(job.loader.url_timeout):
            (display.show_json if as_json else display.show_facts)(describe_job(job))
        return
    with display.progress_bar() as progress:
        report = run_job(job, None, progress)
    if as_json:
        display.show_json(display.report_facts(report))
    else:
        display.show_report(report)
    if report.failed or not (report.finished or job.run.shard):
        raise typer.Exit(1)


@app.command("embed")
def embed_command(
    sources: Sources,
    output: Annotated[
        str, typer.Option("--output", "-o", metavar="OUT", help="A new folder or URL, or an earlier run's.")
    ],
    model: Model = DEFAULT_MODEL,
    device: Device = "auto",
    strict: Annotated[bool, typer.Option("--strict", help="Stop at the first bad file.")] = False,
    refresh: Refresh = False,
    shard: Shard = None,
    dry_run: DryRun = False,
    as_json: Json = False,
    assignments: Assignments = None,
) -> None:
    """Write each image's features to Parquet. Run again, it does only what is missing."""
    flags = {"source": sources, "output": output, "run.device": device, "loader.strict": strict}
    _extract(build_job(flags, _model_flag(model), _switches(refresh, shard), _settings(assignments)), dry_run, as_json)


@app.command("run")
def run_command(
    config: Annotated[str, typer.Argument(metavar="CONFIG.yaml", help="A file with source, model and output.")],
    refresh: Refresh = False,
    shard: Shard = None,
    dry_run: DryRun = False,
    as_json: Json = False,
    assignments: Assignments = None,
) -> None:
    """Do the job in a YAML file."""
    _extract(load_job(config, _switches(refresh, shard) | _settings(assignments)), dry_run, as_json)


@app.command("search")
def search_command(
    output: Annotated[str, typer.Argument(metavar="OUT", help="The output of embed or run.")],
    text: Annotated[str | None, typer.Argument(metavar="[TEXT]", help="What to look for.")] = None,
    image: Annotated[str | None, typer.Option(metavar="FILE", help="Look for images like this one.")] = None,
    top: Annotated[int, typer.Option(metavar="K", min=1, help="How many to show.")] = 10,
    html: Annotated[str | None, typer.Option(metavar="FILE", help="Also write a page with thumbnails.")] = None,
    model: Annotated[
        str | None, typer.Option(metavar="DIR", help="Where the output's model is, if it has moved; or its factory.")
    ] = None,
    column: Annotated[str | None, typer.Option(metavar="KEY", help="Which of an output's models to use.")] = None,
    device: Device = "auto",
    as_json: Json = False,
) -> None:
    """Print the stored images that are nearest to a text or an image."""
    if html is not None:
        check_page_path(html, output)
    matches = search(output, text, image=image, top=top, model=model, column=column, device=device)
    if as_json:
        display.show_json([{"id": match.id, "score": match.score} for match in matches])
    else:
        display.show_matches(matches)
    if not is_finished(output):
        display.say(f"{output} is not finished, so some images were not searched", error=True)
    if html is not None:
        missing = write_page(html, output, matches, text, image, column)
        without = f", without {missing} thumbnails: their files are gone, changed or in memory" if missing else ""
        display.say(f"Wrote {html}{without}", error=True)


@app.command("verify")
def verify_command(
    sources: Sources,
    model: Model = DEFAULT_MODEL,
    device: Device = "auto",
    samples: Annotated[int, typer.Option(min=1, help="How many images to compare.")] = 16,
    assignments: Assignments = None,
) -> None:
    """Compare a sample of your images with transformers. Exits with 1 past the tolerance."""
    job = build_job({"source": sources, "run.device": device}, _model_flag(model), _settings(assignments))
    passed = True
    for key, alone in job.per_model().items():
        with url_timeout(job.loader.url_timeout), display.progress_bar() as progress:
            verdict = _verify(alone, samples, progress)
        if key is not None:
            display.say(f"{key}: {alone.model.name}")
        display.show_verdict(verdict)
        passed &= all(comparison.passed for comparison in verdict.comparisons)
    if not passed:
        raise typer.Exit(1)


def _verify(job: Job, samples: int, progress: Progress) -> Verdict:
    """transformers has no counterpart of a factory's model, so only its pixels are compared."""
    if not job.model.is_factory:
        return verify(job, samples, progress)
    if job.model.processor_from is None:
        raise PatchlineError(f"to compare the pixels of {job.model.name}, name its processor in model.processor_from")
    model = ModelConfig(name=job.model.processor_from)
    return verify(job.model_copy(update={"model": model}), samples, progress, pixels_only=True)


@app.command("info")
def info_command(
    name: Annotated[str, typer.Argument(metavar="MODEL_OR_OUT", help="A model's id or folder, or an output.")],
    check: Annotated[
        bool, typer.Option("--check", help="Read all of an output, and exit with 1 if a part is damaged or missing.")
    ] = False,
    as_json: Json = False,
    assignments: Assignments = None,
) -> None:
    """Print the plan that a model resolves to, or what an output holds."""
    job = build_job({"model": name}, _settings(assignments))
    show = display.show_json if as_json else display.show_facts
    if not check:
        show(describe_output(name) if is_output(name) else describe_model(job))
        return
    facts = check_parts(name)
    show(facts)
    if not facts["intact"]:
        display.say("Restore those parts from a copy, or run the job again with --refresh", error=True)
        raise typer.Exit(1)


@app.command("schema")
def schema_command() -> None:
    """Print the JSON Schema of the YAML files, for editors."""
    display.show_json(json_schema())


def main(arguments: list[str] | None = None) -> None:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    try:
        app(arguments, prog_name="patchline")
    except PatchlineError as error:
        display.say(f"patchline: {error}", error=True)
        sys.exit(2)
