from collections import Counter

from rowmill.engine.request import Request
from rowmill.executors import routing
from rowmill.executors.routing import Router

BOTH = [0, 1]
DOCUMENT = tuple(range(2048))


def test_a_short_shared_prefix_does_not_pile_requests_on_one_worker():
    router = Router(2)
    slots = Counter(router.assign(Request(i, (*range(40), i)), BOTH) for i in range(50))
    assert slots == {0: 25, 1: 25}


def test_a_long_prefix_keeps_its_worker_until_that_is_far_busier():
    router = Router(2)
    slots = [router.assign(Request(i, DOCUMENT), BOTH) for i in range(40)]
    assert slots == [0] * 32 + [1] * 8


def test_another_adapter_or_a_restart_makes_a_prefix_cold():
    router = Router(2)
    assert router.assign(Request(0, DOCUMENT), BOTH) == 0
    assert router.assign(Request(1, DOCUMENT, adapter="a"), BOTH) == 1
    router.release(Request(1, DOCUMENT, adapter="a"), 1)
    router.forget(0)
    assert router.assign(Request(2, DOCUMENT), BOTH) == 1


def test_old_prefixes_are_forgotten(monkeypatch):
    monkeypatch.setattr(routing, "REMEMBERED_BLOCKS", len(DOCUMENT) // routing.BLOCK)
    router = Router(2)
    router.assign(Request(0, DOCUMENT), [0])
    router.assign(Request(1, DOCUMENT[::-1]), [0])
    assert router.assign(Request(2, DOCUMENT), BOTH) == 1
