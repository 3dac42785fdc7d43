"""The prompts that `run` or `ask` would make of an input, as a workload for `plan`."""

import datetime
import itertools
import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from rowmill.documents.ask import open_questions
from rowmill.documents.meaning import WORDS_ONLY
from rowmill.documents.preparing import prepare
from rowmill.documents.prompting import ANSWER_ROOM, PASSAGE_TOKENS, Inquiry
from rowmill.documents.questions import question_text
from rowmill.engine.request import Request
from rowmill.errors import PromptError, RefusedError
from rowmill.executors.answering import WINDOW_CHARACTERS, WINDOW_ITEMS
from rowmill.executors.supervisor import CHUNK_CHARACTERS
from rowmill.formats.documents.reading import read_document
from rowmill.jobs.job import Job
from rowmill.jobs.opening import open_job
from rowmill.jobs.preparing import items_of, open_shortener
from rowmill.jobs.survey import check_input
from rowmill.models.hub import locate
from rowmill.options import Options
from rowmill.planning.workload import Workload, spans_of
from rowmill.tasks.prompt import TemplateTask
from rowmill.tasks.task import ModelView
from rowmill.text.tokenizer import Tokenizer

CHARACTERS_A_TOKEN = 4  # of English, where the model's tokenizer cannot be had
_RUN_ROWS = 128  # neighbours often share a prefix, so they are sampled together


def of_rows(path: str | None, options: Options, context: int, notes: list[str]) -> Workload:
    """A job shares prefixes within a window of rows, so a sample of that size stands for it."""
    with ExitStack() as stack:
        job, source = stack.enter_context(open_job(path, _by_words(options)))
        check_input(job, source)
        encode, size = _encoder(job, context, notes, stack), job.task.size
        rows = characters = 0
        longest: Any = ()
        for item in items_of(job):
            rows, characters = rows + 1, characters + size(item)
            longest = max(longest, item, key=size)
        stride = math.ceil(max(1, rows / WINDOW_ITEMS, characters / WINDOW_CHARACTERS))
        run = max(1, min(_RUN_ROWS, CHUNK_CHARACTERS * rows // max(1, characters)))
        items = enumerate(items_of(job))
        sample = [encode(item) for index, item in items if index // run % stride == 0]
        held = max((span.held(context) for span in spans_of(encode(longest))), default=0)
    spans = spans_of(itertools.chain.from_iterable(sample))
    if not spans:
        raise RefusedError(
            f"No row of {source.name} makes a prompt that fits the model's {context:,} tokens. "
            "Shorten them with --max-input-tokens."
        )
    scale = rows / len(sample)
    if stride > 1:
        notes.append(f"The counts are scaled up from {len(sample):,} of the {rows:,} rows.")
    if failed := round(scale * sum(not requests for requests in sample)):
        notes.append(
            f"{failed:,} of the rows would be error rows, as too long for the model's {context:,} "
            "tokens or as empty. --max-input-tokens shortens them."
        )
    return Workload(spans, scale, held)


def of_documents(inquiry: Inquiry, context: int, notes: list[str]) -> Workload:
    options = inquiry.options
    documents = [read_document(path, options.encoding) for path in inquiry.documents]
    with ExitStack() as stack:
        texts = list(filter(None, map(question_text, open_questions(inquiry, stack)[0])))
    if not texts:
        notes.append("This is for one short question. Give yours with -q.")
        texts = ["What does it say?"]
    if (tokenizer := _find_tokenizer(options.model, notes)) is None:
        whole = _guess_ids("\n\n".join(document.text for document in documents))
        limit = min(context - ANSWER_ROOM, options.max_input_tokens or context)
        if passages := len(whole) > limit:
            most = min(limit, options.max_input_tokens or PASSAGE_TOKENS)
            prompts = [(index, *whole[: most - 1]) for index in range(len(texts))]
        else:
            prompts = [whole + _guess_ids(text) for text in texts]
        requests = [Request(0, ids, inquiry.sampling) for ids in prompts]
    else:
        today, inquiry = datetime.date.today(), replace(inquiry, options=_by_words(options))
        task = prepare(inquiry, documents, texts, (), today, plans=True).task
        task.open(ModelView(tokenizer, context), today)
        passages = not all(asked.fits for asked in task.asked)
        requests = [request for asked in task.asked for request in task.foreseen(asked)]
    if passages:
        notes.append("The text is too long to read whole, so each question would see its passages.")
    return Workload(spans_of(requests))


def _by_words(options: Options) -> Options:
    """A plan downloads no embedding model, and passages are about as long without one."""
    return replace(options, embedding_model=WORDS_ONLY)


def _encoder(
    job: Job, context: int, notes: list[str], stack: ExitStack
) -> Callable[[Any], Sequence[Request]]:
    """A row that would fail gives no request."""
    task, options = job.task, job.options
    if (tokenizer := _find_tokenizer(options.model, notes)) is not None:
        task.open(ModelView(tokenizer, context), datetime.date.today())
        shorten = stack.enter_context(open_shortener(job, datetime.date.today()))

    def guess(item: Sequence[str]) -> Sequence[Request]:
        if not isinstance(task, TemplateTask):
            return [Request(0, _guess_ids("".join(item)))]
        text = task.template.render(dict(zip(task.needs, item, strict=True)))
        ids = _guess_ids((options.system or "") + text)[: options.max_input_tokens]
        return [Request(0, ids, task.sampling, ((0,),) if task.answers.scored else ())]

    def encode(item: Any) -> Sequence[Request]:
        try:
            requests = task.encode(shorten(item), 0).requests if tokenizer else guess(item)
        except PromptError:
            return []
        return [r for r in requests if 0 < len(r.prompt) <= context - (not r.labels)]

    return encode


def _find_tokenizer(model: str, notes: list[str]) -> Tokenizer | None:
    try:
        return Tokenizer(locate(model, weights=False))
    except RefusedError as error:
        notes.append(
            f"Tokens are estimated at {CHARACTERS_A_TOKEN} characters each, since the tokenizer "
            f"cannot be had: {error}"
        )
        return None


def _guess_ids(text: str) -> tuple[int, ...]:
    """Texts that begin alike get ids that begin alike."""
    starts = range(0, len(text), CHARACTERS_A_TOKEN)
    return tuple(hash(text[start : start + CHARACTERS_A_TOKEN]) for start in starts)
