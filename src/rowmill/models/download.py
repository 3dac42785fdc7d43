"""Downloads from the Hugging Face Hub. Imported only when the cache lacks something."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import huggingface_hub
from huggingface_hub import errors

from rowmill.errors import RefusedError

_LISTING_SECONDS = 20


class UnreachableError(RefusedError):
    """The Hub gave no verdict: there is no connection, offline mode is on, or it is down."""


class Repository:
    def __init__(self, name: str, cache: Path) -> None:
        self._name = name
        self._cache = cache
        with self._explained():
            listing = huggingface_hub.HfApi().model_info(name, timeout=_LISTING_SECONDS)
        self.names = {file.rfilename for file in listing.siblings or ()}

    def fetch(self, names: Sequence[str]) -> Path:
        """Download those of `names` that exist, and return the folder that they are in."""
        present = [name for name in names if name in self.names]
        if not present:
            raise RefusedError(f"{self._name} has no file {names[0]}.")
        with self._explained():
            for name in present:
                path = huggingface_hub.hf_hub_download(self._name, name, cache_dir=self._cache)
        snapshot = Path(path).parent
        # The cache's own way to record a missing file, so that no later start has to ask.
        absent = snapshot.parents[1] / ".no_exist" / snapshot.name
        with contextlib.suppress(OSError):
            for name in set(names) - self.names:
                absent.mkdir(parents=True, exist_ok=True)
                (absent / name).touch()
        return snapshot

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        name = self._name
        try:
            yield
        except errors.GatedRepoError as error:
            raise RefusedError(
                f"{name} is gated. Accept its terms at https://huggingface.co/{name}, "
                "then run `hf auth login` or set HF_TOKEN."
            ) from error
        except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
            raise self._missing() from error
        except Exception as error:  # the HTTP library, and so its errors, varies with the version
            cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else error
            status = getattr(getattr(cause, "response", None), "status_code", None)
            if status == 404:
                raise self._missing() from error
            if status in (401, 403):
                raise RefusedError(
                    f"The Hub refused access to {name} (HTTP {status}). If it is private or gated, "
                    "run `hf auth login` or set HF_TOKEN. Or give a folder that holds it."
                ) from error
            if isinstance(error, OSError) and error.strerror and not status:
                raise RefusedError(
                    f"{name} could not be saved in {self._cache}: {error.strerror}. "
                    "Set HF_HOME to a writable folder with room for it."
                ) from error
            reason = str(cause or error).partition("\n")[0].rstrip(".") or type(error).__name__
            if isinstance(cause, errors.OfflineModeIsEnabled):
                reason = "HF_HUB_OFFLINE is set"
            raise UnreachableError(
                f"{name} is not all in the cache, and the Hub cannot be reached ({reason}). "
                "Go online once to download it, or give a folder that holds it."
            ) from error

    def _missing(self) -> RefusedError:
        return RefusedError(
            f"There is no folder {self._name}, and the Hub has no such model. Check the spelling; "
            "if it is private, run `hf auth login` or set HF_TOKEN."
        )
