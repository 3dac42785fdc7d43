"""Runs the questions' prompts, and gives each question's fields as soon as it has them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rowmill.documents.prompting import Asked, Ids
from rowmill.engine.prefix_tree import common_length
from rowmill.engine.request import Request, Result, Sampling
from rowmill.executors.runners import OnStep, Runner
from rowmill.jobs.answers import Answers

LABELS = ("yes", "no")
TEXT = Answers(truncates=True)
VERDICT = Answers(LABELS, scored=True, truncates=True)

# Claims with passages of their own are checked this many at a time on each worker, so that the
# passages are still cached when the corrections need them.
WAVE = 4
_QUESTION_TOKENS = 4096  # cached beside the documents, for the ends of the latest prompts

Fields = dict[str, Any]


@dataclass
class Tokens:
    prompt: int = 0
    computed: int = 0
    output: int = 0


class Answering:
    """`labels` has the ids of yes and no if the questions are claims."""

    def __init__(self, runner: Runner, sampling: Sampling, labels: tuple[Ids, ...] = ()) -> None:
        self._runner = runner
        self._sampling = sampling
        self._labels = labels
        self.tokens = Tokens()

    def run(self, asked: Mapping[int, Asked], on_step: OnStep) -> Iterator[tuple[int, Fields]]:
        """Each question's index and fields, in the order in which they finish."""
        shared = [index for index in asked if asked[index].passages is None]
        own = [index for index in asked if asked[index].passages is not None]
        if not self._labels:
            for index, result in self._results(asked, shared + own, 0, on_step):
                yield index, TEXT.of(result, asked[index].passages is not None)
            return
        size = WAVE * len(self._runner.usage)
        for wave in (shared, *(own[start : start + size] for start in range(0, len(own), size))):
            yield from self._check(asked, wave, on_step)

    def _check(
        self, asked: Mapping[int, Asked], wave: Sequence[int], on_step: OnStep
    ) -> Iterator[tuple[int, Fields]]:
        denied = {}
        for index, result in self._results(asked, wave, 0, on_step):
            fields = VERDICT.of(result, asked[index].passages is not None)
            if fields["predicted_label"] == "no":
                denied[index] = fields
            else:
                yield index, fields
        for index, result in self._results(asked, sorted(denied), 1, on_step):
            yield index, denied[index] | TEXT.of(result, denied[index]["truncated"])

    def _results(
        self, asked: Mapping[int, Asked], indices: Sequence[int], stage: int, on_step: OnStep
    ) -> Iterator[tuple[int, Result]]:
        """Every request is row 0, so that even a sampled answer is that of the question alone."""
        labels = () if stage else self._labels
        requests = (
            Request(2 * index + stage, asked[index].prompts[stage].ids, self._sampling, labels)
            for index in indices
        )
        for result in self._runner.run(requests, on_step):
            self.tokens.prompt += result.prompt_tokens
            self.tokens.computed += result.computed_prompt_tokens
            self.tokens.output += sum(len(sample.token_ids) for sample in result.samples)
            yield result.id // 2, result


def tokens_to_keep(asked: Sequence[Asked]) -> int:
    """What must stay cached between one request and the next that shares it."""
    shared = max((len(a.prompts[0]) for a in asked if a.passages is None), default=0)
    own = max((len(a.prompts[0]) for a in asked if len(a.prompts) > 1 and a.passages), default=0)
    return shared + 2 * WAVE * own + _QUESTION_TOKENS


def tokens_to_compute(asked: Sequence[Asked], workers: int) -> int:
    """Each worker with a question reads the documents once. Corrections are not foreseen."""
    heads = [len(a.prompts[0].head) for a in asked if a.passages is None]
    total = max(heads, default=0) * min(workers, len(heads))
    last: Sequence[int] = ()
    for tail in sorted(a.prompts[0].tail for a in asked):
        total += len(tail) - common_length(last, tail)
        last = tail
    return total
