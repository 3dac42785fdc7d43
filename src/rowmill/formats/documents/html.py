"""A web page's text, as a browser shows it. Nothing is fetched, and no script runs."""

import re

import turbohtml

from rowmill.formats.documents.typography import lowered, raised, table_text

_UNSEEN = "head, script, style, template, svg, datalist, rt, rp, del, [hidden], dialog:not([open])"
_HIDING = re.compile(r"(?i)display\s*:\s*none|visibility\s*:\s*hidden")
_LONGEST_CELL = 1000  # characters; a table with longer cells lays out the page
_LAYOUT = turbohtml.PlainText(bullet="- ")


def html_text(markup: str | bytes) -> str:
    """Bytes are decoded as a browser would, by the page's own declaration."""
    page = turbohtml.parse(markup, positions=False)
    page.remove(_UNSEEN)
    for element in page.select("[style]"):
        if _HIDING.search(element.attr("style") or ""):
            element.extract()
    for element in page.select("input, select, textarea"):
        element.replace_with(turbohtml.Text(f" {_value(element)} "))
    for element in reversed(page.select("sup, sub")):
        element.set_text((raised if element.tag == "sup" else lowered)(element.text))
    for element in page.select("li > p:first-child"):  # or it would start below its number
        element.unwrap()
    layouts = [table for table in page.select("table") if table.select_one("table, h1, h2")]
    for table in reversed(page.select("table")):
        _flatten(table, table in layouts)
    text = re.sub(r"[^\S\n]+\n", "\n", page.to_text(_LAYOUT).replace("\xad", ""))
    return re.sub(r"\n{3,}", "\n\n", text.replace("\xa0", " ")).strip()


def _value(field: turbohtml.Element) -> str:
    if field.tag == "select":
        options = field.select("option[selected]") or field.select("option")[:1]
        return ", ".join(option.text for option in options)
    kind = (field.attr("type") or "").lower()
    if kind in ("checkbox", "radio"):
        return "[x]" if field.checked else "[ ]"
    return "" if kind in ("hidden", "password") else field.attr("value") or field.text


def _flatten(table: turbohtml.Element, is_layout: bool) -> None:
    """A table of data becomes a line for each row. Any other is read cell after cell."""
    cells, block = table.select("td, th"), turbohtml.Element("div")
    for caption in table.select("caption"):
        block.append(turbohtml.Element("p", children=list(caption.children)))
    if is_layout or any(len(cell.text) > _LONGEST_CELL for cell in cells):
        block.extend(turbohtml.Element("div", children=list(cell.children)) for cell in cells)
    else:
        for cell in cells:
            cell.set_text(cell.to_text(_LAYOUT))
        block.append(turbohtml.Element("pre", children=[turbohtml.Text(table_text(table.rows()))]))
    table.replace_with(block)
