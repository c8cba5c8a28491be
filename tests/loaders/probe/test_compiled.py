"""Without the compiled extension, Python reads the files and Pillow decodes them all."""

import gzip

import pytest
import torch

from patchline.loaders.probe import compiled
from tests.helpers import bad_files, jpeg, load_all, reasons, tar_of, write_files


def causes(loader):
    return {name: reason.partition(":")[0] for name, reason in reasons(loader).items()}


def test_without_the_extension_the_results_are_the_same(tmp_path, vit, monkeypatch):
    files = {f"{n}.jpg": jpeg(n, subsampling=n) for n in range(3)} | {k: v for k, (v, _) in bad_files().items()}
    write_files(tmp_path, {"a.tar": tar_of(files), "a.tar.gz": gzip.compress(tar_of(files))})
    sources = [write_files(tmp_path / "folder", files), tmp_path / "a.tar", tmp_path / "a.tar.gz"]
    with_extension = [load_all(source, vit) for source in sources]
    monkeypatch.setattr(compiled, "extension", None)
    monkeypatch.setattr(compiled, "_has_warned", False)
    with pytest.warns(UserWarning, match="install a C compiler") as warned:
        without = [load_all(source, vit) for source in sources]
    assert len(warned) == 1
    assert list(without[0][0]) == ["0.jpg", "1.jpg", "2.jpg"]
    for (expected, _, compiled_loader), (pixels, _, loader) in zip(with_extension, without, strict=True):
        assert loader.backend == "pillow"
        assert causes(loader) == causes(compiled_loader)
        assert list(pixels) == list(expected)
        assert all(torch.equal(pixels[name], expected[name]) for name in pixels)


def test_without_the_extension_zeros_are_not_taken_for_pixels(vit, monkeypatch):
    monkeypatch.setattr(compiled, "extension", None)
    monkeypatch.setattr(compiled, "_has_warned", True)
    whole = jpeg(size=(320, 240))
    pixels, _, loader = load_all([whole, whole + bytes(10**6), whole[:3000] + bytes(10**6)], vit)
    assert torch.equal(pixels["0"], pixels["1"])
    assert causes(loader) == {"2": "truncated"}
