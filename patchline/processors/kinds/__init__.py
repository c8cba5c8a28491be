"""The kinds of processor. Each has one file, with its size rules, its step from settings to plan and its `to_hf`.

The command line imports these files to check a job's settings, and should not wait for torch to do that. So they import
torch inside `hf_converter`, which runs once for each processor.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from patchline.processors import stacking
from patchline.processors.families import Family, Kind
from patchline.processors.kinds import (
    anyres,
    aria,
    framed,
    gemma4,
    idefics2,
    idefics3,
    images,
    internvl,
    lfm2,
    llama4,
    minicpm,
    mllama,
    naflex,
    padded,
    pan_and_scan,
    perception_lm,
    phi4,
    qwen,
)
from patchline.processors.plan import Layout, Packed, Processor, Sizing, ToHf
from patchline.processors.settings import Settings


class KindSteps(NamedTuple):
    """The steps in which one kind of processor differs from the others."""

    layout: Layout  # of transformers' `pixel_values`
    resolve_sizing: Callable[[Settings, Family], Sizing]
    hf_converter: Callable[[Processor], ToHf]
    # Only a kind whose settings have several spellings needs its own way to apply overrides.
    apply_overrides: Callable[[Family, dict[str, Any], Mapping[str, Any]], dict[str, Any]] | None = None
    # The keys that transformers adds to a batch's inputs under `return_row_col_info=True`. A model's full processor
    # calls its image processor with that argument, and needs these keys to expand the image tokens of a prompt.
    row_col_info: Callable[[Processor, Packed], dict[str, Any]] | None = None


KINDS: dict[Kind, KindSteps] = {
    "images": KindSteps("images", images.resolve_sizing, stacking.hf_converter),
    "padded": KindSteps("images", padded.resolve_sizing, stacking.hf_converter),
    "framed": KindSteps("images", framed.resolve_sizing, stacking.hf_converter),
    "qwen": KindSteps("channels_first", qwen.resolve_sizing, qwen.hf_converter, qwen.apply_overrides),
    "cosmos": KindSteps("channels_last", qwen.resolve_sizing, qwen.hf_converter, qwen.apply_overrides),
    "paddle": KindSteps("images", qwen.resolve_sizing, qwen.hf_converter, qwen.apply_overrides),
    "naflex": KindSteps("channels_last", naflex.resolve_sizing, naflex.hf_converter),
    "gemma4": KindSteps("channels_last", gemma4.resolve_sizing, gemma4.hf_converter),
    "idefics3": KindSteps("images", idefics3.resolve_sizing, idefics3.hf_converter, row_col_info=idefics3.row_col_info),
    "anyres": KindSteps("images", anyres.resolve_sizing, anyres.hf_converter),
    "aria": KindSteps("images", aria.resolve_sizing, aria.hf_converter),
    "internvl": KindSteps("images", internvl.resolve_sizing, internvl.hf_converter),
    "lfm2": KindSteps("channels_last", lfm2.resolve_sizing, lfm2.hf_converter, row_col_info=lfm2.row_col_info),
    "llama4": KindSteps("images", llama4.resolve_sizing, llama4.hf_converter),
    "minicpm": KindSteps("images", minicpm.resolve_sizing, minicpm.hf_converter),
    "mllama": KindSteps("images", mllama.resolve_sizing, mllama.hf_converter),
    "idefics2": KindSteps("images", idefics2.resolve_sizing, idefics2.hf_converter),
    "perception_lm": KindSteps("images", perception_lm.resolve_sizing, perception_lm.hf_converter),
    "phi4": KindSteps("images", phi4.resolve_sizing, phi4.hf_converter),
    "pan_and_scan": KindSteps(
        "images", pan_and_scan.resolve_sizing, pan_and_scan.hf_converter, pan_and_scan.apply_overrides
    ),
}
