"""transformers' own processor objects for an `Origin`. Each is built once, and shared by all threads."""

import difflib
import functools
import inspect
import tempfile
from pathlib import Path
from typing import Any

from patchline.errors import PatchlineError, first_line
from patchline.processors.families.tiles import PAN_AND_SCAN
from patchline.processors.origin import Origin, as_json
from patchline.processors.read import merged_settings


@functools.lru_cache(maxsize=32)
def image_processor_of(origin: Origin) -> Any:
    """Build the image processor that `AutoImageProcessor` gives for the settings, with the overrides applied."""
    if origin.is_remote_code and not origin.trust_remote_code:
        raise PatchlineError(
            f"{origin.name}: {origin.class_name or 'the processor'} is remote code (auto_map). Read it, then allow it "
            "with trust_remote_code=True, or model.trust_remote_code=true in a job"
        )
    values = merged_settings(origin).values
    changed = {key: values[key] for key in origin.overrides}
    if values.get("do_pan_and_scan"):  # Gemma 3's class has no limits of its own, and expects its full processor's.
        changed |= {key: values[key] for key in PAN_AND_SCAN if key in values}
    try:
        return _build(origin, changed)
    except Exception as error:
        way_out = "" if origin.class_name else ". It names no processor class: override image_processor_type"
        raise PatchlineError(
            f"{origin.label}: transformers cannot build {origin.class_name or 'a processor'} "
            f"({first_line(error)[:200]}){way_out}"
        ) from error


def _build(origin: Origin, changed: dict[str, Any]) -> Any:
    from transformers import AutoImageProcessor

    settings = origin.stored | changed
    if origin.given_class is not None:
        return origin.given_class(**{key: value for key, value in settings.items() if key != "image_processor_type"})
    files = origin.files()
    if files is not None and (origin.is_remote_code or origin.class_name is None):
        return AutoImageProcessor.from_pretrained(
            **files.origin(), trust_remote_code=origin.trust_remote_code, **changed
        )
    # Only a folder lets `AutoImageProcessor` choose among a class's old names and its backends.
    if not origin.is_remote_code:
        settings.pop("auto_map", None)
    if origin.class_name is not None:
        settings["image_processor_type"] = origin.class_name.replace("FeatureExtractor", "ImageProcessor")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "preprocessor_config.json").write_text(as_json(settings))
        return AutoImageProcessor.from_pretrained(folder, trust_remote_code=origin.trust_remote_code)


def check_overrides(origin: Origin) -> None:
    """Refuse an override that the class does not read. transformers would store it, and go on without it."""
    image_class = type(image_processor_of(origin))
    parameters = inspect.signature(image_class).parameters.values()
    valid = {parameter.name for parameter in parameters if parameter.kind is not parameter.VAR_KEYWORD}
    valid |= {*getattr(getattr(image_class, "valid_kwargs", None), "__annotations__", ()), "image_processor_type"}
    for key in origin.overrides:
        if key not in valid and key not in origin.stored and not hasattr(image_class, key):
            hint = "".join(f" (did you mean {near}?)" for near in difflib.get_close_matches(key, valid, 1))
            raise PatchlineError(
                f"{key} is not a setting of {image_class.__name__}{hint}. These are: {', '.join(sorted(valid))}"
            )


@functools.lru_cache(maxsize=8)
def full_processor_of(origin: Origin) -> Any:
    """Load what `AutoProcessor` gives for the model: its tokenizer together with its other processors."""
    from transformers import AutoProcessor, ProcessorMixin

    if origin.given_processor is not None:
        return origin.given_processor
    files = origin.files()
    way_out = "give load_processor a model that has both, or its AutoProcessor"
    if files is None or origin.library != "transformers":
        raise PatchlineError(
            f"text needs transformers' tokenizer, and {origin.name} has only image settings: {way_out}"
        )
    try:
        processor = AutoProcessor.from_pretrained(**files.origin(), trust_remote_code=origin.trust_remote_code)
    except Exception as error:
        raise PatchlineError(
            f"text needs the AutoProcessor of {files.name}, which transformers cannot load ({first_line(error)})"
        ) from error
    if not isinstance(processor, ProcessorMixin):
        raise PatchlineError(f"model {files.name} has no processor of both text and images: {way_out}")
    return processor
