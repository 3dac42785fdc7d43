import pytest
from support import faults

from rowmill.executors import mock


@pytest.fixture
def faulty(tmp_path, monkeypatch):
    """--mock runs the faulty engine. Gives the folder where its workers leave their notes."""
    folder = tmp_path / "faults"
    folder.mkdir()
    monkeypatch.setenv(faults.FOLDER, str(folder))
    monkeypatch.setattr(mock, "MockEngine", faults.FaultyEngine)
    return folder
