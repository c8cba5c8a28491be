"""One pass of the engine for several processors, against a `Loader` for each of them alone."""

import contextlib
import io

import torch
from PIL import Image

import patchline
from patchline import Sample
from patchline.configs.job import LoaderConfig
from patchline.devices import resolve_device
from patchline.loaders.decode.backend import Backend
from patchline.loaders.decode.cpu import pillow
from patchline.loaders.engine import Engine
from patchline.loaders.schedule.steps import Step
from tests.helpers import encode, jpeg, load_all, picture, processor_folder


def one_pass(samples, processors, route, **config):
    backend = Backend(route["backend"], resolve_device(route["device"]))
    engine = Engine(processors, LoaderConfig(batch_size=len(samples), threads=1, **config), backend)
    with contextlib.closing(engine.run([Step(samples, tag_within=lambda count: None)])) as batches:
        results = list(batches)
    engine.release()
    return results


def keyed_png():
    """A PNG whose left half has the colour that it declares transparent."""
    image = picture(3)
    image.paste((0, 255, 0), (0, 0, 60, 90))
    return encode(image, "PNG", transparency=(0, 255, 0))


def test_each_processor_gets_the_pixels_that_it_gets_alone(tmp_path, route):
    processors = [
        patchline.load_processor(processor_folder(tmp_path / "a", "ViT", size=32, do_convert_rgb=False)),
        patchline.load_processor(processor_folder(tmp_path / "b", "Qwen2VL", patch_size=8, min_pixels=256)),
        patchline.load_processor(processor_folder(tmp_path / "c", "CLIP", size=40, crop_size=24)),
    ]
    images = {
        "photo": jpeg(1),
        "line": jpeg(2, (900, 1)),  # Only Qwen's processor refuses it.
        "empty": b"",
        "keyed": keyed_png(),
        "gif": encode(picture(4), "GIF", transparency=3),
        "opened": Image.open(io.BytesIO(keyed_png())),
        "tall": jpeg(5, (70, 130)),
    }
    samples = list(patchline.open_source([Sample(name, image) for name, image in images.items()]))
    (collated,) = one_pass(samples, processors, route)
    assert [reject.id for reject in collated.rejects] == ["line", "empty"]
    for processor, batch in zip(processors, collated.batches, strict=True):
        alone = load_all(samples, processor, **route)[0]
        assert batch.ids == ["photo", "keyed", "gif", "opened", "tall"]
        assert torch.equal(batch.pixels.cpu(), torch.cat([alone[id_] for id_ in batch.ids]))


def test_files_are_decoded_once_and_a_batchs_limit_counts_all_views(tmp_path, device, monkeypatch):
    processors = [
        patchline.load_processor(processor_folder(tmp_path / str(side), "ViT", size=side, do_convert_rgb=side == 30))
        for side in (30, 40)
    ]
    decoded, decode = [], pillow.decode
    monkeypatch.setattr(pillow, "decode", lambda data, whiten: decoded.append(data) or decode(data, whiten))
    samples = [Sample(str(n), encode(picture(n, (8, 8)), "PNG" if n % 2 else "JPEG")) for n in range(5)]
    results = one_pass(samples, processors, {"backend": "pillow", "device": device}, max_batch_pixels=5000)
    assert sorted(decoded) == sorted(sample.image for sample in samples)
    assert [[len(batch) for batch in collated.batches] for collated in results] == [[2, 2], [2, 2], [1, 1]]
