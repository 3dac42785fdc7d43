"""`OWNER/REPO:QUANT`: one of a repository's GGUF files, in the Hugging Face cache."""

import logging
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from rowmill.errors import RefusedError
from rowmill.models.gguf.folder import PART, find_folder, make_folder, part_names
from rowmill.models.gguf.index import Origin, read_index
from rowmill.models.hub_cache import CachedCommit, find_snapshot

if TYPE_CHECKING:
    from rowmill.models.download import Repository
    from rowmill.models.gguf.model import Opener

log = logging.getLogger(__name__)

_SIDECARS = re.compile(r"mmproj|imatrix|(^|/)(mtp|dflash|eagle3|dspark)-", re.IGNORECASE)
_QUANT = re.compile(r"(?:^|[-._])((?:UD-)?(?:[IT]?Q\d|B?FP?\d|MXFP\d)\w*)$", re.IGNORECASE)
_MOST_LISTED = 40


def locate_on_hub(
    name: str, quant: str, revision: str, connect: Callable[[], "Repository"], *, weights: bool
) -> Path:
    """Without `weights`, only the header is read from the Hub."""
    folder, repository = cached_on_hub(name, quant, revision), None
    if folder is None:
        repository = connect()
        files = _chosen(name, quant, repository.names, variants=True)
        if not files:
            raise RefusedError(
                f"{name} has no GGUF file for {quant}. {offer(name, repository.names)}"
            )
        if missing := [file for file in files if file not in repository.names]:
            raise RefusedError(f"{name} lacks its part {missing[0]}. Use another copy of it.")
        folder = _make(repository.snapshot, quant, files, repository.open)
        repository.snapshot.add_ref(revision, empty=True)
    paths = [Path(file) for file in read_index(folder).files]
    if weights and not all(map(Path.is_file, paths)):
        repository = repository or connect()
        files = [path.relative_to(repository.snapshot.folder).as_posix() for path in paths]
        log.info("Downloading %s of %s.", ", ".join(files), name)
        repository.fetch(files)
    return folder


def cached_on_hub(name: str, quant: str, revision: str) -> Path | None:
    """It never asks the Hub. Another program may have fetched the files."""
    if not (snapshot := find_snapshot(name, revision)):
        return None
    if folder := find_folder(_key(snapshot, quant)):
        return folder
    present = (path.relative_to(snapshot.folder) for path in snapshot.folder.rglob("*"))
    # A variant will do only if the repository has no closer match, which the cache cannot show.
    files = _chosen(name, quant, [path.as_posix() for path in present], variants=False)
    return _make(snapshot, quant, files, None) if files and snapshot.has(*files) else None


def offer(name: str, files: Iterable[str]) -> str:
    """What a repository has, and how to ask for it."""
    models = _models(files)
    quants = sorted({q[1] if (q := _QUANT.search(stem)) else models[stem] for stem in models})
    if not quants:
        return f"It has none at all: give --model {name} alone."
    example = next((quant for quant in quants if quant.upper() == "Q4_K_M"), quants[0])
    return f"It has: {', '.join(quants[:_MOST_LISTED])}. Name one, as in --model {name}:{example}."


def _models(files: Iterable[str]) -> dict[str, str]:
    """A file of each model, by its name without the ending. A whole one is preferred to parts."""
    own = [f for f in files if f.lower().endswith(".gguf") and not _SIDECARS.search(f)]
    in_order = sorted(own, key=lambda file: (bool(PART.search(file)), file), reverse=True)
    return {PART.sub("", file)[: -len(".gguf")]: file for file in in_order}


def _chosen(name: str, quant: str, files: Iterable[str], *, variants: bool) -> list[str]:
    """QUANT is a whole word of the file's name, so F16 is not BF16, nor Q2_K Q2_K_L.

    With `variants`, a name such as UD-Q2_K or Q2_K-imat is taken where no name matches better.
    """
    models, word = _models(files), re.escape(re.sub(r"(?i)\.gguf$", "", PART.sub("", quant)))
    patterns = [rf"^{word}$", rf"(^|[-./_])(?<!UD-){word}$"]
    if variants:
        patterns.append(rf"(^|[-./]){word}($|[-.])")
    for pattern in patterns:
        found = sorted(f for stem, f in models.items() if re.search(pattern, stem, re.IGNORECASE))
        if len(found) > 1:
            raise RefusedError(
                f"{name} has several files for {quant}: {', '.join(found[:_MOST_LISTED])}. "
                f"Name one, as in --model {name}:{found[0]}."
            )
        if found:
            return part_names(found[0])
    return []


def _make(snapshot: CachedCommit, quant: str, files: list[str], opener: "Opener | None") -> Path:
    paths = tuple(snapshot.folder / file for file in files)
    origin = Origin(f"{snapshot.name}:{quant}", paths, f"{snapshot.commit}/{files[0]}")
    return make_folder(_key(snapshot, quant), origin, opener)


def _key(snapshot: CachedCommit, quant: str) -> str:
    return ascii((str(snapshot.folder), quant.lower()))
