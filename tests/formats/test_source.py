import gzip
import io
import json
import subprocess
import sys

import pytest
from support.tables import convert, fields, read, saved, workbook

from rowmill.errors import RefusedError, RowmillError
from rowmill.formats import limits
from rowmill.formats.source import open_source

ROWS = [{"review": "“Café” – 5 €", "id": "1"}, {"review": "naïve", "id": "2"}]
TEXTS = {
    "csv": "review,id\n“Café” – 5 €,1\nnaïve,2\n",
    "jsonl": "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS),
    "json": json.dumps(ROWS, ensure_ascii=False),
}


def pipe(monkeypatch, data):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))


@pytest.mark.parametrize("kind", TEXTS)
@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
)
def test_the_usual_encodings_need_no_flag_and_a_guess_is_announced(tmp_path, kind, encoding):
    rows, notes = read(tmp_path / f"in.{kind}", TEXTS[kind].encode(encoding))
    assert [row.fields for row in rows] == ROWS
    assert ("--encoding" in notes) == (encoding == "cp1252")
    assert fields(tmp_path / f"in.{kind}", encoding=encoding) == ROWS


def test_one_accent_far_into_a_file_settles_its_encoding(tmp_path):
    content = ("x" * 999 + "\n") * 1500 + "café"
    assert fields(tmp_path / "in.txt", content.encode("cp1252"))[-1] == {"review": "café"}


@pytest.mark.parametrize("text", ["£5", "ação não é", "5°C ½ ™"])
def test_short_western_text_is_read_and_its_encoding_is_spelled_as_in_journals(tmp_path, text):
    for encoding in ("cp1252", "utf-8", "utf-16-le", "utf-16-be"):
        (tmp_path / "in.txt").write_bytes(f"{text}\n".encode(encoding))
        with open_source(tmp_path / "in.txt") as source:
            assert [row.fields for row in source] == [{"text": text}]
            assert source.reading["encoding"] == encoding


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Хороший", "cp1251"),
        ("Это не то", "cp1251"),
        ("とても良い", "cp932"),
        ("非常好用", "big5"),
        ("działa", "cp1250"),
        ("très schön", "cp850"),
    ],
)
def test_another_script_is_refused_until_its_encoding_is_named(tmp_path, text, encoding):
    with pytest.raises(RefusedError, match="--encoding"):
        read(tmp_path / "in.csv", f"id,review\n1,{text}\n".encode(encoding))
    assert fields(tmp_path / "in.csv", encoding=encoding)[0]["review"] == text


def test_a_broken_byte_spoils_nothing_else_and_is_kept(tmp_path):
    content = '{"review": "é"}\n'.encode() + b'{"review": "cut \xf0\x9f"}\n'
    _, notes = read(tmp_path / "in.jsonl", content)
    assert "line 2: bytes that are not utf-8" in notes
    convert(tmp_path / "in.jsonl", tmp_path / "out.jsonl")
    expected = '{"review": "é"}\n{"review": "cut \\udcf0\\udc9f"}\n'
    assert (tmp_path / "out.jsonl").read_bytes() == expected.encode()


def test_one_line_of_noise_does_not_refuse_the_file(tmp_path):
    rows, notes = read(tmp_path / "in.txt", b"a\n\xff\xfe\xfd\xfc\nc\n")
    assert len(rows) == 3
    assert "line 2: bytes that are not utf-8" in notes


def test_windows_1252_that_is_valid_utf8_here_and_there_is_still_recognised(tmp_path):
    lines = ["„groß“", *["schön"] * 30]
    rows = fields(tmp_path / "in.txt", "\n".join(lines).encode("cp1252"))
    assert [row["review"] for row in rows] == lines


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf16_is_recognised_when_its_first_bytes_end_inside_an_emoji(tmp_path, encoding):
    text = "a" * 2045 + "\U0001f600" * 3
    assert fields(tmp_path / "in.txt", text.encode(encoding)) == [{"review": text}]


def test_broken_utf16_is_kept(tmp_path):
    content = "\ufeffa\ud83d b\nc".encode("utf-16-le", "surrogatepass") + b"d"
    assert fields(tmp_path / "in.txt", content) == [{"review": "a\ud83d b"}, {"review": "c\udc64"}]


@pytest.mark.parametrize("kind", [*TEXTS, "xlsx"])
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_standard_input_is_recognised_and_can_be_read_twice_at_once(monkeypatch, kind, pack):
    table = [list(ROWS[0]), *(list(row.values()) for row in ROWS)]
    pipe(monkeypatch, pack(TEXTS[kind].encode() if kind in TEXTS else saved(workbook(A=table))))
    with open_source("-", ["review"]) as source:
        assert source.format == kind
        pairs = [(one.fields, two.fields) for one, two in zip(source, source, strict=True)]
    assert pairs == list(zip(ROWS, ROWS, strict=True))


