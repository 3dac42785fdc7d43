"""What Windows and macOS do otherwise, acted out."""

import errno
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from support.jobs import EXAMPLE

import rowmill
from rowmill.errors import RefusedError, RowmillError
from rowmill.formats import atomic, output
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


def test_on_macos_the_journal_is_flushed_through_the_drive(tmp_path):
    with Journal(tmp_path / "journal") as journal:
        assert journal._db.execute("PRAGMA fullfsync").fetchone() == (1,)


def test_a_writer_takes_windows_einval_for_a_closed_pipe():
    with pytest.raises(BrokenPipeError), open_writer(None):
        raise OSError(errno.EINVAL, "Invalid argument")


@pytest.fixture
def held_open(monkeypatch):
    """Replacing a file is refused as many times as the list has items, as on Windows."""
    refusals, replace = [], Path.replace

    def refusing(path, target):
        if refusals:
            raise PermissionError(errno.EACCES, refusals.pop())
        return replace(path, target)

    monkeypatch.setattr(Path, "replace", refusing)
    monkeypatch.setattr(atomic, "sys", SimpleNamespace(platform="win32"))
    monkeypatch.setattr(atomic, "_PAUSES", (0, 0))
    return refusals


def test_an_output_that_is_open_for_a_moment_is_waited_for(tmp_path, held_open):
    held_open += ["Access is denied"] * 2
    with atomic.atomic_file(tmp_path / "out") as file:
        file.write(b"row")
    assert (tmp_path / "out").read_bytes() == b"row"


def test_an_output_that_stays_open_costs_no_answer(tmp_path, held_open):
    held_open += ["Access is denied"] * 3
    with pytest.raises(RowmillError, match="Close it if another program has it open"):
        rowmill.run(EXAMPLE, tmp_path / "out.xlsx", mock=True)
    assert rowmill.run(EXAMPLE, tmp_path / "out.xlsx", mock=True).resumed_rows == 48
    assert [path.name for path in tmp_path.iterdir()] == ["out.xlsx"]


def test_a_path_that_leaves_windows_no_room_is_refused_before_the_work(tmp_path, monkeypatch):
    def touch(path):
        if len(str(path)) >= 260:
            raise FileNotFoundError(errno.ENOENT, "No such file or directory", str(path))
        path.write_bytes(b"")

    monkeypatch.setattr(Path, "touch", touch)
    monkeypatch.setattr(output, "sys", SimpleNamespace(platform="win32"))
    (folder := tmp_path / ("f" * (220 - len(str(tmp_path))))).mkdir()
    with pytest.raises(RefusedError, match="Choose a shorter folder"):
        output.check_output(folder / "out.xlsx")
