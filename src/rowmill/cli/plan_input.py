"""The prompts that `run` or `ask` would make of an input, as a workload for `plan`."""

import datetime
from contextlib import ExitStack
from dataclasses import replace

from rowmill.backends.protocol import Shape
from rowmill.documents.ask import open_questions
from rowmill.documents.meaning import WORDS_ONLY
from rowmill.documents.preparing import prepare
from rowmill.documents.prompting import ANSWER_ROOM, PASSAGE_TOKENS, Inquiry
from rowmill.documents.questions import question_text
from rowmill.engine.request import Request
from rowmill.formats.documents.reading import read_document
from rowmill.jobs.forecast import find_tokenizer, guess_ids, workload_of
from rowmill.jobs.opening import open_job
from rowmill.jobs.survey import check_input
from rowmill.options import Options
from rowmill.planning.workload import Workload, spans_of
from rowmill.tasks.task import ModelView


def of_rows(path: str | None, options: Options, shape: Shape, notes: list[str]) -> Workload:
    with open_job(path, _by_words(options)) as (job, source):
        check_input(job, source)
        return workload_of(job, source.name, shape, notes)


def of_documents(inquiry: Inquiry, context: int, notes: list[str]) -> Workload:
    options = inquiry.options
    documents = [read_document(path, options.encoding) for path in inquiry.documents]
    with ExitStack() as stack:
        texts = list(filter(None, map(question_text, open_questions(inquiry, stack)[0])))
    if not texts:
        notes.append("This is for one short question. Give yours with -q.")
        texts = ["What does it say?"]
    if (tokenizer := find_tokenizer(options.model, notes)) is None:
        whole = guess_ids("\n\n".join(document.text for document in documents))
        limit = min(context - ANSWER_ROOM, options.max_input_tokens or context)
        if passages := len(whole) > limit:
            most = min(limit, options.max_input_tokens or PASSAGE_TOKENS)
            prompts = [(index, *whole[: most - 1]) for index in range(len(texts))]
        else:
            prompts = [whole + guess_ids(text) for text in texts]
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
