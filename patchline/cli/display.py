"""What the command prints. File names and reasons are shown as text, never as markup or control codes."""

import contextlib
import dataclasses
import json
import statistics
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rich.console import Console
from rich.filesize import decimal
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from patchline.configs.build import flatten
from patchline.errors import scrubbed
from patchline.io.files import UNAVAILABLE
from patchline.pipelines.extract.extraction import Progress as ProgressCallback
from patchline.pipelines.extract.report import Report
from patchline.pipelines.store.reconcile import REJECTS
from patchline.pipelines.tools.info import causes
from patchline.pipelines.tools.search import Match, time_span
from patchline.pipelines.tools.verify import MAX_PIXEL_ERROR, Verdict

_SHOWN = 5
_NOUNS = {"images": "images", "video": "clips", "all": "inputs"}  # what is counted under each `source.media`
_LOADING = "Starting. A model that is not in the cache yet is downloaded first."
_SECONDS_BETWEEN_LOG_LINES = 30


def say(line: str, *, error: bool = False) -> None:
    """Print a line, with control codes and characters that the terminal lacks escaped."""
    safe = "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in line)
    stream = sys.stderr if error else sys.stdout
    encoding = stream.encoding or "utf-8"
    print(safe.encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)


@contextlib.contextmanager
def loading() -> Iterator[None]:
    """Show a spinner on a terminal. It stands in for the bars with which libraries download and load a model."""
    console = Console(stderr=True)
    with console.status(_LOADING) if console.is_terminal else contextlib.nullcontext():
        yield


@contextlib.contextmanager
def progress_bar(media: str = "images") -> Iterator[ProgressCallback]:
    """Yield a progress callback: a bar on a terminal, or else a line now and then. Until its first call, a spinner."""
    console = Console(stderr=True)
    columns = (BarColumn(), MofNCompleteColumn(), TextColumn("{task.fields[rate]}"), TimeRemainingColumn(), "left")
    bar = Progress(*columns, console=console, transient=True, speed_estimate_period=120)
    task_id = bar.add_task("", total=None, rate="", start=False)
    task = bar.tasks[0]
    logged = time.monotonic()
    spinner = contextlib.ExitStack()

    def update(done: int, total: int | None) -> None:
        nonlocal logged
        if not task.started:
            spinner.close()
            bar.start_task(task_id)
            logged = time.monotonic()
            if console.is_terminal:
                bar.start()
        rate = f"{_rate(done, task.elapsed or 0)} {_NOUNS[media]}/s"
        bar.update(task_id, completed=done, total=total, rate=rate)
        if not console.is_terminal and time.monotonic() - logged > _SECONDS_BETWEEN_LOG_LINES:
            logged = time.monotonic()
            left = "" if task.time_remaining is None else f", {task.time_remaining:.0f} s left"
            say(f"{done:,} of {'?' if total is None else f'{total:,}'}, {rate}{left}", error=True)

    try:
        with spinner:
            spinner.enter_context(loading())
            yield update
    finally:
        if bar.live.is_started:
            bar.stop()


def _rate(count: int, seconds: float) -> str:
    rate = count / seconds if seconds else 0.0
    return f"{rate:,.0f}" if rate >= 10 else f"{rate:.2f}"


def show_json(facts: object) -> None:
    print(json.dumps(facts, indent=2), flush=True)


def show_facts(facts: Mapping[str, Any]) -> None:
    """Print an aligned line for each fact that has a value."""
    lines = {key.removeprefix("config."): _in_words(value) for key, value in _pairs(facts) if value not in (None, [])}
    width = max(map(len, lines))
    for key, value in lines.items():
        say(f"{key:<{width}}  {value}")


def show_machine(facts: Mapping[str, Any]) -> None:
    """Print a machine's facts, and below them its problems."""
    show_facts({**facts, "gpus": facts["gpus"] or "none that PyTorch can use", "problems": None})
    say("")
    say("Slow or missing:" if facts["problems"] else "Nothing is slow or missing")
    for problem in facts["problems"]:
        say(f"- {problem}")


