import gzip

import pytest
from reportlab.lib.pdfencrypt import StandardEncryption
from support.pdfs import SCAN, write_pdf

from rowmill.errors import RefusedError
from rowmill.formats.documents import reading
from rowmill.formats.documents.reading import read_document

TEXT = "# Café\n\nThe lid was late.\nIt cost 5 €.\n"


@pytest.fixture
def pdf(tmp_path):
    return lambda *pages, **options: write_pdf(tmp_path / "a.pdf", pages, **options)


def test_pages_keep_their_numbers_and_never_run_together(pdf):
    document = read_document(pdf("one ends", "", "three starts\nand goes on"))
    assert document.pages == ("one ends", "", "three starts\nand goes on")
    assert document.text == "one ends\n\nthree starts\nand goes on"


@pytest.mark.parametrize(
    ("typeset", "words"),
    [
        ("The \ufb01nal \ufb02oor, 4 m²", "The final floor, 4 m²"),
        ("an inter-\nnational treaty", "an international treaty"),
        ("soft\xad\nware", "software"),
        ("un-\nbeliev-\nable", "unbelievable"),
        ("well-known and well-\nknown", "well-known and well-known"),
        ("Anglo-\nSaxon WAR-\nRANTY COVID-\n19", "Anglo-Saxon WARRANTY COVID-19"),
        ("1990-\n1995 and a -\nb", "1990-1995 and a -\nb"),
        ("forty-\nfive, co-\nsigner, thous-\nand days", "forty-five, co-signer, thousand days"),
        ("pre-\nand post-sale", "pre- and post-sale"),
        ("help-\ndesk@a.org, www.a.org/my-\npage", "help-desk@a.org, www.a.org/my-page"),
        ("up-to-\ndate, a long term, long-\nterm", "up-to-date, a long term, long-term"),
    ],
)
def test_ligatures_and_line_end_hyphens_come_out_as_words(pdf, typeset, words):
    assert read_document(pdf(typeset)).text == words


def test_a_word_that_a_page_breaks_is_joined_on_the_first(pdf):
    assert read_document(pdf("an inter-", "national treaty")).pages == (
        "an international",
        "treaty",
    )


@pytest.mark.parametrize(
    ("pages", "options", "problem"),
    [
        ([SCAN, SCAN], {}, "is scanned"),
        (["secret"], {"encrypt": "password"}, "is encrypted"),
        (["", ""], {}, "is empty"),
        ([], {}, "is empty"),
    ],
)
def test_a_pdf_with_no_text_to_read_says_why(pdf, pages, options, problem):
    with pytest.raises(RefusedError, match=problem):
        read_document(pdf(*pages, **options))


def test_a_pdf_that_opens_without_a_password_is_read(pdf):
    assert read_document(pdf("open", encrypt=StandardEncryption("", "owner"))).text == "open"


@pytest.mark.parametrize(
    ("harm", "problem"),
    [
        (lambda data: data[: len(data) // 20], "is damaged"),
        (lambda data: b"<html>Please sign in</html>", "is damaged, or is not a PDF"),
        (lambda data: b"", "is empty"),
    ],
)
def test_a_harmed_pdf_says_how(pdf, harm, problem):
    path = pdf("text")
    path.write_bytes(harm(path.read_bytes()))
    with pytest.raises(RefusedError, match=problem):
        read_document(path)


def test_a_pdf_whose_pages_together_pass_the_limit_is_refused(pdf, monkeypatch):
    monkeypatch.setattr(reading, "MAX_CHARACTERS", 10)
    with pytest.raises(RefusedError, match="more than 10 characters"):
        read_document(pdf("one page", "another"))


def test_scanned_pages_among_others_are_named(pdf, caplog):
    assert read_document(pdf("one", SCAN, "three", SCAN)).text == "one\n\nthree"
    assert "scanned pages 2, 4" in caplog.text


def test_a_pdf_is_known_by_its_content(pdf, tmp_path):
    assert read_document(pdf("text").rename(tmp_path / "download")).pages == ("text",)


@pytest.mark.parametrize(
    "data",
    [
        TEXT.encode(),
        TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
        TEXT.replace("\n", "\r").encode("utf-16"),
        TEXT.encode("cp1252") + b"\x1a",
        TEXT.replace("lid", "\x1b[1;32mlid\x1b[0m").encode(),
        gzip.compress(TEXT.encode(), mtime=0),
    ],
    ids=["plain", "notepad", "utf-16", "ansi", "coloured", "gzip"],
)
def test_text_reads_the_same_however_it_was_saved(tmp_path, data):
    (tmp_path / "a.md").write_bytes(data)
    document = read_document(tmp_path / "a.md")
    assert (document.text, document.numbered) == (TEXT, False)


def test_form_feeds_part_the_pages_of_a_text_file(tmp_path):
    (tmp_path / "a.txt").write_text("one\ftwo")
    document = read_document(tmp_path / "a.txt")
    assert (document.pages, document.numbered) == (("one", "two"), True)


@pytest.mark.parametrize(
    ("data", "problem"),
    [
        (b" \r\n", "is empty"),
        (b"PK\x03\x04 word/document.xml", "Word file"),
        (bytes(range(256)) * 4, "does not look like text"),
        (b"\x89PNG\r\n", "a scan.*ocrmypdf"),
        (b"moss " * 500, "limit"),
    ],
    ids=["blank", "word", "binary", "picture", "long"],
)
def test_what_is_no_document_is_refused(tmp_path, monkeypatch, data, problem):
    monkeypatch.setattr(reading, "MAX_CHARACTERS", 2000)
    (tmp_path / "a").write_bytes(data)
    with pytest.raises(RefusedError, match=problem):
        read_document(tmp_path / "a")
