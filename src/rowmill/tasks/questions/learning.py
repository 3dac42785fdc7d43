"""Tries the ways of using a scored question's examples, and keeps the best by cross-validation."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from itertools import chain, zip_longest

import numpy as np
import xxhash

from rowmill.tasks.questions.asking import ScoredAsker, form_for, is_long
from rowmill.tasks.questions.fit import Fit, Head
from rowmill.tasks.questions.measuring import (
    Measure,
    Measurement,
    MeasuringTask,
    bias_from,
    forms_needed,
    probes,
)
from rowmill.tasks.questions.regression import Array, Ridge, blend
from rowmill.tasks.questions.wording import BARE, LISTED, SHOTS
from rowmill.tasks.shots import Item, Shot, those_that_fit
from rowmill.tasks.statistics import balanced_accuracy

MOST_SHOTS = 30
MOST_COMPARED = 130  # examples on which the ways are compared
MOST_FITTED = 2000  # examples to which the winner's head is fitted
LEAST_COMPARED = 6
FOLDS = 3  # for examples so few that all belong in the prompt
LEAST_APART = 30  # examples outside the prompt, for them to be enough to test it and fit its head

EIGHTHS = (3, 4, 6, 7, 8)  # of the model's depth: the layers that a head may read
_MIDDLE, _UPPER, _TOP = (3, 4), (6, 7), (6, 7, 8)
HEAD_WEIGHT = 8.0  # a ridge's scores span about 1, and logits about this
_SCORE_WEIGHT = 0.5
LEAST_WEIGHT = 0.01  # where nothing tells the labels apart, so that the odds are nearly even

Example = tuple[Item, int]  # with its label's index


@dataclass(frozen=True)
class _Way:
    """A way to use the examples."""

    forms: tuple[str, ...]  # whose scores count
    head: str | None = None  # the form whose hidden states it reads
    eighths: tuple[int, ...] = ()


def interleaved(examples: Sequence[Example]) -> list[Example]:
    """The labels take turns, so that any first few are even. The file's order plays no part."""
    by_label = defaultdict(list)
    for example in sorted(examples, key=_shuffled):
        by_label[example[1]].append(example)
    turns = zip_longest(*(by_label[label] for label in sorted(by_label)))
    return list(filter(None, chain.from_iterable(turns)))


def _shuffled(example: Example) -> int:
    return xxhash.xxh3_64_intdigest(ascii(example[0]).encode())


