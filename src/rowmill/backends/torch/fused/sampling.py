"""Draws a token for each row in one kernel, with no sort.

Top-k and top-p each ask for the highest threshold that enough of the row still passes. A token's
mass lies in [0, 1], where floats order as their bits do, so thirty halvings find it exactly.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rowmill.backends.torch.layout import power_of_two
from rowmill.backends.torch.plain import SampledTokens
from rowmill.backends.torch.staging import Tensors

BLOCK = 8192  # 16 warps, with 16 logits to a thread
_ONE = tl.constexpr(0x3F800000)  # the bits of 1.0


@triton.jit
def _mass(row, tokens, best, temperature, floor, VOCABULARY: tl.constexpr):
    """Of the tokens whose mass has at least the bits `floor`; zero for the others."""
    scores = tl.load(row + tokens, mask=tokens < VOCABULARY, other=float("-inf"))
    mass = tl.exp((scores - best) / temperature)
    return tl.where(mass.to(tl.int32, bitcast=True) >= floor, mass, 0.0)


@triton.jit
def _passing(
    row, best, temperature, floor,
    COUNTED: tl.constexpr, VOCABULARY: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """The number of the tokens that pass `floor`, or else their mass."""
    total = tl.zeros([BLOCK], tl.float32)
    for first in range(0, VOCABULARY, BLOCK):
        mass = _mass(row, first + tl.arange(0, BLOCK), best, temperature, floor, VOCABULARY)
        if COUNTED:
            total += tl.where(mass > 0, 1.0, 0.0)
        else:
            total += mass
    return tl.sum(total, 0)


@triton.jit
def _highest_floor(
    row, best, temperature, low, goal,
    COUNTED: tl.constexpr, VOCABULARY: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    high = tl.full([], _ONE + 1, tl.int32)
    while high - low > 1:
        middle = low + (high - low) // 2
        passing = _passing(row, best, temperature, middle, COUNTED, VOCABULARY, BLOCK)
        low = tl.where(passing >= goal, middle, low)
        high = tl.where(passing >= goal, high, middle)
        if COUNTED:  # exactly k pass, so a higher floor could keep no other set
            high = tl.where(passing == goal, low, high)
    return low


@triton.jit
def _pick(row, best, temperature, floor, goal, VOCABULARY: tl.constexpr, BLOCK: tl.constexpr):
    """The first token at which the running mass exceeds `goal`, or the last that has any."""
    first = tl.full([], 0, tl.int32)
    before = tl.full([], 0.0, tl.float32)
    # Only the block that holds the goal needs a scan. The others are summed.
    block = tl.full([], 0, tl.int32)
    ahead = tl.full([], 0.0, tl.float32)
    while (first < VOCABULARY) & (before <= goal):
        mass = _mass(row, first + tl.arange(0, BLOCK), best, temperature, floor, VOCABULARY)
        total = tl.sum(mass, 0)
        block = tl.where(total > 0, first, block)
        ahead = tl.where(total > 0, before, ahead)
        before += total
        first += BLOCK
    tokens = block + tl.arange(0, BLOCK)
    mass = _mass(row, tokens, best, temperature, floor, VOCABULARY)
    beyond = (mass > 0) & (ahead + tl.cumsum(mass, 0) > goal)
    last = tl.max(tl.where(mass > 0, tokens, 0), 0)
    return tl.min(tl.where(beyond, tokens, last), 0)


@triton.jit
def _draw(
    logits, scores, temperatures, uniforms, top_ks, top_ps, min_ps, chosen, logprobs, log_totals,
    VOCABULARY: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    index = tl.program_id(0)
    raw = logits + index.to(tl.int64) * VOCABULARY
    row = scores + index.to(tl.int64) * VOCABULARY

    # Each lane keeps its own best score, and its own share of the raw logits' total.
    bests = tl.full([BLOCK], float("-inf"), tl.float32)
    places = tl.zeros([BLOCK], tl.int32)
    tops = tl.full([BLOCK], -3e38, tl.float32)
    totals = tl.zeros([BLOCK], tl.float32)
    for first in range(0, VOCABULARY, BLOCK):
        tokens = first + tl.arange(0, BLOCK)
        inside = tokens < VOCABULARY
        score = tl.load(row + tokens, mask=inside, other=float("-inf"))
        logit = tl.load(raw + tokens, mask=inside, other=0.0)
        places = tl.where(score > bests, tokens, places)
        bests = tl.where(score > bests, score, bests)
        rises = inside & (logit > tops)
        ratio = tl.exp(-tl.abs(logit - tops))
        folded = tl.where(rises, totals * ratio + 1, totals + ratio)
        folded = tl.where(tl.abs(logit) < float("inf"), folded, float("nan"))
        totals = tl.where(inside, folded, totals)
        tops = tl.where(rises, logit, tops)
    top = tl.max(tops, 0)
    log_total = top + tl.log(tl.sum(totals * tl.exp(tops - top), 0))  # NaN if any is not finite
    best = tl.max(bests, 0)
    sound = (log_total == log_total) & (best > float("-inf"))
    token = tl.where(sound, tl.min(tl.where(bests == best, places, VOCABULARY), 0), 0)

    if temperatures is not None:
        temperature = tl.load(temperatures + index)
        if sound & (temperature > 0):
            floor = tl.full([], 0, tl.int32)
            if top_ks is not None:
                floor = tl.load(min_ps + index).to(tl.int32, bitcast=True)
                top_k = tl.load(top_ks + index)
                top_p = tl.load(top_ps + index)
                if top_k < VOCABULARY:
                    floor = _highest_floor(
                        row, best, temperature, floor, top_k.to(tl.float32), True, VOCABULARY, BLOCK
                    )
                if top_p < 1:
                    kept = top_p * _passing(row, best, temperature, floor, False, VOCABULARY, BLOCK)
                    floor = _highest_floor(
                        row, best, temperature, floor, kept, False, VOCABULARY, BLOCK
                    )
            total = _passing(row, best, temperature, floor, False, VOCABULARY, BLOCK)
            goal = tl.load(uniforms + index) * total
            token = _pick(row, best, temperature, floor, goal, VOCABULARY, BLOCK)

    logprob = tl.where(best > float("-inf"), tl.load(raw + token), float("-inf")) - log_total
    tl.store(chosen + index, token)
    tl.store(logprobs + index, logprob)
    tl.store(log_totals + index, log_total)


def draw(logits: Tensor, scores: Tensor, draws: Tensors) -> SampledTokens:
    rows, vocabulary = logits.shape
    tokens = logits.new_empty(rows, dtype=torch.int32)
    picked = SampledTokens(tokens, logits.new_empty(rows), logits.new_empty(rows))
    block = min(BLOCK, power_of_two(vocabulary))
    settings = (draws.get(name) for name in ("temperature", "uniform", "top_k", "top_p", "min_p"))
    _draw[(rows,)](
        logits, scores, *settings, picked.tokens, picked.logprobs, picked.log_totals,
        vocabulary, block, num_warps=max(1, block // 512),
    )  # fmt: skip
    return picked
