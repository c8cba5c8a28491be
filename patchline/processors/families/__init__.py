"""The processor classes that patchline implements, each as a row with the defaults that transformers gives it."""

from patchline.processors.families import padded, patches, tiles, whole_images
from patchline.processors.families.family import IMAGENET_NORM, OPENAI_NORM, Family, Kind

__all__ = ["FAMILIES", "IMAGENET_NORM", "OPENAI_NORM", "Family", "Kind"]

FAMILIES = {family.name: family for family in (*whole_images.ROWS, *padded.ROWS, *patches.ROWS, *tiles.ROWS)}
