"""Questions over documents from end to end: read, choose what each sees, answer, deliver."""

import logging
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import asdict, replace
from pathlib import Path

from rowmill.documents import answering
from rowmill.documents.answering import Answering, Tokens
from rowmill.documents.delivery import Delivery
from rowmill.documents.display import Progress
from rowmill.documents.inquiry import Inquiry, check_inquiry
from rowmill.documents.prompting import VERDICTS, Asked, Prompter
from rowmill.documents.questions import FIELD, Question, read_questions, typed_question
from rowmill.documents.reading import Document, read_document
from rowmill.engine.settings import EngineSettings
from rowmill.errors import PromptError, RefusedError, RowmillError
from rowmill.executors.placement import replicas
from rowmill.executors.runners import Runner, open_runner
from rowmill.formats.source import open_source
from rowmill.jobs.progress import progress_bar
from rowmill.jobs.report import Report, WorkerFigures, rate, write_report
from rowmill.jobs.summary import count
from rowmill.models.architectures import build_network
from rowmill.models.config import UnsupportedModelError, read_config, stated_context
from rowmill.models.hub import locate
from rowmill.planning.fit import check_fits
from rowmill.text.prompts import PromptEncoder
from rowmill.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)


def ask(inquiry: Inquiry) -> Report:
    check_inquiry(inquiry)
    with ExitStack() as stack:
        questions, source = [typed_question(text) for text in inquiry.questions], None
        if inquiry.questions_file is not None:
            source = stack.enter_context(open_source(inquiry.questions_file, (FIELD,)))
            questions += read_questions(source)
        delivery = Delivery(inquiry, questions, source)
        placed = replicas(inquiry.settings, inquiry.devices)
        devices = [replica.device for replica in placed]
        documents = [read_document(path, inquiry.encoding) for path in inquiry.documents]
        check_fits(inquiry.settings, devices)

        folder = locate(inquiry.settings.model, weights=False)
        encoder = PromptEncoder(Tokenizer(folder), thinking=False if inquiry.check else None)
        asked, problems = _prompts(inquiry, documents, questions, encoder, _context(folder))
        if not asked:
            raise RefusedError(next(iter(problems.values())))
        _check_cache_fits(inquiry.settings, devices, list(asked.values()))
        keep = answering.tokens_to_keep(list(asked.values()))
        started = time.perf_counter()
        with closing(open_runner([replace(r, keep_tokens=keep) for r in placed])) as runner:
            loaded = time.perf_counter()
            labels = encoder.label_ids(VERDICTS) if inquiry.check else ()
            work = Answering(runner, inquiry.sampling, labels)
            for index, problem in problems.items():
                delivery.add(index, delivery.answers.failure(problem), None)
            try:
                _answer(work, asked, delivery, len(placed))
                seconds = time.perf_counter() - loaded
                delivery.write()
            except (RowmillError, KeyboardInterrupt):
                delivery.salvage()
                raise
    report = _report(inquiry, delivery, runner, work.tokens, loaded - started, seconds)
    _summarise(report, delivery)
    if inquiry.report is not None:
        write_report(inquiry.report, report)
    return report


def _context(folder: Path) -> int:
    config = read_config(folder)
    try:
        return build_network(config).shape.context
    except UnsupportedModelError:  # it will run on the transformers backend
        return stated_context(config.get("text_config") or config)


def _prompts(
    inquiry: Inquiry,
    documents: Sequence[Document],
    questions: Sequence[Question],
    encoder: PromptEncoder,
    context: int,
) -> tuple[dict[int, Asked], dict[int, str]]:
    """By each question's index: its prompts, or why it has none."""
    prompter = Prompter(inquiry, documents, encoder, context)
    asked, problems = {}, {}
    with closing(prompter), progress_bar(len(questions), unit="prompts") as advance:
        for index, question in enumerate(questions):
            try:
                if question.problem is None:
                    asked[index] = prompter.ask(question.text)
                else:
                    problems[index] = question.problem
            except PromptError as error:
                problems[index] = str(error)
            advance(1)
    if partial := sum(entry.passages is not None for entry in asked.values()):
        log.warning(
            "%s, so the passages that bear on it were chosen, for %s. "
            "Each answer says where they are; --whole refuses instead.",
            prompter.too_long,
            count(partial, "question"),
        )
    for index, entry in asked.items():
        if not entry.matched:
            log.warning("No passage stands out for question %d, so it sees the opening.", index + 1)
    return asked, problems


def _check_cache_fits(settings: EngineSettings, devices: list[str], asked: list[Asked]) -> None:
    longest = max(len(prompt) for entry in asked for prompt in entry.prompts)
    try:
        check_fits(settings, devices, context=longest + 1)
    except RefusedError as error:
        raise RefusedError(
            f"{error} Or answer from passages, with a --max-input-tokens below {longest:,}."
        ) from error


def _answer(work: Answering, asked: dict[int, Asked], delivery: Delivery, workers: int) -> None:
    tokens = answering.tokens_to_compute(list(asked.values()), workers)
    log.info("Reading %s for %s.", count(tokens, "token"), count(len(asked), "question"))
    with closing(Progress(tokens, len(asked))) as progress:
        progress.step(0)
        for index, fields in work.run(asked, progress.step):
            progress.answered()
            if delivery.prints:
                progress.close()
            delivery.add(index, fields, asked[index])


def _report(
    inquiry: Inquiry,
    delivery: Delivery,
    runner: Runner,
    tokens: Tokens,
    load_seconds: float,
    seconds: float,
) -> Report:
    rows = delivery.rows.values()
    return Report(
        rows=len(rows),
        failed_rows=sum(fields["error"] is not None for fields in rows),
        resumed_rows=0,
        load_seconds=load_seconds,
        inference_seconds=seconds,
        rows_per_second=rate(len(rows), seconds),
        prompt_tokens=tokens.prompt,
        computed_prompt_tokens=tokens.computed,
        output_tokens=tokens.output,
        output_tokens_per_second=rate(tokens.output, seconds),
        accuracy=None,
        model=inquiry.settings.model,
        backend=runner.description,
        workers=[
            asdict(WorkerFigures(u.device, u.requests, u.load_seconds, u.busy_seconds, u.lost))
            for u in runner.usage
        ],
    )


def _summarise(report: Report, delivery: Delivery) -> None:
    log.info(
        "Answered %s in %.1f s, on %s. Computed %s of %s prompt tokens.",
        count(report.rows - report.failed_rows, "question"),
        report.inference_seconds,
        report.backend,
        f"{report.computed_prompt_tokens:,}",
        f"{report.prompt_tokens:,}",
    )
    if cut := sum(fields["finish_reason"] == "length" for fields in delivery.rows.values()):
        log.warning(
            "%s ran out of tokens: see --max-new-tokens. The model's context also bounds them.",
            count(cut, "answer"),
        )
    if report.failed_rows:
        log.warning("%s failed; the error says why.", count(report.failed_rows, "question"))
