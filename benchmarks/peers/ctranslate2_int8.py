"""CTranslate2's Generator in int8, with `static_prompt` for shared prefixes.

It computes in one pass only as much of each prompt as the batch's shortest has. The rest goes token
by token and counts as output, which shapes the batches below.
"""

import itertools
import json
import math
import os
from pathlib import Path
from typing import Any

import ctranslate2
import numpy as np
from numpy._core._multiarray_umath import __cpu_features__ as cpu_features

from peers.job import Job, Outcome, Tokens, peak_bytes, serve, split, timed


class Runner:
    def __init__(self, job: Job) -> None:
        self.job = job
        vocabulary = json.loads(Path(job.model, "vocabulary.json").read_text(encoding="utf-8"))
        self.prompts = [[vocabulary[token] for token in prompt] for prompt in job.prompts]
        workers = job.threads if job.kind in ("classify", "concurrent") else 1
        if cpu_features.get("AVX512_SKX"):  # left alone, only its matrix products use AVX-512
            os.environ["CT2_FORCE_CPU_ISA"] = "AVX512"
        self.generator = ctranslate2.Generator(
            job.model,
            compute_type="int8",
            inter_threads=workers,
            intra_threads=job.threads // workers,
        )
        self.generate([self.prompts[0][:4]] * workers, 2, max_batch_size=1)

    def generate(self, prompts: list[list[str]], new: int, **options: object) -> Any:
        return self.generator.generate_batch(
            prompts, max_length=new, end_token=[], include_prompt_in_result=False, **options
        )

    def classify(self) -> Outcome:
        job, shared = self.job, self.job.shared
        equal = itertools.groupby(job.by_length(), key=lambda row: len(job.prompts[row]))
        batches = job.thin([batch for _, rows in equal for batch in split(list(rows), 32)])
        batches.sort(key=lambda batch: -len(batch) * len(job.prompts[batch[0]][shared:]))
        options = {"static_prompt": self.prompts[0][:shared], "return_logits_vocab": True}
        self.generate([self.prompts[0][-1:]], 1, **options)

        def work() -> list[str]:
            tails = [[self.prompts[row][shared:] for row in batch] for batch in batches]
            pending = [self.generate(batch, 1, asynchronous=True, **options) for batch in tails]
            logits = (np.array(one.result().logits[0][0]) for one in itertools.chain(*pending))
            return [job.labels[row.ravel()[job.label_ids].argmax()] for row in logits]

        labels, seconds = timed(work)
        rows = [row for batch in batches for row in batch]
        return Outcome(seconds, rows, ctranslate2.__version__, peak_bytes(), labels=labels)

    def concurrent(self) -> list[Tokens]:
        """A batch for each worker. A callback stops each row at its own last new token."""
        job, pending = self.job, {}
        for batch in job.batches(math.ceil(len(job.prompts) / job.threads)):
            prompts = [self.prompts[row] for row in batch]
            wanted = [job.new_tokens + len(prompt) - len(prompts[0]) for prompt in prompts]

            def done(step: ctranslate2.GenerationStepResult, wanted: list[int] = wanted) -> bool:
                return step.step + 1 >= wanted[step.batch_id]

            results = self.generate(prompts, wanted[-1], callback=done, asynchronous=True)
            pending.update(zip(batch, results, strict=True))
        return [pending[row].result().sequences_ids[0][-job.new_tokens :] for row in job.rows()]

    def samples(self) -> list[Tokens]:
        job = self.job
        options = {"sampling_topk": 0, "sampling_temperature": job.temperature}
        (result,) = self.generate(self.prompts, job.new_tokens, num_hypotheses=job.n, **options)
        return result.sequences_ids

    def document(self) -> list[Tokens]:
        shared, new = self.job.shared, self.job.new_tokens
        return [
            self.generate([prompt[shared:]], new, static_prompt=prompt[:shared])[0].sequences_ids[0]
            for prompt in self.prompts
        ]

    def stream(self) -> list[Tokens]:
        return self.generate(self.prompts, self.job.new_tokens)[0].sequences_ids


def run(job: Job) -> Outcome:
    runner = Runner(job)
    if job.kind == "classify":
        return runner.classify()
    outputs, seconds = timed(getattr(runner, job.kind))
    return Outcome(seconds, job.rows(), ctranslate2.__version__, peak_bytes(), outputs=outputs)


if __name__ == "__main__":
    serve(run)
