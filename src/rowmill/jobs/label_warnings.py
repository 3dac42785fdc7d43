"""Warnings, early in a job, that its labels are probably no good."""

import json
import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from statistics import median
from typing import Any

from rowmill.engine.request import Result
from rowmill.executors.answering import Outcomes, answer_list
from rowmill.executors.executor import Executor
from rowmill.jobs.job import Job
from rowmill.jobs.wording import printable
from rowmill.options import Options
from rowmill.tasks.prompt import TemplateTask
from rowmill.tasks.task import Fields, Task, Work
from rowmill.tasks.verdicts import Verdict

log = logging.getLogger(__name__)

MASS_ROWS = 5
LEAST_MASS = 0.02
EARLY_ROWS = 200
FEWEST_ROWS = 20
ONE_LABEL_SHARE = 0.95


def _way_out(options: Options, has_examples: bool = False) -> str:
    if has_examples:
        return "Check the examples, or take a larger --model."
    if options.question is None and options.task is None:
        return (
            "Use --question in place of the prompt, so that rowmill writes it, and add --examples."
        )
    return "Give 30 or more --examples, or take a larger --model."


class _MassTask(Task):
    """Gives the probability that the model puts on the labels, in the job's own prompts."""

    def __init__(self, task: Task) -> None:
        super().__init__(fields=("mass",))
        self._task = task

    def item(self, *row: Any) -> Any:
        return self._task.item(*row)

    def open(self, *model: Any) -> None:
        self._task.open(*model)

    def encode(self, item: Any, row: int) -> Work:
        requests = (request for request in self._task.encode(item, row).requests if request.labels)
        return Work([replace(request, exact_labels=True, pooling=None) for request in requests])

    def finish(self, state: None, results: Sequence[Result]) -> Fields:
        """The most, over the ways in which the same labels are asked for."""
        return {"mass": max((result.label_mass or 0 for result in results), default=None)}


def check_label_mass(job: Job, items: Iterator[Any], executor: Executor) -> None:
    """Warns if the model gives the labels little of its probability, on the first few items.

    A fit to examples is tested on those instead, and the built-in task is known to work.
    """
    options = job.options
    is_own = isinstance(job.task, TemplateTask) and options.prompt is not None
    if options.url:  # its labels are a constrained answer
        return
    if options.mock or job.examples.answers or not (is_own or options.question or options.task):
        return
    found = answer_list(executor, _MassTask(job.task), list(islice(items, MASS_ROWS)))
    masses = [fields["mass"] for fields in found if fields["mass"]]
    if masses and (mass := median(masses)) < LEAST_MASS:
        log.warning(
            "The model gives the labels only %s of its probability: it would rather write "
            "something else, so its choice among them means little. %s",
            *(f"{mass:.1%}" if mass >= 0.001 else "a trace", _way_out(options)),
        )


class SameLabelCheck:
    """Warns if nearly every row gets the same label.

    It looks once: after the first EARLY_ROWS rows, or at the end of a shorter job.
    """

    def __init__(self, job: Job) -> None:
        self._job = job
        self._counts: dict[Verdict, Counter[str | None]] = {v: Counter() for v in job.task.verdicts}
        self._rows = 0

    def watch(self, outcomes: Outcomes) -> None:
        for _, outcome in outcomes[: EARLY_ROWS - self._rows] if self._counts else ():
            fields = json.loads(outcome.fields)
            self._rows += not fields["error"]
            for verdict, counts in self._counts.items():
                counts[verdict.predicted(fields)] += 1
        if self._rows == EARLY_ROWS:
            self.finish()

    def finish(self) -> None:
        counted, self._counts = self._counts, {}
        for verdict, counts in counted.items():
            del counts[None]
            if counts.total() < FEWEST_ROWS or len(verdict.labels) < 2:
                continue
            [(label, rows)] = counts.most_common(1)
            known = [answer for _, answer in self._job.examples.answers.get(verdict.name, ())]
            expected = known.count(label or "") > 0.8 * len(known)
            if rows >= ONE_LABEL_SHARE * counts.total() and not expected:
                log.warning(
                    '%d of the first %d rows got the same %s, "%s". Unless you expect that, the '
                    "model is not reading them. %s",
                    *(rows, counts.total(), verdict.name, printable(label)),
                    _way_out(self._job.options, bool(known)),
                )
