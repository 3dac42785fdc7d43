"""What `rowmill ask` is asked to do, and the checks that need no file read."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from rowmill.engine.request import Sampling, check_integer
from rowmill.engine.settings import EngineSettings
from rowmill.errors import RefusedError
from rowmill.jobs.report import check_report_path

NEW_TOKENS = 1024


@dataclass(frozen=True)
class Inquiry:
    """The flags of `rowmill ask`."""

    documents: Sequence[str]
    questions: Sequence[str] = ()
    questions_file: str | None = None
    check: bool = False
    whole: bool = False
    max_input_tokens: int | None = None
    encoding: str | None = None
    output: str | None = None  # None prints the answers for reading; "-" is JSON Lines
    report: Path | None = None
    settings: EngineSettings = EngineSettings()  # noqa: RUF009 (frozen)
    devices: Sequence[str] | None = None
    sampling: Sampling = Sampling(NEW_TOKENS)  # noqa: RUF009 (frozen)


def check_inquiry(inquiry: Inquiry) -> None:
    if not inquiry.questions and inquiry.questions_file is None:
        raise RefusedError('There is no question. Add -q "Who signed it?", or --questions FILE.')
    if inquiry.max_input_tokens is not None:
        check_integer("max_input_tokens", inquiry.max_input_tokens, 1)
    inputs = [*inquiry.documents, inquiry.questions_file]
    if inputs.count("-") > 1:
        raise RefusedError("Standard input can be read only once. Name a file for the others.")
    if inquiry.report is not None:
        check_report_path(inquiry.report)
    taken = {_identity(path) for path in inputs if path not in (None, "-")}
    for flag, path in (("-o", inquiry.output), ("--report", inquiry.report)):
        if path not in (None, "-"):
            if _identity(path) in taken:
                raise RefusedError(f"{flag} {path} would replace a file of this job. Rename it.")
            taken.add(_identity(path))


def _identity(path: str | Path | None) -> str:
    return os.path.normcase(os.path.realpath(Path(path or "").expanduser()))
