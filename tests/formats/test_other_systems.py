"""What Windows and macOS do otherwise, acted out."""

import errno
import sys
from types import SimpleNamespace

import pytest

from rowmill.formats import atomic
from rowmill.formats.output import open_writer
from rowmill.jobs.journal import Journal


def test_on_macos_an_output_and_its_folder_are_flushed_through_the_drive(tmp_path, monkeypatch):
    asked = []
    fcntl = SimpleNamespace(F_FULLFSYNC=51, fcntl=lambda _, command: asked.append(command))
    monkeypatch.setattr(atomic, "sys", SimpleNamespace(platform="darwin"))
    monkeypatch.setitem(sys.modules, "fcntl", fcntl)
    with atomic.atomic_file(tmp_path / "out") as file:
        file.write(b"row")
    assert asked == [51] * (1 if sys.platform == "win32" else 2)


def test_so_is_the_journal(tmp_path):
    with Journal(tmp_path / "journal") as journal:
        assert journal._db.execute("PRAGMA fullfsync").fetchone() == (1,)


def test_windows_word_for_a_closed_pipe_is_understood():
    with pytest.raises(BrokenPipeError), open_writer(None):
        raise OSError(errno.EINVAL, "Invalid argument")
