"""What one page of a PDF shows: its text and form fields as pieces, or that it is a picture."""

import ctypes
import math
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import pypdfium2  # type: ignore[import-untyped]
from pypdfium2 import raw

from rowmill.formats.documents.layout import GUTTER, TextPiece, page_text

_STAMP = 80  # characters that a scan may bear as text, apart from those in its margins
_MARGIN = 0.1  # of the page's height
_SHAPES = 20  # on a page with no text, so many paths are letters
_LINE_END_HYPHEN = 2  # PDFium's code for one
_SYMBOLIC = 4  # a font's flag
_RUN = re.compile(r"[A-Za-z]+|\S")
_BLANK = re.compile(r"_{3,}")  # a rule to write on
# Accents that TeX and others draw over a letter, as characters of their own.
_ACCENTS = dict(
    zip(
        "`\xb4\u02c6\u02dc\xaf\u02d8\u02d9\xa8\u02da\u02dd\u02c7\xb8\u02db^~",
        "\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0327\u0328\u0302\u0303",
        strict=True,
    )
)
_ACCENT = re.compile(f"[{re.escape(''.join(_ACCENTS))}]")


@dataclass(frozen=True)
class PageText:
    text: str
    scanned: bool = False  # what it shows is not in its text


def read_page(page: pypdfium2.PdfPage) -> PageText:
    objects = list(page.get_objects())
    for item in objects:
        if item.type == raw.FPDF_PAGEOBJ_TEXT:
            _give_extent(item)
    written = list(_written(page))
    by_angle = _Characters(page, blanks=bool(written)).pieces()
    by_angle[0] += written
    groups = sorted(by_angle.values(), key=lambda pieces: -sum(len(p.text) for p in pieces))
    text = "\n\n".join(page_text(pieces) for pieces in groups if pieces)
    text = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return PageText(
        unicodedata.normalize("NFC", text), _is_picture(page, objects, by_angle[0], text)
    )


def _give_extent(item: pypdfium2.PdfObject) -> None:
    """PDFium skips text of no width, as a lone character has if its font is not installed."""
    left, _, right, _ = item.get_bounds()
    if right - left < 0.01 and raw.FPDFFont_GetFlags(raw.FPDFTextObj_GetFont(item)) & _SYMBOLIC:
        raw.FPDFTextObj_SetTextRenderMode(item, raw.FPDF_TEXTRENDERMODE_STROKE)
        raw.FPDFPageObj_SetStrokeWidth(item, 1)
        raw.FPDFPageObj_Transform(item, 1, 0, 0, 1, 0, 0)  # which measures it again


class _Characters:
    """`blanks` leaves out the rules under form fields, so that their values take that place."""

    def __init__(self, page: pypdfium2.PdfPage, blanks: bool) -> None:
        self._owner = page.get_textpage()
        self._page, self._visible = self._owner.raw, page.get_bbox()
        self._box, self._matrix = raw.FS_RECTF(), raw.FS_MATRIX()
        self._x, self._y = ctypes.c_double(), ctypes.c_double()
        codes = (raw.FPDFText_GetUnicode(self._page, at) for at in range(self._owner.count_chars()))
        text = "".join(
            "-" if code == _LINE_END_HYPHEN else chr(code) if code < 0x110000 else "\ufffd"
            for code in codes
        )
        self._text = _BLANK.sub(lambda rule: " " * len(rule[0]), text) if blanks else text
        self._letters = list(self._text)
        for accent in _ACCENT.finditer(self._text):
            self._combine(accent.start())

    def pieces(self) -> dict[int, list[TextPiece]]:
        """By the angle of their writing, in degrees. Each is placed as if that were level."""
        found: dict[int, list[TextPiece]] = defaultdict(list)
        for angle, run, spaced in self._runs():
            pieces = found[angle]
            last = pieces[-1] if pieces else None
            gap = max(run.left - last.right, last.left - run.right) if last else 0
            if last and abs(run.y - last.y) < 0.1 * run.size and gap < GUTTER * run.size:
                text = last.text + " " * spaced + run.text
                left, right = min(last.left, run.left), max(last.right, run.right)
                pieces[-1] = TextPiece(
                    text, left, right, run.y, max(last.size, run.size), last.order
                )
            else:
                pieces.append(run)
        return found

    def _runs(self) -> Iterator[tuple[int, TextPiece, bool]]:
        """Words or single characters, each with its angle and whether a space is before it."""
        end = 0
        for match in _RUN.finditer(self._text):
            start, stop = match.span()
            if not (text := "".join(self._letters[start:stop])):  # an accent, now combined
                end = stop if start == end else end
                continue
            spaced, end = any(self._letters[end:start]), stop
            angle, first = self._place(start, text)
            last = first if stop - start == 1 else self._place(stop - 1, text)[1]
            if first is None or last is None:
                continue
            if abs(first.y - last.y) < 0.1 * first.size:
                yield angle, first if first is last else replace(first, right=last.right), spaced
                continue
            for at in range(start, stop):  # some of its letters are raised
                if letter := self._place(at, self._letters[at])[1]:
                    yield angle, letter, spaced and at == start

    def _place(self, at: int, text: str) -> tuple[int, TextPiece | None]:
        """None for a character beyond the page's edge."""
        box, matrix = self._box, self._matrix
        raw.FPDFText_GetLooseCharBox(self._page, at, box)
        raw.FPDFText_GetMatrix(self._page, at, matrix)
        raw.FPDFText_GetCharOrigin(self._page, at, self._x, self._y)
        angle = round(math.degrees(math.atan2(matrix.b, matrix.a)) / 15) * 15 % 360
        left, bottom, right, top = self._visible
        if box.right < left or box.left > right or box.top < bottom or box.bottom > top:
            return angle, None
        left, right, y = box.left, box.right, self._y.value
        if angle:
            cos, sin = math.cos(math.radians(angle)), math.sin(math.radians(angle))
            along = [a * cos + b * sin for a in (left, right) for b in (box.bottom, box.top)]
            left, right, y = min(along), max(along), y * cos - self._x.value * sin
        size = abs(raw.FPDFText_GetFontSize(self._page, at)) * math.hypot(matrix.c, matrix.d)
        if size < 2:  # a Type 3 font keeps its scale to itself
            size = max(1.0, box.top - box.bottom)
        return angle, TextPiece(text, left, max(left, right), y, size, at)

    def _combine(self, at: int) -> None:
        """An accent joins the letter that it is drawn over, which comes just before or after it."""
        accent = self._place(at, "")[1]
        for step in (1, -1):
            other = at + step
            while 0 <= other < len(self._text) and self._text[other].isspace():
                other += step
            if accent is None or not self._text[max(0, other) : other + 1].isalpha():
                continue
            letter = self._place(other, "")[1]
            if letter and letter.left < (accent.left + accent.right) / 2 < letter.right:
                base = self._letters[other].replace("\u0131", "i")
                for gone in range(max(0, min(at - 2, other)), max(at + 3, other)):
                    if gone == at or raw.FPDFText_IsGenerated(self._page, gone) == 1:
                        between = min(at, other) <= gone <= max(at, other)
                        if between or self._text[gone] in "\r\n":
                            self._letters[gone] = ""
                self._letters[other] = base + _ACCENTS[self._text[at]]
                return