def _pairs(facts: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yield each fact's label and value, with nested facts under dotted labels."""
    for key, value in facts.items():
        if isinstance(value, Mapping):
            yield from flatten(value, f"{key}.")
        elif key == "output_bytes":
            yield "output size", f"about {decimal(value)}"
        elif key == "images":
            estimate = f"about {value:,}, judging by a few shards"
            yield _NOUNS[facts.get("media", "images")], estimate if facts["images_are_estimated"] else value
        elif key != "images_are_estimated":
            yield key.replace("_", " "), value


def _in_words(value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, list):
        return ", ".join(map(str, value))
    return f"{value:,}" if isinstance(value, int) else str(value)


def report_facts(report: Report) -> dict[str, Any]:
    """Summarise a report for `--json`. Rejects are only counted, since the output lists them."""
    facts = {field.name: getattr(report, field.name) for field in dataclasses.fields(report) if field.name != "rejects"}
    rejects = {"rejected": len(report.rejects), "rejects_by_cause": causes(report.rejects)}
    return facts | rejects | {"inputs": report.inputs, "limited_by": report.limited_by, "advice": report.advice}


def show_report(report: Report) -> None:
    """Print a run's summary."""
    noun = _NOUNS[report.media]
    how = (
        f"{report.seconds:.1f} s ({_rate(report.written, report.seconds)} {noun}/s; {report.device}, {report.backend})"
    )
    holds = f"{report.embedded:,} of {'the first ' if report.stopped_at_limit else ''}{report.inputs:,} {noun}"
    if report.written == report.embedded:
        say(f"Embedded {holds} in {how} to {report.output}")
    elif report.written:
        say(f"Embedded {report.written:,} in {how}; {report.output} now holds {holds}")
    else:
        say(f"Nothing new to embed: {report.output} holds {holds}")
    if report.skipped:
        say(f"Passed over {report.skipped:,} (other kinds of file, or hidden folders)")
    if report.rejects:
        listed = ", ".join(f"{count:,} {cause}" for cause, count in list(causes(report.rejects).items())[:_SHOWN])
        say(f"Rejected {len(report.rejects):,} ({listed}); all are in {report.output.rstrip('/')}/{REJECTS}")
        for reject in report.rejects[:_SHOWN]:
            say(scrubbed(f"  {reject.id}: {reject.reason}"))
        if any(reject.reason.startswith(UNAVAILABLE) for reject in report.rejects):
            say("Run the same command again to retry those that were unavailable")
    for names, what, done, to_do in (
        (report.changed, "changed", "redone", "redoes them"),
        (report.removed, "removed", "dropped", "drops them"),
    ):
        if names:
            shown = ", ".join(map(scrubbed, names[:_SHOWN])) + (", ..." if len(names) > _SHOWN else "")
            say(f"{len(names):,} {what} since ({shown}): {done if report.refreshed else f'--refresh {to_do}'}")
    if report.changed and not report.refreshed:
        say("If they were only copied or touched, one run with --set run.moved=true keeps their rows")
    if report.shrunk_batches:
        say("The GPU ran out of memory, so batches were split: a smaller --batch-size avoids that")
    if report.limited_by:
        share = report.stage_seconds[report.limited_by] / sum(report.stage_seconds.values())
        stage = "the encoder" if report.limited_by == "encoder" else report.limited_by
        say(f"Limited by {stage} ({share:.0%} of the time): {report.advice}")
    for failure in report.failed:
        say(scrubbed(f"FAILED: {failure}"))
    if report.stopped_at_limit:
        say("Stopped at the limit: run again without it to do the rest")
    elif not report.finished:
        again = "run the same command again" + (" with --refresh" if report.changed or report.removed else "")
        say(f"The output is not finished: if no other shard or run is at work on it, {again}")


def match_facts(match: Match) -> dict[str, Any]:
    times = {} if match.start is None else {"start": match.start, "end": match.end}
    return {"id": match.id, "score": match.score, **times}


def show_matches(matches: Sequence[Match]) -> None:
    for match in matches:
        say(f"{match.score:7.4f}  {match.id}  {time_span(match)}".rstrip())


def show_verdict(verdict: Verdict) -> None:
    results = verdict.comparisons
    one = _NOUNS[verdict.media].removesuffix("s")
    cosines = [result.cosine for result in results if result.cosine is not None]
    errors = [result.mean_error for result in results]
    say(f"Compared {len(results):,} with {verdict.library} ({verdict.device}, {verdict.backend})")
    say(f"Pixel error in 8-bit levels: mean {statistics.fmean(errors):.4f}, worst {one} {max(errors):.4f}")
    if cosines:
        say(f"Embedding cosine: mean {statistics.fmean(cosines):.6f}, worst {one} {min(cosines):.6f}")
    say("Worst files:")
    for result in results[:_SHOWN]:
        cosine = "" if result.cosine is None else f", cosine {result.cosine:.6f}"
        figures = f"mean {result.mean_error:.4f}, largest {result.max_error:.0f}{cosine}"
        say(scrubbed(f"  {result.id}: {result.problem or figures}"))
    for reject in verdict.rejects:
        say(scrubbed(f"Rejected {reject.id}: {reject.reason}"))
    failed = sum(not result.passed for result in results)
    bar = f"pixel error <= {MAX_PIXEL_ERROR}" + (f" and cosine >= {results[0].min_cosine}" if cosines else "")
    say(f"FAILED: {failed:,} of {len(results):,} miss {bar}" if failed else f"OK: every {one} has {bar}")
