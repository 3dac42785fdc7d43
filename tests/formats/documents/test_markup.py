import zipfile

import pytest
from support.word_files import paragraph, run, table, write_docx

from rowmill.errors import RefusedError
from rowmill.formats.documents import word
from rowmill.formats.documents.reading import read_document


@pytest.mark.parametrize(
    ("markup", "seen"),
    [
        ("<style>p</style><script>x</script><p>One\n <b>t</b>wo<p>caf&eacute;", "One two\n\ncafé"),
        ("a<!-- b --><p hidden>c</p><i style='DISPLAY: none'>d</i><del>e</del>", "a"),
        ("$450<sup>2</sup>, H<sub>2</sub>O, 4<sup>th</sup>", "$450², H₂O, 4th"),
        ("<table><tr><th>Town<th>Staff<tr><td><p>Ashby<td><p>12</table>", "Town Staff\nAshby 12"),
        ("<table><tr><td rowspan=2>A b<td>1<tr><td>2</table>", "A b | 1\nA b | 2"),
        ("<table><tr><td><h1>Menu</h1><td><p>One<p>Two</table>", "Menu\n\nOne\n\nTwo"),
        ("<ol start=3><li>Rent<li>Pets</ol>", "3. Rent\n4. Pets"),
        ("Name <input value=Mira><input type=hidden value=x>", "Name Mira"),
        ("<select><option>A<option selected>B</select><input type=checkbox checked>", "B [x]"),
        pytest.param("<div>" * 5000 + "deep", "deep", id="deep"),
    ],
)  # fmt: skip
def test_a_web_page_reads_as_a_browser_shows_it(tmp_path, markup, seen):
    (tmp_path / "a.html").write_text(markup, "utf-8")
    assert read_document(tmp_path / "a.html").text == seen


@pytest.mark.parametrize(
    "data",
    [
        "<!DOCTYPE html><p>Мост".encode("utf-8-sig"),
        "<html><p>Мост".encode("utf-16"),
        '<!-- saved --><html><meta charset="windows-1251"><p>Мост'.encode("cp1251"),
    ],
    ids=["marked", "utf-16", "declared"],
)
def test_a_web_page_is_known_by_its_content_in_any_encoding(tmp_path, data):
    (tmp_path / "download").write_bytes(data)
    assert read_document(tmp_path / "download").text == "Мост"


def lines(tmp_path, *body, **parts):
    text = read_document(write_docx(tmp_path / "a.docx", "".join(body), **parts)).text
    return list(filter(None, text.splitlines()))


def test_a_word_file_reads_as_word_shows_it(tmp_path):
    changed = f"<w:del>{run('old')}</w:del><w:ins>{run('new')}</w:ins>"
    assert lines(
        tmp_path,
        paragraph("Fee $450", '<w:r><w:footnoteReference w:id="2"/></w:r>'),
        paragraph("10", run("6", '<w:vertAlign w:val="superscript"/>')),
        table(["Town", "Staff"], ["Ashby", "12"]),
        paragraph("a &lt;b&gt; ", changed, run("hidden", "<w:vanish/>")),
        paragraph(f"<w:sdt><w:sdtContent>{run('Mira')}</w:sdtContent></w:sdt>"),
        footnotes=f'<w:footnote w:id="2">{paragraph("Before tax.")}</w:footnote>',
        header=paragraph("Lease 7"),
        footer=paragraph("3"),
    ) == [
        "Lease 7", "Fee $450[1]", "10⁶", "Town Staff", "Ashby 12", "a <b> new", "Mira",
        "1. Before tax.",
    ]  # fmt: skip


def test_clauses_have_the_numbers_that_word_gives_them(tmp_path):
    def numbered(level):
        return f'<w:numPr><w:ilvl w:val="{level}"/><w:numId w:val="1"/></w:numPr>'

    levels = "".join(
        f'<w:lvl w:ilvl="{level}"><w:start w:val="{start}"/><w:numFmt w:val="{form}"/>'
        f'<w:lvlText w:val="{text}"/></w:lvl>'
        for level, (start, form, text) in enumerate(
            [(4, "decimal", "%1."), (1, "decimal", "%1.%2"), (4, "lowerRoman", "(%3)")]
        )
    )
    heading = paragraph("H", style='<w:pStyle w:val="Clause"/>')
    second, third = (paragraph("x", style=numbered(level)) for level in (1, 2))
    assert lines(
        tmp_path,
        *(heading, second, paragraph("plain"), second, third, heading, second),
        numbering=f'<w:abstractNum w:abstractNumId="0">{levels}</w:abstractNum>'
        '<w:num w:numId="1"><w:abstractNumId w:val="0"/></w:num>',
        styles=f'<w:style w:type="paragraph" w:styleId="Clause"><w:pPr>{numbered(0)}</w:pPr>'
        "</w:style>",
    ) == ["4. H", "4.1 x", "plain", "4.2 x", "(iv) x", "5. H", "5.1 x"]


@pytest.mark.parametrize(
    ("body", "problem"),
    [("<w:p>", "damaged"), (paragraph(), "is empty"), (paragraph("a" * 9000), "the limit")],
    ids=["broken", "blank", "huge"],
)
def test_a_word_file_that_cannot_be_read_says_why(tmp_path, monkeypatch, body, problem):
    monkeypatch.setattr(word, "MAX_XML_BYTES", 5000)
    with pytest.raises(RefusedError, match=problem):
        lines(tmp_path, body)


def test_another_archive_is_no_word_file(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.odt", "w") as archive:
        archive.writestr("content.xml", "<a/>")
    with pytest.raises(RefusedError, match="no Word file"):
        read_document(tmp_path / "a.odt")
