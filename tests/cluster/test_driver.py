"""An engine on its own thread, when a step fails or its caller is interrupted."""

import threading

import pytest
from support.serving import eventually

from rowmill.cluster.driver import Driver
from rowmill.engine.request import Request, Sampling
from rowmill.engine.settings import EngineSettings


def prompt(key):
    return [Request(key, (5, 6, 7), Sampling(1), hold=True)]


def test_a_failed_step_fails_its_requests_and_the_engine_goes_on(driver, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(driver.engine.backend, "run", lambda _: 1 / 0)
        assert "ZeroDivisionError" in driver.start(prompt(1))[0].result.result().error
    assert driver.stats.held_pages == 0
    assert driver.start(prompt(2))[0].result.result().error is None


def test_a_request_after_closing_fails_at_once(driver):
    driver.close()
    assert "shut down" in driver.start(prompt(1))[0].result.result(60).error


def interrupt(_):
    raise KeyboardInterrupt


def test_ctrl_c_while_the_model_loads_leaves_no_engine_running(tiny_model, monkeypatch):
    before = set(threading.enumerate())
    monkeypatch.setattr("rowmill.cluster.driver.awaited", interrupt)
    with pytest.raises(KeyboardInterrupt):
        Driver(EngineSettings(str(tiny_model), threads=1, cache_memory=2**22))
    eventually(lambda: set(threading.enumerate()) <= before)


def test_ctrl_c_while_pages_are_adopted_leaves_none_held(driver, monkeypatch):
    monkeypatch.setattr("rowmill.cluster.driver.awaited", interrupt)
    with pytest.raises(KeyboardInterrupt):
        driver.adopt((5, 6, 7), None, bytes(driver.engine.backend.page_bytes))
    assert driver.call(lambda engine: engine.stats()).result().held_pages == 0
