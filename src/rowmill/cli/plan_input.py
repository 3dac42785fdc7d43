"""The prompts that `run` or `ask` would make of an input, as a workload for `plan`."""

import datetime
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import cast

from rowmill.documents.inquiry import Inquiry
from rowmill.documents.prompting import ANSWER_ROOM, PASSAGE_TOKENS, Asked, Prompter
from rowmill.documents.questions import FIELD, read_questions, typed_question
from rowmill.documents.reading import Document, read_document
from rowmill.engine.protocol import Stepper
from rowmill.engine.request import Request
from rowmill.errors import PromptError, RefusedError
from rowmill.formats.source import Source, open_source
from rowmill.jobs.intake import check_input, rows_of
from rowmill.jobs.options import Options
from rowmill.jobs.prompting import prompting
from rowmill.jobs.queue import CHUNK_CHARACTERS, WINDOW_CHARACTERS, WINDOW_ROWS, Payload
from rowmill.jobs.run import open_input
from rowmill.jobs.tasks import PromptTask, Task
from rowmill.models.hub import locate
from rowmill.planning.workload import Workload, spans_of
from rowmill.text.prompts import PromptEncoder
from rowmill.text.tokenizer import Tokenizer

CHARACTERS_A_TOKEN = 4  # of English, where the model's tokenizer cannot be had
_RUN_ROWS = 128  # neighbours often share a prefix, so they are sampled together


@dataclass(frozen=True)
class Found:
    workload: Workload
    notes: list[str]


@dataclass(frozen=True)
class _Unloaded:
    """All that a job's codec asks of an engine."""

    tokenizer: Tokenizer
    context: int


def of_rows(path: str | None, options: Options, context: int) -> Found:
    """A job shares prefixes within a window of rows, so a sample of that size stands for it."""
    notes: list[str] = []
    with open_input(path, options) as (source, task):
        check_input(source, task, options)
        encode = _encoder(task, options, context, notes)
        rows = characters = 0
        longest: Payload = ()
        for payload in _payloads(source, task, options):
            rows, characters = rows + 1, characters + _size(payload)
            longest = max(longest, payload, key=_size)
        stride = math.ceil(max(1, rows / WINDOW_ROWS, characters / WINDOW_CHARACTERS))
        run = max(1, min(_RUN_ROWS, CHUNK_CHARACTERS * rows // max(1, characters)))
        payloads = enumerate(_payloads(source, task, options))
        sample = [encode(payload) for index, payload in payloads if index // run % stride == 0]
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
    held = max((span.held(context) for span in spans_of(encode(longest))), default=0)
    return Found(Workload(spans, scale, held), notes)


def of_documents(inquiry: Inquiry, context: int) -> Found:
    notes: list[str] = []
    documents = [read_document(path, inquiry.encoding) for path in inquiry.documents]
    questions = [typed_question(text) for text in inquiry.questions]
    if inquiry.questions_file is not None:
        with open_source(inquiry.questions_file, (FIELD,)) as source:
            questions += read_questions(source)
    texts = [question.text for question in questions if question.problem is None]
    if not texts:
        notes.append("This is for one short question. Give yours with -q.")
        texts = ["What does it say?"]
    tokenizer = _find_tokenizer(inquiry.settings.model, notes)
    if tokenizer is None:
        whole = _guess_ids("\n\n".join(document.text for document in documents))
        limit = min(context - ANSWER_ROOM, inquiry.max_input_tokens or context)
        if passages := len(whole) > limit:
            most = min(limit, inquiry.max_input_tokens or PASSAGE_TOKENS)
            prompts = [(index, *whole[: most - 1]) for index in range(len(texts))]
        else:
            prompts = [whole + _guess_ids(text) for text in texts]
    else:
        asked = _asked(inquiry, documents, texts, PromptEncoder(tokenizer), context)
        passages = any(each.passages is not None for each in asked)
        prompts = [each.prompts[-1].ids for each in asked]
    if passages:
        notes.append("The text is too long to read whole, so each question would see its passages.")
    return Found(Workload(spans_of(Request(0, ids, inquiry.sampling) for ids in prompts)), notes)


def _asked(
    inquiry: Inquiry,
    documents: Sequence[Document],
    questions: Sequence[str],
    encoder: PromptEncoder,
    context: int,
) -> list[Asked]:
    with closing(Prompter(inquiry, documents, encoder, context)) as prompter:
        try:
            return [prompter.ask(question) for question in questions]
        except PromptError as error:
            raise RefusedError(str(error)) from error


def _size(payload: Payload) -> int:
    return sum(map(len, payload))


def _payloads(source: Source, task: Task, options: Options) -> Iterator[Payload]:
    for row in rows_of(source, options.limit):
        try:
            yield task.payload(row)
        except PromptError:  # the check of the input has listed it
            continue


def _encoder(
    task: Task, options: Options, context: int, notes: list[str]
) -> Callable[[Payload], Sequence[Request]]:
    """A row that would fail gives no request."""
    codec = task.codec(datetime.date.today())
    tokenizer = _find_tokenizer(options.engine_settings().model, notes)
    if tokenizer is not None:
        codec.open(cast(Stepper, _Unloaded(tokenizer, context)))
    job = prompting(options)

    def guess(payload: Payload) -> Sequence[Request]:
        text = "".join(payload)
        if isinstance(task, PromptTask):
            values = dict(zip(task.needs, payload, strict=True))
            text = (job.system or "") + job.template.fill(values, job.template.literals)
        labels = ((0,),) if isinstance(task, PromptTask) and job.answers.scored else ()
        return [Request(0, _guess_ids(text)[: job.max_input_tokens], job.sampling, labels)]

    def encode(payload: Payload) -> Sequence[Request]:
        try:
            requests = (
                codec.requests(0, payload, itertools.count()) if tokenizer else guess(payload)
            )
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
