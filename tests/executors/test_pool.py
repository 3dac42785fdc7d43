import time
from contextlib import closing

import psutil
import pytest
from support.stand_ins import talkative

from rowmill.engine.request import Request
from rowmill.engine.settings import EngineSettings
from rowmill.errors import RowmillError
from rowmill.executors.mock import MockEngine
from rowmill.executors.pool import Pool
from rowmill.executors.protocol import Ended, Progress, Ready, Submit, WorkerSpec

MOCK = WorkerSpec(EngineSettings(), MockEngine)


def next_notice(pool, kind):
    deadline = time.monotonic() + 120
    while time.monotonic() < deadline:
        if (notice := pool.poll()) and isinstance(notice.message, kind):
            return notice
    raise AssertionError(f"no {kind.__name__} came")


def test_workers_load_in_turn_and_end_with_the_pool():
    with closing(Pool([MOCK, MOCK], timeout=60)) as pool:
        first = next_notice(pool, Ready)
        assert [worker.state for worker in pool.workers] == ["ready", "waiting"]
        pids = [first.message.pid, next_notice(pool, Ready).message.pid]
        assert len(set(pids)) == 2
    assert not any(map(psutil.pid_exists, pids))


def test_what_a_worker_prints_cannot_reach_its_pipe():
    with closing(Pool([WorkerSpec(EngineSettings(), talkative)], timeout=60)) as pool:
        next_notice(pool, Ready).worker.link.send([Submit({7: Request(7, (1, 2))})])
        assert [key for key, _ in next_notice(pool, Progress).message.events.answers] == [7]


def test_restarts_are_bounded(monkeypatch):
    monkeypatch.setattr("rowmill.executors.pool.MAX_RESTARTS", 1)
    with closing(Pool([MOCK], timeout=60)) as pool:
        for restarting in (True, False):
            psutil.Process(next_notice(pool, Ready).message.pid).kill()
            assert (next_notice(pool, Ended).worker not in pool.workers) is restarting
        with pytest.raises(RowmillError, match="No worker is left"):
            pool.poll()
