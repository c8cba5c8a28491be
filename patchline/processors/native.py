"""The steps from settings to a native plan that every kind of processor shares."""

from patchline.processors.affine import Affine, resolve_affine
from patchline.processors.families import Family
from patchline.processors.geometry import Resample
from patchline.processors.origin import Origin
from patchline.processors.plan import Processor, Sizing
from patchline.processors.settings import Settings

_RESAMPLE: tuple[Resample, ...] = ("nearest", "lanczos", "bilinear", "bicubic")  # by Pillow's numbers
_OTHER_RESAMPLE = (4, 5)  # Pillow's box and Hamming filters


def native_plan(settings: Settings, family: Family, sizing: Sizing, origin: Origin) -> Processor:
    """Add the filter, the rescale and the normalise to a kind's sizing."""
    affine = _for_rgb(settings, resolve_affine(settings))
    return Processor(
        family=family.name,
        kind=sizing.kind or family.kind,
        size_rule=sizing.rule,
        crops=sizing.crops,
        resample=_class_resample(settings, family),
        resizes_in_float=family.resizes_in_float,
        patches=sizing.patches,
        affine=affine,
        options=sizing.options,
        whitens_transparency=bool(settings.values.get("do_convert_rgb")) and not family.ignores_convert,
        origin=origin,
    )


def _for_rgb(settings: Settings, affine: Affine) -> Affine:
    """Give the affine one weight and one bias for each of the three channels."""
    if len(affine.weight) not in (1, 3):
        raise settings.error("image_mean", "but images are loaded as RGB: give it and image_std one value or three")
    return Affine(*(values * (3 // len(values)) for values in affine))


def _class_resample(settings: Settings, family: Family) -> Resample:
    if "resample" not in family.defaults:  # The class has one filter whatever its file says, or it never resizes.
        return family.own_filter or "bicubic"
    resample = _resample(settings)
    if family.own_filter and resample != "bilinear":
        raise settings.not_native("resample", f"but only 2 (bilinear) is implemented for {family.name}")
    return family.own_filter or resample


def _resample(settings: Settings) -> Resample:
    value = settings.values["resample"]
    for number, name in enumerate(_RESAMPLE):
        if value in (number, name) and not isinstance(value, bool):
            return name
    refusal = settings.not_native if value in _OTHER_RESAMPLE else settings.error
    raise refusal("resample", "but must be 0 (nearest), 1 (lanczos), 2 (bilinear) or 3 (bicubic)")
