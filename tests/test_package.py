import os
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest

from tests.helpers import SAMPLES

ROOT = Path(__file__).parent.parent


def build(folder, *kinds, **environment):
    """Build from a clean copy, since the checkout may hold an extension that was built earlier."""
    source = folder / "source"
    shutil.copytree(ROOT / "patchline", source / "patchline", ignore=shutil.ignore_patterns("*.so", "__pycache__"))
    for name in ("pyproject.toml", "setup.py", "MANIFEST.in", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    command = [sys.executable, "-m", "build", *kinds, "--no-isolation", "-o", folder, source]
    subprocess.run(command, env=os.environ | environment, check=True)
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
        wheel.extractall(folder / "site")
        return [name for name in wheel.namelist() if name.endswith(".so")]


def run_main_job(folder, model):
    """Embed the samples with the wheel's code alone, and return what it wrote to stderr."""
    program = (
        # An editable install's finder would supply the checkout's extension where the wheel has none.
        "import sys; sys.meta_path[:] = [x for x in sys.meta_path if 'editable' not in str(x).lower()]\n"
        "import patchline.cli as cli; print(cli.__file__); cli.main()"
    )
    command = [sys.executable, "-c", program, "embed", SAMPLES, "-o", "out", "--model", model, "--device", "cpu"]
    environment = os.environ | {"PYTHONPATH": str(folder / "site")}
    result = subprocess.run(command, cwd=folder, env=environment, check=True, capture_output=True, text=True)
    assert result.stdout.startswith(str(folder / "site"))
    assert "Embedded 4 of 4" in result.stdout
    return result.stderr


def test_the_wheel_runs_the_main_job_outside_the_checkout(tmp_path, tiny_model):
    assert build(tmp_path) == ["patchline/loaders/probe/_extension.abi3.so"]  # The wheel is built from the sdist.
    with tarfile.open(next(tmp_path.glob("*.tar.gz"))) as sdist:
        sources = {path.relative_to(ROOT).as_posix() for path in ROOT.glob("patchline/**/*.[ch]")}
        assert sources
        assert sources <= {name.partition("/")[2] for name in sdist.getnames()}
    assert "warning" not in run_main_job(tmp_path, tiny_model).lower()


def test_without_a_compiler_the_wheel_builds_and_runs_with_one_warning(tmp_path, tiny_vit):
    assert build(tmp_path, "--wheel", CC="/no/such") == []
    errors = run_main_job(tmp_path, tiny_vit)
    assert errors.lower().count("warning:") == 1
    assert "without its compiled extension" in errors


@pytest.mark.gpu
def test_importing_starts_no_cuda_context():
    program = "import patchline, torch; print(torch.cuda.is_initialized())"
    assert subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, text=True) == "False\n"


def test_gpu_tests_fail_without_a_gpu():
    command = [sys.executable, "-m", "pytest", "-m", "gpu", "-p", "no:cacheprovider", __file__]
    result = subprocess.run(command, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}, capture_output=True, text=True)
    assert result.returncode == 1
    assert "finds no CUDA GPU" in result.stdout
