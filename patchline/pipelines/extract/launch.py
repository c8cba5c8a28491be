"""This process's share of a job and its GPU, when torchrun or SLURM has started several."""

import os

import torch

from patchline.configs.job import RunConfig
from patchline.devices import resolve_device
from patchline.drivers import torch_problem
from patchline.errors import PatchlineError

_LAUNCHERS = (("RANK", "WORLD_SIZE"), ("SLURM_PROCID", "SLURM_NTASKS"))
_LOCAL_RANKS = ("LOCAL_RANK", "SLURM_LOCALID")


def own_share(run: RunConfig) -> tuple[int, int]:
    """Return this process's index and the number of processes: the I and N of `--shard I/N`."""
    if run.shard != "auto":
        index, _, count = (run.shard or "0/1").partition("/")
        return int(index), int(count)
    for names in _LAUNCHERS:
        index, count = (os.environ.get(name, "") for name in names)
        if index.isdecimal() and count.isdecimal() and int(index) < int(count):
            return int(index), int(count)
    raise PatchlineError("shard is auto, but neither torchrun nor srun has started this process: give I/N, such as 0/8")


def own_device(run: RunConfig) -> torch.device:
    """Choose this process's device. Shards that see every GPU of their machine take one each, by local rank."""
    local_rank = next((os.environ[name] for name in _LOCAL_RANKS if os.environ.get(name, "").isdecimal()), None)
    # This comes before `resolve_device`, which would start CUDA on the first GPU in every process.
    if (
        run.shard
        and local_rank
        and run.device in ("auto", "cuda")
        and not torch_problem()
        and torch.cuda.is_available()
    ):
        torch.cuda.set_device(int(local_rank) % torch.cuda.device_count())
    return resolve_device(run.device)
