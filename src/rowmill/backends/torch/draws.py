"""Draws tokens from logits on the device: each row's settings, its edits and its alternatives."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rowmill.backends.step import AnswerBatch, Candidate, Choice, Draw
from rowmill.backends.torch.devices import Device
from rowmill.backends.torch.plain import PlainKernels
from rowmill.backends.torch.staging import Arrays, StagingBuffer, Tensors

_LEAST_TEMPERATURE = 1e-30  # well inside float32
_BLOCK_ROWS = 32  # of masks and of alternatives, whose temporaries are several times the logits

Q = TypeVar("Q")


@dataclass(frozen=True)
class PendingAnswers:
    wait: Callable[[], AnswerBatch]
    tokens: Tensor | None  # for each query, on the device: what a Draw chose


def distinct_queries(queries: Sequence[Q]) -> list[Q]:
    """By identity, since a step's rows mostly share a few."""
    return list(dict(zip(map(id, queries), queries, strict=True)).values())


def start_draws(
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
        draws=draw_settings(draws, distinct_queries(draws), uniforms, len(draws), vocabulary),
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


def draw_settings(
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
