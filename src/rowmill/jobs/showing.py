"""--show-prompt: the first row's prompts, as the model reads them."""

import datetime
from collections.abc import Sequence

from rowmill.console import show
from rowmill.engine.request import Request
from rowmill.errors import PromptError, RefusedError
from rowmill.formats.notes import visible
from rowmill.formats.protocol import Source
from rowmill.jobs.job import Job
from rowmill.jobs.preparing import engine_settings, fit_task, items_of, open_shortener, use_fits
from rowmill.jobs.report import Report
from rowmill.jobs.survey import check_input
from rowmill.models.hub import locate
from rowmill.planning.launch import check_pool_fits, open_pool
from rowmill.tasks.questions.asking import is_long
from rowmill.tasks.task import ModelView
from rowmill.text.tokenizer import Tokenizer

_SHOWN_LABELS = 30
_ANY_LENGTH = 2**31  # tokens of context, so that no prompt is too long to be shown


def show_prompt(job: Job, source: Source) -> Report:
    """It loads the weights only with examples, since it takes a fit to know how they are used."""
    check_input(job, source)
    if (item := next(items_of(job), None)) is None:
        raise RefusedError(f"No row of {source.name} makes a prompt.")
    if job.examples.answers:
        settings = engine_settings(job)
        with open_pool(job.options, settings) as executor:
            check_pool_fits(job.options, settings, executor)
            use_fits(job.task, fit_task(job.task, job.examples, executor, {is_long(item)}))
    with open_shortener(job, datetime.date.today()) as shorten:
        item = shorten(item)
    prompts = _local_prompts(job, item) if job.options.url is None else _remote_prompts(job, item)
    for number, prompt in enumerate(prompts, 1):
        lines = f"--- Prompt {number} of {len(prompts)} {prompt}".split("\n")
        show("\n".join(map(visible, lines)) + "\n\n")
    return Report(rows=0, failed_rows=0)


def _remote_prompts(job: Job, item: object) -> list[str]:
    from rowmill.openai.remote.view import RemoteView, shown

    return list(map(shown, _requests(job, RemoteView(), item)))


def _local_prompts(job: Job, item: object) -> list[str]:
    """Each has the rest of its heading, and its text on the lines below."""
    tokenizer = Tokenizer(locate(job.options.model, weights=False))
    requests = _requests(job, ModelView(tokenizer, context=_ANY_LENGTH, layers=1), item)

    def spelled(ids: Sequence[int]) -> str:
        return b"".join(map(tokenizer.token_bytes, ids)).decode(errors="replace")

    def described(request: Request) -> str:
        heading = f"({len(request.prompt):,} tokens)"
        if labels := " | ".join(spelled(ids).strip() for ids in request.labels[:_SHOWN_LABELS]):
            heading += f" is scored on: {labels}"
        elif request.pooling:
            heading += " is read by the head"
        return f"{visible(heading.rstrip())}\n{spelled(request.prompt)}"

    return [described(request) for request in requests if not _only_begins(request, requests)]


def _only_begins(request: Request, others: Sequence[Request]) -> bool:
    """Whether it is the start of another prompt, asked for its hidden states alone."""
    start = request.prompt
    return request.pooling is not None and any(
        other.prompt != start and other.prompt[: len(start)] == start for other in others
    )


def _requests(job: Job, model: ModelView, item: object) -> Sequence[Request]:
    job.task.open(model, datetime.date.today())
    try:
        return job.task.encode(item, 0).requests
    except PromptError as error:
        raise RefusedError(f"The first row makes no prompt. {error}") from error
