"""A stand-in for NVIDIA's driver library, with which tests act as on machines that they do not have."""

import functools

import torch

from patchline import devices, drivers
from patchline.loaders.decode import backend


class StubDriver:
    def __init__(self, version, gpus):
        self.version = version
        self.gpus = gpus
        self.is_started = False

    def cuDriverGetVersion(self, version):
        version._obj.value = self.version
        return 0

    def cuInit(self, flags):
        self.is_started = True
        return 0 if self.gpus else 100

    def cuDeviceGetCount(self, count):
        count._obj.value = self.gpus
        return 0


def install(monkeypatch, version, torch_cuda, gpus=1):
    """Act as a new process with this driver, in which PyTorch is built for `torch_cuda` and finds no GPU."""
    driver = StubDriver(version, gpus)
    monkeypatch.setattr(drivers, "_driver", lambda: driver)
    monkeypatch.setattr(torch.version, "cuda", torch_cuda)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    for module, name in ((devices, "torch_misses_the_gpu"), (backend, "warn_of_cpu_decoding")):
        monkeypatch.setattr(module, name, functools.cache(getattr(module, name).__wrapped__))
    return driver
