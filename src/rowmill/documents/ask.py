"""Questions over documents from end to end: read, choose what each sees, and run them as a job."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

from rowmill.documents.display import Display
from rowmill.documents.examples import read_claims, with_evidence
from rowmill.documents.judging import fit_judges
from rowmill.documents.preparing import prepare
from rowmill.documents.prompting import Inquiry
from rowmill.documents.questions import FIELD, question_text, read_questions, typed_question
from rowmill.documents.task import added_fields
from rowmill.errors import RefusedError
from rowmill.executors.devices import choose_devices
from rowmill.formats.documents.reading import Document, read_document
from rowmill.formats.output import check_output
from rowmill.formats.protocol import Source
from rowmill.formats.row import Row
from rowmill.formats.source import open_source
from rowmill.jobs.files import check_side_files, open_journal
from rowmill.jobs.job import Job
from rowmill.jobs.preparing import KEPT_TOKENS
from rowmill.jobs.report import Report, write_report
from rowmill.jobs.route import Route
from rowmill.jobs.tally import Tally
from rowmill.jobs.wording import count
from rowmill.models.digest import text_digest
from rowmill.paths import target_of
from rowmill.planning.fit import check_fits
from rowmill.planning.launch import open_pool
from rowmill.tasks.shots import Shot

log = logging.getLogger(__name__)


def ask(inquiry: Inquiry, output: str | None) -> Report:
    """With no `output`, the answers are printed for reading. "-" is JSON Lines."""
    options, target = inquiry.options, target_of(output)
    inputs = [*inquiry.documents, inquiry.questions_file, options.examples]
    if not inquiry.questions and inquiry.questions_file is None:
        raise RefusedError('There is no question. Add -q "Who signed it?", or --questions FILE.')
    if inputs.count("-") > 1:
        raise RefusedError("Standard input can be read only once. Name a file for the others.")
    check_side_files(options, target, inputs)
    with ExitStack() as stack:
        rows, source = open_questions(inquiry, stack)
        names = dict.fromkeys(name for row in rows for name in row.fields)
        check_output(
            target, source, rows=len(rows), fields=names, added=added_fields(inquiry.check)
        )
        examples = read_claims(inquiry)
        options = replace(options, devices=choose_devices(options.devices))
        documents = [read_document(path, options.encoding) for path in inquiry.documents]
        check_fits(options.engine_settings(), options.devices)
        journal = stack.enter_context(open_journal(source, target, options.restart))
        texts = [question_text(row) for row in rows]
        ready = prepare(replace(inquiry, options=options), documents, texts, examples, journal.date)
        task, shots = ready.task, with_evidence(examples, ready.findings)

        kept = ready.shared_tokens + KEPT_TOKENS
        settings = replace(options.engine_settings(), keep_tokens=kept)
        executor = stack.enter_context(open_pool(options, settings))
        tokens = ready.tokens_to_read(len(executor.workers))
        if tokens:
            log.info("Reading %s for %s.", count(tokens, "token"), count(len(rows), "question"))
        display = Display(executor, tokens, texts, journal.rows, output is None, len(documents) > 1)
        job = Job(
            task,
            replace(options, max_new_tokens=inquiry.sampling.max_new_tokens),
            rows.__iter__,
            source,
            partial(_identity, inquiry, documents, texts, examples),
            write=_nothing if output is None else None,
            fit=partial(fit_judges, task.relevance, task.judge, shots) if ready.findings else None,
        )
        route = Route(job, executor, journal, stack.enter_context(display).show)
        report, tally = route.run(target, len(rows))
        _summarise(report, tally)
        write_report(options.report, report)
    return report


def open_questions(inquiry: Inquiry, stack: ExitStack) -> tuple[list[Row], Source | None]:
    rows = [typed_question(text, number) for number, text in enumerate(inquiry.questions, 1)]
    if inquiry.questions_file is None:
        return rows, None
    source = stack.enter_context(open_source(inquiry.questions_file, (FIELD,)))
    return rows + read_questions(source), source


def _identity(
    inquiry: Inquiry, documents: Sequence[Document], texts: Sequence[str], examples: Sequence[Shot]
) -> dict[str, Any]:
    return {
        "documents": text_digest(*(ascii((each.name, each.pages)) for each in documents)),
        "questions": text_digest(*map(ascii, texts)),
        **({"check": True} if inquiry.check else {}),
        **({"examples": text_digest(ascii(examples))} if examples else {}),
    }


def _nothing(*_: object) -> None:
    """The display has printed the answer."""


def _summarise(report: Report, tally: Tally) -> None:
    log.info(
        "Answered %s in %.1f s. Computed %s of %s prompt tokens.",
        count(report.rows - report.failed_rows, "question"),
        report.inference_seconds,
        f"{report.computed_prompt_tokens:,}",
        f"{report.prompt_tokens:,}",
    )
    if tally.cut:
        log.warning(
            "%s ran out of tokens: see --max-new-tokens. The model's context also bounds them.",
            count(tally.cut, "answer"),
        )
    if report.failed_rows:
        log.warning("%s failed; the error says why.", count(report.failed_rows, "question"))
