"""How messages spell a user's text, a count and a table."""

from rowmill.formats.notes import visible


def printable(text: object, most: int = 40) -> str:
    """A user's text on one line, without what a terminal would obey."""
    whole = str(text)
    return visible(whole[:most]) + "..." * (len(whole) > most)


def count(number: int, noun: str = "row") -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def aligned(cells: list[list[str]]) -> list[str]:
    """An indented table, with its first column to the left and the others to the right."""
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return [
        "  ".join(["", name.ljust(widths[0]), *map(str.rjust, numbers, widths[1:])])
        for name, *numbers in cells
    ]
