"""The frozen plan that the decoders and the encoders all read."""

import itertools
from collections.abc import Callable, Iterable
from dataclasses import FrozenInstanceError, dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, NoReturn, Protocol, TypeVar

from patchline.errors import BadImageError
from patchline.processors.affine import Affine
from patchline.processors.description import describe_plan
from patchline.processors.families import Kind
from patchline.processors.geometry import Geometry, Resample, SizeRule, Span, View, ViewRule
from patchline.processors.origin import NOWHERE, Origin

if TYPE_CHECKING:
    import torch

    from patchline.processors.video.plan import VideoPlan

Layout = Literal["images", "channels_first", "channels_last"]
Crops = tuple[tuple[int, int], ...]  # the height and width of each centre crop, in order
Grids = list[tuple[int, int]]  # the rows and columns of patches in each view

_Item = TypeVar("_Item")
_REMEMBERED_SIZES = 65536


class Packed(Protocol):
    """The fields of a `Batch` from which transformers' tensors are made. `Batch` documents them."""

    pixels: "torch.Tensor"
    grids: Grids
    sizes: list[tuple[int, int]]
    image_counts: list[int]
    grid_counts: list[int]


class Samples(Packed, Protocol):
    """With these further fields of a `Batch`, transformers can be run on it, and its errors can name a sample."""

    ids: list[str]
    processor: "Processor"


# A `ToHf` maps a batch with at least one image, and a dtype, to what transformers' processor returns.
ToHf = Callable[[Packed, "torch.dtype"], dict[str, Any]]


class Options(Protocol):
    """The settings that only a kind's `to_hf` reads, such as a padded size, as a frozen dataclass."""

    def to_dict(self) -> dict[str, Any]:
        """Return the settings. Outputs store these keys, so they never change."""


@dataclass(frozen=True)
class Patches:
    """How an image is cut up. Patches come in row-major windows of `merge` x `merge`, row-major within each.

    A tile is a patch as large as the model's input. Whole images of varying size are packed as patches of one pixel.
    """

    size: int
    channels_first: bool = False
    merge: int = 1
    frames: int = 1  # copies of each patch in transformers' tensor
    pool: int = 1  # the side of the square of patches that becomes one soft token
    limit: int | None = None  # the length to which transformers pads

    @property
    def width(self) -> int:
        """The number of values in one patch."""
        return 3 * self.size**2


class Sizing(NamedTuple):
    """The part of a plan that depends on the kind of processor."""

    rule: SizeRule | ViewRule
    crops: Crops = ()
    patches: Patches | None = None
    options: Options | None = None
    kind: Kind | None = None  # for settings that make the plan one of another kind than its class's


