"""The zip archive of a workbook: its sheets, and the values of their cells."""

import contextlib
import datetime
import functools
import posixpath
import re
import threading
import zipfile
import zlib
from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

from openpyxl.styles.numbers import BUILTIN_FORMATS, is_date_format, is_timedelta_format
from openpyxl.utils.cell import range_boundaries
from openpyxl.utils.datetime import MAC_EPOCH, WINDOWS_EPOCH, from_excel, from_ISO8601
from openpyxl.utils.escape import unescape

from rowmill.errors import RefusedError
from rowmill.formats import limits
from rowmill.formats.content import Content, needing_room, temporary_file
from rowmill.formats.xlsx.display import shown_moment, shown_number

_DAMAGE = (zipfile.BadZipFile, zlib.error, expat.ExpatError, EOFError, LookupError, ValueError)
_EAST_ASIAN_DATES = {*range(27, 37), *range(50, 59)}
# openpyxl's accounting format lacks its semicolons, and its mm:ss.0 the colon.
_BUILT_IN = BUILTIN_FORMATS | {44: '"$"#,##0.00;"$"(#,##0.00);"$"-', 47: "mm:ss.0"}
_LOCAL_DATES = {14, 22, *_EAST_ASIAN_DATES}
_MERGED = re.compile(rb"""mergeCell\s+ref=["']([A-Z]{1,3}\d{1,8}:[A-Z]{1,3}\d{1,8})["']""")
_INTEGER = re.compile(r"-?[0-9]{1,300}")


class StoredCell(NamedTuple):
    """Anything but text. `kind` is the sheet's own: n(umber), b(oolean), e(rror) or d(ate)."""

    kind: str
    text: str
    # The number format: a code, or the number of one of Excel's own, which follow the locale.
    style: int | str = 0


class Merged(NamedTuple):
    """Cells that show as one. Rows and columns count from 1."""

    left: int
    top: int
    right: int
    bottom: int


@dataclass(frozen=True)
class Sheet:
    name: str
    part: str
    hidden: bool


