"""What the command prints. File names and reasons are shown as text, never as markup or control codes."""

import contextlib
import statistics
import sys
import time
from collections import Counter
from collections.abc import Iterator, Mapping

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from patchline.pipelines.embed import Progress as ProgressCallback
from patchline.pipelines.embed import Report
from patchline.pipelines.verify import MAX_PIXEL_ERROR, MIN_COSINE, Verdict

_SHOWN = 5
_SECONDS_BETWEEN_LOG_LINES = 30


def say(line: str, *, error: bool = False) -> None:
    safe = "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in line)
    stream = sys.stderr if error else sys.stdout
    encoding = stream.encoding or "utf-8"
    print(safe.encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)


@contextlib.contextmanager
def progress_bar() -> Iterator[ProgressCallback]:
    """A bar on a terminal, and a line now and then in a log. It appears with the first call."""
    console = Console(stderr=True)
    columns = (BarColumn(), MofNCompleteColumn(), TextColumn("{task.fields[rate]}"), TimeRemainingColumn(), "left")
    bar = Progress(*columns, console=console, transient=True, speed_estimate_period=120)
    task_id = bar.add_task("", total=None, rate="", start=False)
    task, logged = bar.tasks[0], time.monotonic()

    def update(done: int, total: int | None) -> None:
        nonlocal logged
        if not task.started:
            bar.start_task(task_id)
            logged = time.monotonic()
            if console.is_terminal:
                bar.start()
        rate = f"{_rate(done, task.elapsed or 0)} images/s"
        bar.update(task_id, completed=done, total=total, rate=rate)
        if not console.is_terminal and time.monotonic() - logged > _SECONDS_BETWEEN_LOG_LINES:
            logged = time.monotonic()
            left = "" if task.time_remaining is None else f", {task.time_remaining:.0f} s left"
            say(f"{done:,} of {'?' if total is None else f'{total:,}'}, {rate}{left}", error=True)

    try:
        yield update
    finally:
        if bar.live.is_started:
            bar.stop()


def _rate(count: int, seconds: float) -> str:
    rate = count / seconds if seconds else 0.0
    return f"{rate:,.0f}" if rate >= 10 else f"{rate:.2f}"


def show_pairs(pairs: Mapping[str, str]) -> None:
    width = max(map(len, pairs))
    for key, value in pairs.items():
        say(f"{key:<{width}}  {value}")


def show_report(report: Report) -> None:
    say(
        f"Embedded {report.embedded:,} of {report.inputs:,} images in {report.seconds:.1f} s "
        f"({_rate(report.embedded, report.seconds)} images/s; {report.device}, {report.backend}) to {report.output}"
    )
    if report.skipped:
        say(f"Passed over {report.skipped:,} (not images, or hidden folders)")
    if report.rejects:
        causes = Counter(reject.reason.partition(":")[0] for reject in report.rejects)
        listed = ", ".join(f"{count:,} {cause}" for cause, count in causes.most_common(_SHOWN))
        say(f"Rejected {len(report.rejects):,} ({listed}); all are in {report.output / '_rejects'}")
        for reject in report.rejects[:_SHOWN]:
            say(f"  {reject.id}: {reject.reason}")


def show_verdict(verdict: Verdict) -> None:
    results = verdict.comparisons
    cosines = [result.cosine for result in results if result.cosine is not None]
    errors = [result.mean_error for result in results]
    say(f"Compared {len(results):,} with transformers ({verdict.device}, {verdict.backend})")
    say(f"Pixel error in 8-bit levels: mean {statistics.fmean(errors):.4f}, worst image {max(errors):.4f}")
    if cosines:
        say(f"Embedding cosine: mean {statistics.fmean(cosines):.6f}, worst image {min(cosines):.6f}")
    say("Worst files:")
    for result in results[:_SHOWN]:
        cosine = "" if result.cosine is None else f", cosine {result.cosine:.6f}"
        figures = f"mean {result.mean_error:.4f}, largest {result.max_error:.0f}{cosine}"
        say(f"  {result.id}: {result.problem or figures}")
    for reject in verdict.rejects:
        say(f"Rejected {reject.id}: {reject.reason}")
    failed = sum(not result.passed for result in results)
    bar = f"pixel error <= {MAX_PIXEL_ERROR}" + (f" and cosine >= {MIN_COSINE}" if cosines else "")
    say(f"FAILED: {failed:,} of {len(results):,} miss {bar}" if failed else f"OK: every image has {bar}")