@dataclass(frozen=True)
class Processor:
    """A Hugging Face image processor. Call it on images, or give it to a `Loader`.

    Get one from `load_processor` or `encoder.processor`. It cannot be changed, and can be pickled and shared by
    threads. Two that give the same tensors by the same steps are equal.

    It also has the settings and methods of transformers' class, such as `size`, `image_mean`, `save_pretrained` and
    `post_process_object_detection`. Its remaining members, among them `resample` and `to_dict`, describe patchline's
    own plan. They are not public, and may change.

    Example:
        >>> processor = patchline.load_processor("facebook/dinov2-small")
        >>> inputs = processor("samples/cat.jpg", return_tensors="pt")
    """

    family: str
    kind: Kind | Literal["transformers"]
    size_rule: SizeRule | ViewRule
    crops: Crops
    resample: Resample
    resizes_in_float: bool
    patches: Patches | None
    affine: Affine
    whitens_transparency: bool = False  # `do_convert_rgb`: a colour that a file declares transparent becomes white
    rounds_crops_to_even: bool = False  # timm's and open_clip's centre crop
    video: "VideoPlan | None" = None  # `with_video` adds it, for a source that has videos.
    options: Options | None = None
    origin: Origin = field(default=NOWHERE, compare=False, repr=False)

    @property
    def is_native(self) -> bool:
        """Whether patchline resizes and normalises the images. If not, it decodes them, and transformers does that."""
        return self.kind != "transformers"

    def __call__(
        self,
        images: Any,
        *annotations: Any,
        return_tensors: str | None = None,
        device: "str | torch.device | None" = None,
        dtype: "torch.dtype | None" = None,
        **overrides: Any,
    ) -> Any:
        """Turn images into a model's inputs, as `AutoImageProcessor` does.

        Args:
            images: One image, a list of them, or a list for each sample. An image is a PIL image, an array, a tensor,
                a path, a URL, encoded bytes or a binary file object.
            *annotations: What transformers' class takes after the images, such as segmentation maps.
            return_tensors: `pt` for tensors and `np` for arrays. With None, most classes give a list of tensors.
            device: Where the images are decoded and resized. The default is the CPU, or the GPU that they are on.
            dtype: The dtype of `pixel_values`. The default is transformers', which is float32 as a rule.
            **overrides: Settings for this call, such as `size`, or any other argument that transformers' class takes.

        Returns:
            transformers' `BatchFeature`, with the keys, shapes and dtypes that transformers' class gives.

        Raises:
            PatchlineError: For an image that cannot be used, which it names, or for an unknown argument.

        Example:
            >>> inputs = processor(["samples/cat.jpg"], return_tensors="pt", device="auto", dtype=torch.bfloat16)
        """
        return _calls().call(self, images, annotations, return_tensors, device, dtype, overrides)

    if not TYPE_CHECKING:  # A type checker would otherwise accept every misspelt member.

        def __getattr__(self, name: str) -> Any:
            """Look a name that the plan lacks up in transformers' class."""
            if name.startswith("_"):
                raise AttributeError(name)
            from patchline.processors.attributes import transformers_attribute

            return self.__call__ if name == "preprocess" else transformers_attribute(self.origin, name)

    def _batch_of(self, images: Any, device: "torch.device") -> Any:
        """Load whatever the call takes as a `Batch`, with a sample for each entry of a list."""
        return _calls().batch_of(self, images, device)

    @property
    def layout(self) -> Layout:
        """Where the channels are in `Batch.pixels`."""
        if self.patches is None:
            return "images"
        return "channels_first" if self.patches.channels_first else "channels_last"

    @cached_property
    def _geometries(self) -> dict[tuple[int, int], Geometry]:
        return {}

    def geometry(self, height: int, width: int) -> Geometry:
        """Return the geometry of an upright image's first view. Raises BadImageError where transformers refuses it."""
        if isinstance(self.size_rule, ViewRule):
            return self.views(height, width)[0].geometry
        geometry = self._geometries.get((height, width))
        if geometry is None:
            rows, columns = map(Span.whole, self.size_rule(height, width))
            if not (rows.resized and columns.resized):
                raise BadImageError(f"refused by the processor: resizing {width} x {height} leaves no pixels")
            for crop_height, crop_width in self.crops:
                rows = rows.centred(crop_height, self.rounds_crops_to_even)
                columns = columns.centred(crop_width, self.rounds_crops_to_even)
            geometry = Geometry(rows, columns)
            if len(self._geometries) < _REMEMBERED_SIZES:
                self._geometries[height, width] = geometry
        return geometry

    def views(self, height: int, width: int, count: int = 1) -> tuple[View, ...]:
        """Return the views of an upright image in a sample of `count`. Raises BadImageError where it is refused."""
        if isinstance(self.size_rule, ViewRule):
            return self.size_rule.views(height, width, count)
        return (View(self.geometry(height, width)),)

    def area(self, height: int, width: int) -> int:
        """Return how many pixels the views of an image of this size have together, or its own if it is refused.

        Budgets ask this of a typical size, which a processor for small images may refuse.
        """
        try:
            return sum(view.geometry.area for view in self.views(height, width))
        except BadImageError:
            return height * width

    def patch_count(self, geometry: Geometry) -> int:
        """Return how many rows of `Batch.pixels` a view of this geometry takes."""
        return geometry.area // self.patches.size**2 if self.patches else 1

    def to_dict(self) -> dict[str, Any]:
        """Return the plan as an output's manifest stores and compares it. docs/output-format.md lists the keys."""
        if self.options is not None and not self.is_native:
            return self.options.to_dict()
        patches = None
        if self.patches is not None:
            patches = {"size": self.patches.size, "layout": self.layout, "merge": self.patches.merge}
        rounding = {"rounding": "to_even"} if self.rounds_crops_to_even else {}
        options = {} if self.options is None else {"options": self.options.to_dict()}
        return {
            "processor": f"{self.family}ImageProcessor",
            "size": self.size_rule.to_dict(),
            "crops": [{"height": height, "width": width, **rounding} for height, width in self.crops],
            "resample": self.resample,
            "patches": patches,
            "weight": [_six_digits(value) for value in self.affine.weight],
            "bias": [_six_digits(value) for value in self.affine.bias],
            **options,
            **({} if self.video is None else {"video": self.video.to_dict()}),
        }

    def describe(self) -> dict[str, str]:
        """Return the plan in words, as `patchline info` prints it."""
        return describe_plan(self.to_dict())


def _refuse_change(processor: Processor, name: str, value: Any) -> NoReturn:
    raise FrozenInstanceError(
        f"a processor cannot be changed: make another, as in load_processor(processor, {name}=...)"
    )


# A frozen dataclass may not define this method itself, and its own error does not name the way out.
Processor.__setattr__ = _refuse_change  # type: ignore[method-assign, assignment]


def by_sample(values: Iterable[_Item], image_counts: Iterable[int]) -> list[list[_Item]]:
    """Group a value for each image into a list for each sample."""
    remaining = iter(values)
    return [list(itertools.islice(remaining, count)) for count in image_counts]


def _calls() -> Any:
    """Import the module that runs a call. It needs the loader's stages, so this is the one import that points up."""
    from patchline.loaders import call

    return call


def _six_digits(value: float) -> float:
    """Round to six significant digits, the precision at which outputs compare their plans."""
    return float(f"{value:.6g}") + 0.0  # Adding zero turns -0.0 into 0.0.
