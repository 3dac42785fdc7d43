"""How every reader writes what plain text lacks: raised figures, table rows, and broken words."""

import re
import unicodedata
from collections.abc import Iterable, Sequence

CELL = " | "

_RAISED = str.maketrans("0123456789+-\u2212()n", "⁰¹²³⁴⁵⁶⁷⁸⁹⁺⁻⁻⁽⁾ⁿ")
_LOWERED = str.maketrans("0123456789+-\u2212()", "₀₁₂₃₄₅₆₇₈₉₊₋₋₍₎")
_LIGATURES = {code: unicodedata.normalize("NFKC", chr(code)) for code in range(0xFB00, 0xFB07)}

_BREAK = "\ufffe"  # stands for a hyphen and the line end after it
_LINE_END = re.compile(r"(?<=\w)[-\u2010\xad] *\n *(?=\w)")
_BROKEN_WORD = re.compile(rf"\b(\w*){_BREAK}(?=(\w*)(\S{{0,80}})(\s\w+[-{_BREAK}])?)")
_TENS = re.compile("(twen|thir|for|fif|six|seven|eigh|nine)ty|one|two|three|four")
_UNITS = re.compile(
    "one|two|three|four(th)?|five|six(th)?|seven(th)?|eighth?|nine|first|second|thirds?|fifth"
    "|ninth|half|quarters?"
)
_PREFIXES = {"co", "non", "self", "well", "half", "cross", "quasi", "third"}
_CONJUNCTIONS = {"and", "or", "to", "und", "oder"}


def raised(text: str) -> str:
    """10⁶ and $450², which would otherwise read as other numbers."""
    if re.fullmatch(r"[\d+\-\u2212()n, ]+", text):
        return text.translate(_RAISED)
    plain = re.fullmatch(r"st|nd|rd|th|er|re|e|\[.*\]|\W*", text)  # 4th, 1er, [3], ®
    return text if plain else f"^({text})"


def lowered(text: str) -> str:
    return text.translate(_LOWERED)


def table_text(rows: Sequence[Sequence[str]]) -> str:
    """A line for each row. Bars part the cells, unless spaces leave no doubt."""
    rows = [[" ".join(cell.split()) for cell in row] for row in rows]
    rows = [row for row in rows if any(row)]
    plain = all(cell and " " not in cell for row in rows for cell in row)
    return "\n".join((" " if plain else CELL).join(row).strip() for row in rows)


def as_words(pages: Iterable[str]) -> tuple[str, ...]:
    """Spell out ligatures, and join the words that a line or a page broke."""
    texts = [_LINE_END.sub(_BREAK, page.translate(_LIGATURES)) for page in pages]
    for index in range(len(texts) - 1):
        rest = re.match(r"([^\W\d]\S*)\s*", texts[index + 1])
        if rest and rest[1][0].islower() and re.fullmatch(r"[^\W\d][-\xad]", texts[index][-2:]):
            texts[index] = texts[index][:-1] + _BREAK + rest[1]
            texts[index + 1] = texts[index + 1][rest.end() :]
    whole = re.sub(rf"\b\w*{_BREAK}\w*", " ", "\n".join(texts).casefold())
    words = set(re.findall(r"\w+", whole))
    compounds = set(re.findall(r"\b(?=(\w+-\w+))", whole))

    def join(match: re.Match[str]) -> str:
        """The hyphen stays only where the document or the spelling shows that it belongs."""
        left, right = match[1].casefold(), match[2].casefold()
        if left + right in words:
            return match[1]
        if right in _CONJUNCTIONS and match[4]:  # pre- and post-sale
            return f"{match[1]}- "
        before = match.string[max(0, match.start() - 80) : match.start()].rpartition(" ")[2]
        belongs = (
            f"{left}-{right}" in compounds
            or not (left + right).isalpha()
            or (match[2][:1].isupper() and not match[1].isupper())
            or (_TENS.fullmatch(left) and _UNITS.fullmatch(right))
            or (left in _PREFIXES and len(right) > 3)
            or (min(len(left), len(right)) > 3 and left in words and right in words)
            or re.search(r"@|://|www\.|\w-\Z", before)
            or re.match(r"[\w.]*@|-\w", match[3])
        )
        return f"{match[1]}-" if belongs else match[1]

    joined = (_BROKEN_WORD.sub(join, text) for text in texts)
    return tuple(re.sub(f"[{_BREAK}\xad\x00-\x08\x0b-\x1f]", "", text) for text in joined)
