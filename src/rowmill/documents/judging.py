"""Whether a sentence bears on a question, and whether it supports a claim.

A model's odds mean little as they come. So before the first question it is given solved cases,
which show where its odds divide them, and how far it can be trusted.
"""

import datetime
import logging
import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from statistics import fmean, pvariance

from rowmill.documents import wording
from rowmill.documents.passages import ScoredSentence
from rowmill.engine.request import Request, Result
from rowmill.errors import RefusedError
from rowmill.executors.answering import answer_list, wait_for_model
from rowmill.executors.executor import Executor
from rowmill.jobs.journal import Journal
from rowmill.tasks.questions.asking import ScoredAsker
from rowmill.tasks.questions.fit import Fit
from rowmill.tasks.questions.fitting import describe, fit_question
from rowmill.tasks.questions.measuring import Measure, MeasuringTask, probes
from rowmill.tasks.questions.spec import Question
from rowmill.tasks.questions.wording import BARE, LISTED, LISTED_AFTER, Wording
from rowmill.tasks.shots import Item, Shot, shot_bytes
from rowmill.tasks.task import Fields, ModelView, Task, Work, succeeded

log = logging.getLogger(__name__)

SIMILARITY_WEIGHT = 3.0  # in log-odds
TRUSTED = 0.8  # the share of the solved cases that a model must get right

_MOST_SLOPE = 3.0  # the solved cases are too few to justify a steeper one
_LEAST_SLOPE = 0.05
_MOST_ABOVE = 0.6  # more similarity than that shows a shared subject, not a likelier answer
_LEAST_MASS = 1e-6


@dataclass(frozen=True)
class Scale:
    """From a model's scores to calibrated log-odds. It got `right` of the solved `cases` right."""

    centre: float = 0.0
    slope: float = 1.0
    right: int = 0
    cases: int = 0

    @classmethod
    def between(cls, high: Sequence[float], low: Sequence[float]) -> "Scale":
        """As for two normal distributions of one spread."""
        centre, gap = (fmean(high) + fmean(low)) / 2, fmean(high) - fmean(low)
        slope = gap / max((pvariance(high) + pvariance(low)) / 2, 1e-6)
        right = sum(score > centre for score in high) + sum(score <= centre for score in low)
        return cls(centre, min(max(slope, _LEAST_SLOPE), _MOST_SLOPE), right, len(high) + len(low))


class Relevance(Task):
    """An item is a sentence, and a question or a claim. It is a task only to be measured."""

    def __init__(self, claims: bool) -> None:
        super().__init__(fields=("score", "error"))
        form = wording.CHECKING if claims else wording.ANSWERING
        self._asker = ScoredAsker(
            Question("found", "choice", ""), Wording((wording.UNKNOWN,), (), {BARE: form}, (BARE,))
        )
        # A claim that is contradicted is harder to see than one that is supported.
        self._bearing = wording.CONTRADICTED if claims else wording.ANSWERED
        self._silent = wording.UNADDRESSED if claims else wording.UNANSWERED
        self._even_similarity = 0.9 if claims else 0.75
        self.scale = Scale()

    def open(self, model: ModelView, date: datetime.date) -> None:
        self._asker.open(model, date, thinking=False)

    def request(self, item: Item) -> Request:
        return self._asker.pose(BARE, item, (), (), ()).requests[0]

    def encode(self, item: Item, row: int) -> Work:
        return Work([self.request(item)])

    def finish(self, state: None, results: Sequence[Result]) -> Fields:
        [result] = results
        return {"score": None if result.error else _score(result), "error": result.error}

    def log_odds(self, match: ScoredSentence, result: Result) -> float:
        """That the sentence bears on it. The weaker the model, the more its similarity decides."""
        odds = self.scale.slope * (_score(result) - self.scale.centre)
        if match.similarity is None:
            return odds
        return odds + SIMILARITY_WEIGHT * min(match.similarity - self._even_similarity, _MOST_ABOVE)

    def measure(self, measure: Measure) -> Scale:
        found = measure(self, [*self._bearing, *self._silent])
        for fields in found:
            if error := fields["error"]:
                raise RefusedError(f"The model cannot judge what a sentence says. {error}")
        scores = [fields["score"] for fields in found]
        return Scale.between(scores[: len(self._bearing)], scores[len(self._bearing) :])


