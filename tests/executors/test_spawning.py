from rowmill.executors import spawning
from rowmill.executors.protocol import GREETING


def recorded(monkeypatch):
    started, start = [], spawning._start
    monkeypatch.setattr(spawning, "_start", lambda: started.append(start()) or started[-1])
    return started


def test_the_first_worker_takes_the_process_that_was_started_ahead(monkeypatch):
    started = recorded(monkeypatch)
    with spawning.spare_process():
        [ahead] = started
        assert spawning.worker_process() is ahead
    with ahead:
        assert ahead.stdout.readline() == GREETING


def test_a_spare_process_that_no_worker_took_is_ended(monkeypatch):
    started = recorded(monkeypatch)
    with spawning.spare_process():
        assert started[0].poll() is None
    assert started[0].poll() is not None
