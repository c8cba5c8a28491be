"""The attributes of transformers' class that a `Processor` lends out, so that existing code keeps working."""

import copy
from typing import Any, NoReturn

from patchline.errors import PatchlineError
from patchline.processors.origin import Origin
from patchline.processors.transformers_classes import image_processor_of


class ReadOnlyDict(dict[str, Any]):
    """A setting such as `size`, whose keys are attributes too. A change would not reach the plan, so it is an error."""

    def __getattr__(self, name: str) -> Any:
        from transformers.image_utils import SizeDict

        if name in SizeDict.__annotations__:
            return self.get(name)
        raise AttributeError(name)

    def _refuse_change(self, *arguments: Any, **options: Any) -> NoReturn:
        raise PatchlineError("a processor cannot be changed: make another, as in load_processor(processor, size=...)")

    __setitem__ = __setattr__ = __delitem__ = __ior__ = _refuse_change
    update = setdefault = pop = popitem = clear = _refuse_change

    def __reduce__(self) -> tuple[Any, ...]:
        """Make a copy a plain dict, which its owner may change."""
        return dict, (dict(self),)


def transformers_attribute(origin: Origin, name: str) -> Any:
    """Return a setting or a method of the image processor that transformers builds for these settings."""
    from transformers.image_utils import SizeDict

    if origin.library != "transformers":
        raise AttributeError(f"a processor of {origin.library} has no attribute {name!r}")
    try:
        value = getattr(image_processor_of(origin), name)
    except PatchlineError as error:
        raise AttributeError(f"the processor has no attribute {name!r}: {error}") from error
    if isinstance(value, SizeDict | dict):
        return ReadOnlyDict(copy.deepcopy(dict(value)))
    return copy.deepcopy(value) if isinstance(value, list) else value
