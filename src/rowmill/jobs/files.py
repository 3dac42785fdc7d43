"""The files that a job writes beside its output. None of them may be one of the user's."""

import logging
import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from rowmill.errors import RefusedError
from rowmill.formats.output import check_place
from rowmill.formats.protocol import Source
from rowmill.jobs.journal import Journal, journal_path
from rowmill.jobs.wording import count
from rowmill.options import Options
from rowmill.paths import expanded

log = logging.getLogger(__name__)


def own_files(options: Options, target: Path | None) -> list[Path]:
    """All that the job reads or writes, apart from its input and its examples."""
    databases = filter(None, (target and journal_path(target), options.reuse))
    beside = (f"{name}{end}" for name in databases for end in ("", "-journal"))
    named = (target, options.report, options.task, options.prompt_file, options.schema, *beside)
    return _paths(named)


def _paths(named: Iterable[object]) -> list[Path]:
    return [expanded(path) for path in named if isinstance(path, str | os.PathLike)]


def check_side_files(options: Options, target: Path | None, inputs: Iterable[object]) -> None:
    """Called before the work, so that a mistyped folder does not come to light after it."""
    taken = _paths((*inputs, options.prompt_file, options.schema))
    report = None if options.report is None else expanded(options.report)
    if report is not None and report.is_dir():
        raise RefusedError(f"--report {report} is a folder. Name a file, such as report.json.")
    if report is not None and not report.parent.is_dir():
        raise RefusedError(f"There is no folder {report.parent} for --report. Create it first.")
    if report is not None:
        check_place(report, None, in_place=True)
    journal = target and journal_path(target)
    reuse = None if options.reuse is None else expanded(options.reuse)
    written = {"-o": target, "The output's journal": journal, "--report": report, "--reuse": reuse}
    for what, path in written.items():
        if path is not None:
            if any(_same_file(path, other) for other in taken):
                raise RefusedError(f"{what} {path} would replace a file of this job. Rename it.")
            taken.append(path)


def _same_file(a: Path, b: Path) -> bool:
    try:
        return a.samefile(b)
    except (OSError, ValueError):  # one of them is yet to be written
        return os.path.normcase(os.path.realpath(a)) == os.path.normcase(os.path.realpath(b))


@contextmanager
def open_journal(source: Source | None, target: Path | None, restart: bool) -> Iterator[Journal]:
    if target is None:  # rows on standard output cannot be taken back, so nothing resumes
        with (
            tempfile.TemporaryDirectory() as folder,
            Journal(Path(folder, "journal"), durable=False) as journal,
        ):
            yield journal
        return
    check = source.check_unchanged if source else None
    journal = Journal(journal_path(target), restart=restart, before_commit=check)
    try:
        with journal:
            yield journal
    except BaseException as error:
        if journal.rows and not isinstance(error, RefusedError):
            kept = count(journal.rows, "finished row")
            log.warning("%s has %s. Run the same command to resume.", journal.path, kept)
        raise
