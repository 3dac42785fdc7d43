import textwrap

import pytest
from PIL import Image
from reportlab.lib.utils import ImageReader
from reportlab.pdfbase import cidfonts, pdfmetrics
from reportlab.pdfgen.canvas import Canvas

from rowmill.errors import RefusedError
from rowmill.formats.documents.reading import read_document

LEFT = "The tenant pays the rent on the first day of each month and keeps the garden tidy, " * 3
RIGHT = "while the owner mends the roof and the drains within a week of being told of it " * 3
ROWS = [("Town", "Staff"), ("Ashby", "12"), ("Brook", "47")]


@pytest.fixture
def canvas(tmp_path):
    return Canvas(str(tmp_path / "a.pdf"))


def text_of(canvas):
    canvas.showPage()
    canvas.save()
    return read_document(canvas._filename).text


def draw(canvas, cells):
    for x, y, text in cells:
        canvas.drawString(x, y, text)


def column(x, text, top=700):
    return [(x, top - 14 * n, line) for n, line in enumerate(textwrap.wrap(text, 38))]


@pytest.mark.parametrize("top", [700, 693], ids=["level", "offset"])
@pytest.mark.parametrize(
    "order", [lambda c: c[0], lambda c: -c[0], lambda c: -c[1]], ids=["left", "right", "across"]
)
def test_two_columns_are_read_one_after_the_other_however_they_were_drawn(canvas, order, top):
    canvas.drawString(290, 60, "7")
    draw(canvas, sorted(column(60, LEFT) + column(320, RIGHT, top), key=order))
    canvas.drawCentredString(300, 730, "A title that spans the two columns")
    expected = f"A title that spans the two columns {LEFT} {RIGHT} 7"
    assert text_of(canvas).split() == expected.split()


@pytest.mark.parametrize("order", [lambda c: c[0], lambda c: -c[1]], ids=["columns", "rows"])
@pytest.mark.parametrize("turned", [False, True])
def test_a_table_is_read_by_rows(canvas, order, turned):
    if turned:
        canvas.setPageRotation(90)
        canvas.setPageSize((842, 595))
        canvas.transform(0, 1, -1, 0, 590, 0)
    cells = [(60 + 99 * x, 500 - 18 * y, c) for y, r in enumerate(ROWS) for x, c in enumerate(r)]
    draw(canvas, [(60, 520, "These are the towns and their staff:"), *sorted(cells, key=order)])
    assert text_of(canvas).endswith("staff:\n\nTown Staff\nAshby 12\nBrook 47")


def test_cells_that_wrap_or_are_empty_keep_their_columns(canvas):
    draw(canvas, [(60, 700, "Fee"), (200, 700, "When"), (400, 700, "Euros")])
    draw(canvas, [(60, 680, "Late return of"), (60, 667, "the keys")])
    draw(canvas, [(200, 680, "After the last"), (200, 667, "day"), (400, 680, "40")])
    draw(canvas, [(60, 647, "Cleaning"), (400, 647, "95")])
    assert text_of(canvas).splitlines() == [
        "Fee | When | Euros",
        "Late return of the keys | After the last day | 40",
        "Cleaning |  | 95",
    ]


def test_a_numbered_list_is_no_table(canvas):
    draw(canvas, [(60, 700, "1."), (90, 700, "The rent is due"), (90, 686, "each month.")])
    draw(canvas, [(60, 672, "2."), (90, 672, "No pets.")])
    assert text_of(canvas) == "1. The rent is due\neach month.\n2. No pets."


@pytest.mark.parametrize(
    ("base", "small", "rise", "seen"),
    [("$450", "2", 4, "$450²"), ("10", "-6", 4, "10⁻⁶"), ("CO", "2", -3, "CO₂"),
     ("4", "th", 4, "4th"), ("fee", "a", 4, "fee^(a)")],
)  # fmt: skip
def test_raised_and_lowered_signs_stay_apart_from_what_they_follow(canvas, base, small, rise, seen):
    text = canvas.beginText(60, 700)
    for words, size, up in [(f"It is {base}", 12, 0), (small, 8, rise), (" a year.", 12, 0)]:
        text.setFont("Helvetica", size)
        text.setRise(up)
        text.textOut(words)
    canvas.drawText(text)
    assert text_of(canvas) == f"It is {seen} a year."


@pytest.mark.parametrize("accent_first", [True, False])
def test_an_accent_that_is_drawn_over_a_letter_joins_it(canvas, accent_first):
    x = 60 + canvas.stringWidth("the caf")
    parts = [(x + 1.5, 700, "\xb4"), (x, 700, "e")][:: 1 if accent_first else -1]
    draw(canvas, [(60, 700, "the caf"), *parts, (x + canvas.stringWidth("e"), 700, "s of `a")])
    assert text_of(canvas) == "the cafés of `a"


def test_form_fields_stand_where_they_are_shown(canvas):
    draw(canvas, [(60, 700, "I, ______________, agree."), (80, 660, "Pets"), (80, 640, "Car")])
    form = canvas.acroForm
    form.textfield(value="Mira Tolland", x=72, y=695, width=90, height=18)
    form.textfield(value="secret", x=60, y=500, annotationFlags="hidden")
    for y, checked in ((658, True), (638, False)):
        form.checkbox(checked=checked, x=60, y=y, size=12)
    form.choice(value="B", options=[("Basic", "A"), ("Full", "B")], x=60, y=600, height=18)
    assert " ".join(text_of(canvas).split()) == "I, Mira Tolland , agree. [x] Pets [ ] Car Full"


def test_lone_characters_of_a_font_that_is_not_installed_are_read(canvas):
    pdfmetrics.registerFont(cidfonts.UnicodeCIDFont("STSong-Light"))
    canvas.setFont("STSong-Light", 12)
    draw(canvas, [(60, 700, "合同金额"), (60, 686, "付"), (72, 686, "款")])
    assert text_of(canvas) == "合同金额\n付款"


def test_text_beyond_the_edge_is_not_read(canvas):
    draw(canvas, [(60, 700, "Seen"), (900, 700, "Unseen")])
    assert text_of(canvas) == "Seen"


@pytest.fixture
def scan(canvas):
    canvas.drawImage(ImageReader(Image.new("L", (8, 8), 200)), 0, 0, 595, 842)
    return canvas


def test_a_scan_under_a_stamp_is_a_scan_and_the_message_has_the_command(scan):
    draw(scan, [(20, 820, LEFT[:90]), (200, 400, "Certified as a true copy")])
    with pytest.raises(RefusedError, match=r'is scanned.*ocrmypdf --redo-ocr ".*a\.pdf" "a-ocr'):
        text_of(scan)


def test_a_scan_with_a_text_layer_is_read(scan):
    text = scan.beginText(60, 500)
    text.setTextRenderMode(3)
    text.textOut("The lease ends in May.")
    scan.drawText(text)
    assert text_of(scan) == "The lease ends in May."


def test_text_on_a_background_picture_is_read(scan):
    draw(scan, column(60, LEFT))
    assert text_of(scan).split() == LEFT.split()
