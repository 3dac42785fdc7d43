"""The cached folder that stands for a GGUF model."""

import atexit
import contextlib
import logging
import os
import re
import shutil
import tempfile
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from rowmill.errors import RefusedError
from rowmill.folders import cache_folder
from rowmill.models.digest import text_digest
from rowmill.models.gguf.index import Origin, read_index

if TYPE_CHECKING:
    from rowmill.models.gguf.model import Opener

log = logging.getLogger(__name__)

FORMAT = 1  # raise it whenever the same file would give another folder
PART = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)

_temporary: dict[str, Path] = {}  # by key, the folders that the cache could not take


def part_names(name: str) -> list[str]:
    """All the files of a split model, from the name of any one."""
    part = PART.search(name)
    if not part or not int(part[2]):
        return [name]
    return [PART.sub(f"-{n:05}-of-{part[2]}", name) for n in range(1, int(part[2]) + 1)]


def of_file(path: Path) -> Path:
    if not os.path.isfile(path):  # noqa: PTH113 (Path's raises on a name that is too long)
        beside = sorted(other.name for other in path.parent.glob("*.gguf"))[:20]
        listed = f"Its folder has: {', '.join(beside)}." if beside else "Check the path."
        raise RefusedError(f"There is no file {path!s:.400}. {listed}")
    paths = [path.with_name(name) for name in part_names(path.name)]
    if missing := [part.name for part in paths if not part.is_file()]:
        raise RefusedError(
            f"{path} is one of {len(paths)} parts, and its folder lacks {len(missing)}, such as "
            f"{missing[0]}. Finish the download."
        )
    return of_local_files(Origin(str(paths[0]), tuple(paths)))


def of_local_files(origin: Origin) -> Path:
    """Keyed by the files' sizes and times, since to hash them would delay a plan or a refusal."""
    try:
        states = [path.stat() for path in origin.paths]
    except OSError as error:
        raise RefusedError(f"{error.filename} cannot be read: {error.strerror}.") from error
    key = ascii((origin, [(s.st_size, s.st_mtime_ns, s.st_ctime_ns, s.st_ino) for s in states]))
    return find_folder(key) or make_folder(key, origin)


def find_folder(key: str) -> Path | None:
    folder = _temporary.get(key) or _cached(key)
    with contextlib.suppress(RefusedError):
        if all((folder / name).is_file() for name in read_index(folder).derived):
            return folder
    return None


def make_folder(key: str, origin: Origin, opener: "Opener | None" = None) -> Path:
    from filelock import FileLock

    from rowmill.models.gguf.translation import translate

    folder = _cached(key)
    files = cache(lambda: translate(origin, opener))
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.parent / "lock"):  # a job and its workers start together
            return find_folder(key) or _write(folder, files())
    except OSError as error:
        files()  # a refusal needs no warning before it
        log.warning(
            "The tokenizer of %s cannot be kept in %s (%s), so each start builds it again. Set "
            "ROWMILL_CACHE_DIR to a writable folder.",
            *(origin.label, folder.parent, error.strerror),
        )
    _temporary[key] = Path(tempfile.mkdtemp(prefix="rowmill-gguf-"))
    atexit.register(shutil.rmtree, _temporary[key], ignore_errors=True)
    return _write(_temporary[key], files())


def _cached(key: str) -> Path:
    return cache_folder() / "gguf" / f"{text_digest(key)}-v{FORMAT}"


def _write(folder: Path, files: dict[str, str]) -> Path:
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        draft = folder / "draft"
        draft.write_text(text, "utf-8")
        draft.replace(folder / name)
    return folder