class Workbook:
    def __init__(self, content: Content) -> None:
        self.name, self.from_1904 = content.name, False
        self.sheets: list[Sheet] = []
        self._styles: list[int | str] = []
        # The shared strings wait on disk. String N lies between _ends[N] and _ends[N + 1].
        self._strings = content.resources.enter_context(temporary_file(self.name))
        self._ends, self._lock = array("Q", [0]), threading.Lock()
        with self.refusing_damage():
            self._archive = content.resources.enter_context(zipfile.ZipFile(content.open()))
            members = self._archive.infolist()
            unpacked = sum(member.file_size for member in members)
            limits.refuse_bomb(self.name, content.size, unpacked, "save it as CSV")
            self._members = {m.filename.lower().replace("\\", "/"): m for m in members}
            self._read_parts()

    @contextlib.contextmanager
    def refusing_damage(self) -> Iterator[None]:
        try:
            yield
        except (*_DAMAGE, RuntimeError) as error:
            raise RefusedError(
                f"{self.name} is a damaged or incomplete workbook ({error}). Save it again."
            ) from error

    def elements(self, part: str, *tags: str) -> Iterator[Element]:
        """The elements with these tags, as they end, less namespaces and any such child."""
        builder, ended, unended = TreeBuilder(), [], 0
        # Each open element, and whether it is wanted or inside one that is. Others are dropped.
        path = [(builder.start("", {}), False)]

        def start(name: str, attributes: dict[str, str]) -> None:
            tag = name.rpartition(":")[2]
            path.append((builder.start(tag, attributes), tag in tags or path[-1][1]))
            if len(path) > limits.NESTING:
                raise ValueError("a cell is past the limit of nesting")

        def end(_: str) -> None:
            nonlocal unended
            element = builder.end(path.pop()[0].tag)
            if element.tag in tags:
                ended.append(element)
            if element.tag in tags or not path[-1][1]:
                del path[-1][0][-1]
                unended = 0

        def doctype(*_: object) -> None:
            raise ValueError("it declares XML entities")

        parser = expat.ParserCreate()
        parser.StartElementHandler, parser.EndElementHandler = start, end
        parser.CharacterDataHandler, parser.StartDoctypeDeclHandler = builder.data, doctype
        with self._archive.open(self._members[part.lower()]) as stream:
            while True:
                parser.Parse(chunk := stream.read(1 << 16), not chunk)
                if (unended := unended + len(chunk)) > limits.ROW_CHARACTERS:
                    raise ValueError("a cell is past the limit of size")
                yield from ended
                ended.clear()
                if not chunk:
                    return

    def merged(self, sheet: Sheet) -> list[Merged]:
        """From the top. They are listed after the rows, and a search is faster than a parse."""
        found, tail = set(), b""
        with self.refusing_damage(), self._archive.open(self._members[sheet.part.lower()]) as part:
            while chunk := part.read(1 << 20):
                found.update(_MERGED.findall(tail + chunk))
                tail = chunk[-100:]
            areas = (Merged(*range_boundaries(area.decode())) for area in found)
            return sorted(areas, key=lambda area: (area.top, area.left))

    def cell(self, element: Element) -> str | StoredCell | None:
        kind, text = element.get("t", "n"), element.findtext("v") or ""
        if kind == "inlineStr":
            return _text(element.find("is")) or _unescaped(text)
        if not text:
            return None
        if kind == "s":
            start, end = self._ends[int(text)], self._ends[int(text) + 1]
            with self._lock:
                self._strings.seek(start)
                return self._strings.read(end - start).decode("utf-8", "surrogatepass")
        if kind == "str":
            return _unescaped(text)
        if kind not in ("n", "b", "e", "d"):
            raise ValueError(f"a cell has the unknown type {kind[:20]}")
        index = int(element.get("s") or 0)
        return StoredCell(kind, text, self._styles[index] if index < len(self._styles) else 0)

    def _related(self, part: str) -> Iterator[tuple[str, str, str]]:
        """The id, kind and name of each part that `part` refers to."""
        folder, name = posixpath.split(part)
        rels = posixpath.join(folder, "_rels", f"{name}.rels")
        for link in self.elements(rels, "Relationship") if rels.lower() in self._members else ():
            target = posixpath.normpath(posixpath.join(folder, link.attrib["Target"])).lstrip("/")
            yield link.attrib["Id"], link.attrib["Type"].rpartition("/")[2], target

    def _read_parts(self) -> None:
        book = next((to for _, kind, to in self._related("") if kind == "officeDocument"), "")
        if not book.lower().endswith(".xml") or book.startswith(("word/", "ppt/")):
            raise RefusedError(
                f"{self.name} is a zip archive, but not an xlsx workbook. "
                "Unpack it or, if it is a spreadsheet, save it as xlsx."
            )
        parts = {}
        for link, kind, part in self._related(book):
            if kind == "worksheet":
                parts[link] = part
            elif kind == "styles" and part.lower() in self._members:
                codes = {}
                for group in self.elements(part, "numFmts", "cellXfs"):
                    numbers = [int(style.get("numFmtId", 0)) for style in group]
                    if group.tag == "numFmts":
                        codes = {
                            n: f.attrib["formatCode"] for n, f in zip(numbers, group, strict=True)
                        }
                    else:
                        self._styles = [codes.get(n, n if n < 164 else 0) for n in numbers]
            elif kind == "sharedStrings" and part.lower() in self._members:
                with needing_room(self.name):
                    for string in self.elements(part, "si"):
                        self._strings.write(_text(string).encode("utf-8", "surrogatepass"))
                        self._ends.append(self._strings.tell())
                    self._strings.flush()
        for element in self.elements(book, "workbookPr", "sheet"):
            values = {key.rpartition(":")[2]: value for key, value in element.items()}
            self.from_1904 |= values.get("date1904") in ("1", "true")
            if values.get("id") in parts:
                hidden = values.get("state", "visible") != "visible"
                self.sheets.append(Sheet(_unescaped(values["name"]), parts[values["id"]], hidden))


def _text(string: Element | None) -> str:
    """Plain or rich text, without its guides to pronunciation (rPh)."""
    runs = (string, *string.findall("r")) if string is not None else ()
    return "".join(_unescaped(run.findtext("t") or "") for run in runs)


def _unescaped(text: str) -> str:
    """A sheet spells a control character as _x000D_, and may spell an emoji as two such halves."""
    if "_x" not in text:
        return text
    return str(unescape(text).encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass"))


def value_of(cell: StoredCell, from_1904: bool) -> Any:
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


def shown(cell: StoredCell, from_1904: bool) -> str | None:
    """None where the value's own text will do, as for a date whose look depends on the locale."""
    if cell.kind == "b":
        return str(value_of(cell, from_1904)).upper()
    code = _code(cell.style)
    if cell.kind != "n" or cell.style in _LOCAL_DATES or "[$-F" in code or len(code) > 255:
        return None
    with contextlib.suppress(ArithmeticError, ValueError):
        if _meaning(cell.style) == "number":
            whole = code in ("General", "0") and _INTEGER.fullmatch(cell.text)  # keep a long id
            return None if whole else shown_number(float(cell.text), code) or None
        days, epoch = float(cell.text), MAC_EPOCH if from_1904 else WINDOWS_EPOCH
        if days >= 0:  # below 1, openpyxl gives a time with no date
            return shown_moment(from_excel(days + (days < 1), epoch), days, code)
    return None


def _code(style: int | str) -> str:
    return style if isinstance(style, str) else _BUILT_IN.get(style, "General")


@functools.lru_cache(maxsize=1024)
def _meaning(style: int | str) -> str:
    if style in _EAST_ASIAN_DATES:
        return "day"
    code = _code(style)
    if not is_date_format(code):
        return "number"
    if is_timedelta_format(code):
        return "duration"
    return "moment" if re.search("[hs]", re.sub(r'\[.*?\]|".*?"', "", code.lower())) else "day"
