import pytest

from rowmill.errors import RefusedError
from rowmill.formats.decoding import read_text

PROMPT = "Is this café’s review good?\n\n{review}\n"


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
def test_a_small_file_reads_the_same_however_it_was_saved(tmp_path, encoding, end):
    (tmp_path / "p.txt").write_bytes(PROMPT.replace("\n", end).encode(encoding))
    assert read_text(tmp_path / "p.txt", what="--prompt-file", most_bytes=100) == PROMPT


@pytest.mark.parametrize(
    ("content", "cause"),
    [(None, "no file"), (b"x" * 101, "100 bytes"), ("Хороший товар".encode("cp1251"), "as UTF-8")],
)
def test_a_small_file_that_cannot_be_read_is_refused_by_its_flag(tmp_path, content, cause):
    if content:
        (tmp_path / "p.txt").write_bytes(content)
    with pytest.raises(RefusedError, match=f"^--prompt-file: .*{cause}"):
        read_text(tmp_path / "p.txt", what="--prompt-file", most_bytes=100)
