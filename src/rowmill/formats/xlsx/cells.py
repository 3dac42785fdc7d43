"""A cell as a sheet stores it, and as a value."""

import datetime
import functools
import math
import re
from decimal import Decimal
from typing import Any, NamedTuple

from openpyxl.styles.numbers import BUILTIN_FORMATS, is_date_format, is_timedelta_format
from openpyxl.utils.datetime import MAC_EPOCH, WINDOWS_EPOCH, from_excel, from_ISO8601, to_excel

from rowmill.formats.values import fits_double

# A number format: one of Excel's own by its number, which follows the reader's locale, or a code.
Style = int | str

_ESCAPE = re.compile(r"_x([0-9A-Fa-f]{4})_")
_NEEDS_ESCAPE = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")
_LOOKS_ESCAPED = re.compile(r"_(?=x[0-9A-Fa-f]{4})")
_EAST_ASIAN_DATES = {*range(27, 37), *range(50, 59)}
_INTEGER = re.compile(r"-?[0-9]{1,300}")


class Cell(NamedTuple):
    """Anything but text. `kind` is the sheet's own: n(umber), b(oolean), e(rror) or d(ate)."""

    kind: str
    text: str
    style: Style = 0


def unescape(text: str) -> str:
    """XML has no control characters, so a sheet spells them as _x000D_."""
    if "_x" not in text:
        return text
    units = _ESCAPE.sub(lambda match: chr(int(match[1], 16)), text)
    return units.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "surrogatepass")


def escape(text: str) -> str:
    text = _LOOKS_ESCAPED.sub("_x005F_", text)
    text = _NEEDS_ESCAPE.sub(lambda match: f"_x{ord(match[0]):04X}_", text)
    text = text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    return text.replace("\r", "&#13;")


def value_of(cell: Cell, from_1904: bool) -> Any:
    try:
        if cell.kind == "b":
            return cell.text.strip() in ("1", "true")
        if cell.kind == "d":
            return from_ISO8601(cell.text)
        if cell.kind != "n":
            return cell.text
        number = int(cell.text) if _INTEGER.fullmatch(cell.text) else float(cell.text)
    except ValueError:
        return cell.text
    if isinstance(cell.style, str) and isinstance(number, int) and not cell.style.strip("0"):
        # A postcode kept as a number, whose format 00000 shows its leading zeros.
        padded = cell.text.zfill(len(cell.style))
        return number if padded == cell.text else padded
    meaning = _meaning(cell.style)
    if meaning == "number":
        return number
    try:
        epoch = MAC_EPOCH if from_1904 else WINDOWS_EPOCH
        moment = from_excel(number, epoch, timedelta=meaning == "duration")
    except (OverflowError, ValueError):
        return number
    if meaning == "day" and isinstance(moment, datetime.datetime) and number == int(number):
        return moment.date()
    return moment


@functools.lru_cache(maxsize=1024)
def _meaning(style: Style) -> str:
    if style in _EAST_ASIAN_DATES:
        return "day"
    code = style if isinstance(style, str) else BUILTIN_FORMATS.get(style, "General")
    if not is_date_format(code):
        return "number"
    if is_timedelta_format(code):
        return "duration"
    return "moment" if re.search("[hs]", re.sub(r'\[.*?\]|".*?"', "", code.lower())) else "day"


def cell_of(value: object) -> Cell | None:
    """None for what must be text, which includes all that Excel would round or cannot hold."""
    if isinstance(value, bool):
        return Cell("b", str(int(value)))
    if isinstance(value, int):
        # Excel keeps 15 digits, and with no format shows more than 11 as 1.2E+11.
        return Cell("n", str(value), int(abs(value) >= 10**11)) if abs(value) < 10**15 else None
    if isinstance(value, float | Decimal):
        finite = fits_double(value) and math.isfinite(value)
        return Cell("n", repr(float(value))) if finite else None
    if isinstance(value, datetime.datetime | datetime.time) and (
        value.tzinfo or value.microsecond % 1000
    ):
        return None
    if isinstance(value, datetime.time):
        return Cell("n", repr(to_excel(value)), "hh:mm:ss")
    # Excel takes 1900 for a leap year, and has nothing before it.
    if isinstance(value, datetime.date) and value.year > 1900:
        timed = isinstance(value, datetime.datetime)
        return Cell("n", repr(to_excel(value)), "yyyy-mm-dd hh:mm:ss" if timed else "yyyy-mm-dd")
    return None
