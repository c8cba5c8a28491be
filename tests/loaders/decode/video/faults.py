"""Stand-ins for `probe` that go wrong inside a worker process when the file's name says so."""

import os
import resource
import signal
import sys
import time
from pathlib import Path

from patchline.loaders.probe.video import probe


def faulty_probe(location, max_pixels, on_packet):
    name = Path(location).stem
    if name.startswith("SIG"):
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        os.kill(os.getpid(), signal.Signals[name])
    while name == "hang":
        pass
    if name == "slow":
        time.sleep(0.4)
        start = time.process_time()
        while time.process_time() < start + 0.4:
            on_packet()
    return probe(location, max_pixels, on_packet)


def faulty_duration(location, timeout, on_packet):
    return faulty_probe(location, None, on_packet).duration


def meet(location, max_pixels, on_packet):
    """Wait until two processes are here at once, and say what this one has imported."""
    Path(location, str(os.getpid())).touch()
    deadline = time.monotonic() + 60
    while len(os.listdir(location)) < 2 and time.monotonic() < deadline:
        time.sleep(0.01)
    return os.getpid(), set(sys.modules)
