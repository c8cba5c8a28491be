"""Where a processor came from: enough to resolve it with other settings, or to have transformers build it."""

import dataclasses
import enum
import json
from collections.abc import Mapping
from typing import Any

from patchline.errors import PatchlineError
from patchline.io.model_files import Library, ModelFiles


@dataclasses.dataclass(frozen=True)
class Origin:
    """The settings are held as JSON, so that an origin is a key for caches, also after it has been pickled."""

    name: str  # of the file or the object that has the settings, for error messages
    class_name: str | None
    stored_json: str
    overrides_json: str = "{}"
    library: Library = "transformers"
    model: str | None = None  # a Hub id, or the absolute path of a folder
    revision: str | None = None
    trust_remote_code: bool = False
    given_class: type | None = None  # of the transformers image processor that the user gave
    given_processor: Any = None  # the full transformers processor that the user gave
    given_video_json: str | None = None  # the video processor's settings, if the user gave them and not a model
    video_overrides_json: str = "{}"

    @property
    def stored(self) -> dict[str, Any]:
        return dict(json.loads(self.stored_json))

    @property
    def overrides(self) -> dict[str, Any]:
        return dict(json.loads(self.overrides_json))

    @property
    def video_overrides(self) -> dict[str, Any]:
        return dict(json.loads(self.video_overrides_json))

    @property
    def label(self) -> str:
        """How an error message names the settings."""
        return self.name + (" with overrides" if self.overrides else "")

    @property
    def is_remote_code(self) -> bool:
        """Whether the settings name a class in the model's own repository, which has yet to be imported."""
        auto_classes = self.stored.get("auto_map") or ()
        is_named = "AutoImageProcessor" in auto_classes or "AutoFeatureExtractor" in auto_classes
        return is_named and self.given_class is None and "image_processor_type" not in self.overrides

    @property
    def own_class(self) -> type | None:
        """The class of the given image processor, unless that is one of transformers' own."""
        return None if getattr(self.given_class, "__module__", "").startswith("transformers.") else self.given_class

    def files(self) -> ModelFiles | None:
        return None if self.model is None else ModelFiles(self.model, self.revision)

    def in_model(self, files: ModelFiles) -> "Origin":
        """Return the origin with the model that has these settings, at the commit from which they were read."""
        model = files.name if files.folder is None else str(files.folder.resolve())
        return dataclasses.replace(self, model=model, revision=files.revision)

    def as_if_stored(self, settings: Mapping[str, Any]) -> "Origin":
        """Return the origin as if its file had these settings too."""
        return dataclasses.replace(self, stored_json=as_json(self.stored | dict(settings)))

    def overridden(self, overrides: Mapping[str, Any]) -> "Origin":
        """Return the origin with further overrides. Those under `video` are for the video processor."""
        own = dict(overrides)
        video = own.pop("video", None) or {}
        if not isinstance(video, Mapping):
            raise PatchlineError(f"the processor's video is {video!r:.80}, but must hold settings such as fps")
        class_name = own.get("image_processor_type")
        named: dict[str, Any] = {"class_name": class_name, "given_class": None} if class_name else {}
        return dataclasses.replace(
            self,
            overrides_json=as_json(self.overrides | own),
            video_overrides_json=as_json(self.video_overrides | dict(video)),
            **named,
        )


NOWHERE = Origin("a plan that was made by hand", None, "{}")


def as_json(settings: Mapping[str, Any]) -> str:
    """Spell settings as transformers would save them. Raises PatchlineError for a value that is no setting."""
    for key, value in settings.items():
        try:
            json.dumps({key: value}, default=_plain)
        except (TypeError, ValueError):
            raise PatchlineError(
                f"the processor's {key} is {value!r:.80}, but must be a value that JSON can hold"
            ) from None
    return json.dumps(dict(settings), default=_plain)


def _plain(value: Any) -> Any:
    """Convert an enum, an array or transformers' `SizeDict`. Anything else raises TypeError or ValueError."""
    if isinstance(value, enum.Enum):
        return value.value
    return value.tolist() if hasattr(value, "tolist") else dict(value)
