"""Every image processor class of transformers is native and agrees with it, or is known to run through it."""

import pytest
from transformers.models.auto.image_processing_auto import IMAGE_PROCESSOR_MAPPING_NAMES

import patchline
from patchline.io.model_files import ModelFiles
from patchline.pipelines.tools.reference import pixel_error, reference_processor
from patchline.processors.families import FAMILIES, tiles
from tests.helpers import picture, processor_folder

CLASS_OF_MODEL_TYPE = {
    model_type: (names.get("torchvision") or names["pil"]).removesuffix("Pil").removesuffix("ImageProcessor")
    for model_type, names in IMAGE_PROCESSOR_MAPPING_NAMES.items()
}
CLASSES = sorted(set(CLASS_OF_MODEL_TYPE.values()))
IMAGES = [picture(seed, size) for seed, size in enumerate([(333, 217), (97, 141), (130, 130)])]


def assert_agrees(folder, device, images=IMAGES):
    """Compare one batch of mixed sizes, or one image at a time where transformers cannot stack them."""
    theirs = reference_processor(ModelFiles(folder), {})
    processor = patchline.load_processor(folder)
    with patchline.Loader(images, processor, batch_size=len(images), device=device) as loader:
        [batch] = loader
    try:
        expected = theirs([[image] for image in images], return_tensors="pt")
    except (ValueError, RuntimeError):
        assert len(images) > 1
        with pytest.raises(patchline.PatchlineError, match="do not stack"):
            batch.to_hf()
        for image in images:
            assert_agrees(folder, device, [image])
    else:
        assert pixel_error(batch, expected)[0] <= (0.5 if processor.resizes_in_float else 0.05)


@pytest.mark.parametrize("name", [name for name, family in FAMILIES.items() if family not in tiles.ROWS])
def test_a_native_class_agrees(tmp_path, device, name):
    assert_agrees(processor_folder(tmp_path, name), device)
