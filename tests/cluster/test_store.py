"""A Prompt engine whose step hangs."""

import threading
from contextlib import closing

import pytest
from support.serving import eventually

from rowmill.cluster.store import PromptStore
from rowmill.engine.request import Request, Sampling
from rowmill.errors import PromptError


def prompt(key):
    return [Request(key, (5, 6, 7), Sampling(1), hold=True)]


def test_a_stuck_step_turns_decoders_away_until_it_ends(driver, monkeypatch):
    freed, step = threading.Event(), driver.engine.step
    monkeypatch.setattr(driver.engine, "step", lambda: freed.wait(60) and step())
    with closing(PromptStore([driver], 60, step_timeout=0.05)) as store:
        [ticket] = store.start(prompt(1))
        eventually(lambda: store.stuck)
        for call in (lambda: store.find(1), lambda: store.start(prompt(2))):
            with pytest.raises(PromptError, match="finished no step"):
                call()
        freed.set()
        assert ticket.result.result().error is None
        eventually(lambda: not store.stuck)
        assert store.find(1).pages().result()
