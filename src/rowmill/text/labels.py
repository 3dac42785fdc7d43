"""Reads a label out of generated text."""

from collections.abc import Sequence

_WRAPPING = " \t\r\n.,;:!\"'`*\u201c\u201d\u2018\u2019\u3002"


def match_label(text: str, labels: Sequence[str]) -> str | None:
    """The label that `text` is, but for case and the spaces, quotes and stops around it.

    A sentence that merely holds a label is not one: "not positive" holds "positive".
    """
    for spelling in (text.strip(), text.strip(_WRAPPING)):
        if spelling in labels:
            return spelling
    bare = text.strip(_WRAPPING).casefold()
    matches = [label for label in labels if label.strip(_WRAPPING).casefold() == bare]
    return matches[0] if bare and len(matches) == 1 else None
