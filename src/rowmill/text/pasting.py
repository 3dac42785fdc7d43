"""Proves that a chat template only pastes a message in, so that it need not run for every row.

The template runs once on a stand-in for the content, which can be joined to text, trimmed and
written, and raises at any other use. So no content can take the template another way, provided
that it is not empty and has no space at either end.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes

_PLACE = "\0content\0"
# These give back what was written as ordinary text, which could then be looked at.
_CAPTURING = (nodes.AssignBlock, nodes.FilterBlock, nodes.Macro, nodes.CallBlock, nodes.Block)


class _LookedAtError(Exception):
    """Jinja swallows some of Python's own errors, but not this."""


class _StandIn:
    def __init__(self, before: str = "", after: str = "") -> None:
        self._before, self._after = before, after

    def __add__(self, text: object) -> "_StandIn":
        return _StandIn(self._before, self._after + self._plain(text))

    def __radd__(self, text: object) -> "_StandIn":
        return _StandIn(self._plain(text) + self._before, self._after)

    def __bool__(self) -> bool:
        return True

    def _plain(self, text: object) -> str:
        return text if type(text) is str else self._refuse()

    def _refuse(self, *_: object) -> NoReturn:
        raise _LookedAtError

    __getattr__ = __getitem__ = __iter__ = __len__ = __contains__ = __hash__ = _refuse
    __str__ = __repr__ = __format__ = __int__ = __float__ = __eq__ = __ne__ = _refuse


def pasted_between(
    environment: jinja2.Environment,
    source: str,
    variables: Mapping[str, Any],
    messages: Sequence[Mapping[str, Any]],
) -> tuple[str, str] | None:
    """What the template writes before and after the last message's content, if it only pastes."""

    def written(value: object) -> object:
        return value._before + _PLACE + value._after if type(value) is _StandIn else value

    def trim(value: object, *characters: str) -> object:
        if type(value) is _StandIn and not characters:
            return _StandIn(value._before.lstrip(), value._after.rstrip())
        return environment.filters["trim"](value, *characters)

    tracing = environment.overlay(finalize=written)
    tracing.filters = {**environment.filters, "trim": trim}
    tracing.tests = {**environment.tests, "string": lambda value: isinstance(value, str | _StandIn)}
    try:
        tree = tracing.parse(source)
        if any(map(tree.find, _CAPTURING)) or any(f.recursive for f in tree.find_all(nodes.For)):
            return None
        traced = [*messages[:-1], {**messages[-1], "content": _StandIn()}]
        parts = tracing.from_string(tree).render(variables, messages=traced).split(_PLACE)
    except Exception:  # whatever a template can raise; it then runs for each row, as it is
        return None
    return (parts[0], parts[1]) if len(parts) == 2 else None
