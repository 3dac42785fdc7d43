"""From an input and options to a job: its source, its task and its examples."""

import logging
import os
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import astuple
from functools import cache, partial
from itertools import islice
from pathlib import Path
from typing import Any

from rowmill.errors import RefusedError
from rowmill.formats.protocol import ReadOptions, Source
from rowmill.formats.source import FileSource
from rowmill.jobs.choosing import choose_embedding, choose_task, warn_of_idle_options
from rowmill.jobs.examples import Examples, read_examples
from rowmill.jobs.inputs import is_one_file
from rowmill.jobs.items import only_text_field
from rowmill.jobs.job import Job
from rowmill.jobs.sample import write_sample
from rowmill.jobs.wording import count, printable
from rowmill.models.digest import text_digest
from rowmill.options import SAMPLE_ROWS, Options, group
from rowmill.tasks.questions.task import QuestionsTask
from rowmill.tasks.task import Task

log = logging.getLogger(__name__)

_ASKING = ("prompt", "prompt_file", "text_field", "question", "task")
_NO_ROWS = (".pdf", ".docx", ".pdf.gz", ".docx.gz")  # even by itself, such a file is a document

Input = str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | None


def names_of(input: Input) -> list[str]:
    """Raises RefusedError for what is no path, and no list of them."""
    listed = isinstance(input, list | tuple | Iterator)
    paths: list[Any] = list(input) if listed else [] if input is None else [input]  # type: ignore[arg-type]
    for path in paths:
        if not isinstance(path, str | os.PathLike):
            raise RefusedError(
                f"The input must be a file's path or a list of them, not {type(path).__name__}. "
                "For a DataFrame or a list of dicts, use rowmill.apply."
            )
    if listed and not paths:
        raise RefusedError("The list of inputs is empty. Name a file or a folder.")
    return list(map(os.fspath, paths))


@contextmanager
def open_job(
    input: Input | Source, given: Options, target: Path | None = None
) -> Iterator[tuple[Job, Source]]:
    """`target` is the output, which a folder or a glob leaves out."""
    if input is not None and given.sample is not None:
        raise RefusedError("Give an input or --sample, not both. For its first rows, use --limit.")
    with ExitStack() as stack:
        # The fields that the task needs help to find the header, so the source is opened after
        # the task is chosen. Only a task that must find its own text field opens it sooner.
        needs: tuple[str, ...] = ()

        @cache  # standard input can be read only once
        def source() -> Source:
            if isinstance(input, Source):
                return input
            first, *others = names = names_of(_sample(given, stack) if input is None else input)
            reading = ReadOptions(needs, **given.given(*group("reading")))
            if not others and is_one_file(first) and not first.lower().endswith(_NO_ROWS):
                return stack.enter_context(FileSource(first, reading))
            from rowmill.jobs.joining import open_joined

            return stack.enter_context(open_joined(names, reading, given, target))

        def find_text(answers: Iterable[str]) -> str:
            field = only_text_field(source().name, source(), (*answers, *source().own_fields))
            log.info('The text is in the field "%s".', printable(field))
            return field

        task, options = (choose_embedding if given.embed else choose_task)(given, find_text)
        needs = task.needs
        if source().documents and isinstance(task, QuestionsTask):
            task = _for_documents(task, options)
        rows = partial(islice, source(), options.limit)
        if source().openai_batch and not given.given(*_ASKING):
            from rowmill.openai.batch import BatchTask, LineWriter

            log.info("%s is an OpenAI Batch file. --model answers every line.", source().name)
            batch = BatchTask(given, source().name)
            yield Job(batch, given, rows, source(), source().identity, LineWriter()), source()
        else:
            warn_of_idle_options(options, task)
            examples = read_examples(options.examples, task, options)
            identity = partial(_identity, source(), task, options, examples)
            yield Job(task, options, rows, source(), identity, examples=examples), source()


def _for_documents(task: QuestionsTask, options: Options) -> QuestionsTask:
    if options.task is not None:
        from rowmill.documents.excerpts import DocumentQuestions

        task = DocumentQuestions(task.state, task.askers, options)
    task.report_truncation()
    task.check_names()
    return task


def _sample(options: Options, stack: ExitStack) -> Path:
    if options.sample is None and not options.mock:
        raise RefusedError("There is no input. Name a file, or try generated reviews: --sample")
    path = Path(stack.enter_context(tempfile.TemporaryDirectory()), "sample.jsonl")
    write_sample(path, rows := options.sample or SAMPLE_ROWS)
    log.info("The input is %s.", count(rows, "generated review"))
    return path


def _identity(source: Source, task: Task, options: Options, examples: Examples) -> dict[str, Any]:
    """A task and its examples count by what they say, however their files are laid out."""
    identity = source.identity()
    if isinstance(task, QuestionsTask) and (options.task is not None or options.descriptions):
        questions = [astuple(asker.question) for asker in task.askers]
        identity["task"] = text_digest(ascii((task.state.text, questions)))
    if options.embed:
        identity["embed"] = True
    if examples.answers:
        identity["examples"] = text_digest(ascii(examples.answers))
    return identity
