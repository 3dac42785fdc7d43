import pytest

from rowmill.tasks.statistics import balanced_accuracy, wilson


def test_intervals_are_wilsons_and_a_rare_label_widens_them():
    assert wilson(0.9, 100)[1:] == pytest.approx((0.8256, 0.9448), abs=1e-4)
    even, rare = ([*"a" * n, *"b" * (100 - n)] for n in (50, 96))
    assert balanced_accuracy(rare, ["a"] * 100)[0] == 0.5
    assert balanced_accuracy(rare, rare)[1] < 0.85 < balanced_accuracy(even, even)[1]
