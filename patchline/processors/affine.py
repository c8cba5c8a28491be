"""The rescale and normalise settings, folded into one `x * weight[c] + bias[c]`."""

from typing import NamedTuple

from patchline.errors import PatchlineError
from patchline.processors.settings import Settings


class Affine(NamedTuple):
    """The map from a raw pixel `x` in channel `c` to the model's input: `x * weight[c] + bias[c]`."""

    weight: tuple[float, ...]
    bias: tuple[float, ...]


def resolve_affine(settings: Settings) -> Affine:
    """Fold the settings into a weight and a bias for each channel, or into one pair where all channels share them."""
    rescale = _flag(settings, "do_rescale")
    normalise = _flag(settings, "do_normalize")
    factor = 1.0
    if rescale:
        factor = settings.number("rescale_factor") if "rescale_factor" in settings.values else 1 / 255
        if factor == 0:
            raise settings.error("rescale_factor", "which would erase the image: use 1/255, or set do_rescale to false")
    # EfficientNet subtracts 1 after rescaling, and divides by the std a second time.
    efficientnet = settings.family is not None and "include_top" in settings.family.defaults
    offset = -1.0 if efficientnet and rescale and settings.flag("rescale_offset") else 0.0
    divisions = int(normalise) + int(efficientnet and settings.flag("include_top"))

    mean = settings.per_channel("image_mean") if normalise else 0.0
    std = settings.per_channel("image_std") if divisions else 1.0
    lengths = {len(values) for values in (mean, std) if isinstance(values, tuple)}
    if len(lengths) > 1:
        raise settings.error("image_mean", f"but image_std is {std}: give both one value for each channel")
    channels = max(lengths, default=1)
    means, stds = (values if isinstance(values, tuple) else (values,) * channels for values in (mean, std))
    if 0 in stds:
        raise settings.error("image_std", "and nothing can be divided by zero: fix it, or set do_normalize to false")
    return Affine(
        tuple(factor / s**divisions for s in stds),
        tuple((offset - m) / s**divisions for m, s in zip(means, stds, strict=True)),
    )


def _flag(settings: Settings, key: str) -> bool:
    """Read a flag. If it is missing and no class is named, it is on where the settings have a mean and a std."""
    if settings.family is not None and key not in settings.family.defaults:
        return False  # The class has no such step.
    if key in settings.values:
        return settings.flag(key)
    if settings.class_name is not None:
        raise PatchlineError(
            f"{settings.origin}: {key} is missing, and patchline does not know the default of {settings.class_name}. "
            f"Pass {key}=True or {key}=False"
        )
    return all(settings.values.get(name) is not None for name in ("image_mean", "image_std"))
