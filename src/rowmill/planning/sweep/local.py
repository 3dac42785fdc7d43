"""Times an engine in this process."""

import random
import time
from dataclasses import replace

from rowmill.engine.protocol import Stepper
from rowmill.engine.request import Request, Result, Sampling
from rowmill.errors import RowmillError
from rowmill.planning.sweep.trial import Point, Trial


class LocalTarget:
    """Prompts are random tokens, since the time does not depend on what they say."""

    def __init__(self, engine: Stepper, vocabulary: int) -> None:
        self._engine = engine
        self._vocabulary = vocabulary
        self._random = random.Random(0)
        self.description = engine.description
        self.notes: list[str] = []

    def time(self, trial: Trial, n: int) -> Point:
        engine = self._engine
        engine.reset()
        sampling = Sampling(trial.new_tokens, temperature=1.0, top_p=trial.top_p, ignore_eos=True)
        if trial.distinct:
            requests = [
                Request(row, self._prompt(trial, row), sampling, row=row) for row in range(n)
            ]
        else:
            requests = [Request(0, self._prompt(trial, 0), replace(sampling, n=n))]
        before, started = engine.stats(), time.perf_counter()
        for request in requests:
            engine.add(request)
        results: list[Result] = []
        while engine.busy:
            results += (event for event in engine.step() if isinstance(event, Result))
        seconds, after = time.perf_counter() - started, engine.stats()
        if error := next((result.error for result in results if result.error), None):
            raise RowmillError(f"The run with n = {n} failed. {error}")
        return Point(
            n,
            seconds,
            prefill_seconds=after.prefill_seconds - before.prefill_seconds,
            decode_seconds=after.decode_seconds - before.decode_seconds,
            prompt_tokens=trial.prompt_tokens,
            computed_prompt_tokens=sum(result.computed_prompt_tokens for result in results),
            output_tokens=sum(len(s.token_ids) for result in results for s in result.samples),
            preemptions=after.preemptions,
        )

    def _prompt(self, trial: Trial, row: int) -> tuple[int, ...]:
        rest = self._random.choices(range(self._vocabulary), k=trial.prompt_tokens - 1)
        return (row % self._vocabulary, *rest)
