"""A chosen token. It stands apart so that a process with no engine needs no NumPy."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Candidate:
    token: int
    logprob: float


@dataclass(frozen=True, slots=True)
class Choice:
    """Answers a Draw. Log-probabilities are the model's own, before edits and temperature.

    `logprob` is not finite if the logits were not, or if the edits left no token.
    """

    token: int
    logprob: float
    alternatives: tuple[Candidate, ...] = ()  # likeliest first
