"""The loader on URLs whose server takes 100 ms to answer, against the same files on disk, to 224 px tensors.

The target is 1,000 images a second, or the rate from disk where the decoders give less. The read stage is also timed
alone, which shows what the client could feed to faster decoders.
"""

import contextlib
import functools
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from urllib.parse import quote

import patchline
from benchmarks import slow_server
from benchmarks.common import DEVICE, arguments, photo_paths, record, spread, timed_rates
from benchmarks.loader import normalised
from benchmarks.seeded import save_processor
from patchline.configs.job import MAX_FILE_BYTES
from patchline.io.waiting import DaemonThreads
from patchline.loaders.read import REMOTE_READS, Reader
from patchline.loaders.schedule.steps import Step
from patchline.loaders.stages import Stage, StagePipeline

_LATENCY_SECONDS = 0.1
_TARGET = 1000
_BATCH_SIZE = 256
_READ_THREADS = 3


@contextlib.contextmanager
def serving(folder: Path) -> Iterator[str]:
    """Serve a folder from another process, which takes none of this one's interpreter lock. Yields its URL."""
    command = [sys.executable, slow_server.__file__, str(folder), str(_LATENCY_SECONDS)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        assert server.stdout is not None
        yield f"http://127.0.0.1:{int(server.stdout.readline())}"


def samples(locations: Sequence[str], count: int) -> list[patchline.Sample]:
    return [patchline.Sample(str(number), locations[number % len(locations)]) for number in range(count)]


def pass_rates(work: Callable[[], int], smoke: bool) -> dict[str, float]:
    """Time whole passes, since images come in bursts. On the CPU one must do, and nothing has to warm up."""
    if smoke or DEVICE == "cpu":
        return spread(timed_rates(work, 1))
    work()
    return spread(timed_rates(work))


def load(loader: patchline.Loader) -> int:
    return sum(normalised(loader))


def read_only(inputs: Sequence[patchline.Sample], concurrency: int) -> int:
    """Fetch the inputs through the loader's read stage, and return how many have arrived."""
    threads = DaemonThreads(concurrency, "patchline-remote")
    read = Reader(_BATCH_SIZE, MAX_FILE_BYTES, None, threads, concurrency)
    chunks = read.unread_chunks([Step([*inputs])], join=False)
    stage = Stage("read", read, _READ_THREADS + concurrency // _BATCH_SIZE, executors=[threads])
    with contextlib.closing(StagePipeline(chunks, [stage], threading.Event())) as fetched:
        return sum(len(content) > 0 for chunk in fetched for content in chunk.contents)


def main() -> None:
    parser = arguments(__doc__, images=4096 if DEVICE == "cuda" else 2560)
    parser.add_argument("--concurrency", type=int, default=REMOTE_READS, help="the loader's url_concurrency")
    options = parser.parse_args()
    count = 4 if options.smoke else options.images
    paths = photo_paths(options.photos)
    settings = {"batch_size": _BATCH_SIZE, "device": DEVICE, "strict": True, "url_concurrency": options.concurrency}
    rates = {}
    with tempfile.TemporaryDirectory() as scratch, serving(options.photos) as site:
        model = save_processor(Path(scratch), "Siglip")
        urls = [f"{site}/{quote(path.relative_to(options.photos).as_posix())}" for path in paths]
        load(patchline.Loader(paths[:1], model, **settings))  # This imports what the first pass otherwise would.
        for name, locations in {"disk": list(map(str, paths)), "urls": urls}.items():
            with patchline.Loader(samples(locations, count), model, **settings) as loader:
                rates[name] = pass_rates(functools.partial(load, loader), options.smoke)
        reading = functools.partial(read_only, samples(urls, count), options.concurrency)
        rates["reading_alone"] = spread(timed_rates(reading, 1))
    target = min(_TARGET, rates["disk"]["median"])
    about = {"images": count, "latency_s": _LATENCY_SECONDS, "concurrency": options.concurrency}
    about["mean_file_kb"] = round(sum(path.stat().st_size for path in paths) / len(paths) / 1000)
    record(about | {"images_per_s": rates, "ratio_to_target": round(rates["urls"]["median"] / target, 2)}, options)


if __name__ == "__main__":
    main()
