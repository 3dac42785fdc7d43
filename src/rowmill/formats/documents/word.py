"""A Word file's text, with its tracked changes accepted.

mammoth turns it into HTML. It leaves out clause numbers, headers and footers, and keeps hidden
text, so those are first put right in a copy.
"""

import io
import re
import zipfile
from collections.abc import Iterator
from typing import BinaryIO
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

import mammoth

from rowmill.errors import RefusedError
from rowmill.formats.documents.html import html_text

MAX_XML_BYTES = 100_000_000

_BODY = re.compile(r"word/document\d*\.xml")
_ROMAN = {"m": 1000, "cm": 900, "d": 500, "cd": 400, "c": 100, "xc": 90, "l": 50, "xl": 40}
_ROMAN |= {"x": 10, "ix": 9, "v": 5, "iv": 4, "i": 1}
_STYLES = "strike => del"


def word_text(name: str, stream: BinaryIO) -> str:
    try:
        with zipfile.ZipFile(stream) as archive:
            copy = _as_shown(name, archive)
        result = mammoth.convert_to_html(
            copy, style_map=_STYLES, convert_image=lambda _: [], include_embedded_style_map=False
        )
    except RefusedError:
        raise
    except Exception as error:  # mammoth has no errors of its own
        raise RefusedError(
            f"{name} is a damaged or incomplete Word file ({error!s:.100}). Save or fetch it again."
        ) from error
    return html_text(re.sub(r' <a href="#(foot|end)note-ref-\d+">↑</a>', "", result.value))


def _as_shown(name: str, archive: zipfile.ZipFile) -> io.BytesIO:
    entries = [each for each in archive.infolist() if each.filename.endswith((".xml", ".rels"))]
    main = next((each.filename for each in entries if _BODY.fullmatch(each.filename)), None)
    if main is None:
        raise RefusedError(f"{name} is a zip archive, but no Word file. Save it as PDF or .docx.")
    if sum(entry.file_size for entry in entries) > MAX_XML_BYTES:
        raise RefusedError(
            f"{name} unpacks to more than {MAX_XML_BYTES // 10**6} MB without its pictures, which "
            "is the limit. Save it as PDF, or split it."
        )
    parts = {entry.filename: archive.read(entry) for entry in entries}

    def parsed(part: str) -> Element:
        return ElementTree.fromstring(parts.get(part, b"<none/>"))

    root = parsed(main)
    w = root.tag.removesuffix("document")  # the namespace, which Strict files spell otherwise
    [body] = root.findall(f"{w}body")
    for run in body.iter(f"{w}r"):
        if _setting(run, "rPr/vanish", "1") not in (None, "0", "false"):
            run.clear()
    for parent in list(body.iterfind(f".//{w}r/{w}ruby/..")):
        parent[:] = parent.findall(f"{w}ruby/{w}rubyBase/{w}r/{w}t")
    numbers = _Numbers(parsed("word/numbering.xml"), parsed("word/styles.xml"))
    for paragraph in list(body.iter(f"{w}p")):
        if label := numbers.next(paragraph):
            paragraph.insert(0, _run(w, f"{label} "))
    for kind, place in (("footer", len(body)), ("header", 0)):
        margins = (parsed(part) for part in sorted(parts) if part.startswith(f"word/{kind}"))
        lines = dict.fromkeys(line for margin in margins for line in _lines(w, margin))
        for line in reversed(lines):
            body.insert(place, paragraph := Element(f"{w}p"))
            paragraph.append(_run(w, line))
    parts[main] = ElementTree.tostring(root)
    parts.pop("word/numbering.xml", None)
    with zipfile.ZipFile(copy := io.BytesIO(), "w") as written:
        for part, data in parts.items():
            written.writestr(part, data)
    return copy


def _lines(w: str, margin: Element) -> Iterator[str]:
    for paragraph in margin.iter(f"{w}p"):
        parts = (e.text or " " for e in paragraph.iter() if e.tag in (f"{w}t", f"{w}tab"))
        if (line := "".join(parts).strip()) and not line.isdigit():  # a page's number
            yield line


def _run(w: str, text: str) -> Element:
    run = Element(f"{w}r")
    ElementTree.SubElement(run, f"{w}t").text = text
    return run


def _attribute(element: Element, name: str) -> str | None:
    return element.get(element.tag[: element.tag.find("}") + 1] + name)


def _setting(element: Element | None, path: str, bare: str | None = None) -> str | None:
    """The value of the element at `path`. `bare` is that of one that states none."""
    found = None if element is None else element.find("{*}" + path.replace("/", "/{*}"))
    return None if found is None else _attribute(found, "val") or bare


class _Numbers:
    """Counts the paragraphs of each list, as Word does when it shows them."""

    def __init__(self, numbering: Element, styles: Element) -> None:
        def by(name: str, parent: Element, tag: str) -> dict[str | None, Element]:
            return {_attribute(each, name): each for each in parent.iterfind("{*}" + tag)}

        self._styles = by("styleId", styles, "style")
        self._lists = by("numId", numbering, "num")
        self._overrides = {
            key: by("ilvl", each, "lvlOverride") for key, each in self._lists.items()
        }
        kinds = by("abstractNumId", numbering, "abstractNum")
        self._levels = {key: by("ilvl", kind, "lvl") for key, kind in kinds.items()}
        self._counts: dict[str | None, dict[int, int]] = {}  # by kind of list, then by level

    def next(self, paragraph: Element) -> str:
        key, depth = self._inherited(paragraph, "numId"), self._inherited(paragraph, "ilvl") or "0"
        kind = _setting(self._lists.get(key), "abstractNumId")
        levels = self._levels.get(kind, {})
        if depth not in levels or _setting(paragraph, "pPr/rPr/del", "1"):
            return ""
        if _setting(levels[depth], "numFmt") == "bullet":
            return "-"
        counts = {at: n for at, n in self._counts.get(kind, {}).items() if at <= int(depth)}
        start = _setting(self._overrides[key].pop(depth, None), "startOverride")

        def count(at: int) -> int:
            return counts.setdefault(at, int(_setting(levels.get(str(at)), "start") or 1))

        counts[int(depth)] = int(start) if start else (int(depth) in counts) + count(int(depth))
        self._counts[kind] = counts
        legal = _setting(levels[depth], "isLgl", "1")  # every level in figures

        def spelled(match: re.Match[str]) -> str:
            at = int(match[1]) - 1
            return _spelled(
                count(at), "" if legal else _setting(levels.get(str(at)), "numFmt") or ""
            )

        return re.sub(r"%(\d)", spelled, _setting(levels[depth], "lvlText") or "")

    def _inherited(self, paragraph: Element, name: str) -> str | None:
        value, style = _setting(paragraph, f"pPr/numPr/{name}"), _setting(paragraph, "pPr/pStyle")
        for _ in range(10):  # styles may be based on each other in a circle
            if value is None and style is not None:
                element = self._styles.get(style)
                value, style = _setting(element, f"pPr/numPr/{name}"), _setting(element, "basedOn")
        return value


def _spelled(number: int, form: str) -> str:
    text = f"{number:02}" if form == "decimalZero" else str(number)
    if form.endswith("Letter") and 0 < number < 4000:
        text = chr(ord("a") + (number - 1) % 26) * ((number + 25) // 26)
    elif form.endswith("Roman") and 0 < number < 4000:
        text = ""
        for letters, worth in _ROMAN.items():
            times, number = divmod(number, worth)
            text += letters * times
    return text.upper() if form.startswith("upper") else text
