"""Answers a step's queries on the device, so that only a few numbers a row come back."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, TypeVar, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rowmill.backends.step import (
    Answer,
    AnswerBatch,
    Candidate,
    Choice,
    Draw,
    Ints,
    Probe,
    QueryBatch,
    Scores,
)
from rowmill.backends.torch.devices import Device
from rowmill.backends.torch.graphs import Graphs, Inputs
from rowmill.backends.torch.layout import padded_rows
from rowmill.backends.torch.parameters import DeviceMatrix
from rowmill.backends.torch.penalties import DeviceHistories
from rowmill.backends.torch.plain import PlainKernels, show_overflow
from rowmill.backends.torch.staging import Arrays, StagingBuffer, Tensors

_LEAST_TEMPERATURE = 1e-30  # well inside float32
_BLOCK_ROWS = 32  # of masks and of alternatives, whose temporaries are several times the logits
_WHOLE_ROWS = 256  # of normalised probes at a time: 156 MB of logits for 152,000 tokens

Q = TypeVar("Q")


@dataclass(frozen=True)
class PendingAnswers:
    wait: Callable[[], AnswerBatch]
    tokens: Tensor | None  # for each query, on the device: what a Draw chose


class OutputHead:
    """The output matrix and the sampler. `cap` is the logits'."""

    def __init__(
        self,
        kernels: PlainKernels,
        device: Device,
        matrix: DeviceMatrix,
        cap: float | None,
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
        distinct = _distinct(queries)
        adapters = adapters if self._matrix.lora else None
        if graphs and queries and adapters is None and not batch.histories:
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
        drawn = probed = None
        if draws:
            rows = list(draws)
            scores = raw = logits(self._matrix, rows)
            if batch.histories:
                own = {at: batch.histories[r] for at, r in enumerate(rows) if r in batch.histories}
                self._histories.penalise(scores := raw.clone(), own)
            uniforms = np.asarray(batch.uniforms)[rows]
            drawn = _draw(self._kernels, device, raw, scores, list(draws.values()), uniforms)
            if len(draws) == len(queries):
                return drawn
        few = _distinct(list(probes.values()))
        wanted = sorted({token for probe in few for token in probe.tokens})
        if probes:
            matrix = self._matrix.rows(device.upload(np.array(wanted, np.int64)))
            probed = device.download([logits(matrix, list(probes))])
        blocks = []
        for start in range(0, len(whole), _WHOLE_ROWS):
            block = list(whole)[start : start + _WHOLE_ROWS]
            owners = np.arange(len(block)).repeat([len(whole[row].tokens) for row in block])
            columns = np.concatenate([whole[row].tokens for row in block])
            every = logits(self._matrix, block).log_softmax(dim=1)
            blocks.append(every[device.upload(owners), device.upload(columns)])
        normalised = device.download([torch.cat(blocks)]) if blocks else None

        def wait() -> AnswerBatch:
            answers = AnswerBatch([0] * len(queries), [0.0] * len(queries), {})
            if drawn:
                choices = drawn.wait()
                for at, row in enumerate(draws):
                    answers.tokens[row] = choices.tokens[at]
                    answers.logprobs[row] = choices.logprobs[at]
                    if at in choices.others:
                        answers.others[row] = choices.others[at]
            if probed:
                column = {token: index for index, token in enumerate(wanted)}
                picks = {id(probe): [column[token] for token in probe.tokens] for probe in few}
                for (row, probe), values in zip(probes.items(), probed()[0].tolist(), strict=True):
                    answers.others[row] = Scores(tuple(map(values.__getitem__, picks[id(probe)])))
            if normalised:
                logprobs = iter(normalised()[0].tolist())
                for row, probe in whole.items():
                    answers.others[row] = Scores(tuple(islice(logprobs, len(probe.tokens))))
            return answers

        if drawn is None or drawn.tokens is None:
            return PendingAnswers(wait, None)
        places = device.upload(np.array(list(draws), np.int64))  # index_copy_ takes no int32
        tokens = drawn.tokens.new_zeros(len(queries)).index_copy_(0, places, drawn.tokens)
        return PendingAnswers(wait, tokens)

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
        staged = StagingBuffer(draws=_settings(draws, distinct, batch.uniforms, rows, vocabulary))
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
    answers = _draw(kernels, device, logits, logits, draws, [d.uniform for d in draws]).wait()
    return [answers[row] for row in range(len(draws))]


def _distinct(queries: Sequence[Q]) -> list[Q]:
    """By identity, since a step's rows mostly share a few."""
    return list(dict(zip(map(id, queries), queries, strict=True)).values())


def _draw(
    kernels: PlainKernels,
    device: Device,
    logits: Tensor,
    scores: Tensor,
    draws: Sequence[Draw],
    uniforms: Sequence[float] | NDArray[Any],
) -> PendingAnswers:
    """`scores` is `logits`, or a copy with penalties."""
    vocabulary = logits.shape[1]
    ranked = [row for row, draw in enumerate(draws) if draw.alternatives]
    sent = StagingBuffer(
        draws=_settings(draws, _distinct(draws), uniforms, len(draws), vocabulary),
        edits=_edits(draws, vocabulary),
        ranked={"rows": np.array(ranked, np.int32)},
    ).send(device)
    if sent["edits"]:
        scores = _edit(logits.clone() if scores is logits else scores, sent["edits"])
    picked = kernels.draw(logits, scores, sent["draws"])
    results = [picked.tokens, picked.logprobs]
    if ranked:
        count = min(vocabulary, max(draw.alternatives for draw in draws))
        rows = sent["ranked"]["rows"]
        best = torch.cat([_likeliest(logits[r], count) for r in rows.tensor_split(_cuts(rows))])
        results += [best, logits[rows[:, None], best] - picked.log_totals[rows, None]]
    fetched = device.download(results)

    def wait() -> AnswerBatch:
        tokens, logprobs, *others = (array.tolist() for array in fetched())
        answers = AnswerBatch(tokens, logprobs, {})
        for row, ids, values in zip(ranked, *others, strict=True):
            if math.isfinite(logprobs[row]):
                alternatives = tuple(map(Candidate, ids[: draws[row].alternatives], values))
                answers.others[row] = Choice(tokens[row], logprobs[row], alternatives)
        return answers

    return PendingAnswers(wait, picked.tokens)


def _settings(
    draws: Sequence[Draw],
    distinct: Sequence[Draw],
    uniforms: Sequence[float] | NDArray[Any],
    rows: int,
    vocabulary: int,
) -> Arrays:
    """For `rows` rows, of which those past the draws are padding."""
    if not any(draw.temperature for draw in distinct):
        return {}
    temperatures = [d.temperature and max(d.temperature, _LEAST_TEMPERATURE) for d in distinct]
    settings: Arrays = {"temperature": np.array(temperatures, np.float32)}
    if any(d.temperature and (d.top_k or d.top_p < 1 or d.min_p) for d in distinct):
        settings["min_p"] = np.array([d.min_p or 0 for d in distinct], np.float32)  # never -0.0
        settings["top_k"] = np.array([min(d.top_k or vocabulary, vocabulary) for d in distinct])
        settings["top_p"] = np.array([draw.top_p for draw in distinct], np.float32)
    which, drawn = np.zeros(rows, np.intp), np.zeros(rows, np.float32)
    if len(distinct) > 1:
        place = {id(draw): at for at, draw in enumerate(distinct)}
        which[: len(draws)] = list(map(place.__getitem__, map(id, draws)))
    drawn[: len(draws)] = uniforms
    return {name: values[which] for name, values in settings.items()} | {"uniform": drawn}


def _edits(draws: Sequence[Draw], vocabulary: int) -> Arrays:
    edits = {row: draw.edits for row, draw in enumerate(draws) if draw.edits is not None}
    arrays: Arrays = {}
    if any(counts := [len(edit.penalised) for edit in edits.values()]):
        arrays["penalised rows"] = np.repeat(list(edits), counts)
        arrays["penalised"] = np.concatenate([edit.penalised for edit in edits.values()])
        arrays["penalty"] = np.repeat([float(edit.penalty) for edit in edits.values()], counts)
    if any(counts := [len(edit.biased) for edit in edits.values()]):
        arrays["biased rows"] = np.repeat(list(edits), counts)
        arrays["biased"] = np.concatenate([edit.biased for edit in edits.values()])
        arrays["bias"] = np.concatenate([edit.bias for edit in edits.values()])
    if masks := {row: edit.allowed for row, edit in edits.items() if edit.allowed is not None}:
        arrays["masked rows"] = np.array(list(masks))
        arrays["masks"] = words = np.zeros((len(masks), -(-vocabulary // 32)), np.int32)
        for row, mask in zip(words, masks.values(), strict=True):
            row[: len(mask)] = mask[: len(row)]
    return arrays


def _edit(scores: Tensor, edits: Tensors) -> Tensor:
    if "penalised" in edits:
        at, penalty = (edits["penalised rows"], edits["penalised"]), edits["penalty"]
        seen = scores[at]
        scores[at] = torch.where(seen > 0, seen / penalty, seen * penalty)
    if "biased" in edits:
        scores[edits["biased rows"], edits["biased"]] += edits["bias"]
    if "masks" in edits:
        shifts = torch.arange(32, dtype=torch.int32, device=scores.device)
        cuts = _cuts(edits["masks"])
        blocks = edits["masked rows"].tensor_split(cuts), edits["masks"].tensor_split(cuts)
        for rows, words in zip(*blocks, strict=True):
            bits = ((words[:, :, None] >> shifts) & 1).flatten(1)[:, : scores.shape[1]]
            scores[rows] = scores[rows].masked_fill_(bits == 0, -torch.inf)
    return scores


def _likeliest(logits: Tensor, count: int) -> Tensor:
    """topk leaves the order of equals open, so rank by a logit's bits and then by its token."""
    bits = (logits + 0.0).view(torch.int32).long()  # adding zero turns -0.0 into 0.0
    rising = torch.where(bits < 0, bits ^ 0x7FFFFFFF, bits)
    keys = rising * 2**32 - torch.arange(logits.shape[1], device=logits.device)
    return keys.topk(count, dim=1).indices


def _cuts(rows: Tensor) -> list[int]:
    return list(range(_BLOCK_ROWS, len(rows), _BLOCK_ROWS))
