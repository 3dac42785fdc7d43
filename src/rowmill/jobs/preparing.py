"""What a job does before its first row: it fits its questions, or takes the journal's fits."""

import datetime
import logging
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import asdict, replace
from functools import lru_cache, partial
from typing import Any

from rowmill.engine.settings import EngineSettings
from rowmill.errors import PromptError
from rowmill.executors.answering import answer_list, wait_for_model
from rowmill.executors.executor import Executor
from rowmill.jobs.examples import Examples
from rowmill.jobs.job import Job
from rowmill.jobs.journal import Journal
from rowmill.jobs.label_warnings import check_label_mass
from rowmill.jobs.reuse.cache import AnswerCache
from rowmill.tasks.prompt import TemplateTask
from rowmill.tasks.questions.asking import Asker, ScoredAsker, is_long
from rowmill.tasks.questions.fit import Fit
from rowmill.tasks.questions.fitting import describe, fit_question, fit_written
from rowmill.tasks.questions.task import QuestionsTask
from rowmill.tasks.shots import Shot, shot_bytes
from rowmill.tasks.task import Task

log = logging.getLogger(__name__)

KEPT_TOKENS = 4096  # so that a prefix of examples outlives the pauses between the stages of a fit
_OPENING = 500  # characters of a document, on which the labels are tried


def engine_settings(job: Job) -> EngineSettings:
    kept = KEPT_TOKENS if job.examples.answers else 0
    return replace(job.options.engine_settings(), keep_tokens=kept)


def prepare(
    job: Job, executor: Executor, journal: Journal, cache: AnswerCache
) -> Mapping[str, Fit]:
    """A resumed job takes its first run's fits, whatever machine it is on now."""
    task, fits = job.task, {}
    if job.fit is not None:
        fits = dict(job.fit(executor, journal))
    elif isinstance(task, QuestionsTask) or job.examples.answers:
        if journal.get("fits") is None:
            # A fit that is kept must also serve the rows of later jobs.
            lengths = {False, True} if cache.persistent else set(map(is_long, items_of(job)))
            fits = fit_task(task, job.examples, executor, lengths, cache, date=journal.date)
            journal.setdefault("fits", {name: asdict(fit) for name, fit in fits.items()})
        fits = {name: Fit.from_json(data) for name, data in journal.get("fits").items()}
        use_fits(task, fits)
    if any(verdict.probs for verdict in task.verdicts):
        rule = journal.setdefault("label_rule", "first fork" if journal.rows else "whole label")
        if rule != "whole label" and not job.options.mock:
            log.warning(
                "An earlier release began this job, and scored a label of several tokens only up "
                "to where it parts from the others. Its rows are kept, and the rest are scored by "
                "the whole label. Use --restart to score them all alike."
            )
        if not journal.rows:
            items = items_of(job)
            if job.source and job.source.documents:  # or the first few would be computed twice
                items = (tuple(text[:_OPENING] for text in item) for item in items)
            check_label_mass(job, items, executor)
    return fits


def open_shortener(job: Job, date: datetime.date) -> AbstractContextManager[Callable[[Any], Any]]:
    """Gives what turns a document that is too long into passages. The task must be fitted."""
    if job.gets_passages and isinstance(job.task, QuestionsTask):
        from rowmill.documents.excerpts import open_excerpts

        return open_excerpts(job.task, job.options, date)
    return nullcontext(lambda item: item)


def fit_task(
    task: Task,
    examples: Examples,
    executor: Executor,
    lengths: Collection[bool],
    cache: AnswerCache | None = None,
    **more: Any,
) -> dict[str, Fit]:
    """`lengths` has `is_long` of each state to come. `more` goes to `answer_list`."""
    room = 0
    if examples.answers:
        wait_for_model(executor)
        room = shot_bytes(executor.context)
    if not isinstance(task, QuestionsTask):
        return {name: fit_written(shots, room) for name, shots in examples.answers.items()}
    measure: Callable[..., Any] = partial(answer_list, executor, **more)
    verdicts = {verdict.name: verdict for verdict in task.verdicts}
    announce = lru_cache(partial(log.info, "Learning from the examples."))  # said only once

    def fit(asker: Asker, shots: Sequence[Shot], labels: Sequence[str]) -> Fit:
        if shots:
            announce()
        return fit_question(asker, shots, labels, measure, lengths, task.thinking, room)

    fits = {}
    for asker in task.askers:
        name = asker.question.name
        shots = examples.answers.get(name, ())
        labels = verdicts[name].labels if name in verdicts else ()
        make = partial(fit, asker, shots, labels)
        if cache is not None and isinstance(asker, ScoredAsker):
            fits[name] = cache.fit((asker.wording, sorted(shots), labels, task.thinking), make)
        else:
            fits[name] = make()
    return fits


def use_fits(task: Task, fits: Mapping[str, Fit]) -> None:
    scored = {verdict.name for verdict in task.verdicts if verdict.probs}
    for name, fit in fits.items():
        if fit.examples:
            log.info("%s", describe(name, fit, name in scored))
    if isinstance(task, QuestionsTask):
        for asker in task.askers:
            asker.fit = fits[asker.question.name]
    elif isinstance(task, TemplateTask):
        task.shots = fits["label"].shots if fits else ()


def items_of(job: Job) -> Iterator[Any]:
    for row in job.rows():
        with suppress(PromptError):  # the check of the input has listed it
            yield job.item(row)
