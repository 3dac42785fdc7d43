"""PDFs that the tests make."""

import textwrap

from PIL import Image
from reportlab.lib.utils import ImageReader
from reportlab.pdfbase import pdfmetrics, ttfonts
from reportlab.pdfgen.canvas import Canvas

SCAN = object()  # a page that is a picture

pdfmetrics.registerFont(ttfonts.TTFont("Vera", "Vera.ttf"))  # comes with reportlab; has ligatures


def write_pdf(path, pages, **options):
    """Each page is text, whose lines are wrapped, or SCAN."""
    canvas = Canvas(str(path), **options)
    for page in pages:
        if page is SCAN:
            canvas.drawImage(ImageReader(Image.new("L", (8, 8), 200)), 0, 0, 595, 842)
        else:
            text = canvas.beginText(40, 800)
            text.setFont("Vera", 9)
            for line in page.splitlines():
                text.textLines(textwrap.wrap(line, 100, break_on_hyphens=False))
            canvas.drawText(text)
        canvas.showPage()
    canvas.save()
    return path
