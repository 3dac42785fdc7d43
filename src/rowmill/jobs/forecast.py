"""A job's prompts as a workload, from which its time and memory can be told."""

import datetime
import itertools
import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from copy import deepcopy
from dataclasses import replace
from typing import Any

from rowmill.backends.protocol import Shape
from rowmill.engine.request import Request
from rowmill.engine.settings import EngineSettings
from rowmill.errors import PromptError, RefusedError
from rowmill.executors.answering import WINDOW_CHARACTERS, WINDOW_ITEMS
from rowmill.executors.supervisor import CHUNK_CHARACTERS
from rowmill.jobs.job import Job
from rowmill.jobs.preparing import items_of, open_shortener
from rowmill.models.hub import locate
from rowmill.planning.plan import make_plan
from rowmill.planning.subject import find_network
from rowmill.planning.workload import Workload, spans_of
from rowmill.tasks.prompt import TemplateTask
from rowmill.tasks.task import ModelView
from rowmill.text.tokenizer import Tokenizer

CHARACTERS_A_TOKEN = 4  # of English, where the model's tokenizer cannot be had
_RUN_ROWS = 128  # neighbours often share a prefix, so they are sampled together


def workload_of(job: Job, name: str, shape: Shape, notes: list[str]) -> Workload:
    """A job shares prefixes within a window of rows, so a sample of that size stands for it."""
    context = shape.context
    with ExitStack() as stack:
        encode, size = _encoder(job, shape, notes, stack), job.task.size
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
            f"No row of {name} makes a prompt that fits the model's {context:,} tokens. "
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


def expected_seconds(job: Job, settings: EngineSettings) -> float | None:
    """For all of its rows, as `rowmill plan` would say. None if that cannot be told."""
    try:
        network = find_network(settings.model)
        own = replace(job, task=deepcopy(job.task))  # an opened task cannot go to a worker
        workload = workload_of(own, "the input", network.shape, [])
        timing = make_plan(network, settings, workload, job.options.devices).timing
    except RefusedError:  # the job itself says what is wrong, if anything is
        return None
    return timing.phases.whole.seconds if timing else None


def _encoder(
    job: Job, shape: Shape, notes: list[str], stack: ExitStack
) -> Callable[[Any], Sequence[Request]]:
    """A row that would fail gives no request."""
    task, options, context = job.task, job.options, shape.context
    if (tokenizer := find_tokenizer(options.model, notes)) is not None:
        task.open(ModelView(tokenizer, context, shape.layers), datetime.date.today())
        shorten = stack.enter_context(open_shortener(job, datetime.date.today()))

    def guess(item: Sequence[str]) -> Sequence[Request]:
        if not isinstance(task, TemplateTask):
            return [Request(0, guess_ids("".join(item)))]
        text = task.template.render(dict(zip(task.needs, item, strict=True)))
        ids = guess_ids((options.system or "") + text)[: options.max_input_tokens]
        return [Request(0, ids, task.sampling, ((0,),) if task.answers.scored else ())]

    def encode(item: Any) -> Sequence[Request]:
        try:
            requests = task.encode(shorten(item), 0).requests if tokenizer else guess(item)
        except PromptError:
            return []
        return [r for r in requests if 0 < len(r.prompt) <= context - (not r.labels)]

    return encode


def find_tokenizer(model: str, notes: list[str]) -> Tokenizer | None:
    try:
        return Tokenizer(locate(model, weights=False))
    except RefusedError as error:
        notes.append(
            f"Tokens are estimated at {CHARACTERS_A_TOKEN} characters each, since the tokenizer "
            f"cannot be had: {error}"
        )
        return None


def guess_ids(text: str) -> tuple[int, ...]:
    """Texts that begin alike get ids that begin alike."""
    starts = range(0, len(text), CHARACTERS_A_TOKEN)
    return tuple(hash(text[start : start + CHARACTERS_A_TOKEN]) for start in starts)
