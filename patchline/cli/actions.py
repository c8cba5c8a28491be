"""What each subcommand does with its parsed arguments. Importing this file loads torch, which takes seconds."""

from collections.abc import Mapping
from typing import Any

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
from patchline.pipelines.tools.machine import describe_machine
from patchline.pipelines.tools.page import check_page_path, write_page
from patchline.pipelines.tools.search import is_finished, search
from patchline.pipelines.tools.verify import Verdict, verify


def _settings(assignments: list[str] | None) -> dict[str, Any]:
    return dict(map(parse_assignment, assignments or ()))


def _given(flags: Mapping[str, Any]) -> dict[str, Any]:
    """Keep the flags that were given. One that was left out must not override the YAML file."""
    given = {key: value for key, value in flags.items() if value is not None and value is not False}
    if given.get("model") == DEFAULT_MODEL:  # Naming the default does not clash with `--set models.KEY=...`.
        del given["model"]
    return given


def extract(
    config: str | None, flags: Mapping[str, Any], assignments: list[str] | None, *, dry_run: bool, as_json: bool
) -> None:
    """Run the job that `flags` describe by their dotted keys, on top of the YAML file `config` if there is one."""
    given, settings = _given(flags), _settings(assignments)
    job = build_job(given, settings) if config is None else load_job(config, given | settings)
    if dry_run:
        with url_timeout(job.loader.url_timeout), display.loading():
            facts = describe_job(job)
        (display.show_json if as_json else display.show_facts)(facts)
        return
    with display.progress_bar(job.source.media) as progress:
        report = run_job(job, None, progress)
    if as_json:
        display.show_json(display.report_facts(report))
    else:
        display.show_report(report)
    if report.failed or not (report.finished or job.run.shard or report.stopped_at_limit):
        raise typer.Exit(1)


def search_output(
    output: str,
    text: str | None,
    *,
    image: str | None,
    column: str | None,
    html: str | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Print the matches, and write their page if `html` names one. `options` are further arguments of `search`."""
    if html is not None:
        check_page_path(html, output)
    with display.loading():
        matches = search(output, text, image=image, column=column, **options)
    if as_json:
        display.show_json([*map(display.match_facts, matches)])
    else:
        display.show_matches(matches)
    if not is_finished(output):
        display.say(f"{output} is not finished, so some inputs were not searched", error=True)
    if html is not None:
        missing = write_page(html, output, matches, text, image, column)
        without = f", without {missing} thumbnails: their files are gone, changed or in memory" if missing else ""
        display.say(f"Wrote {html}{without}", error=True)


def verify_source(flags: Mapping[str, Any], assignments: list[str] | None, samples: int) -> None:
    """Compare each of the job's models with its reference."""
    job = build_job(_given(flags), _settings(assignments))
    passed = True
    for key, alone in job.per_model().items():
        with url_timeout(job.loader.url_timeout), display.progress_bar(job.source.media) as progress:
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


def show_info(name: str | None, assignments: list[str] | None, *, check: bool, as_json: bool) -> None:
    """Describe the model or the output `name`, or with `check` verify that output's parts. None is this machine."""
    if name is None:
        if check or assignments:
            raise PatchlineError("--check and --set are for an output or a model: name one, or leave them out")
        (display.show_json if as_json else display.show_machine)(describe_machine())
        return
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


def show_schema() -> None:
    display.show_json(json_schema())
