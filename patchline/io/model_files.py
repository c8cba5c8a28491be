"""A model's files, from a local folder or from the Hugging Face Hub and its cache."""

import functools
import hashlib
import itertools
import json
import os
import re
from pathlib import Path
from typing import Any, Literal, NamedTuple

from huggingface_hub import errors as hub_errors
from huggingface_hub import hf_hub_download, try_to_load_from_cache

from patchline.errors import PatchlineError, first_line

DEFAULT_MODEL = "google/embeddinggemma-2"
OPEN_CLIP_CONFIG = "open_clip_config.json"
_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
_OPEN_CLIP_WEIGHT_FILES = ("open_clip_model.safetensors", "open_clip_pytorch_model.bin")
_VARIANTS = (None, "fp32", "bf16", "fp16")
_MAX_JSON_DEPTH = 64
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)*", re.ASCII)  # an id, which a subfolder may follow

Library = Literal["transformers", "timm", "open_clip"]


class WeightsFile(NamedTuple):
    """The file that holds a model's weights, or lists their shards."""

    name: str
    variant: str | None  # `fp16` for model.fp16.safetensors

    @property
    def is_index(self) -> bool:
        return self.name.endswith(".json")


class ModelFiles:
    """Files are fetched when asked for. The first one pins the commit, so that all come from the same revision."""

    def __init__(self, model: str | os.PathLike[str], revision: str | None = None) -> None:
        self.name = os.fspath(model).removeprefix("hf-hub:")  # timm and open_clip write a Hub id with this prefix.
        self.revision = revision
        self._unreachable = False
        folder = Path(self.name).expanduser()
        self.folder = folder if self.name and folder.is_dir() else None
        if self.folder is not None and revision is not None:
            raise PatchlineError(f"model {self.name} is a local folder, which has no revision {revision!r}: drop it")
        if self.folder is None and folder.is_file():
            raise PatchlineError(f"model {self.name} is a file: pass the folder that holds it")
        if self.folder is None and not (isinstance(model, str) and _HUB_NAME.fullmatch(self.name)):
            raise PatchlineError(f"model {self.name!r} is neither a folder nor a Hub id such as {DEFAULT_MODEL}")
        parts = self.name.split("/")
        self._repository = "/".join(parts[:2])
        self._subfolder = "/".join(parts[2:])

    @functools.cached_property
    def library(self) -> Library:
        """The library whose format the model is in. One that comes in several formats is read as transformers'."""
        config = self.json("config.json") or {}
        if config.get("model_type", "timm_wrapper") != "timm_wrapper":
            return "transformers"
        if "architecture" in config:
            return "timm"
        return "open_clip" if self.find(OPEN_CLIP_CONFIG) else "transformers"

    def origin(self) -> dict[str, Any]:
        """The arguments with which transformers' `from_pretrained` finds these files."""
        if self.folder is not None:
            return {"pretrained_model_name_or_path": self.folder}
        place = {"revision": self.revision, "subfolder": self._subfolder}
        return {"pretrained_model_name_or_path": self._repository, **place}

    def find(self, filename: str) -> Path | None:
        """The file's local path, or None if the model has no such file."""
        if self.folder is not None:
            return self.folder / filename if (self.folder / filename).is_file() else None
        filename = f"{self._subfolder}/{filename}".lstrip("/")
        try:
            path = Path(
                hf_hub_download(self._repository, filename, revision=self.revision, local_files_only=self._unreachable)
            )
        except hub_errors.LocalEntryNotFoundError as error:
            self._check_absent(filename, error.__cause__)
            return None
        except hub_errors.EntryNotFoundError:
            return None
        except hub_errors.RevisionNotFoundError as error:
            raise PatchlineError(f"model {self.name} has no revision {self.revision!r}: check its Hub page") from error
        except hub_errors.GatedRepoError as error:
            raise PatchlineError(
                f"model {self.name} is gated: accept its terms on its Hub page, then run `hf auth login`"
            ) from error
        except (hub_errors.RepositoryNotFoundError, hub_errors.HFValidationError) as error:
            raise PatchlineError(
                f"model {self.name} is neither a folder nor on the Hugging Face Hub: "
                f"{self._owner_hint() or 'check the spelling'}, or run `hf auth login` if it is private"
            ) from error
        except Exception as error:  # The Hub client lets its HTTP library's errors through.
            raise PatchlineError(
                f"model {self.name}: could not fetch {filename} ({first_line(error)}). Check the name and the network"
            ) from error
        self.revision = path.parents[len(Path(filename).parts) - 1].name
        return path

    def _check_absent(self, filename: str, cause: BaseException | None) -> None:
        """Raise unless a file that neither the Hub nor the cache supplied may count as one that the model lacks.

        Callers go on to other files, which can hold other settings. So no error but a 404 is taken for an
        absent file, and once the Hub is out of reach, the model is what the cache holds and nothing is added to it.
        """
        if try_to_load_from_cache(self._repository, filename, revision=self.revision) is not None:
            return  # The cache remembers that this revision has no such file.
        if isinstance(cause, hub_errors.HfHubHTTPError) and cause.response.status_code == 404:
            return  # A mirror says so without the Hub's own error code.
        if isinstance(cause, hub_errors.HfHubHTTPError | hub_errors.FileMetadataError):
            offline = "set HF_HUB_OFFLINE=1 if the whole model is in the local cache"
            raise PatchlineError(
                f"model {self.name}: the Hugging Face Hub did not supply {filename} ({first_line(cause)}). "
                f"Try again later, or {self._owner_hint() or offline}"
            ) from cause
        self._unreachable = True

    def _owner_hint(self) -> str:
        """What to say of a Hub id without an owner, which is how timm names its models."""
        if self.folder is not None or "/" in self.name:
            return ""
        tag = "" if "." in self.name else ".TAG"
        return f"give its owner too (a timm model is timm/{self.name}{tag})"

    def version(self) -> str | None:
        """The commit on the Hub, or a hash of a folder's config and weights."""
        is_open_clip = self.library == "open_clip"  # Reading the config pins the commit.
        if self.folder is None:
            return self.revision
        names = ["config.json", "model*.safetensors", "pytorch_model*.bin", "*.py"]
        if is_open_clip:
            names += [OPEN_CLIP_CONFIG, *_OPEN_CLIP_WEIGHT_FILES]
        digest = hashlib.sha256()
        for path in sorted(path for name in names for path in self.folder.glob(name)):
            try:
                with path.open("rb") as file:
                    digest.update(hashlib.file_digest(file, "sha256").digest())
            except OSError as error:
                raise PatchlineError(f"{path} cannot be read ({first_line(error)}): check your access") from error
        return f"sha256:{digest.hexdigest()[:32]}"

    def weights(self) -> WeightsFile | None:
        """Find the weights, and fetch them unless they are in shards. A variant counts if there is no plain file."""
        names = _OPEN_CLIP_WEIGHT_FILES + _WEIGHT_FILES if self.library == "open_clip" else _WEIGHT_FILES
        for variant, name, ending in itertools.product(_VARIANTS, names, ("", ".index.json")):
            stem, _, extension = (name + ending).rpartition(".")
            filename = ".".join(filter(None, (stem, variant, extension)))
            if self.find(filename):
                return WeightsFile(filename, variant)
        return None

    def require_weights(self) -> WeightsFile:
        if weights := self.weights():
            return weights
        names = _OPEN_CLIP_WEIGHT_FILES if self.library == "open_clip" else _WEIGHT_FILES
        raise self.missing(f"weights ({' or '.join(names)})")

    def has_weights(self) -> bool:
        return self.weights() is not None

    def folder_of(self, filename: str) -> Path:
        """The local folder that holds this file, and the others that have been fetched."""
        if path := self.find(filename):
            return path.parent
        raise self.missing(filename)

    def missing(self, what: str) -> PatchlineError:
        """The error for a model that lacks `what`."""
        if self._unreachable:
            return PatchlineError(
                f"model {self.name}: no {what} in the local cache, and the Hugging Face Hub did not supply any. "
                "Check the spelling, the network and HF_HUB_OFFLINE, or pass a local folder"
            )
        way_out = self._owner_hint() or "pass a model saved with `save_pretrained`, or in timm's or open_clip's format"
        return PatchlineError(f"model {self.name} has no {what}: {way_out}")

    def json(self, filename: str) -> dict[str, Any] | None:
        """The JSON object in a file, or None if the model has no such file."""
        path = self.find(filename)
        if path is None:
            return None
        try:
            content = json.loads(path.read_bytes())
        except RecursionError:
            raise _too_deep(path) from None
        except (OSError, ValueError) as error:
            raise PatchlineError(f"{path} is not readable JSON ({first_line(error)}): fix or fetch it again") from error
        if not isinstance(content, dict):
            raise PatchlineError(f"{path} holds a {type(content).__name__}, but must hold a JSON object")
        if _depth(content) > _MAX_JSON_DEPTH:
            raise _too_deep(path)
        return content


def _depth(content: Any) -> int:
    """Count the levels of objects and arrays in parsed JSON, without recursion."""
    depth = 0
    values = [content]
    while containers := [value for value in values if isinstance(value, dict | list)]:
        values = [value for each in containers for value in (each.values() if isinstance(each, dict) else each)]
        depth += 1
    return depth


def _too_deep(path: Path) -> PatchlineError:
    return PatchlineError(f"{path} may be nested at most {_MAX_JSON_DEPTH} deep: fix or fetch it again")
