import pytest
from support.endpoint import MODEL
from support.jobs import read_rows, write_rows

import rowmill
from rowmill.openai.remote import dispatch


@pytest.fixture(autouse=True)
def short_waits_and_no_keys(monkeypatch):
    monkeypatch.setattr(dispatch, "FIRST_DELAY", 0.001)
    monkeypatch.setattr(dispatch, "LONGEST_DELAY", 0.004)
    monkeypatch.setattr(dispatch, "WAIT_SECONDS", 0.002)
    for name in ("ROWMILL_API_KEY", "ROWMILL_URL_KEY"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def job(tmp_path):
    """Runs texts through a server, and gives the output's rows. `job.report` is the latest's."""

    def run(server, texts, **settings):
        if not settings.keys() & {"question", "task"}:
            settings.setdefault("prompt", "{text}")
        source = write_rows(tmp_path / "in.jsonl", [{"text": text} for text in texts])
        settings = {"url": server.url, "model": MODEL} | settings
        run.report = rowmill.run(source, tmp_path / "out.jsonl", **settings)
        return read_rows(tmp_path / "out.jsonl")

    return run