def _written(page: pypdfium2.PdfPage) -> Iterator[TextPiece]:
    """The values of form fields, and text that was typed onto the page."""
    for index in range(raw.FPDFPage_GetAnnotCount(page)):
        note, box = raw.FPDFPage_GetAnnot(page, index), raw.FS_RECTF()
        hidden = raw.FPDFAnnot_GetFlags(note) & (
            raw.FPDF_ANNOT_FLAG_HIDDEN | raw.FPDF_ANNOT_FLAG_NOVIEW
        )
        text = "" if hidden else " ".join(_value(page.formenv, note).split())
        raw.FPDFAnnot_GetRect(note, box)
        raw.FPDFPage_CloseAnnot(note)
        if text:
            top, height = max(box.top, box.bottom), abs(box.top - box.bottom)
            left, right = sorted((box.left, box.right))
            y = top - min(height, 24) / 2 - 3  # of a line of 10 points, centred in the field
            # It is drawn a little inside, so that it stands apart from its label.
            yield TextPiece(text, min(left + 3, right), max(left, right - 3), y, 10, index)


def _value(form: Any, note: Any) -> str:
    kind = raw.FPDFAnnot_GetSubtype(note)
    if kind == raw.FPDF_ANNOT_FREETEXT:
        return _string(raw.FPDFAnnot_GetStringValue, note, b"Contents")
    if kind != raw.FPDF_ANNOT_WIDGET:
        return ""
    if not form:  # a merged file keeps its fields but loses their list
        return _string(raw.FPDFAnnot_GetStringValue, note, b"V")
    field = raw.FPDFAnnot_GetFormFieldType(form, note)
    if field in (raw.FPDF_FORMFIELD_CHECKBOX, raw.FPDF_FORMFIELD_RADIOBUTTON):
        return "[x]" if raw.FPDFAnnot_IsChecked(form, note) else "[ ]"
    if field in (raw.FPDF_FORMFIELD_COMBOBOX, raw.FPDF_FORMFIELD_LISTBOX):
        options = range(raw.FPDFAnnot_GetOptionCount(form, note))
        if chosen := [at for at in options if raw.FPDFAnnot_IsOptionSelected(form, note, at)]:
            return ", ".join(_string(raw.FPDFAnnot_GetOptionLabel, form, note, at) for at in chosen)
    elif raw.FPDFAnnot_GetFormFieldFlags(form, note) & raw.FPDF_FORMFLAG_TEXT_PASSWORD:
        return ""
    return _string(raw.FPDFAnnot_GetFormFieldValue, form, note)


def _string(get: Callable[..., int], *arguments: Any) -> str:
    buffer = ctypes.create_string_buffer(size := get(*arguments, None, 0))
    get(*arguments, ctypes.cast(buffer, ctypes.POINTER(raw.FPDF_WCHAR)), size)
    return buffer.raw[:-2].decode("utf-16-le", "replace")


def _is_picture(
    page: pypdfium2.PdfPage, objects: list[pypdfium2.PdfObject], level: list[TextPiece], text: str
) -> bool:
    """An image with at most a stamp on it, or letters that are drawn as shapes."""
    kinds = [item.type for item in objects]
    if not text:
        return raw.FPDF_PAGEOBJ_IMAGE in kinds or kinds.count(raw.FPDF_PAGEOBJ_PATH) > _SHAPES
    covered = 0.0
    for item in objects:
        if item.level == 0:  # what it contains is placed in units of its own
            outer = item
        if item.type == raw.FPDF_PAGEOBJ_IMAGE:
            left, bottom, right, top = outer.get_bounds()
            covered += (right - left) * (top - bottom)
        elif item.type == raw.FPDF_PAGEOBJ_TEXT and (
            raw.FPDFTextObj_GetTextRenderMode(item) == raw.FPDF_TEXTRENDERMODE_INVISIBLE
        ):
            return False  # an OCR program has read it
    left, bottom, right, top = page.get_bbox()
    margin = _MARGIN * (top - bottom)
    edges = sum(len(p.text) + 2 for p in level if not bottom + margin < p.y < top - margin)
    return 2 * covered > (right - left) * (top - bottom) and len(text) - edges <= _STAMP
