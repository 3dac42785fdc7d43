"""What a job with a proxy does before --model takes the rows that are left.

1. --model answers a random sample.
2. The proxy is fitted to one part of it, and the other part sets its threshold.
3. The proxy reads every other row, and answers those on which its doubt is below that.

The journal has each step's result, so a resumed job goes on from the step that it had reached.
"""

import json
import logging
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import asdict
from functools import cached_property, partial
from typing import Any

import numpy as np
from xxhash import xxh3_64_intdigest

from rowmill.errors import PromptError
from rowmill.executors.answering import answer_list, wait_for_model
from rowmill.executors.executor import Assignment, Executor, Outcome, backends_of
from rowmill.jobs.job import Job
from rowmill.jobs.journal import Journal
from rowmill.jobs.preparing import items_of
from rowmill.jobs.proxy.bound import RISK, set_threshold
from rowmill.jobs.proxy.choosing import proxy_options, proxy_task, relative_cost
from rowmill.jobs.proxy.sampling import RowSample, draw
from rowmill.jobs.reuse.answering import Entry, OutcomeStream, Reuser
from rowmill.jobs.reuse.cache import AnswerCache
from rowmill.jobs.wording import count, printable
from rowmill.models.hub import plain_name
from rowmill.planning.launch import check_pool_fits, open_pool
from rowmill.tasks.questions.asking import ScoredAsker
from rowmill.tasks.questions.fit import Fit
from rowmill.tasks.questions.imitation import imitate
from rowmill.tasks.questions.task import state_of
from rowmill.tasks.shots import Item
from rowmill.tasks.task import Fields
from rowmill.tasks.verdicts import Verdict

log = logging.getLogger(__name__)

MOST_SAMPLED = 0.5  # of the file's distinct rows
MOST_COST = 0.7  # of a row on the proxy, beside --model
LEAST_SAVING = 0.1  # of --model's work, after the proxy's own
_FEWEST_MISSED = 4  # of one label in the test, for a warning

Sampled = Mapping[int, tuple[Item, Fields]]  # by digest, with --model's answer


class _CannotPayError(Exception):
    """Its message says why."""


