"""Facts about this machine, and what on it is slow or missing, for `patchline info` without an argument."""

import contextlib
import importlib
import importlib.metadata
import platform
from collections.abc import Iterator
from typing import Any

import torch

from patchline.devices import usable_cores
from patchline.drivers import dali_problem, driver_cuda, torch_problem
from patchline.loaders.decode.dali.driver import HARDWARE_SWITCH, NvjpegHandle, hardware_is_off
from patchline.loaders.decode.video import nvdec
from patchline.loaders.probe import compiled
from patchline.ops._dispatch import FORCE_REFERENCE, is_reference_forced
from patchline.ops._triton import is_before_ampere, why_triton_cannot_run

_MISSING = "not installed"


def describe_machine() -> dict[str, Any]:
    """Describe the driver, the GPUs and the libraries. The key `problems` lists what is slow, and how to mend it."""
    has_gpu = torch_problem() is None and torch.cuda.is_available()
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count() if has_gpu else 0)]
    device = gpus[0] if gpus else torch.device("cpu")
    cuda = driver_cuda()
    with contextlib.closing(NvjpegHandle(device)) as nvjpeg:
        jpeg_decoders = nvjpeg.engines()
    has_pyav = _version("av") != _MISSING
    video_decoders = nvdec.count_engines(device.index) if gpus and has_pyav and not hardware_is_off() else 0
    gpu_problems = _gpu_problems(device, jpeg_decoders, has_pyav and not video_decoders) if gpus else [_why_no_gpu()]
    kernel_problems = _kernel_problems() if gpus or torch_problem() else ()  # also if torch cannot use the GPU yet
    return {
        "patchline": _version("patchline"),
        "python": f"{platform.python_version()} on {platform.system()} {platform.machine()}",
        "cores": usable_cores(),
        "driver": "none" if cuda is None else f"for CUDA {cuda[0]}.{cuda[1]}",
        "gpus": list(map(_describe_gpu, gpus)),
        "hardware_jpeg_decoders": jpeg_decoders,
        "hardware_video_decoders": video_decoders,
        "torch": torch.__version__,
        "dali": _dali_version(),
        "triton": _version("triton"),
        "transformers": _version("transformers"),
        "pyav": _version("av"),
        "c_extension": compiled.extension is not None,
        "problems": [*gpu_problems, *kernel_problems, *_library_problems(device)],
    }


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return _MISSING


def _dali_version() -> str:
    """DALI's builds overwrite each other's files, so only the module itself knows which of them counts."""
    try:
        dali = importlib.import_module("nvidia.dali")
    except ImportError:
        return _MISSING
    return f"{dali.__version__} for CUDA {str(dali.__cuda_version__)[:2]}"


def _describe_gpu(device: torch.device) -> str:
    gpu = torch.cuda.get_device_properties(device)
    return f"{gpu.name} (sm_{gpu.major}{gpu.minor}, {gpu.total_memory / 2**30:.0f} GiB)"


def _why_no_gpu() -> str:
    if problem := torch_problem():
        return f"Everything runs on the CPU, because {problem}"
    if driver_cuda() is None:
        way_out = "If the machine has a GPU, install its driver, or start the container with `docker run --gpus all`"
        return f"Everything runs on the CPU, because there is no NVIDIA driver. {way_out}"
    return "Everything runs on the CPU, because PyTorch finds no GPU. Check `nvidia-smi` and CUDA_VISIBLE_DEVICES"


def _gpu_problems(device: torch.device, jpeg_decoders: int, lacks_nvdec: bool) -> Iterator[str]:
    if hardware_is_off():
        yield f"The hardware decoders are turned off: run `unset {HARDWARE_SWITCH}`"
    elif not jpeg_decoders and dali_problem(device) is None:
        yield "nvJPEG finds no hardware JPEG decoder on this GPU, so decoding is faster the more CPU cores it has"
    if lacks_nvdec and not hardware_is_off():
        yield f"NVDEC does not start, so the CPU decodes every video. {nvdec.WAY_OUT}"
    if is_before_ampere(device):
        yield "This GPU is older than Ampere, so models run in float32 by default, and with PyTorch's slower attention"


def _kernel_problems() -> Iterator[str]:
    if is_reference_forced():
        yield f"PyTorch's slower ops run in place of patchline's kernels: run `unset {FORCE_REFERENCE}`"
    elif reason := why_triton_cannot_run():
        yield f"PyTorch's slower ops run in place of patchline's kernels: {reason}"


def _library_problems(device: torch.device) -> Iterator[str]:
    if problem := dali_problem(device):
        yield f"Pillow decodes every image on the CPU, because {problem}"
    if compiled.extension is None:
        yield (
            "Pillow decodes every image on the CPU, because the C extension was not built. On Debian or Ubuntu, run "
            "`apt-get install gcc libc6-dev python3-dev`, then install patchline again with `--force-reinstall "
            "--no-deps --no-cache-dir`"
        )
    if _version("av") == _MISSING:
        yield "Video cannot be read without PyAV: run `pip install av`"
