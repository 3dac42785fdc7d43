"""The pass over the whole input that comes before any model is loaded."""

import difflib
import logging
from dataclasses import dataclass, field
from itertools import islice

from rowmill.errors import PromptError, RefusedError
from rowmill.formats.protocol import Source
from rowmill.formats.row import spellings
from rowmill.formats.source import FORMATS
from rowmill.jobs.job import Job
from rowmill.jobs.wording import count, printable

log = logging.getLogger(__name__)

LISTED_ROWS = 50
KEPT_NAMES = 20_000  # rows may each have keys of their own, and memory must not grow with them
SHOWN_NAMES = 30


@dataclass
class Survey:
    rows: int = 0
    readable_rows: int = 0  # those that the format could parse, whatever their fields
    bad_rows: int = 0  # those that the task cannot use, readable or not
    problems: list[str] = field(default_factory=list)  # the first few, each with its place
    names: dict[str, None] = field(default_factory=dict)  # of the fields, in order


def check_input(job: Job, source: Source) -> Survey:
    """Lists the bad rows, and refuses an input that the job cannot use."""
    options, survey = job.options, _survey(job)
    for note in source.notes:
        log.info("%s", note)
    if not survey.rows:
        raise RefusedError(f"{source.name} has no rows.")
    if survey.readable_rows and survey.bad_rows == survey.rows:
        _check_fields(job, source, survey)
    if "label_field" in options.named and not spellings(options.label_field, survey.names):
        raise RefusedError(f"{_lacks(source, options.label_field, survey)} Check --label-field.")
    if survey.bad_rows:
        listed = "".join(f"\n  {problem}" for problem in survey.problems)
        if more := survey.bad_rows - len(survey.problems):
            listed += f"\n  and {more:,} more"
        found = f"{source.name} has {count(survey.bad_rows, 'bad row')} of {survey.rows:,}"
        if options.strict:
            raise RefusedError(f"{found}. Mend the file, or leave out --strict:{listed}")
        if job.task.needs and not survey.readable_rows:
            advice = f". If it is not {source.format}, use --format" * (source.format in FORMATS)
            raise RefusedError(f"{found}{advice}:{listed}")
        log.warning("%s. Each becomes an error row:%s", found, listed)
    return survey


def _survey(job: Job) -> Survey:
    """It also fills the job's filter of repeats."""
    survey = Survey()
    # Past KEPT_NAMES, only the names that the checks ask about are added.
    names, checked = survey.names, (*job.task.needs, *job.added)
    note = job.repeats.noter()
    for row in job.rows():
        survey.rows += 1
        if row.problem is None:
            survey.readable_rows += 1
        if not row.fields.keys() <= names.keys():
            kept = row.fields if len(names) < KEPT_NAMES else filter(row.key, checked)
            names.update(dict.fromkeys(kept))
        try:
            note(job.item(row))
        except PromptError as error:
            survey.bad_rows += 1
            if len(survey.problems) < LISTED_ROWS:
                survey.problems.append(f"{job.place(row)}: {printable(error, 300)}")
    job.repeats.known = True
    return survey


def _check_fields(job: Job, source: Source, survey: Survey) -> None:
    for name in job.task.needs:
        if spellings(name, survey.names):
            continue
        others = [other for other in survey.names if other.lower() not in ("id", "label")]
        close = difflib.get_close_matches(name, others, 1) or [
            other for other in others if other.lower() in ("text", "content", "body", "comment")
        ]
        guess = printable(close[0]) if close else printable(others[0]) if len(others) == 1 else ""
        if job.options.text_field is None:
            place = "prompt" if job.options.task is None else "task's state"
            advice = (
                f"Write {{{guess or 'NAME'}}} in the {place}, in place of {{{printable(name)}}}."
            )
        else:
            quoted = f'"{guess}"' if " " in guess else guess
            advice = f"Use --text-field {quoted or 'NAME'}."
        raise RefusedError(f"{_lacks(source, name, survey)} {advice}")


def _lacks(source: Source, name: str, survey: Survey) -> str:
    noun = "field" if source.format in ("jsonl", "json", "dicts") else "column"
    present = ", ".join(map(printable, islice(survey.names, SHOWN_NAMES))) or "none"
    if len(survey.names) > SHOWN_NAMES:
        present += f" and {len(survey.names) - SHOWN_NAMES:,} more"
    return f'{source.name} has no {noun} "{printable(name, 200)}". It has: {present}.'
