"""Seeded damage to good inputs. ROWMILL_FUZZ=100 tries a hundred times as many cases."""

import os
import random
import tracemalloc

MOST_BYTES = 200 * 2**20
ODD_VALUES = [None, 0, -1, 1, 3, 2**24, 2**40, 0.5, float("nan"), True, "x", [], [0], ["x"] * 99]
ODD_JSON = [*ODD_VALUES, 2**31, 2**63, 2**64, 10**30, 1e308, float("inf"), "", "\ud800", {}, [[]]]
ODD_TEXTS = [
    *"{}[]\"'\\:,#&*!|>%@-? \t\n\r\0\x1b\x85\ufeff\u2028é\U0001f9ed",
    "<|im_end|>",
    "9" * 5000,
]


def fuzz(attempt, count):
    """The outcomes of `attempt`, which takes a generator. A failure names its seed."""
    outcomes = []
    tracemalloc.start()
    try:
        for seed in range(count * int(os.environ.get("ROWMILL_FUZZ", 1))):
            tracemalloc.reset_peak()
            try:
                outcomes.append(attempt(random.Random(seed)))
                assert tracemalloc.get_traced_memory()[1] < MOST_BYTES
            except BaseException as error:
                error.add_note(f"The seed was {seed}.")
                raise
    finally:
        tracemalloc.stop()
    return set(outcomes)


def damaged(draw, whole, pieces):
    """Text or bytes, with a few stretches dropped, repeated, moved or replaced by `pieces`."""
    for _ in range(draw.choice([1, 1, 1, 2, 5])):
        at, other = (draw.randint(0, len(whole)) for _ in range(2))
        end = at + draw.choice([0, 0, 1, 1, 4, 20])
        piece = draw.choice([whole[:0], whole[other : other + 20], *draw.choices(pieces, k=4)])
        whole = (
            whole[:at]
            + piece * draw.choice([1] * 12 + [2, 3000 // (len(piece) or 1)])
            + whole[end:]
        )
    return whole


def disturbed(draw, value):
    """A copy of a JSON value, with one part of it dropped or made odd."""
    if not value or not isinstance(value, dict | list) or draw.random() < 0.05:
        return draw.choice(ODD_JSON)
    value = value.copy()
    place = draw.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if draw.random() < 0.1:
        del value[place]
    else:
        value[place] = disturbed(draw, value[place])
    return value
