"""Answers a step's queries on the device, so that only a few numbers a row come back."""

from collections.abc import Callable, Mapping, Sequence
from itertools import islice
from typing import cast

import numpy as np
import torch
from torch import Tensor

from rowmill.backends.step import Answer, AnswerBatch, Draw, Ints, Probe, QueryBatch, Scores
from rowmill.backends.torch.devices import Device
from rowmill.backends.torch.draws import (
    PendingAnswers,
    distinct_queries,
    draw_settings,
    start_draws,
)
from rowmill.backends.torch.graphs import Graphs, Inputs
from rowmill.backends.torch.layout import padded_rows
from rowmill.backends.torch.parameters import DeviceMatrix
from rowmill.backends.torch.penalties import DeviceHistories
from rowmill.backends.torch.plain import PlainKernels, show_overflow
from rowmill.backends.torch.staging import StagingBuffer

_WHOLE_ROWS = 256  # of normalised probes at a time: 156 MB of logits for 152,000 tokens

_LogitsOf = Callable[[DeviceMatrix, list[int]], Tensor]  # for some of a step's queries, by row
_PendingScores = Callable[[], dict[int, Scores]]  # waits, and answers each probe by its row


class OutputHead:
    """The output matrix and the sampler. `cap` is the soft cap on the logits, if any."""

    def __init__(
        self, kernels: PlainKernels, device: Device, matrix: DeviceMatrix, cap: float | None
    ) -> None:
        self._kernels, self._device, self._matrix, self._cap = kernels, device, matrix, cap
        self._histories = DeviceHistories(device)
        self._inputs: dict[int, Tensor] = {}  # of the graphs, by their rows

    def answer(
        self, hidden: Tensor, batch: QueryBatch, adapters: Ints | None, graphs: Graphs | None
    ) -> PendingAnswers:
        """`hidden` is normalised. It and any `adapters` have a row for each query.

        Draws that have no edits, penalties or alternatives run as one of the `graphs`.
        """
        queries, device = batch.queries, self._device
        adapters = adapters if self._matrix.lora else None
        if graphs and queries and adapters is None and not batch.histories:
            distinct = distinct_queries(queries)
            bare = [q for q in distinct if type(q) is Draw and not (q.edits or q.alternatives)]
            if len(bare) == len(distinct):
                return self._draw_in_graph(graphs, hidden, batch, bare)

        def logits(matrix: DeviceMatrix, rows: list[int]) -> Tensor:
            x = hidden if len(rows) == len(queries) else hidden[device.upload(np.array(rows))]
            adapted = adapters is not None and adapters[rows].any()
            own = device.upload(adapters[rows]) if adapters is not None and adapted else None
            return self._logits(x, matrix, own)

        draws = {row: query for row, query in enumerate(queries) if isinstance(query, Draw)}
        probes = {r: q for r, q in enumerate(queries) if isinstance(q, Probe) and not q.normalised}
        whole = {r: q for r, q in enumerate(queries) if isinstance(q, Probe) and q.normalised}
        drawn = self._start_draws(logits, draws, batch) if draws else None
        if drawn and len(draws) == len(queries):
            return drawn
        probed = self._start_probes(logits, probes) if probes else dict
        normalised = self._start_normalised_probes(logits, whole) if whole else dict

        def wait() -> AnswerBatch:
            answers = AnswerBatch([0] * len(queries), [0.0] * len(queries), {})
            if drawn:
                choices = drawn.wait()
                for at, row in enumerate(draws):
                    answers.tokens[row] = choices.tokens[at]
                    answers.logprobs[row] = choices.logprobs[at]
                    if at in choices.others:
                        answers.others[row] = choices.others[at]
            answers.others.update(probed())
            answers.others.update(normalised())
            return answers

        if drawn is None or drawn.tokens is None:
            return PendingAnswers(wait, None)
        places = device.upload(np.array(list(draws), np.int64))  # index_copy_ takes no int32
        tokens = drawn.tokens.new_zeros(len(queries)).index_copy_(0, places, drawn.tokens)
        return PendingAnswers(wait, tokens)

    def _start_draws(
        self, logits: _LogitsOf, draws: Mapping[int, Draw], batch: QueryBatch
    ) -> PendingAnswers:
        """The answers are numbered by their place among the draws, not by row."""
        rows = list(draws)
        scores = raw = logits(self._matrix, rows)
        if batch.histories:
            own = {at: batch.histories[r] for at, r in enumerate(rows) if r in batch.histories}
            self._histories.penalise(scores := raw.clone(), own)
        uniforms = np.asarray(batch.uniforms)[rows]
        return start_draws(self._kernels, self._device, raw, scores, list(draws.values()), uniforms)

    def _start_probes(self, logits: _LogitsOf, probes: Mapping[int, Probe]) -> _PendingScores:
        """Multiplies by only the rows of the head that some probe asks for."""
        few = distinct_queries(list(probes.values()))
        wanted = sorted({token for probe in few for token in probe.tokens})
        matrix = self._matrix.rows(self._device.upload(np.array(wanted, np.int64)))
        fetched = self._device.download([logits(matrix, list(probes))])

        def wait() -> dict[int, Scores]:
            column = {token: index for index, token in enumerate(wanted)}
            picks = {id(probe): [column[token] for token in probe.tokens] for probe in few}
            return {
                row: Scores(tuple(map(values.__getitem__, picks[id(probe)])))
                for (row, probe), values in zip(probes.items(), fetched()[0].tolist(), strict=True)
            }

        return wait

    def _start_normalised_probes(
        self, logits: _LogitsOf, probes: Mapping[int, Probe]
    ) -> _PendingScores:
        upload, rows, blocks = self._device.upload, list(probes), []
        for start in range(0, len(rows), _WHOLE_ROWS):
            block = rows[start : start + _WHOLE_ROWS]
            owners = np.arange(len(block)).repeat([len(probes[row].tokens) for row in block])
            columns = np.concatenate([probes[row].tokens for row in block])
            every = logits(self._matrix, block).log_softmax(dim=1)
            blocks.append(every[upload(owners), upload(columns)])
        fetched = self._device.download([torch.cat(blocks)])

        def wait() -> dict[int, Scores]:
            logprobs = iter(fetched()[0].tolist())
            return {
                row: Scores(tuple(islice(logprobs, len(probe.tokens))))
                for row, probe in probes.items()
            }

        return wait

    def _logits(self, x: Tensor, matrix: DeviceMatrix, adapters: Tensor | None = None) -> Tensor:
        exact = matrix.values.dtype == torch.float32
        y = self._kernels.product(x.float() if exact else x, matrix, torch.float32)
        if matrix.lora and adapters is not None:
            self._kernels.adapt(x, matrix.lora, adapters, y)
        if not self._cap:
            return y
        y = show_overflow(y) if x.dtype == torch.float16 else y
        return self._kernels.activate(y, "soft_cap", self._cap)

    def _draw_in_graph(
        self, graphs: Graphs, hidden: Tensor, batch: QueryBatch, distinct: list[Draw]
    ) -> PendingAnswers:
        """Its rows of padding draw from whatever an earlier step left there."""
        count, rows = len(hidden), padded_rows(len(hidden))
        if rows not in self._inputs:
            self._inputs[rows] = hidden.new_zeros(rows, hidden.shape[1])
        x, vocabulary = self._inputs[rows], len(self._matrix.values)

        def prepare(_: Inputs) -> None:
            x[:count].copy_(hidden)

        def work(inputs: Inputs) -> tuple[Tensor, ...]:
            logits = self._logits(x, self._matrix)
            picked = self._kernels.draw(logits, logits, inputs["draws"])
            return picked.tokens, picked.logprobs

        draws = cast(Sequence[Draw], batch.queries)
        staged = StagingBuffer(
            draws=draw_settings(draws, distinct, batch.uniforms, rows, vocabulary)
        )
        results = graphs.run(work, rows, staged, prepare)
        fetched = self._device.download(results)

        def wait() -> AnswerBatch:
            tokens, logprobs = (array[:count].tolist() for array in fetched())
            return AnswerBatch(tokens, logprobs, {})

        return PendingAnswers(wait, results[0])


def choose(
    kernels: PlainKernels, device: Device, logits: Tensor, draws: Sequence[Draw]
) -> list[Answer]:
    """Draws a token from each row, and waits for the choices."""
    uniforms = [draw.uniform for draw in draws]
    answers = start_draws(kernels, device, logits, logits, draws, uniforms).wait()
    return [answers[row] for row in range(len(draws))]
