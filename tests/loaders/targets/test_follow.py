"""Masks and boxes against their image's own pixels, and against transformers."""

import dataclasses

import numpy as np
import pytest
import torch
import transformers
from PIL import Image, ImageOps
from torchvision.ops import box_convert, masks_to_boxes

import patchline
from patchline import PatchlineError, Sample
from patchline.processors.geometry import Geometry, Span, View, ViewRule
from patchline.processors.plan import Patches
from tests.helpers import encode, picture, processor_folder, reasons

BOXES = [[4, 6, 30, 20], [40, 2, 58, 38], [10, 28, 22, 40]]  # those of the classes 1, 2 and 3
CROP = {"crop": True, "flip": True}
TARGETS = {"masks": "mask", "boxes": "bbox"}


def drawn(width=60):
    mask = np.zeros((40, width), np.uint8)
    for index, (left, top, right, bottom) in enumerate(BOXES):
        mask[top:bottom, left:right] = index + 1
    return mask


def boxes_of(mask):
    classes = [n for n in (1, 2, 3) if (mask == n).any()]
    return classes, masks_to_boxes(mask == torch.tensor(classes).view(-1, 1, 1)) + torch.tensor([0, 0, 1, 1])


def self_portraits(upright=False):
    """Images that show their class ids plus 100, in each orientation. Padding is darker than any of them."""
    samples = []
    for n in range(16):
        image = Image.fromarray(drawn(60 + n) + 100)
        image.getexif()[0x0112] = n % 8 + 1
        mask = np.array(ImageOps.exif_transpose(image) if upright else image) - 100
        columns = {"mask": encode(Image.fromarray(mask), "PNG"), "bbox": boxes_of(torch.from_numpy(mask))[1]}
        samples.append(Sample(str(n), encode(image, "PNG", exif=image.getexif()), columns))
    return samples


@dataclasses.dataclass(frozen=True)
class PaddedThenResized(ViewRule):
    def views(self, height, width, count):
        padded = View(Geometry(Span.whole(height).padded(90, 7), Span.whole(width).padded(80, 2)))
        return (View(Geometry.whole(160, 180), padded, orientation=6),)

    def to_dict(self):
        return {"rule": "padded_then_resized"}


def assert_lined_up(batch, pictures, mask_pixel=1):
    """A mask's edges are rounded to its pixels, each of which a later resize may have made `mask_pixel` wide."""
    for at, shown in enumerate(pictures):
        mask = batch.masks[at].cpu()
        expected = torch.full_like(mask, 255)
        expected[: shown.shape[0], : shown.shape[1]] = torch.where(shown < 100, 255, shown - 100)
        assert torch.equal(mask, expected)
        classes, boxes = boxes_of(mask)
        assert (batch.box_indices[at] + 1).tolist() == classes
        torch.testing.assert_close(batch.boxes[at].cpu(), boxes, rtol=0, atol=mask_pixel / 2 + 1e-3)


