"""Times an engine in this process."""

import random
import time
from dataclasses import replace

from rowmill.engine.request import Request, Result, Sampling
from rowmill.errors import RowmillError
from rowmill.executors.executor import Executor
from rowmill.planning.sweep.trial import Point, Trial


def time_here(executor: Executor, vocabulary: int, trial: Trial, n: int) -> Point:
    """Prompts are random tokens, since the time does not depend on what they say."""

    def prompt(row: int) -> tuple[int, ...]:
        rest = random.Random(row).choices(range(vocabulary), k=trial.prompt_tokens - 1)
        return (row % vocabulary, *rest)

    executor.cancel()  # which empties the cache, and resets the count of preemptions
    sampling = Sampling(trial.new_tokens, temperature=1.0, top_p=trial.top_p, ignore_eos=True)
    if trial.distinct:
        requests = [Request(row, prompt(row), sampling, row=row) for row in range(n)]
    else:
        requests = [Request(0, prompt(0), replace(sampling, n=n))]
    before, started = executor.workers[0].stats, time.perf_counter()
    executor.submit({request.id: request for request in requests})
    results: list[Result] = []
    while len(results) < len(requests):
        results += (result for _, result in executor.events().answers)
    seconds, after = time.perf_counter() - started, executor.workers[0].stats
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
