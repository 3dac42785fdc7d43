"""The zip archive of a workbook: its sheets, number formats and shared strings."""

import contextlib
import posixpath
import tempfile
import threading
import zipfile
import zlib
from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from xml.parsers import expat

from rowmill.errors import RefusedError
from rowmill.formats import limits
from rowmill.formats.content import Content
from rowmill.formats.xlsx.cells import Style, unescape

_DAMAGE = (
    zipfile.BadZipFile,
    zlib.error,
    expat.ExpatError,
    EOFError,
    LookupError,
    ValueError,
    RuntimeError,
)


@dataclass(slots=True)
class Element:
    """One that has just ended. `text` is its own, where it has no children."""

    parent: str
    tag: str
    attributes: dict[str, str]
    text: str


@dataclass(frozen=True)
class Sheet:
    name: str
    part: str
    hidden: bool


class Package:
    def __init__(self, content: Content) -> None:
        self.name = content.name
        self.sheets: list[Sheet] = []
        self.styles: list[Style] = []
        self.from_1904 = False
        self._lock = threading.Lock()
        self._ends = array("Q", [0])
        with contextlib.ExitStack() as stack, self.refusing_damage():
            self._archive = stack.enter_context(zipfile.ZipFile(content.open()))
            self._strings = stack.enter_context(tempfile.TemporaryFile())
            members = self._archive.infolist()
            if limits.is_bomb(content.size, sum(member.file_size for member in members)):
                raise RefusedError(limits.bomb_message(self.name, "save it as CSV"))
            self._members = {m.filename.lower().replace("\\", "/"): m for m in members}
            self._read_workbook()
            self.close = stack.pop_all().close

    @contextlib.contextmanager
    def refusing_damage(self) -> Iterator[None]:
        try:
            yield
        except _DAMAGE as error:
            raise RefusedError(
                f"{self.name} is a damaged or incomplete workbook ({error}). Save it again."
            ) from error

    def string(self, index: int) -> str:
        start, end = self._ends[index], self._ends[index + 1]
        with self._lock:
            self._strings.seek(start)
            return self._strings.read(end - start).decode("utf-8", "surrogatepass")

    def elements(self, part: str) -> Iterator[Element]:
        """Children come before their parent. Namespaces are dropped."""
        ended: list[Element] = []
        open_now = [Element("", "", {}, "")]
        pieces: list[str] = []

        def start(tag: str, attributes: dict[str, str]) -> None:
            open_now.append(Element(open_now[-1].tag, tag.rpartition(":")[2], attributes, ""))
            pieces.clear()

        def end(_: str) -> None:
            element = open_now.pop()
            element.text = "".join(pieces)
            pieces.clear()
            ended.append(element)

        def doctype(*_: object) -> None:
            raise ValueError("it declares XML entities")

        parser = expat.ParserCreate()
        parser.buffer_text = True
        parser.StartElementHandler, parser.EndElementHandler = start, end
        parser.CharacterDataHandler, parser.StartDoctypeDeclHandler = pieces.append, doctype
        unended = 0
        with self._archive.open(self._members[part.lower()]) as stream:
            while chunk := stream.read(1 << 16):
                parser.Parse(chunk)
                unended = 0 if ended else unended + len(chunk)
                if unended > limits.ROW_CHARACTERS or len(open_now) > limits.NESTING:
                    raise ValueError("a cell is past the limits of size and nesting")
                yield from ended
                ended.clear()
            parser.Parse(b"", True)
            yield from ended

    def _related(self, part: str) -> Iterator[tuple[str, str, str]]:
        """The id, kind and name of each part that `part` refers to."""
        folder, name = posixpath.split(part)
        listing = posixpath.join(folder, "_rels", f"{name}.rels")
        for element in self.elements(listing) if listing.lower() in self._members else ():
            if element.tag == "Relationship":
                link = element.attributes
                target = posixpath.normpath(posixpath.join(folder, link["Target"])).lstrip("/")
                yield link["Id"], link["Type"].rpartition("/")[2], target

    def _read_workbook(self) -> None:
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
                self._read_styles(part)
            elif kind == "sharedStrings" and part.lower() in self._members:
                self._spool_strings(part)
        for element in self.elements(book):
            values = {key.rpartition(":")[2]: value for key, value in element.attributes.items()}
            if element.tag == "workbookPr" and element.parent == "workbook":
                self.from_1904 = values.get("date1904") in ("1", "true")
            elif element.tag == "sheet" and values.get("id") in parts:
                hidden = values.get("state", "visible") != "visible"
                self.sheets.append(Sheet(unescape(values["name"]), parts[values["id"]], hidden))

    def _read_styles(self, part: str) -> None:
        codes, used = {}, []
        for element in self.elements(part):
            if element.parent == "numFmts":
                codes[int(element.attributes["numFmtId"])] = element.attributes["formatCode"]
            elif element.parent == "cellXfs":
                used.append(int(element.attributes.get("numFmtId", 0)))
        self.styles = [codes.get(number, number if number < 164 else 0) for number in used]

    def _spool_strings(self, part: str) -> None:
        for element in self.elements(part):
            # A t in an rPh is a guide to pronunciation, and no part of the text.
            if element.tag == "t" and element.parent != "rPh":
                self._strings.write(unescape(element.text).encode("utf-8", "surrogatepass"))
            elif element.tag == "si":
                self._ends.append(self._strings.tell())
                if self._ends[-1] - self._ends[-2] > limits.ROW_CHARACTERS:
                    raise ValueError("a cell is past the limits of size and nesting")
