"""Answers a step's queries on the device, so that only a few numbers a row come back."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from rowmill.backends.step import Answer, Candidate, Choice, Draw, Ints, Probe, Query, Scores
from rowmill.backends.torch.devices import Device
from rowmill.backends.torch.parameters import DeviceMatrix
from rowmill.backends.torch.plain import PlainKernels
from rowmill.backends.torch.staging import Arrays, StagingBuffer, Tensors

_LEAST_TEMPERATURE = 1e-30  # well inside float32
_BLOCK_ROWS = 32  # of masks and of alternatives, whose temporaries are several times the logits
_WHOLE_ROWS = 256  # of normalised probes at a time: 156 MB of logits for 152,000 tokens


@dataclass(frozen=True)
class PendingAnswers:
    wait: Callable[[], list[Answer]]
    tokens: Tensor | None  # [queries], on the device: what each Draw chose


def answer_queries(
    kernels: PlainKernels,
    device: Device,
    head: DeviceMatrix,
    hidden: Tensor,
    queries: Sequence[Query],
    adapters: Ints,
    cap: float | None = None,
) -> PendingAnswers:
    """`hidden` is normalised. It and `adapters` have a row for each query. `cap` is the logits'."""

    def logits(matrix: DeviceMatrix, rows: list[int]) -> Tensor:
        x = hidden if len(rows) == len(queries) else hidden[device.upload(np.array(rows))]
        exact = matrix.values.dtype == torch.float32
        y = kernels.product(x.float() if exact else x, matrix, torch.float32)
        if matrix.lora and adapters[rows].any():
            kernels.adapt(x, matrix.lora, device.upload(adapters[rows]), y)
        return kernels.activate(y, "soft_cap", cap) if cap else y

    draws = {row: query for row, query in enumerate(queries) if isinstance(query, Draw)}
    probes = {r: q for r, q in enumerate(queries) if isinstance(q, Probe) and not q.normalised}
    whole = {r: q for r, q in enumerate(queries) if isinstance(q, Probe) and q.normalised}
    tokens = choices = probed = None
    if draws:
        tokens, choices = choose(kernels, device, logits(head, list(draws)), list(draws.values()))
        if probes or whole:
            rows = device.upload(np.array(list(draws)))
            tokens = tokens.new_zeros(len(queries)).index_copy_(0, rows, tokens)
    wanted = sorted({token for probe in probes.values() for token in probe.tokens})
    if probes:
        few = head.rows(device.upload(np.array(wanted, np.int64)))
        probed = device.download([logits(few, list(probes))])
    blocks = []
    for start in range(0, len(whole), _WHOLE_ROWS):
        block = list(whole)[start : start + _WHOLE_ROWS]
        owners = np.arange(len(block)).repeat([len(whole[row].tokens) for row in block])
        columns = np.concatenate([whole[row].tokens for row in block])
        every = logits(head, block).log_softmax(dim=1)
        blocks.append(every[device.upload(owners), device.upload(columns)])
    normalised = device.download([torch.cat(blocks)]) if blocks else None

    def wait() -> list[Answer]:
        answers: dict[int, Answer] = dict(zip(draws, choices(), strict=True)) if choices else {}
        if probed:
            column = {token: index for index, token in enumerate(wanted)}
            for (row, probe), values in zip(probes.items(), probed()[0].tolist(), strict=True):
                answers[row] = Scores(tuple(values[column[token]] for token in probe.tokens))
        if normalised:
            logprobs = iter(normalised()[0].tolist())
            for row, probe in whole.items():
                answers[row] = Scores(tuple(islice(logprobs, len(probe.tokens))))
        return [answers[row] for row in range(len(queries))]

    return PendingAnswers(wait, tokens)


def choose(
    kernels: PlainKernels, device: Device, logits: Tensor, draws: Sequence[Draw]
) -> tuple[Tensor, Callable[[], list[Choice]]]:
    """The chosen tokens on the device, and a call that waits for the choices."""
    vocabulary = logits.shape[1]
    ranked = [row for row, draw in enumerate(draws) if draw.alternatives]
    sent = StagingBuffer(
        draws=_settings(draws, vocabulary),
        edits=_edits(draws, vocabulary),
        ranked={"rows": np.array(ranked, np.int32)},
    ).send(device)
    scores = _edited(logits, sent["edits"]) if sent["edits"] else logits
    picked = kernels.draw(logits, scores, sent["draws"])
    results = [picked.tokens, picked.logprobs]
    if ranked:
        count = min(vocabulary, max(draw.alternatives for draw in draws))
        rows = sent["ranked"]["rows"]
        best = torch.cat([_likeliest(logits[r], count) for r in rows.tensor_split(_cuts(rows))])
        results += [best, logits[rows[:, None], best] - picked.log_totals[rows, None]]
    fetched = device.download(results)

    def wait() -> list[Choice]:
        tokens, logprobs, *others = (array.tolist() for array in fetched())
        choices = list(map(Choice, tokens, logprobs))
        for row, ids, values in zip(ranked, *others, strict=True):
            if math.isfinite(logprobs[row]):
                alternatives = tuple(map(Candidate, ids[: draws[row].alternatives], values))
                choices[row] = Choice(tokens[row], logprobs[row], alternatives)
        return choices

    return picked.tokens, wait


def _settings(draws: Sequence[Draw], vocabulary: int) -> Arrays:
    if not any(draw.temperature for draw in draws):
        return {}
    temperatures = [d.temperature and max(d.temperature, _LEAST_TEMPERATURE) for d in draws]
    settings: Arrays = {
        "temperature": np.array(temperatures, np.float32),
        "uniform": np.array([draw.uniform for draw in draws], np.float32),
    }
    if any(d.temperature and (d.top_k or d.top_p < 1 or d.min_p) for d in draws):
        settings["min_p"] = np.array([d.min_p or 0 for d in draws], np.float32)  # never -0.0
        settings["top_k"] = np.array([min(d.top_k or vocabulary, vocabulary) for d in draws])
        settings["top_p"] = np.array([draw.top_p for draw in draws], np.float32)
    return settings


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


def _edited(logits: Tensor, edits: Tensors) -> Tensor:
    scores = logits.clone()
    if "penalised" in edits:
        at, penalty = (edits["penalised rows"], edits["penalised"]), edits["penalty"]
        seen = scores[at]
        scores[at] = torch.where(seen > 0, seen / penalty, seen * penalty)
    if "biased" in edits:
        scores[edits["biased rows"], edits["biased"]] += edits["bias"]
    if "masks" in edits:
        shifts = torch.arange(32, dtype=torch.int32, device=logits.device)
        cuts = _cuts(edits["masks"])
        blocks = edits["masked rows"].tensor_split(cuts), edits["masks"].tensor_split(cuts)
        for rows, words in zip(*blocks, strict=True):
            bits = ((words[:, :, None] >> shifts) & 1).flatten(1)[:, : logits.shape[1]]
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
