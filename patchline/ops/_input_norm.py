"""Rescale, normalise and cast in one pass: `out = x * weight[c] + bias[c]`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Literal, get_args

import torch
from torch import Tensor

from patchline.errors import PatchlineError
from patchline.ops._dispatch import Op
from patchline.ops._triton import cdiv, jit, tl

Layout = Literal["images", "channels_first", "channels_last"]

_BLOCK = 2048
_GROUP = 8
_ALREADY_NORMALISED = "_patchline_normalised"


def reference(x: Tensor, weight: Tensor, bias: Tensor, run: int, out: Tensor) -> None:
    """In row-major order, `run` neighbouring elements of `x` share a channel, and the channels take turns."""
    runs = x.reshape(-1, len(weight), run).float()
    out.copy_(torch.addcmul(bias[:, None], runs, weight[:, None]).view(x.shape))


@jit()
def _strided(index: tl.tensor, shape: tl.tuple, strides: tl.tuple, DIMS: tl.constexpr) -> tl.tensor:
    offset = tl.zeros_like(index)
    for axis in tl.static_range(DIMS - 1, -1, -1):
        offset += index % shape[axis] * strides[axis]
        index = index // shape[axis]
    return offset


@jit("groups", "groups_per_run")
def _input_norm_kernel(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, out: tl.tensor, groups: tl.tensor, groups_per_run: tl.tensor,
    shape: tl.tuple, x_strides: tl.tuple, out_strides: tl.tuple,
    DIMS: tl.constexpr, CHANNELS: tl.constexpr, INTERLEAVED: tl.constexpr, GROUP: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    # A row is GROUP neighbours, which one thread holds. It costs one division, and only on 32 bits.
    first = tl.program_id(0).to(tl.int64) * (BLOCK // GROUP)
    row, column = tl.arange(0, BLOCK // GROUP)[:, None], tl.arange(0, GROUP)[None, :]
    index = first * GROUP + (row * GROUP + column)
    inside = row < tl.minimum(groups - first, BLOCK).to(tl.int32)
    source, target = index, index
    if DIMS > 0:
        source = _strided(index, shape, x_strides, DIMS)
        target = _strided(index, shape, out_strides, DIMS)
    values = tl.load(x + source, mask=inside).to(tl.float32)

    if INTERLEAVED:
        phase = ((first % CHANNELS).to(tl.uint32) + row.to(tl.uint32)) * GROUP
        channel = (phase + (column % CHANNELS).to(tl.uint32)) % CHANNELS
    else:
        phase = (first % (groups_per_run * CHANNELS)).to(tl.uint32)
        channel = (phase + row.to(tl.uint32)) // groups_per_run.to(tl.uint32) % CHANNELS
    if CHANNELS <= 4:
        scale = tl.zeros(channel.shape, tl.float32) + tl.load(weight)
        shift = tl.zeros(channel.shape, tl.float32) + tl.load(bias)
        for c in tl.static_range(1, CHANNELS):
            scale = tl.where(channel == c, tl.load(weight + c), scale)
            shift = tl.where(channel == c, tl.load(bias + c), shift)
    else:
        scale, shift = tl.load(weight + channel), tl.load(bias + channel)
    tl.store(out + target, (values * scale + shift).to(out.dtype.element_ty), mask=inside)


def launch(x: Tensor, weight: Tensor, bias: Tensor, run: int, out: Tensor) -> None:
    interleaved = run == 1 or len(weight) == 1
    # Interleaved channels need no groups; there a group only tells the compiler that wide accesses are safe.
    group = math.gcd(x.numel() if interleaved else run, _GROUP)
    dense = x.is_contiguous() and out.is_contiguous()
    layout = ((0,), (0,), (0,)) if dense else (tuple(x.shape), x.stride(), out.stride())
    _input_norm_kernel[(cdiv(x.numel(), _BLOCK),)](
        x, weight, bias, out, x.numel() // group, max(run // group, 1), *layout,
        0 if dense else x.ndim, len(weight), interleaved, group, _BLOCK,
    )  # fmt: skip


_op = Op("input_norm", reference, launch)


class InputNorm(torch.nn.Module):
    """Rescales and normalises raw pixels in one pass: `pixels * weight[channel] + bias[channel]`, in float32.

    `load_input_norm` builds one from a model's processor JSON.

    Args:
        weight: A factor for each channel. A processor's is `rescale_factor / std`.
        bias: A term for each channel. A processor's is `-mean / std`.
        layout: Where the channels are. `images` is `[..., C, H, W]`, `channels_first` is `[..., C * n]`, and
            `channels_last` is `[..., n * C]`.
        enabled: With False, the input must be normalised floats, and is only cast.

    Raises:
        PatchlineError: For an unknown layout, or unless `weight` and `bias` are equally many finite numbers.

    Example:
        >>> norm = patchline.ops.InputNorm([2 / 255] * 3, [-1.0] * 3)
    """

    def __init__(
        self, weight: Sequence[float], bias: Sequence[float], layout: Layout = "images", *, enabled: bool = True
    ) -> None:
        super().__init__()
        if layout not in get_args(Layout):
            raise PatchlineError(f"layout {layout!r} is not known: use one of {', '.join(get_args(Layout))}")
        if len(weight) != len(bias) or not len(weight):
            raise PatchlineError(f"weight has {len(weight)} values and bias {len(bias)}: give one of each per channel")
        # Numbers rather than buffers, so that `model.to(torch.bfloat16)` cannot round them.
        self.weight = tuple(map(float, weight))
        self.bias = tuple(map(float, bias))
        if not all(map(math.isfinite, self.weight + self.bias)):
            raise PatchlineError(f"weight {self.weight} and bias {self.bias} must be finite")
        self.layout = layout
        self.enabled = enabled
        self._constants: dict[torch.device, tuple[Tensor, Tensor]] = {}

    @property
    def is_identity(self) -> bool:
        """Whether a call is only a cast: switched off, or weight 1 and bias 0 to float32's precision."""
        pairs = zip(self.weight, self.bias, strict=True)
        return not self.enabled or all(abs(weight - 1) < 6e-8 and abs(bias) < 6e-8 for weight, bias in pairs)

    def extra_repr(self) -> str:
        return f"weight={self.weight}, bias={self.bias}, layout={self.layout!r}, enabled={self.enabled}"

    def forward(self, pixels: Tensor, dtype: torch.dtype | None = None, *, out: Tensor | None = None) -> Tensor:
        """Normalise pixels.

        Args:
            pixels: Raw values in uint8 or a float dtype, with any strides.
            dtype: The result's float dtype. The default is that of `out`, or else float32.
            out: A tensor of the same shape to write to.

        Returns:
            The normalised pixels, in their shape and on their device.

        Raises:
            PatchlineError: If the shape does not fit the layout, or if an `InputNorm` has made these pixels.

        Example:
            >>> pixel_values = norm(batch.pixels, torch.bfloat16)
        """
        dtype = dtype or (torch.float32 if out is None else out.dtype)
        self._check(pixels, dtype, out)
        if self.is_identity:
            return pixels.to(dtype) if out is None else out.copy_(pixels)
        if getattr(pixels, _ALREADY_NORMALISED, False):
            raise PatchlineError("these pixels came out of an InputNorm: pass the raw ones, or use enabled=False")
        run = self._run(pixels)
        if out is None:
            out = torch.empty(pixels.shape, dtype=dtype, device=pixels.device)
            setattr(out, _ALREADY_NORMALISED, True)
        if pixels.numel():
            arguments = (pixels, *self._on(pixels.device), run, out)
            if pixels.requires_grad and torch.is_grad_enabled():
                _op.last = "reference"  # The kernel has no backward.
                reference(*arguments)
            else:
                _op(pixels.device, *arguments)
        return out

    def _check(self, pixels: Tensor, dtype: torch.dtype, out: Tensor | None) -> None:
        if pixels.dtype != torch.uint8 and not pixels.is_floating_point():
            raise PatchlineError(f"pixels are {pixels.dtype}: pass uint8 or a float dtype")
        if pixels.dtype == torch.uint8 and not self.enabled:
            raise PatchlineError("normalisation is switched off, but the pixels are raw uint8: pass normalised floats")
        if not dtype.is_floating_point:
            raise PatchlineError(f"the output dtype is {dtype}: ask for a float dtype")
        if out is not None and (out.shape, out.dtype, out.device) != (pixels.shape, dtype, pixels.device):
            raise PatchlineError(
                f"out is {list(out.shape)} {out.dtype} on {out.device}, "
                f"but must be {list(pixels.shape)} {dtype} on {pixels.device}"
            )
        if out is not None and any(size > 1 and not step for size, step in zip(out.shape, out.stride(), strict=True)):
            raise PatchlineError("out is an expanded view, whose elements share memory: pass a tensor of its own")

    def _run(self, pixels: Tensor) -> int:
        channels, shape = len(self.weight), pixels.shape
        if self.layout == "images":
            if pixels.ndim >= 3 and channels in (1, shape[-3]):
                return shape[-2] * shape[-1]
            expected = f"[..., {channels}, height, width]"
        else:
            if pixels.ndim >= 1 and shape[-1] % channels == 0:
                return shape[-1] // channels if self.layout == "channels_first" else 1
            expected = f"[..., a multiple of {channels}]"
        raise PatchlineError(f"pixels are {list(shape)}, but the layout {self.layout!r} needs {expected}")

    def _on(self, device: torch.device) -> tuple[Tensor, Tensor]:
        if device not in self._constants:
            channels = 1 if len(set(self.weight)) == len(set(self.bias)) == 1 else len(self.weight)
            with torch.inference_mode(False):
                weight, bias = (
                    torch.tensor(values[:channels], dtype=torch.float32, device=device)
                    for values in (self.weight, self.bias)
                )
            self._constants[device] = weight, bias
        return self._constants[device]
