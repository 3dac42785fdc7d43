"""Choosing a token in NumPy: the meaning of a Draw, which every faster sampler is held to."""

import numpy as np

from rowmill.backends.step import Candidate, Choice, Draw, Edits, Probe, Scores
from rowmill.backends.weights import Floats


def edited(logits: Floats, edits: Edits) -> Floats:
    logits = logits.copy()
    seen, penalty = logits[edits.penalised], np.float32(edits.penalty)
    logits[edits.penalised] = np.where(seen > 0, seen / penalty, seen * penalty)
    logits[edits.biased] += edits.bias
    if edits.allowed is not None:
        bits = np.unpackbits(edits.allowed.view(np.uint8), count=len(logits), bitorder="little")
        logits[bits == 0] = -np.inf
    return logits


def likeliest(logits: Floats, count: int, log_total: float) -> tuple[Candidate, ...]:
    """The `count` likeliest tokens; among equals, the lowest id comes first."""
    count = min(count, len(logits))
    if count == 0:
        return ()
    tokens = np.flatnonzero(logits >= np.partition(logits, -count)[-count])
    tokens = tokens[np.argsort(-logits[tokens], kind="stable")[:count]]
    return tuple(Candidate(int(t), float(logits[t]) - log_total) for t in tokens)


def probe(logits: Floats, query: Probe) -> Scores:
    log_total = np.logaddexp.reduce(logits.astype(np.float64)) if query.normalised else 0.0
    return Scores(tuple((logits[list(query.tokens)].astype(np.float64) - log_total).tolist()))


def choose(logits: Floats, draw: Draw) -> Choice:
    if not np.isfinite(logits).all():
        return Choice(0, np.nan)
    log_total = float(np.logaddexp.reduce(logits.astype(np.float64)))
    scores = logits if draw.edits is None else edited(logits, draw.edits)
    if scores.max() == -np.inf:
        return Choice(0, -np.inf)
    token = int(scores.argmax()) if draw.temperature == 0 else sample(scores, draw)
    alternatives = likeliest(logits, draw.alternatives, log_total)
    return Choice(token, float(logits[token]) - log_total, alternatives)


def sample(scores: Floats, draw: Draw) -> int:
    with np.errstate(over="ignore"):
        mass = np.exp((scores.astype(np.float64) - scores.max()) / draw.temperature)
    mass[mass < draw.min_p] = 0
    if 0 < draw.top_k < len(mass):
        mass[mass < np.partition(mass, -draw.top_k)[-draw.top_k]] = 0
    if draw.top_p < 1:
        ranked = np.sort(mass)[::-1]
        running = ranked.cumsum()
        mass[mass < ranked[np.searchsorted(running, draw.top_p * running[-1])]] = 0
    running = mass.cumsum()
    return int(np.searchsorted(running, draw.uniform * running[-1], side="right"))
