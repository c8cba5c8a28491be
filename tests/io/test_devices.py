import builtins
import os

import pytest

from patchline import devices
from tests.helpers import write_files


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 64),
        ({"cpu.max": "max 100000\n"}, 64),
        ({"cpu.max": "250000 100000\n"}, 3),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 64),
        ({"cpu/cpu.cfs_quota_us": "800000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 8),
    ],
)
def test_threads_follow_the_cores_that_the_process_really_has(tmp_path, monkeypatch, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(64), raising=False)
    monkeypatch.setattr(os, "cpu_count", lambda: 128)
    cgroup = str(write_files(tmp_path, files))

    def redirected(function):
        return lambda path, *more, **options: function(str(path).replace("/sys/fs/cgroup", cgroup), *more, **options)

    monkeypatch.setattr(builtins, "open", redirected(open))
    monkeypatch.setattr(os.path, "exists", redirected(os.path.exists))
    assert (devices.usable_cores(), devices.default_threads()) == (cores, min(cores, 32))
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
    assert devices.default_threads() == max(cores // 8, 1)
