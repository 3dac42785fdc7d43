"""How doubtful a row the proxy may answer, so that the file keeps its agreement.

Put all the mistakes that the proxy would make in order, the least doubtful first. The threshold is
the doubt of the first tested mistake after k, and the proxy answers the untested rows below it. It
then makes more than B mistakes only if at most k of the first B + k + 1 were tested. The tested
rows are a uniform draw, so that chance is hypergeometric, whatever the file and the proxy are. k is
the largest for which it is at most RISK, and is fixed before any answer is seen. So there is one
test, where trying thresholds in turn would need a correction.
"""

import math
import sys
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass

from rowmill.jobs.proxy.sampling import RowSample

RISK = 0.05


@dataclass(frozen=True)
class Threshold:
    doubt: float  # the proxy answers rows of less
    bound: float  # the agreement is at least this, but for RISK
    expected: float  # the agreement that the test points to


def set_threshold(draw: RowSample, mistakes: Sequence[float], agreement: float) -> Threshold:
    """`mistakes` has the doubt of each tested row on which the proxy is wrong."""
    tested = len(draw.tested)

    def is_safe(seen: int, made: int) -> bool:
        return _chance(seen, seen + made + 1, tested, draw.pool) <= RISK

    allowed = math.floor((1 - agreement) * draw.rows + 1e-9)
    most = bisect_left(range(tested + 1), True, key=lambda k: not is_safe(k, allowed)) - 1
    if most < 0:
        return Threshold(0.0, 1.0, 1.0)
    doubt = min([*sorted(mistakes)[most : most + 1], sys.float_info.max])  # JSON has no infinity
    made = bisect_left(range(allowed), True, key=lambda b: is_safe(min(most, len(mistakes)), b))
    expected = sum(each < doubt for each in mistakes) * (draw.pool - tested) / tested
    return Threshold(doubt, 1 - made / draw.rows, 1 - expected / draw.rows)


def _chance(most: int, marked: int, drawn: int, pool: int) -> float:
    """That a draw without replacement holds at most `most` of the `marked` rows."""
    if marked > pool:
        return 0.0  # there are not so many
    whole = _log_choose(pool, drawn)
    return math.fsum(
        math.exp(_log_choose(marked, k) + _log_choose(pool - marked, drawn - k) - whole)
        for k in range(max(0, drawn + marked - pool), min(most, marked, drawn) + 1)
    )


def _log_choose(n: int, k: int) -> float:
    return math.lgamma(n + 1) - math.lgamma(k + 1) - math.lgamma(n - k + 1)
