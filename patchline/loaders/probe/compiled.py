"""The compiled extension, which the build backend makes from `extension/` where there is a C compiler."""

import importlib
import warnings
from typing import Any

extension: Any
try:
    extension = importlib.import_module("patchline.loaders.probe._extension")
except ImportError:
    extension = None
_has_warned = False


def warn_if_missing() -> None:
    """Say once in a process that the extension is missing, and what that costs."""
    global _has_warned
    if extension is None and not _has_warned:
        _has_warned = True
        warnings.warn(
            "patchline was installed without its compiled extension, so Pillow decodes every image on the CPU, which "
            "is slower: install a C compiler and Python's headers, then reinstall patchline",
            stacklevel=2,
        )
