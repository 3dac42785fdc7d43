"""Questions over documents from end to end: read, choose what each sees, and run them as a job."""

import datetime
import json
import logging
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from typing import Any

from rowmill.documents.display import print_answer, show_progress
from rowmill.documents.prompting import Asked, Inquiry, Prompter
from rowmill.documents.questions import FIELD, question_text, read_questions, typed_question
from rowmill.documents.task import DocumentTask, added_fields
from rowmill.errors import PromptError, RefusedError
from rowmill.executors.answering import Outcomes
from rowmill.executors.devices import choose_devices
from rowmill.formats.documents.reading import Document, read_document
from rowmill.formats.output import check_output
from rowmill.formats.row import Row
from rowmill.formats.source import Source, open_source
from rowmill.jobs.files import check_side_files, open_journal, target_of
from rowmill.jobs.job import Job
from rowmill.jobs.progress import ProgressBar
from rowmill.jobs.report import Report, write_report
from rowmill.jobs.route import Route
from rowmill.jobs.summary import count
from rowmill.jobs.tally import Tally
from rowmill.models.architectures import build_network
from rowmill.models.config import UnsupportedModelError, read_config, stated_context
from rowmill.models.digest import text_digest
from rowmill.models.hub import locate, plain_name
from rowmill.models.kinds import embeds_only, is_encoder
from rowmill.options import Options
from rowmill.planning.fit import check_fits
from rowmill.planning.launch import open_pool
from rowmill.text.prompts import PromptEncoder
from rowmill.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)


def ask(inquiry: Inquiry, output: str | None) -> Report:
    """With no `output`, the answers are printed for reading. "-" is JSON Lines."""
    options, target = inquiry.options, target_of(output)
    inputs = [*inquiry.documents, inquiry.questions_file]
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
        options = replace(options, devices=choose_devices(options.devices))
        documents = [read_document(path, options.encoding) for path in inquiry.documents]
        check_fits(options.engine_settings(), options.devices)
        journal = stack.enter_context(open_journal(source, target, options.restart))
        texts = [question_text(row) for row in rows]
        task = DocumentTask(inquiry, make_prompts(inquiry, documents, texts, journal.date))
        _check_cache_fits(options, task.asked)

        settings = replace(options.engine_settings(), keep_tokens=task.tokens_to_keep())
        executor = stack.enter_context(open_pool(options, settings))
        tokens = task.tokens_to_compute(len(executor.workers))
        log.info("Reading %s for %s.", count(tokens, "token"), count(len(rows), "question"))
        reading = stack.enter_context(ProgressBar(tokens, unit="tokens"))
        answering = stack.enter_context(ProgressBar(len(rows), journal.rows, unit="answers"))

        def display(outcomes: Outcomes) -> None:
            for index, outcome in outcomes if output is None else ():
                reading.hide()
                answering.hide()
                fields = json.loads(outcome.fields)
                print_answer(index + 1, texts[index], fields, name_documents=len(documents) > 1)
            show_progress(executor, reading, answering, outcomes)

        job = Job(
            task,
            replace(options, max_new_tokens=inquiry.sampling.max_new_tokens),
            rows.__iter__,
            source,
            partial(_identity, inquiry, documents, texts),
            write=_nothing if output is None else None,
        )
        report, tally = Route(job, executor, journal, display).run(target, len(rows))
        _summarise(report, tally)
        write_report(options.report, report)
    return report


def open_questions(inquiry: Inquiry, stack: ExitStack) -> tuple[list[Row], Source | None]:
    rows = [typed_question(text, number) for number, text in enumerate(inquiry.questions, 1)]
    if inquiry.questions_file is None:
        return rows, None
    source = stack.enter_context(open_source(inquiry.questions_file, (FIELD,)))
    return rows + read_questions(source), source


def make_prompts(
    inquiry: Inquiry, documents: Sequence[Document], texts: Sequence[str], date: datetime.date
) -> dict[str, Asked | PromptError]:
    """By each question's text: its prompts, or why it has none."""
    folder = locate(inquiry.options.model, weights=False)
    if is_encoder(read_config(folder)):
        raise embeds_only(plain_name(inquiry.options.model))
    config = read_config(folder)
    try:
        context = build_network(config).shape.context
    except UnsupportedModelError:  # it will run on the transformers backend
        context = stated_context(config.get("text_config") or config)
    encoder = PromptEncoder(Tokenizer(folder), date=date, thinking=False if inquiry.check else None)
    prompter = Prompter(inquiry, documents, encoder, context)
    prompts: dict[str, Asked | PromptError] = {}
    with closing(prompter), ProgressBar(len(texts), unit="prompts") as progress:
        for number, text in enumerate(texts, 1):
            try:
                if text and text not in prompts:
                    asked = prompts[text] = prompter.ask(text)
                    if not asked.matched:
                        message = "No passage stands out for question %d, so it sees the opening."
                        log.warning(message, number)
            except PromptError as error:
                prompts[text] = error
            progress.advance(1)
    usable = [entry for entry in prompts.values() if isinstance(entry, Asked)]
    if not usable:
        raise RefusedError(str(next(iter(prompts.values()), "Every question is empty.")))
    if from_passages := sum(entry.passages is not None for entry in usable):
        log.warning(
            "%s, so the passages that bear on it were chosen, for %s. "
            "Each answer says where they are; --whole refuses instead.",
            prompter.too_long,
            count(from_passages, "question"),
        )
    return prompts


def _check_cache_fits(options: Options, asked: Sequence[Asked]) -> None:
    longest = max(len(prompt) for entry in asked for prompt in entry.prompts)
    try:
        check_fits(options.engine_settings(), options.devices, context=longest + 1)
    except RefusedError as error:
        raise RefusedError(
            f"{error} Or answer from passages, with a --max-input-tokens below {longest:,}."
        ) from error


def _identity(
    inquiry: Inquiry, documents: Sequence[Document], texts: Sequence[str]
) -> dict[str, Any]:
    return {
        "documents": text_digest(*(ascii((each.name, each.pages)) for each in documents)),
        "questions": text_digest(*map(ascii, texts)),
        **({"check": True} if inquiry.check else {}),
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
