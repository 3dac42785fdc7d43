from itertools import count

from interleaving import interleave


def test_every_other_round_runs_the_contenders_in_reverse():
    places = interleave(dict.fromkeys("abc", count().__next__), rounds=3)
    assert places == {"a": [0, 5, 6], "b": [1, 4, 7], "c": [2, 3, 8]}
