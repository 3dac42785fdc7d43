from importlib import import_module

import pytest
from support import faults

from rowmill.executors import mock
from rowmill.planning.launch import open_loaded


@pytest.fixture
def faulty(tmp_path, monkeypatch):
    """--mock runs the faulty engine. Gives the folder where its workers leave their notes."""
    folder = tmp_path / "faults"
    folder.mkdir()
    monkeypatch.setenv(faults.FOLDER, str(folder))
    monkeypatch.setattr(mock, "MockEngine", faults.FaultyEngine)
    return folder


@pytest.fixture
def computed(monkeypatch):
    """Jobs run in this process, which is quicker. Gives every request that the mock answers."""
    requests, answer = [], mock.MockEngine.answer

    def noted(engine, request):
        requests.append(request)
        return answer(engine, request)

    monkeypatch.setattr(mock.MockEngine, "answer", noted)
    for module in ("run", "evaluation", "proxy.stage"):
        monkeypatch.setattr(import_module(f"rowmill.jobs.{module}"), "open_pool", open_loaded)
    return requests
