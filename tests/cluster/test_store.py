"""A Prompt engine whose step hangs or fails."""

import threading
from contextlib import closing

import pytest
from support.serving import eventually

from rowmill.cluster.driver import Driver
from rowmill.cluster.store import PromptStore
from rowmill.engine.request import Request, Sampling
from rowmill.engine.settings import EngineSettings
from rowmill.errors import PromptError


@pytest.fixture
def driver(tiny_model):
    with closing(Driver(EngineSettings(str(tiny_model), threads=1, cache_memory=2**22))) as driver:
        yield driver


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


def test_a_failed_step_fails_its_requests_and_the_engine_goes_on(driver, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(driver.engine.backend, "run", lambda _: 1 / 0)
        assert "ZeroDivisionError" in driver.start(prompt(1))[0].result.result().error
    assert driver.stats.held_pages == 0
    assert driver.start(prompt(2))[0].result.result().error is None


def test_a_request_after_closing_fails_at_once(driver):
    driver.close()
    assert "shut down" in driver.start(prompt(1))[0].result.result(60).error
