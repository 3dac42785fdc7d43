"""How far a model's logits are from those of Transformers in float32, on a passage of the GPL."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from rowmill.backends.protocol import PAGE_SIZE
from rowmill.backends.step import Probe, Scores, Step
from rowmill.engine.engine import Engine
from rowmill.text.tokenizer import Tokenizer

FIRST_CHARACTER, TOKENS = 3000, 640
STEP_TOKENS = 64


@dataclass(frozen=True)
class Divergence:
    mean_kl: float
    same_top: float  # the share of positions whose likeliest token is the same


def passage(tokenizer: Tokenizer, data: Path) -> list[int]:
    return tokenizer.encode((data / "gpl-3.txt").read_text("utf-8")[FIRST_CHARACTER:])[:TOKENS]


def exact_logits(model: str | Path, tokens: list[int]) -> np.ndarray:
    """[tokens, vocabulary]"""
    import torch
    from transformers import AutoModelForCausalLM

    with torch.no_grad():
        exact = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
        return np.asarray(exact(torch.tensor([tokens])).logits[0])


def engine_logits(engine: Engine, tokens: list[int]) -> np.ndarray:
    """Every key and value is read from the cache, so chunks give the bits that decoding would."""
    whole_head = Probe(tuple(range(engine.shape.vocabulary)))
    rows = []
    for start in range(0, TOKENS, STEP_TOKENS):
        stop = start + STEP_TOKENS
        step = Step(
            tokens=np.array(tokens[start:stop], np.int32),
            positions=np.arange(start, stop, dtype=np.int32),
            starts=np.array([0, STEP_TOKENS], np.int32),
            page_tables=np.array([range(TOKENS // PAGE_SIZE)], np.int32),
            adapters=np.zeros(1, np.int32),
            copy_from=np.zeros(0, np.int32),
            copy_to=np.zeros(0, np.int32),
            outputs=np.arange(STEP_TOKENS, dtype=np.int32),
            queries=(whole_head,) * STEP_TOKENS,
        )
        answers = engine.backend.run(step)()
        rows += [np.array(one.logits, np.float32) for one in answers if isinstance(one, Scores)]
    return np.stack(rows)


def divergence(exact: np.ndarray, found: np.ndarray) -> Divergence:
    """A position at a time, since all of them in float64 would take gigabytes."""
    pairs = zip(map(_log_softmax, exact), map(_log_softmax, found), strict=True)
    mean_kl = np.mean([(np.exp(wanted) * (wanted - got)).sum() for wanted, got in pairs])
    return Divergence(float(mean_kl), float(np.mean(exact.argmax(-1) == found.argmax(-1))))


def cached(path: Path, compute: Callable[[], np.ndarray]) -> np.ndarray:
    """An .npy file, which appears whole or not at all."""
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(".partial.npy")
        np.save(partial, compute())
        partial.replace(path)
    return np.asarray(np.load(path))


def _log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits.astype(np.float64) - logits.max()
    return np.asarray(shifted - np.log(np.exp(shifted).sum()))
