"""Downloads from the Hugging Face Hub. Imported only when the cache lacks something."""

import contextlib
import logging
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import IO, Any, TypeVar

import huggingface_hub
from huggingface_hub import errors

from rowmill.errors import RefusedError
from rowmill.models.hub_cache import COMMIT, CachedCommit, cache_root

log = logging.getLogger(__name__)

_LISTING_SECONDS = 20
_PIECE_BYTES = 4 * 2**20
_BUSY = (429, 500, 502, 503, 504)
_RETRY_SECONDS = (1, 3, 9)  # the waits, unless the Hub asks for longer
_LONGEST_WAIT_SECONDS = 60

T = TypeVar("T")


class UnreachableError(RefusedError):
    """The Hub gave no verdict: there is no connection, offline mode is on, or it is down."""


class Repository:
    """One commit. Files are asked for by its hash, so the client moves no ref in the cache."""

    def __init__(self, name: str, revision: str, *, retry: bool = True) -> None:
        self._name = name
        self._revision = revision
        self._cache = cache_root()
        ask = partial(huggingface_hub.HfApi().model_info, name, timeout=_LISTING_SECONDS)
        listing = self._request(partial(ask, revision=revision), retry=retry)
        commit = listing.sha or ""
        if not COMMIT.fullmatch(commit) or (COMMIT.fullmatch(revision) and commit != revision):
            raise self._other_commit(revision)
        self.snapshot = CachedCommit(name, commit)
        self.names = {file.rfilename for file in listing.siblings or ()}

    def fetch(self, names: Iterable[str]) -> None:
        commit = self.snapshot.commit
        download = partial(huggingface_hub.hf_hub_download, revision=commit, cache_dir=self._cache)
        for name in sorted(names):
            path = self._request(partial(download, self._name, name))
            if Path(str(path)).parents[name.count("/")].name != commit:
                raise self._other_commit(commit)

    @contextlib.contextmanager
    def open(self, path: Path) -> Iterator[IO[bytes]]:
        """A file of the snapshot, which is read from the Hub in pieces unless the cache has it."""
        name = path.relative_to(self.snapshot.folder).as_posix()
        address = f"{self._name}@{self.snapshot.commit}/{name}"
        hub = huggingface_hub.HfFileSystem(skip_instance_cache=True)
        remote = partial(hub.open, address, "rb", block_size=_PIECE_BYTES)
        with self._explained():
            file: Any = path.open("rb") if path.is_file() else self._request(remote)
            with file:
                yield file

    def _request(self, send: Callable[[], T], *, retry: bool = True) -> T:
        with self._explained():
            for seconds in _RETRY_SECONDS if retry else ():
                try:
                    return send()
                except Exception as error:
                    response = _response(error)
                    if response is None or response.status_code not in _BUSY:
                        raise
                asked = response.headers.get("Retry-After", "")
                wait = min(
                    max(seconds, int(asked) if asked.isdecimal() else 0), _LONGEST_WAIT_SECONDS
                )
                log.info(
                    "The Hub is busy (HTTP %d). Trying again in %d s.", response.status_code, wait
                )
                time.sleep(wait)
            return send()

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        name = self._name
        try:
            yield
        except RefusedError:
            raise
        except errors.GatedRepoError as error:
            raise RefusedError(
                f"{name} is gated. Accept its terms at https://huggingface.co/{name}, "
                "then run `hf auth login` or set HF_TOKEN."
            ) from error
        except errors.RevisionNotFoundError as error:
            way_out = f"Its branches and tags are listed at https://huggingface.co/{name}."
            if COMMIT.fullmatch(self._revision):
                way_out = f"Check the hash. If it is the cache's, run `hf download {name}`."
            raise RefusedError(f"{name} has no revision {self._revision}. {way_out}") from error
        except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
            raise self._missing() from error
        except Exception as error:  # the HTTP library, and so its errors, varies with the version
            cause = _cause(error)
            status = getattr(_response(error), "status_code", None)
            if status in _BUSY:
                raise UnreachableError(
                    f"{name} is not all in the cache, and the Hub is busy or down (HTTP {status}). "
                    "Try again later, or give a folder that holds it."
                ) from error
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

    def _other_commit(self, revision: str) -> RefusedError:
        return RefusedError(
            f"The Hub was asked for {self._name} at {revision}, and did not answer with that "
            "commit. If HF_ENDPOINT names a mirror, unset it, or give a folder that holds it."
        )

    def _missing(self) -> RefusedError:
        return RefusedError(
            f"There is no folder {self._name}, and the Hub has no such model. Check the spelling; "
            "if it is private, run `hf auth login` or set HF_TOKEN."
        )


def _cause(error: Exception) -> BaseException | None:
    """The client reports a request that failed as a file that the cache lacks."""
    return error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else error


def _response(error: Exception) -> Any:
    """The HTTP response behind an error, or None."""
    return getattr(_cause(error), "response", None)
