"""A model's files, from a local folder or from the Hugging Face Hub and its cache."""

import hashlib
import json
import os
import re
from pathlib import Path
from typing import Any

from huggingface_hub import errors as hub_errors
from huggingface_hub import hf_hub_download, try_to_load_from_cache

from patchline.errors import PatchlineError, first_line

DEFAULT_MODEL = "google/embeddinggemma-2"
WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
_MAX_JSON_DEPTH = 64
_REPO_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)


class ModelFiles:
    """Files are fetched when asked for. The first one pins the commit, so that all come from the same revision."""

    def __init__(self, model: str | os.PathLike[str], revision: str | None = None) -> None:
        self.name = os.fspath(model)
        self.revision = revision
        self._unreachable = False
        folder = Path(self.name).expanduser()
        self.folder = folder if self.name and folder.is_dir() else None
        if self.folder is not None and revision is not None:
            raise PatchlineError(f"model {self.name} is a local folder, which has no revision {revision!r}: drop it")
        if self.folder is None and folder.is_file():
            raise PatchlineError(f"model {self.name} is a file: pass the folder that holds it")
        if self.folder is None and not (isinstance(model, str) and _REPO_ID.fullmatch(model)):
            raise PatchlineError(f"model {self.name!r} is neither a folder nor a Hub id such as {DEFAULT_MODEL}")

    def find(self, filename: str) -> Path | None:
        """The file's local path, or None if the model has no such file."""
        if self.folder is not None:
            return self.folder / filename if (self.folder / filename).is_file() else None
        try:
            path = Path(
                hf_hub_download(self.name, filename, revision=self.revision, local_files_only=self._unreachable)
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
                "check the spelling, or run `hf auth login` if it is private"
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
        if try_to_load_from_cache(self.name, filename, revision=self.revision) is not None:
            return  # The cache remembers that this revision has no such file.
        if isinstance(cause, hub_errors.HfHubHTTPError) and cause.response.status_code == 404:
            return  # A mirror says so without the Hub's own error code.
        if isinstance(cause, hub_errors.HfHubHTTPError | hub_errors.FileMetadataError):
            raise PatchlineError(
                f"model {self.name}: the Hugging Face Hub did not supply {filename} ({first_line(cause)}). "
                "Try again later, or set HF_HUB_OFFLINE=1 if the whole model is in the local cache"
            ) from cause
        self._unreachable = True

    def version(self) -> str | None:
        """The commit on the Hub, or a hash of a folder's config and weights."""
        if self.folder is None:
            self.find("config.json")
            return self.revision
        names = ("config.json", "model*.safetensors", "pytorch_model*.bin", "*.py")
        digest = hashlib.sha256()
        for path in sorted(path for name in names for path in self.folder.glob(name)):
            try:
                with path.open("rb") as file:
                    digest.update(hashlib.file_digest(file, "sha256").digest())
            except OSError as error:
                raise PatchlineError(f"{path} cannot be read ({first_line(error)}): check your access") from error
        return f"sha256:{digest.hexdigest()[:32]}"

    def has_weights(self) -> bool:
        return any(self.find(name) or self.find(f"{name}.index.json") for name in WEIGHT_FILES)

    def missing(self, what: str) -> PatchlineError:
        """The error for a model that lacks `what`."""
        if self._unreachable:
            return PatchlineError(
                f"model {self.name}: no {what} in the local cache, and the Hugging Face Hub did not supply any. "
                "Check the spelling, the network and HF_HUB_OFFLINE, or pass a local folder"
            )
        return PatchlineError(f"model {self.name} has no {what}: pass a model saved with `save_pretrained`")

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