@pytest.mark.parametrize("augment", [None, {"flip": True}, CROP, {"views": [{"count": 2}, {"flip": True}]}])
@pytest.mark.parametrize("plan", ["stretched", "centre crop", "padding crop", "chained", "varying"])
@pytest.mark.parametrize("upright", [False, True])
def test_masks_and_boxes_are_where_the_pixels_are(tmp_path, device, plan, augment, upright):
    sizes = {"centre crop": {"size": 200, "crop_size": 120}, "padding crop": {"size": 80, "crop_size": 101}}
    folder = processor_folder(tmp_path, "CLIP" if plan in sizes else "ViT", resample=0, **sizes.get(plan, {"size": 96}))
    processor = patchline.load_processor(folder)
    if plan == "chained":
        processor = dataclasses.replace(processor, size_rule=PaddedThenResized())
    if plan == "varying":
        processor = dataclasses.replace(
            processor, size_rule=lambda h, w: (2 * h, 2 * w), patches=Patches(1), kind="naflex"
        )
    options = {"augment": augment, "upright_targets": upright, "device": device, "batch_size": 6, **TARGETS}
    batches = list(patchline.Loader(self_portraits(upright), processor, **options))
    assert sum(map(len, batches)) == 16
    for view in (view for batch in batches for view in batch.views or [batch]):
        reds = view.pixels[:, 0].cpu()
        if plan == "varying":
            reds = map(torch.reshape, reds.tensor_split(view.cu_seqlens[1:-1].tolist()), view.grids)
        assert_lined_up(view, reds, 2 if plan == "chained" else 1)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("Detr", {"size": {"shortest_edge": 80, "longest_edge": 140}}),
        ("Mask2Former", {"size": {"shortest_edge": 80, "longest_edge": 140}}),
        ("Sam", {"size": {"longest_edge": 128}, "pad_size": {"height": 128, "width": 128}}),
        ("DPT", {"do_resize": False, "do_pad": True, "size_divisor": 32}),  # It pads on all sides.
        ("Janus", {"size": 96, "image_mean": [0.1] * 3}),
    ],
)
def test_they_line_up_with_padded_pixel_values(tmp_path, device, family, settings):
    model = processor_folder(tmp_path, family, resample=0, do_normalize=False, **settings)
    options = {"augment": CROP, "upright_targets": False, "device": device, **TARGETS}
    [batch] = patchline.Loader(
        self_portraits()[:4] if family == "DPT" else self_portraits(), model, batch_size=16, **options
    )
    reds = (255 * batch.to_hf()["pixel_values"][:, 0].cpu()).round().long()
    assert batch.masks.shape == reds.shape
    assert (batch.masks == 255).any()
    assert_lined_up(batch, reds)


def test_boxes_are_those_of_transformers_detr(tmp_path):
    model = processor_folder(tmp_path, "Detr", size={"shortest_edge": 80, "longest_edge": 140})
    images = [picture(0, (60, 40)), picture(1, (71, 150))]
    objects = [{"bbox": box, "category_id": 1, "area": 1} for box in ([4, 6, 26.5, 14], [50, 30, 40, 8], [9, 9, 0, 5])]
    source = [Sample(str(n), image, {"objects": objects}) for n, image in enumerate(images)]
    [batch] = patchline.Loader(source, model, boxes="objects.bbox", box_format="xywh", device="cpu")
    annotations = [{"image_id": n, "annotations": objects} for n in range(2)]
    theirs = transformers.AutoImageProcessor.from_pretrained(model)(
        images, annotations=annotations, return_tensors="pt"
    )
    height, width = batch.to_hf()["pixel_values"].shape[2:]
    for boxes, labels in zip(batch.boxes, theirs["labels"], strict=True):
        torch.testing.assert_close(
            box_convert(boxes, "xyxy", "cxcywh") / torch.tensor([width, height] * 2), labels["boxes"]
        )


def test_the_kernel_keeps_every_byte_of_a_class_id(tmp_path, kernel_device, monkeypatch):
    mask = np.random.default_rng(0).integers(0, 2**24, (9, 13))
    model = processor_folder(tmp_path, "CLIP", size=7, crop_size=8)
    options = {"masks": "mask", "augment": {"flip": True}, "device": kernel_device}
    source = [Sample("a", picture(0, (13, 9)), {"mask": mask})]
    [by_kernel] = patchline.Loader(source, model, **options)
    monkeypatch.setenv("PATCHLINE_FORCE_REFERENCE", "1")
    [by_reference] = patchline.Loader(source, model, **options)
    assert torch.equal(by_kernel.masks, by_reference.masks)
    assert set(by_kernel.masks.unique().tolist()) - set(mask.flat) == {255}


def test_a_crop_drops_boxes_and_stand_ins_bring_their_targets(tmp_path, route):
    source = [*self_portraits(), Sample("bad", b""), Sample("unmasked", self_portraits()[0].image, {"bbox": []})]
    options = {"drop_last": True, "shuffle": True, "batch_size": 6, "max_batch_pixels": 30_000, **TARGETS, **route}
    model = processor_folder(tmp_path, "ViT", size=96, resample=0)
    batches = list(patchline.Loader(source, model, augment=CROP, upright_targets=False, **options))
    assert sum(batch.repeats for batch in batches) == 2
    assert {len(indices) for batch in batches for indices in batch.box_indices} >= {2, 3}
    for batch in batches:
        assert_lined_up(batch, batch.pixels[:, 0].cpu())
    moved = batches[0].to("meta")
    assert (moved.masks.is_meta, moved.boxes[5].is_meta, moved.box_indices[5].is_meta) == (True, True, True)


