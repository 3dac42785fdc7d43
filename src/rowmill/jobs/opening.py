"""From an input and options to a job: its source, its task and its examples."""

import logging
import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import astuple
from functools import cache, partial
from itertools import islice
from pathlib import Path
from typing import Any

from rowmill.errors import RefusedError
from rowmill.formats.source import Source, open_source
from rowmill.jobs.choosing import choose_embedding, choose_task, warn_of_idle_options
from rowmill.jobs.examples import Examples, read_examples
from rowmill.jobs.items import only_text_field
from rowmill.jobs.job import Job
from rowmill.jobs.sample import write_sample
from rowmill.jobs.summary import count, printable
from rowmill.models.digest import text_digest
from rowmill.options import SAMPLE_ROWS, Options, group
from rowmill.tasks.questions.task import QuestionsTask
from rowmill.tasks.task import Task

log = logging.getLogger(__name__)

_ASKING = ("prompt", "prompt_file", "text_field", "question", "task")


@contextmanager
def open_job(input: str | os.PathLike[str] | None, given: Options) -> Iterator[tuple[Job, Source]]:
    if input is not None and given.sample is not None:
        raise RefusedError("Give an input or --sample, not both. For its first rows, use --limit.")
    with ExitStack() as stack:
        needs: tuple[str, ...] = ()

        @cache  # standard input can be read only once
        def source() -> Source:
            path = _sample(given, stack) if input is None else input
            return stack.enter_context(open_source(path, needs, **given.given(*group("reading"))))

        def find_text(answers: Iterable[str]) -> str:
            field = only_text_field(source().name, source(), answers)
            log.info('The text is in the field "%s".', printable(field))
            return field

        task, options = (choose_embedding if given.embed else choose_task)(given, find_text)
        needs = task.needs
        rows = partial(islice, source(), options.limit)
        if source().openai_batch and not given.given(*_ASKING):
            from rowmill.openai.batch import BatchTask, LineWriter

            log.info("%s is an OpenAI Batch file. --model answers every line.", source().name)
            batch, identity = BatchTask(given, source().name), partial(_input_identity, source())
            yield Job(batch, given, rows, source(), identity, LineWriter()), source()
        else:
            warn_of_idle_options(options, task)
            examples = read_examples(options.examples, task, options)
            identity = partial(_identity, source(), task, options, examples)
            yield Job(task, options, rows, source(), identity, examples=examples), source()


def _sample(options: Options, stack: ExitStack) -> Path:
    if options.sample is None and not options.mock:
        raise RefusedError("There is no input. Name a file, or try generated reviews: --sample")
    path = Path(stack.enter_context(tempfile.TemporaryDirectory()), "sample.jsonl")
    write_sample(path, rows := options.sample or SAMPLE_ROWS)
    log.info("The input is %s.", count(rows, "generated review"))
    return path


def _input_identity(source: Source) -> dict[str, Any]:
    reading = {name: value for name, value in source.reading.items() if value is not None}
    return {"input": source.digest(), **reading}


def _identity(source: Source, task: Task, options: Options, examples: Examples) -> dict[str, Any]:
    """A task and its examples count by what they say, however their files are laid out."""
    identity = _input_identity(source)
    if isinstance(task, QuestionsTask) and (options.task is not None or options.descriptions):
        questions = [astuple(asker.question) for asker in task.askers]
        identity["task"] = text_digest(ascii((task.state.text, questions)))
    if options.embed:
        identity["embed"] = True
    if examples.answers:
        identity["examples"] = text_digest(ascii(examples.answers))
    return identity
