"""The Hugging Face cache, read without huggingface_hub, whose import is a large part of a start.

Other programs share the cache. rowmill adds to it, and never changes what a ref points to.
"""

import contextlib
import os
import re
import uuid
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from rowmill.errors import RefusedError
from rowmill.json_files import read_json
from rowmill.paths import expanded

COMMIT = re.compile(r"[0-9a-f]{40}")


def cache_root() -> Path:
    user_cache = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    home = os.environ.get("HF_HOME") or f"{user_cache}/huggingface"
    root = os.environ.get("HF_HUB_CACHE") or os.environ.get("HUGGINGFACE_HUB_CACHE")
    return expanded(os.path.expandvars(root or f"{home}/hub"))


@dataclass(frozen=True)
class CachedCommit:
    """The cached files of one commit of a repository. There may be none yet."""

    name: str
    commit: str

    @cached_property
    def folder(self) -> Path:
        return _storage(self.name) / "snapshots" / self.commit

    def has(self, *files: str) -> bool:
        return all((self.folder / file).is_file() for file in files)

    def is_settled(self, file: str) -> bool:
        """Whether the cache holds a file, or knows that the commit has none."""
        if self.has(file) or (self._absences / file).is_file():
            return True
        return self._listing is not None and file not in self._listing

    def note_absent(self, files: Iterable[str]) -> None:
        """The cache's own way to record a missing file, so that no later start has to ask."""
        with contextlib.suppress(OSError):
            for file in files:
                (self._absences / file).parent.mkdir(parents=True, exist_ok=True)
                (self._absences / file).touch()

    def add_ref(self, revision: str, *, empty: bool = False) -> None:
        """Record that a branch or a tag means this commit, unless the cache knows it already.

        With `empty` it does so even if none of the commit's files is there yet.
        """
        if empty:
            with contextlib.suppress(OSError):
                self.folder.mkdir(parents=True, exist_ok=True)
        # To `hf cache`, a ref with no snapshot makes the whole repository corrupt.
        if find_snapshot(self.name, revision) or not self.folder.is_dir():
            return
        ref = _storage(self.name) / "refs" / revision
        draft = _storage(self.name) / f"{uuid.uuid4().hex}.tmp"
        with contextlib.suppress(OSError):
            ref.parent.mkdir(parents=True, exist_ok=True)
            draft.write_text(self.commit, "ascii")
            draft.replace(ref)

    @property
    def _absences(self) -> Path:
        return _storage(self.name) / ".no_exist" / self.commit

    @cached_property
    def _listing(self) -> frozenset[str] | None:
        """The commit's files, as a recent `hf download` records them."""
        try:
            tree = read_json(_storage(self.name) / "trees" / f"{self.commit}.json")
        except RefusedError:
            return None
        known = tree.get("format_version") == 1 and isinstance(tree.get("files"), dict)
        return frozenset(tree["files"]) if known else None


def find_snapshot(name: str, revision: str) -> CachedCommit | None:
    """None where only the Hub can say which commit the revision means."""
    if COMMIT.fullmatch(revision):
        return CachedCommit(name, revision)
    try:
        commit = (_storage(name) / "refs" / revision).read_text("ascii").strip()
    except (OSError, ValueError):
        cached = [path.name for path in (_storage(name) / "snapshots").glob(f"{revision}*")]
        commit = cached[0] if len(cached) == 1 and len(revision) >= 7 else ""  # a short hash
    return CachedCommit(name, commit) if COMMIT.fullmatch(commit) else None


def _storage(name: str) -> Path:
    return cache_root() / f"models--{name.replace('/', '--')}"