class Learner:
    """It fits one question, once. `shot_bytes` is the room for examples in a prompt."""

    def __init__(
        self, asker: ScoredAsker, task: MeasuringTask, measure: Measure, shot_bytes: int
    ) -> None:
        self._asker = asker
        self._task = task
        self._measure = measure
        self._shot_bytes = shot_bytes
        self._count = len(asker.wording.labels)
        self._biases: dict[str, Sequence[float]] = {}
        self._scores: dict[str, dict[Example, Sequence[float]]] = defaultdict(dict)
        self._states: dict[str, dict[Example, Array]] = defaultdict(dict)
        self._shots: tuple[Shot, ...] = ()

    def learn(self, given: Sequence[Example], lengths: Collection[bool]) -> Fit:
        wording = self._asker.wording
        examples = interleaved(given)[:MOST_FITTED]
        compared = examples[:MOST_COMPARED]
        shown = self._for_prompt(compared)
        self._shots = self._as_shots(shown)
        apart = [example for example in compared if example not in shown]
        splits = len(apart) >= LEAST_APART  # or else the prompt is tested by folds
        tested = apart if splits else compared
        made = wording.label_examples(BARE)

        self._find_biases(
            [*wording.usual, BARE], [*lengths, *(is_long(item) for item, _ in tested)]
        )
        self._try(BARE, tested, eighths=EIGHTHS)
        self._try(BARE, [*made, *(shown if splits else ())], eighths=EIGHTHS, scored=False)
        if LISTED in wording.usual:
            self._try(LISTED, tested)
        if shown:
            self._try_shots(tested, made if splits else None)
        tested = [e for e in tested if all(e in scores for scores in self._scores.values())]
        usual = replace(self._asker.usual_fit, biases=self._biases, examples=len(examples))
        if len(tested) < LEAST_COMPARED or self._count < 2:
            return usual

        def trained_on(way: _Way, pool: Sequence[Example]) -> list[Example]:
            """A head never reads an example that its own prompt holds."""
            hidden = shown if way.head == SHOTS else ()
            known = self._states[way.head or BARE]
            return [e for e in dict.fromkeys([*pool, *made]) if e in known and e not in hidden]

        ways = self._ways(bool(shown), splits)
        way = min(ways, key=lambda way: self._judge(way, tested, trained_on(way, compared))[0])
        if way.head is not None:
            self._try(way.head, examples[MOST_COMPARED:], eighths=EIGHTHS, scored=False)
        _, fit = self._judge(way, tested, trained_on(way, examples))
        return replace(fit, shots=self._shots if SHOTS in fit.forms else (), examples=len(examples))

    def _for_prompt(self, examples: Sequence[Example]) -> list[Example]:
        """At most half of a label's examples, where that still leaves enough to test."""
        too_few = len(examples) < MOST_SHOTS + LEAST_APART
        totals, taken, chosen = np.bincount([label for _, label in examples]), [0] * self._count, []
        for item, label in examples:
            if too_few or 2 * (taken[label] + 1) <= totals[label]:
                taken[label] += 1
                chosen.append((item, label))
        return those_that_fit(chosen[:MOST_SHOTS], self._shot_bytes)

    def _as_shots(self, examples: Sequence[Example]) -> tuple[Shot, ...]:
        """Shuffled, or the model would learn that the labels take turns."""
        labels = self._asker.wording.labels
        return tuple((item, labels[label]) for item, label in sorted(examples, key=_shuffled))

    def _ways(self, has_shots: bool, splits: bool) -> list[_Way]:
        """The simplest first, which wins a tie."""
        ways = [_Way(self._asker.wording.usual)]
        if has_shots:
            ways.append(_Way((SHOTS,)))
        if self._states[BARE]:
            ways += [_Way((), BARE, _MIDDLE), _Way((), BARE, _UPPER)]
            ways.append(_Way((BARE,), BARE, _TOP))
            if has_shots and splits:
                ways.append(_Way((SHOTS,), SHOTS, _TOP))
            if has_shots:
                ways.append(_Way((SHOTS,), BARE, _TOP))
        return ways

    def _judge(
        self, way: _Way, tested: Sequence[Example], trained: Sequence[Example]
    ) -> tuple[float, Fit]:
        """Its loss on examples that it has not seen, and its fit."""
        sources = [[self._scores[form][example] for example in tested] for form in way.forms]
        expected = [_SCORE_WEIGHT] * len(sources)
        if way.head is not None:
            parts = [
                3 * EIGHTHS.index(eighth) + part for eighth in way.eighths for part in range(3)
            ]
            states = np.stack([self._states[way.head][example][parts] for example in trained])
            ridge = Ridge(states, np.array([label for _, label in trained]), self._count)
            places = {example: place for place, example in enumerate(trained)}
            sources.append(list(ridge.held_out[[places[example] for example in tested]]))
            expected.append(HEAD_WEIGHT)
        scores, truths = np.array(sources), [label for _, label in tested]
        weights, loss = blend(scores, np.array(truths), np.array(expected))
        guesses = np.tensordot(weights, scores, 1).argmax(axis=1).tolist()
        head = None
        if way.head is not None and weights[-1] > 0:
            scaled = ridge.weights * weights[-1]
            head = Head.of(way.head, way.eighths, ridge.centre, ridge.spread, scaled)
        used = {form: float(w) for form, w in zip(way.forms, weights, strict=False) if w > 0}
        if head is None and not used:
            used = dict.fromkeys(way.forms or (BARE,), LEAST_WEIGHT)
        shots = SHOTS in used or (head is not None and head.form == SHOTS)
        name = ("none", "prompt", "head", "both")[shots + 2 * (head is not None)]
        accuracy = balanced_accuracy(truths, guesses)
        return loss, Fit(name, used, self._biases, head=head, accuracy=accuracy)

    def _find_biases(self, names: Sequence[str], lengths: Sequence[bool]) -> None:
        for form in forms_needed(dict.fromkeys(names), lengths):
            self._biases[form] = self._bias(form, ())

    def _bias(self, form: str, shots: tuple[Shot, ...]) -> list[float]:
        return bias_from(self._asker, self._measure(self._task, probes(self._asker, form, shots)))

    def _try_shots(self, tested: Sequence[Example], made: Sequence[Example] | None) -> None:
        """With `made`, the tested examples are not in the prompt, and a head can read it too."""
        if made is not None:
            self._biases[SHOTS] = self._bias(SHOTS, self._shots)
            self._try(SHOTS, tested, eighths=EIGHTHS)
            self._try(SHOTS, made, eighths=EIGHTHS, scored=False)
            return
        whole, by_label = self._shots, sorted(tested, key=lambda example: example[1])
        for fold in (by_label[start::FOLDS] for start in range(FOLDS)):
            held = {item for item, _ in fold}
            self._shots = tuple(shot for shot in whole if shot[0] not in held)
            self._biases[SHOTS] = self._bias(SHOTS, self._shots)
            self._try(SHOTS, fold)
        self._shots, self._biases[SHOTS] = whole, self._bias(SHOTS, whole)

    def _try(
        self,
        name: str,
        examples: Sequence[Example],
        eighths: Sequence[int] = (),
        scored: bool = True,
    ) -> None:
        """An example that fails, as one that is too long does, is left without an entry."""
        if not scored and not self._states[name]:  # the backend gives no hidden states
            return
        forms = [form_for(name, item) for item, _ in examples]
        trials = [
            Measurement(form, item, self._shots, self._biases[form] if scored else None, eighths)
            for form, (item, _) in zip(forms, examples, strict=True)
        ]
        found = self._measure(self._task, trials)
        scores = self._scores[name]
        for example, fields in zip(examples, found, strict=True):
            if fields["error"] is None and scored:
                scores[example] = fields["scores"]
            if fields["states"] is not None:
                self._states[name][example] = fields["states"]
