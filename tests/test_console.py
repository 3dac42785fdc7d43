import errno
import io
import sys
from types import SimpleNamespace

import pytest

from rowmill.console import show


def test_text_for_people_takes_windows_einval_for_a_closed_pipe(monkeypatch):
    def write(text):
        raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr(sys, "stdout", SimpleNamespace(encoding="cp1252", write=write))
    with pytest.raises(BrokenPipeError):
        show("text")


def test_a_pipe_in_a_code_page_gets_escapes_for_what_it_lacks(monkeypatch):
    monkeypatch.setattr(sys, "stdout", pipe := io.TextIOWrapper(io.BytesIO(), "cp1252"))
    show("café 東")
    assert pipe.buffer.getvalue() == b"caf\xe9 \\u6771"
