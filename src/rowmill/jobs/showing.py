"""--show-prompt: the first row's prompts, as the model reads them."""

import datetime
from collections.abc import Sequence
from contextlib import ExitStack

from rowmill.console import show
from rowmill.engine.request import Request
from rowmill.errors import PromptError, RefusedError
from rowmill.formats.protocol import Source
from rowmill.jobs.job import Job
from rowmill.jobs.preparing import engine_settings, fit_task, items_of, open_shortener, use_fits
from rowmill.jobs.report import Report
from rowmill.jobs.survey import check_input
from rowmill.jobs.wording import printable
from rowmill.models.hub import locate
from rowmill.planning.launch import check_pool_fits, open_pool
from rowmill.tasks.questions.asking import is_long
from rowmill.tasks.task import ModelView
from rowmill.text.tokenizer import Tokenizer

_SHOWN_LABELS = 30


def show_prompt(job: Job, source: Source) -> Report:
    """It loads the weights only with examples, since it takes a fit to know how they are used."""
    check_input(job, source)
    if (item := next(items_of(job), None)) is None:
        raise RefusedError(f"No row of {source.name} makes a prompt.")
    if job.examples.answers:
        with ExitStack() as stack:
            executor = stack.enter_context(open_pool(job.options, engine_settings(job)))
            check_pool_fits(job.options, engine_settings(job), executor)
            use_fits(job.task, fit_task(job.task, job.examples, executor, {is_long(item)}))
    with open_shortener(job, datetime.date.today()) as shorten:
        item = shorten(item)
    if job.options.url is not None:
        from rowmill.openai.remote.view import RemoteView, shown

        requests = _requests(job, RemoteView(), item)
        for number, request in enumerate(requests, 1):
            _print(f"--- Prompt {number} of {len(requests)} {shown(request)}".split("\n"))
        return Report(rows=0, failed_rows=0)
    tokenizer = Tokenizer(locate(job.options.model, weights=False))
    requests = _requests(job, ModelView(tokenizer, context=2**31, layers=1), item)

    def spelled(ids: Sequence[int]) -> str:
        return b"".join(map(tokenizer.token_bytes, ids)).decode(errors="replace")

    prompts = [request.prompt for request in requests]
    whole = [
        request  # and not the start of another, which is asked for its hidden states alone
        for request in requests
        if request.pooling is None
        or not any(
            p != request.prompt and p[: len(request.prompt)] == request.prompt for p in prompts
        )
    ]
    for number, request in enumerate(whole, 1):
        labels = " | ".join(spelled(label).strip() for label in request.labels[:_SHOWN_LABELS])
        then = (
            "is scored on: " + labels
            if labels
            else "is read by the head"
            if request.pooling
            else ""
        )
        lines = [
            f"--- Prompt {number} of {len(whole)} ({len(request.prompt):,} tokens) {then}".strip()
        ]
        _print(lines + spelled(request.prompt).split("\n"))
    return Report(rows=0, failed_rows=0)


def _requests(job: Job, model: ModelView, item: object) -> Sequence[Request]:
    job.task.open(model, datetime.date.today())
    try:
        return job.task.encode(item, 0).requests
    except PromptError as error:
        raise RefusedError(f"The first row makes no prompt. {error}") from error


def _print(lines: Sequence[str]) -> None:
    show("\n".join(printable(line, len(line)) for line in lines) + "\n\n")
