"""The classes that cut an image into tiles, most of them with a thumbnail."""

from patchline.processors.families.family import COMMON, CONVERTS, Family

_RGB = COMMON | CONVERTS
_IDEFICS3 = _RGB | {
    "resample": 1,
    "size": {"longest_edge": 1456},
    "max_image_size": {"longest_edge": 364},
    "do_image_splitting": True,
    "do_pad": True,
    "return_row_col_info": False,
}

ROWS = (
    Family("Idefics3", "idefics3", ("idefics3",), _IDEFICS3),
    Family("SmolVLM", "idefics3", ("smolvlm",), _IDEFICS3),
)