def test_a_mask_is_transformers_label(tmp_path):
    masks = [np.random.default_rng(n).integers(0, 150, (37 + 50 * n, 91), np.uint8) for n in range(3)]
    images = [picture(n, mask.shape[::-1]) for n, mask in enumerate(masks)]
    settings = {"size": {"height": 70, "width": 64}, "do_center_crop": True, "crop_size": 61}
    model = processor_folder(tmp_path, "ViT", **settings)
    [batch] = patchline.Loader([Sample(str(n), images[n], {"m": masks[n]}) for n in range(3)], model, masks="m")
    theirs = transformers.MobileNetV2ImageProcessor(**settings)(images, masks, return_tensors="pt")
    torch.testing.assert_close(batch.masks.cpu(), theirs["labels"])
    assert (batch.boxes, batch.box_indices) == (None, None)


def test_a_turned_image_warns_until_the_user_chooses_and_a_wrong_choice_shows(vit):
    with (
        pytest.warns(UserWarning, match="set upright_targets=True"),
        patchline.Loader(self_portraits(True), vit, **TARGETS) as loader,
    ):
        list(loader)
    assert list(reasons(loader)) == ["4", "5", "6", "7", "12", "13", "14", "15"]
    assert (
        reasons(loader)["5"]
        == "bad mask: it is 65 x 40, but its image is 40 x 65 once both are upright. Check upright_targets"
    )


@pytest.mark.parametrize("upright", [False, True])
def test_a_mask_with_its_own_turn_is_turned_once(tmp_path, upright):
    source = [Sample(sample.id, sample.image, {"mask": sample.image}) for sample in self_portraits()]
    model = processor_folder(tmp_path, "ViT", size=96, resample=0)
    [batch] = patchline.Loader(source, model, masks="mask", upright_targets=upright, augment=CROP)
    assert torch.equal(batch.masks, batch.pixels[:, 0].long())


@pytest.mark.parametrize(
    ("family", "settings", "options", "message"),
    [
        ("ViT", {}, {"augment": {"views": [{}, {"policy": "randaugment"}]}}, "policy rotates"),
        ("ViT", {}, {"media": "all"}, "not video"),
        ("ViT", {}, {"box_format": "coco"}, "box_format is 'coco'"),
        ("ViT", {}, {"box_format": "xywh", "boxes": None}, "no effect without boxes"),
        ("Idefics3", {}, {}, "cut an image into tiles"),
        (
            "Gemma3",
            {
                "do_pan_and_scan": True,
                "pan_and_scan_min_crop_size": 8,
                "pan_and_scan_max_num_crops": 4,
                "pan_and_scan_min_ratio_to_activate": 1.2,
            },
            {},
            "cut an image into tiles",
        ),
    ],
)
def test_what_targets_cannot_follow_is_refused(tmp_path, family, settings, options, message):
    with pytest.raises(PatchlineError, match=message):
        list(
            patchline.Loader(self_portraits()[:1], processor_folder(tmp_path, family, **settings), **TARGETS | options)
        )


@pytest.mark.parametrize(("image_format", "mask_format"), [("TIFF", None), ("PNG", "TIFF"), ("TIFF", "PNG")])
def test_a_tiff_which_pillow_turns_by_itself_is_like_any_other_file(tmp_path, image_format, mask_format):
    source = []
    for orientation in range(1, 9):
        image = Image.fromarray(drawn() + 100)
        image.getexif()[0x0112] = orientation
        mask = encode(Image.fromarray(drawn()), mask_format, exif=image.getexif()) if mask_format else drawn()
        source.append(
            Sample(str(orientation), encode(image, image_format, exif=image.getexif()), {"mask": mask, "bbox": BOXES})
        )
    model = processor_folder(tmp_path, "ViT", size=96, resample=0)
    with pytest.warns(UserWarning, match="set upright_targets=True"):
        [batch] = patchline.Loader(source, model, augment={"flip": True}, **TARGETS)
    assert len(batch) == 8
    assert_lined_up(batch, batch.pixels[:, 0].cpu())
