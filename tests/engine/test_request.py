import pytest

from rowmill.engine.request import Sampling
from rowmill.errors import RefusedError


@pytest.mark.parametrize(
    "fields",
    [
        {"max_new_tokens": -1},
        {"min_p": 1.5},
        {"max_new_tokens": 2.5},
        {"min_new_tokens": 300},
        {"temperature": float("nan")},
        {"top_p": 1.1},
        {"top_k": True},
        {"n": 100_000},
        {"stop": ("",)},
    ],
)
def test_a_bad_setting_is_refused_by_name(fields):
    with pytest.raises(RefusedError, match=next(iter(fields))):
        Sampling(**fields)
