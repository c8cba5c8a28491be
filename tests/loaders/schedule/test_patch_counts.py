import pytest
from PIL import Image

import patchline
from tests.helpers import encode, picture, processor_folder, write_files


@pytest.mark.parametrize("file_format", ["JPEG", "PNG", "WEBP", "AVIF", "TIFF", None])
def test_a_budget_counts_the_tiles_of_the_upright_image(tmp_path, file_format):
    """A tall image gets three tiles and a thumbnail here, and a wide one only one tile and a thumbnail."""
    model = processor_folder(tmp_path, "LlavaNext", size=16, crop_size=16, image_grid_pinpoints=[[16, 16], [48, 16]])
    turn = Image.Exif()
    turn[0x0112] = 6
    stored_wide = picture(0, (192, 64))
    if file_format is None:
        stored_wide.info["exif"] = turn.tobytes()
        source = [stored_wide] * 4
    else:
        files = {f"{n}.{file_format}": encode(stored_wide, file_format, exif=turn.tobytes()) for n in range(4)}
        source = write_files(tmp_path / "images", files)
    batches = list(patchline.Loader(source, model, max_patches=8, backend="pillow", device="cpu"))
    assert [(len(batch), len(batch.pixels)) for batch in batches] == [(2, 8), (2, 8)]