def _score(result: Result) -> float:
    """The log-odds that the model writes anything but UNKNOWN."""
    succeeded([result])
    mass = min(max(result.label_mass or 0.0, _LEAST_MASS), 1 - _LEAST_MASS)
    return math.log((1 - mass) / mass)


class ClaimAsker(ScoredAsker):
    """An item is the evidence, and the claim."""

    cases = (*wording.SUPPORTED, *wording.CONTRADICTED)

    def __init__(self) -> None:
        super().__init__(Question("label", "noul", "", wording.VERDICT.labels), wording.VERDICT)

    def learn(self, examples: Sequence[Shot], measure: Measure, room: int) -> tuple[Fit, Scale]:
        """The scale is that of the solved cases, without the examples."""
        fit_to = partial(fit_question, self, labels=self.wording.labels, measure=measure, room=room)
        if examples:
            fit = fit_to(examples, lengths=(False, True), thinking=False)
            if fit.accuracy is not None:
                return fit, Scale()
        fit = fit_to((), lengths=(False,), thinking=False)
        # Their prompts are still in the cache.
        found = {
            form: measure(MeasuringTask(self, False), probes(self, form)) for form in fit.weights
        }
        leads = [
            sum(fit.weights[form] * _lead(each[at]) for form, each in found.items())
            for at in range(len(self.cases))
        ]
        scale = Scale.between(leads[: len(wording.SUPPORTED)], leads[len(wording.SUPPORTED) :])
        weights = {form: scale.slope * weight for form, weight in fit.weights.items()}
        biases = {**fit.biases, LISTED_AFTER: fit.biases[LISTED]}
        return replace(fit, weights=weights, biases=biases, examples=len(examples)), scale


def _lead(fields: Fields) -> float:
    true, false = fields["scores"]
    return float(true - false)


def fit_judges(
    relevance: Relevance,
    verdicts: ClaimAsker | None,
    examples: Sequence[Shot],
    executor: Executor,
    journal: Journal,
) -> dict[str, Fit]:
    """A resumed job takes what its first run measured."""
    if journal.get("judges") is None:
        wait_for_model(executor)
        measure = partial(answer_list, executor, date=journal.date)
        record = {"relevance": asdict(relevance.measure(measure))}
        if verdicts is not None:
            fit, scale = verdicts.learn(examples, measure, shot_bytes(executor.context))
            record |= {"fit": asdict(fit), "verdicts": asdict(scale)}
        journal.setdefault("judges", record)
    record = journal.get("judges")
    relevance.scale = Scale(**record["relevance"])
    _warn_if_weak(relevance.scale, "whether a sentence bears on a question", "found", "")
    if verdicts is None:
        return {}
    fit = verdicts.fit = Fit.from_json(record["fit"])
    if fit.examples:
        log.info("%s", describe("Verdicts", fit, scored=True))
    if fit.accuracy is not None and fit.accuracy[0] < TRUSTED:
        log.warning("That is too weak to trust. Take a larger --model, or read each quote.")
    advice = " give --examples,"
    _warn_if_weak(Scale(**record["verdicts"]), "whether a claim is true", "its verdicts", advice)
    return {"label": fit}


def _warn_if_weak(scale: Scale, tested: str, doubted: str, advice: str) -> None:
    if scale.right < TRUSTED * scale.cases:
        log.warning(
            "The model told %s in only %d of %d easy cases, which is too weak to trust %s. Take a "
            "larger --model,%s or read each quote.",
            *(tested, scale.right, scale.cases, doubted, advice),
        )