class ProxyStage:
    def __init__(self, job: Job, journal: Journal) -> None:
        """Raises RefusedError for a job that can have no proxy."""
        self.reused = 0  # of its rows
        self._job = job
        self._journal = journal
        self._options = proxy_options(job.options)
        self._task = proxy_task(job, self._options)

    def run(
        self,
        model: Reuser,
        cache: AnswerCache,
        unfinished: Callable[[], Iterator[Entry]],
        take: Callable[[OutcomeStream, str], None],
        shorten: Callable[[Item], Item],
    ) -> None:
        """`unfinished` makes a pass over the rows that the journal lacks, and `take` commits a
        stream's outcomes to it, as those of the model or of the proxy.

        `shorten` is what that pass does to a long document. The bound holds only if the proxy is
        tested on what it will later read.
        """
        journal, settings = self._journal, self._options.engine_settings()
        if journal.get("proxy_rows") is not None:
            return
        try:
            wanted = set() if journal.get("proxy") else self._sample()
            with open_pool(self._options, settings, labels=self._task.labels) as executor:
                check_pool_fits(self._options, settings, executor)
                wait_for_model(executor)  # so that a proxy that cannot load costs no sample
                cache = cache.for_model(self._options, executor)
                if wanted:
                    log.info("--model answers %s at random, for the proxy.", count(len(wanted)))
                    sample = ((i, item) for i, item in unfinished() if _digest(item) in wanted)
                    take(model.stream(sample), "model")
                    record = self._fit_and_test(executor, cache, self._answers_to(wanted, shorten))
                    journal.setdefault("proxy", record)
                self._use(journal.get("proxy")["fits"])
                assignment = Assignment(self._task, journal.date, as_json=True)
                guesses = cache.reuser(assignment, self._job.repeats).stream(unfinished())
                take(self._trusted(guesses), "proxy")
            journal.setdefault("proxy_rows", journal.rows - journal.get("proxy")["rows_before"])
        except _CannotPayError as reason:
            log.warning("--proxy cannot pay here, so --model answers every row. %s", reason)
            journal.setdefault("proxy_unused", str(reason))
            journal.setdefault("proxy_rows", 0)

    def figures(self, rows: int) -> dict[str, Any]:
        """For the report. `rows` are all the job's."""
        fitted, answered = self._journal.get("proxy") or {}, self._journal.get("proxy_rows")
        return {
            "model": plain_name(self._options.model),
            "backend": fitted.get("backend"),
            "unused": self._journal.get("proxy_unused"),
            "rows": answered,
            "share": answered / rows,
            "model_share": 1 - answered / rows,
            "fitted_rows": fitted.get("fitted_rows", 0),
            "tested_rows": fitted.get("tested_rows", 0),
            "agreement_bound": fitted.get("bound", 1.0),
            "expected_agreement": fitted.get("expected", 1.0),
            "confidence": 1 - RISK,
        }

    @cached_property
    def _draw(self) -> RowSample:
        options = self._job.options
        digests = np.fromiter(map(_digest, items_of(self._job)), np.uint64)
        labels = max(len(verdict.labels) for verdict in self._task.verdicts)
        return draw(digests, labels, options.agreement, options.seed)

    def _sample(self) -> set[int]:
        """The digests of the rows that --model answers first."""
        job = self._job
        for asker in self._task.askers:
            if not isinstance(asker, ScoredAsker):
                name = printable(asker.question.name)
                raise _CannotPayError(f"It must read each of them anyway, to write {name}.")
        if (cost := relative_cost(job.options)) > MOST_COST:
            raise _CannotPayError(
                f"A row would cost the proxy {cost:.0%} of what it costs --model."
            )
        wanted = {*self._draw.fitted, *self._draw.tested}
        if len(wanted) >= MOST_SAMPLED * self._draw.distinct:
            raise _CannotPayError(
                f"The input has only {count(self._draw.distinct, 'distinct row')}, and it would "
                f"take {len(wanted):,} of them to fit the proxy and test it."
            )
        return wanted

    def _answers_to(self, wanted: set[int], shorten: Callable[[Item], Item]) -> Sampled:
        job, sampled = self._job, {}
        for index, row in enumerate(job.rows()):
            with suppress(PromptError):
                if (digest := _digest(item := job.item(row))) in wanted and digest not in sampled:
                    sampled[digest] = shorten(item), self._journal.answers(index, 1)[0]
        return sampled

    def _fit_and_test(self, executor: Executor, cache: AnswerCache, sampled: Sampled) -> Fields:
        """What the journal keeps."""
        drawn, task, fits = self._draw, self._task, {}
        measure = partial(answer_list, executor, date=self._journal.date)
        for_fit = (sampled[digest] for digest in drawn.fitted)
        shown = [(item, fields) for item, fields in for_fit if not fields["error"]]
        if len(shown) < len(drawn.fitted) / 2:
            raise _CannotPayError("--model failed on most of the sample.")
        for asker, verdict in zip(task.askers, task.verdicts, strict=True):
            assert isinstance(asker, ScoredAsker)
            answered = [(state_of(item, asker), _probs(verdict, fields)) for item, fields in shown]
            fit = cache.fit((asker.wording, answered), partial(imitate, asker, answered, measure))
            fits[asker.question.name] = asdict(fit)
        if not any(fit["head"] for fit in fits.values()):
            log.info("The proxy gives no hidden states to fit, so its own answers are tested.")
        self._use(fits)
        # --model answers every row that equals a fitted one, so none of those is a mistake.
        fitted = set(drawn.fitted)
        tested = [sampled[digest] for digest in drawn.tested if digest not in fitted]
        guesses = measure(task, [item for item, _ in tested])
        pairs = [(truth, guess) for (_, truth), guess in zip(tested, guesses, strict=True)]
        mistakes = [self._doubt(guess) for truth, guess in pairs if not self._agree(truth, guess)]
        threshold = set_threshold(drawn, mistakes, self._job.options.agreement)
        trusted = [(truth, guess) for truth, guess in pairs if self._doubt(guess) < threshold.doubt]
        share = len(trusted) / max(1, len(pairs))
        if share - relative_cost(self._job.options) < LEAST_SAVING:
            raise _CannotPayError(
                f"The proxy can be trusted with only {share:.0%} of them, after reading them all. "
                "A lower --agreement would help, and so would --examples, which make --model's "
                "answers more consistent."
            )
        log.info("The proxy can be trusted with about %.0f%% of the other rows.", 100 * share)
        for verdict in task.verdicts:
            _warn_of_missed_labels(verdict, pairs, trusted)
        return asdict(threshold) | {
            "fits": fits,
            "backend": backends_of(executor),
            "fitted_rows": len(shown),
            "tested_rows": len(drawn.tested),
            "rows_before": self._journal.rows,
        }

    def _use(self, fits: Mapping[str, Any]) -> None:
        for asker in self._task.askers:
            asker.fit = Fit.from_json(fits[asker.question.name])

    def _trusted(self, stream: OutcomeStream) -> OutcomeStream:
        """The answers whose doubt is below the threshold, less their counts of tokens.

        The report counts only --model's tokens.
        """
        limit = self._journal.get("proxy")["doubt"]
        with closing(stream):
            for outcomes in stream:
                kept = [
                    (index, outcome)
                    for index, outcome in outcomes
                    if self._doubt(json.loads(outcome.fields)) < limit
                ]
                self.reused += sum(not outcome.computed_prompt_tokens for _, outcome in kept)
                yield [(index, Outcome(outcome.fields)) for index, outcome in kept]

    def _doubt(self, guess: Fields) -> float:
        """The odds of the second label against the first, summed over the questions."""
        if guess["error"]:
            return math.inf
        ranked = (sorted([0.0, *_probs(verdict, guess)]) for verdict in self._task.verdicts)
        return sum(probs[-2] / probs[-1] for probs in ranked)

    def _agree(self, truth: Fields, guess: Fields) -> bool:
        return all(v.predicted(truth) == v.predicted(guess) for v in self._task.verdicts)


def _digest(item: Item) -> int:
    return xxh3_64_intdigest(ascii(item).encode())


def _probs(verdict: Verdict, fields: Fields) -> list[float]:
    """An endpoint may give the label alone."""
    probs = fields[verdict.probs or ""] or {verdict.predicted(fields): 1.0}
    return [probs.get(label) or 0.0 for label in verdict.labels]


def _warn_of_missed_labels(
    verdict: Verdict, pairs: list[tuple[Fields, Fields]], trusted: list[tuple[Fields, Fields]]
) -> None:
    """The agreement is over all rows, so it does not protect a rare label."""
    rows = Counter(verdict.predicted(truth) for truth, _ in pairs)
    labels = (tuple(map(verdict.predicted, pair)) for pair in trusted)
    for label, missed in Counter(own for own, other in labels if own != other).items():
        if label is not None and missed >= max(_FEWEST_MISSED, rows[label] / 2):
            log.warning(
                'The proxy would have missed %d of the %d tested rows whose %s is "%s". If those '
                "rows matter, raise --agreement, with --restart.",
                *(missed, rows[label], printable(verdict.name), printable(label)),
            )