@pytest.mark.parametrize("name", ["in.txt", "in"])
def test_plain_text_is_a_row_a_line_commas_and_all(tmp_path, name):
    lines = ["Good, cheap", ' "Bad", slow ', "[sic] fine, too"]
    assert fields(tmp_path / name, "\r\n".join(lines)) == [{"review": line} for line in lines]
    assert fields(tmp_path / name, needs=["a", "b"])[0] == {"text": lines[0]}


def test_a_table_saved_as_text_is_read_as_one_unless_the_flag_says_otherwise(tmp_path):
    rows, notes = read(tmp_path / "in.txt", "id\tReview\r\n1\tfine\r\n".encode("utf-16"))
    assert [row.fields for row in rows] == [{"id": "1", "Review": "fine"}]
    assert "--format txt" in notes
    assert len(fields(tmp_path / "in.txt", format="txt")) == 2


def test_a_piped_table_without_the_field_is_not_taken_for_plain_text(monkeypatch):
    pipe(monkeypatch, b"id,body\n1,fine\n2,poor\n")
    with open_source("-", ["review"]) as source:
        assert [list(row.fields) for row in source] == [["id", "body"]] * 2


def test_an_openai_batch_file_is_recognised_despite_a_bad_first_line(tmp_path):
    request = {"custom_id": "a", "method": "POST", "url": "/v1/chat/completions", "body": {}}
    for row, expected in ((request, True), ({"custom_id": "a", "body": "text"}, False)):
        (tmp_path / "in.jsonl").write_text("{oops\n" + json.dumps(row))
        with open_source(tmp_path / "in.jsonl") as source:
            assert source.openai_batch is expected


@pytest.mark.parametrize(
    ("name", "content", "flags", "message"),
    [
        ("absent.csv", None, {}, "There is no file"),
        ("in.csv.gz", gzip.compress(b"a\n" * 99)[:-9], {}, "incomplete gzip"),
        ("in.xls", b"\xd0\xcf\x11\xe0" + bytes(99), {}, "Save it as xlsx"),
        ("in.xlsx", b"a,b\n", {}, "--format csv"),
        ("in.xlsx", b"PK\x03\x04" + bytes(99), {}, "damaged"),
        ("in.parquet", b"PAR1\x15" + bytes(99), {}, "damaged"),
        ("in.png", bytes(range(256)) * 9, {}, "does not look like text"),
        ("in.csv", b"a\n", {"format": "xml"}, "not one of jsonl"),
        ("in.csv", b"a\n", {"encoding": "rot13"}, "not a text encoding"),
        ("in.csv", b"\xef\xbb\xbfa\n", {"encoding": "cp1252"}, "byte-order mark"),
        ("in.csv", b"a\n", {"delimiter": "::"}, "one character"),
        ("in.csv", b"a\n", {"header_row": 5}, "nothing on line 5"),
        ("in.csv", b"a\n", {"sheet": "A"}, "--sheet means nothing"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_read_is_refused_with_the_cause(tmp_path, name, content, flags, message):
    with pytest.raises(RefusedError, match=message):
        read(tmp_path / name, content, **flags)


def test_a_gzip_bomb_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "EXPANSION_ALLOWED_BYTES", 10**6)
    with pytest.raises(RefusedError, match="500 times its size"):
        read(tmp_path / "in.jsonl.gz", gzip.compress(b"\n" * 5_000_000))


@pytest.mark.parametrize("name", ["in.jsonl", "in.json", "in.csv", "in.txt"])
def test_an_empty_file_has_no_rows(tmp_path, name):
    assert fields(tmp_path / name, b"") == []


def test_a_file_that_changes_between_passes_stops_the_job(tmp_path):
    path = tmp_path / "in.txt"
    path.write_text("a\n")
    with open_source(path) as source:
        source.digest()
        path.write_text("a\n")
        assert len(list(source)) == 1
        path.write_text("a\nb\n")
        with pytest.raises(RowmillError, match="changed while"):
            list(source)


def test_text_formats_import_nothing_heavy(tmp_path):
    (tmp_path / "in.csv").write_text("a\ncafé\n", "utf-8")
    script = (
        "import sys; from rowmill.formats import output, source\n"
        "with source.open_source('in.csv') as s, output.open_writer('out.csv', s) as w:\n"
        "    [w.write(row, {}) for row in s]\n"
        "print({'charset_normalizer', 'numpy', 'openpyxl', 'pyarrow'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path).strip() == b"set()"
