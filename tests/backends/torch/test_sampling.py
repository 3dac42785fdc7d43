import math

import numpy as np
import pytest
import torch
from support.torch_backend import DEVICE

from rowmill.backends import sampling
from rowmill.backends.protocol import Shape
from rowmill.backends.step import Draw, Edits
from rowmill.backends.torch.devices import open_device
from rowmill.backends.torch.plain import PlainKernels
from rowmill.backends.torch.queries import choose

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, in the interpreter

SIZE = 300
NONE = np.zeros(0, np.int32)


@pytest.fixture
def check(triton, monkeypatch):
    """Asserts that each row gets the reference's choice, and returns the tokens."""
    shape, device = Shape(1, 8, 1, 1, 8, SIZE, 16), open_device(DEVICE)
    kernels = PlainKernels(shape, 16)
    if triton:
        from rowmill.backends.torch.fused import sampling as kernel
        from rowmill.backends.torch.fused.kernels import TritonKernels

        kernels = TritonKernels(shape, 16, 1)

    def check(rows, draws):
        if triton and len(rows[0]) == SIZE:
            monkeypatch.setattr(kernel, "BLOCK", 256)  # a whole block and a part of one
        with device.active():
            logits = torch.tensor(np.array(rows, np.float32), device=DEVICE)
            choices = choose(kernels, device, logits, draws)
        for got, row, draw in zip(choices, rows, draws, strict=True):
            expected = sampling.choose(np.array(row, np.float32), draw)
            assert flat(got) == pytest.approx(flat(expected), abs=1e-4, nan_ok=True), draw
        return [choice.token for choice in choices]

    return check


def flat(choice):
    return [value for c in (choice, *choice.alternatives) for value in (c.token, c.logprob)]


def random_rows(count, size=SIZE):
    return np.random.default_rng(count).normal(0, 2, (count, size))


def test_rows_with_different_settings_each_get_the_reference_choice(check):
    settings = [(0, 0, 1), (1, 0, 1), (0.6, 20, 1), (1.3, 0, 0.8), (2, 50, 0.6), (1, 9999, 1)]
    draws = [
        Draw(*s, uniform=u, alternatives=i) for i, s in enumerate(settings) for u in (0.2, 0.97)
    ]
    assert len(set(check(random_rows(len(draws)), draws))) > 6


def test_min_p_applies_after_the_temperature_and_before_top_p(check):
    rows = np.full((4, SIZE), -50.0)
    rows[:, [10, 20, 30]] = np.log([0.5, 0.3, 0.2])
    settings = [(1, 1, 0.5), (2, 1, 0.5), (1, 0.6, 0.5), (1, 1, 1)]
    draws = [Draw(heat, 0, top_p, 0.99, min_p=min_p) for heat, top_p, min_p in settings]
    assert check(rows, draws) == [20, 30, 10, 10]


def test_greedy_rows_take_the_first_of_equals(check):
    rows = np.zeros((3, SIZE))
    rows[0, [270, 14, 15]] = rows[1, [299, 260]] = 3
    rows[2] = -5
    assert check(rows, [Draw(alternatives=4)] * 3) == [14, 260, 0]


def test_tied_tokens_pass_a_threshold_together(check):
    rows = np.full((2, SIZE), -1.0)
    rows[:, [3, 100, 280]] = 4
    assert check(rows, [Draw(1, top_k=1, uniform=0.9), Draw(1, top_p=0, uniform=0.5)]) == [280, 100]


def test_the_ends_of_each_range_pick_a_token_that_has_mass(check):
    rows = np.full((4, SIZE), -1000.0)
    rows[:, 20], rows[:, 40] = 1, 2
    last = math.nextafter(1, 0)
    draws = [Draw(1, uniform=0), Draw(1, uniform=last), Draw(1e-300), Draw(1, 5, uniform=last)]
    assert check(rows, draws) == [20, 40, 40, 40]


def test_edits_change_the_choice_and_not_its_logprob(check):
    (row,) = random_rows(1)
    ranked = np.argsort(-row).astype(np.int32)
    allowed = np.zeros(10, np.int32)
    allowed[[1, 9]] = -(2**31), 4
    edits = [
        Edits(ranked[:3], 50.0, NONE, np.zeros(0, np.float32), None),
        Edits(NONE, 1.0, ranked[[0, 9]], np.array([-np.inf, 30], np.float32), None),
        Edits(NONE, 1.0, NONE, np.zeros(0, np.float32), allowed),
        None,
    ]
    tokens = check([row] * 4, [Draw(edits=edit) for edit in edits])
    assert tokens == [ranked[3], ranked[9], max([63, 290], key=row.__getitem__), ranked[0]]


def test_a_row_that_is_not_finite_or_has_no_token_left_fails_alone(check):
    rows = random_rows(5)
    rows[0, 7], rows[1, 299], rows[2, 0] = np.nan, np.inf, -np.inf
    nothing = Edits(NONE, 1.0, NONE, np.zeros(0, np.float32), np.zeros(10, np.int32))
    draws = [Draw(1, 5, 0.9, 0.5, 2, nothing if row == 3 else None) for row in range(5)]
    assert check(rows, draws)[:4] == [0] * 4


def test_a_real_vocabulary_is_sampled(check):
    draws = [Draw(), Draw(0.5, uniform=0.7)]
    if DEVICE != "cpu":  # the interpreter takes seconds for each search
        draws += [Draw(1, 40, 0.9, 0.3), Draw(0.5, 0, 0.5, 0.8, alternatives=3)]
    check(random_rows(len(draws), 151_936 if DEVICE != "cpu" else 20_000), draws)
