"""An option is declared once, as a dataclass's field. Its flag, keyword and string follow."""

import difflib
import os
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field, fields
from functools import cache
from numbers import Integral, Real
from typing import Any

from rowmill.errors import RefusedError


@dataclass(frozen=True)
class Option:
    default: Any
    read: Callable[[str], Any]  # from a flag's or a cluster option's text; `bool` is a switch
    metavar: str | None
    help: str
    group: str
    many: bool = False  # a list of strings
    choices: tuple[str, ...] | None = None
    bare: Any = None  # its value when the flag has none
    identity: bool = False  # it can change an answer, so a resumed job must keep it


def option(default: Any, read: Any, metavar: str | None, help: str, **more: Any) -> Any:
    return field(default=default, metadata={Option: Option(default, read, metavar, help, **more)})


@cache
def declared(settings: Any) -> dict[str, Option]:
    """The options of a dataclass, by name."""
    return {f.name: f.metadata[Option] for f in fields(settings) if Option in f.metadata}


def flag(name: str) -> str:
    return "-n" if name == "n" else "--" + name.replace("_", "-")


def path(text: str) -> str:
    """Marks an option that Python callers may also give as a Path."""
    return text


def from_keywords(
    settings: type, keywords: Mapping[str, Any], known: Collection[str], complaint: str
) -> dict[str, Any]:
    """Those that were given, in their declared types. `complaint` opens an unknown name's error."""
    values = {}
    for name, value in keywords.items():
        if name not in known:
            close = difflib.get_close_matches(name, list(known), 1)
            advice = f"Did you mean {close[0]}?" if close else f"It takes: {', '.join(known)}."
            raise RefusedError(f"{complaint} {name!r}. {advice}")
        if value is not None:
            values[name] = _checked(name, declared(settings)[name], value)
    return {name: value for name, value in values.items() if value is not None}


def _checked(name: str, declaration: Option, value: Any) -> Any:
    def wrong(kind: str) -> RefusedError:
        return RefusedError(f"{name} must be {kind}, not {value!r:.60}.")

    if declaration.many:  # also out of a NumPy array or a pandas Series
        listed = isinstance(value, Iterable) and not isinstance(value, str | bytes)
        items = tuple(value) if listed else (value,)
        if not (listed or name == "stop") or not all(isinstance(item, str) for item in items):
            raise wrong("a list of strings")
        return tuple(map(str.__str__, items))
    if isinstance(value, Real) and not isinstance(value, bool):  # perhaps NumPy's
        value = int(value) if isinstance(value, Integral) else float(value)
    if declaration.bare is not None and isinstance(value, bool):
        return declaration.bare if value else None
    if declaration.read is bool:
        if value not in (True, False):
            raise wrong("True or False")
        return bool(value) or None
    if declaration.read is path:
        if not isinstance(value, str | os.PathLike):
            raise wrong("a string or a path")
        return os.fsdecode(value)
    if declaration.read is str and not isinstance(value, str):
        raise wrong("a string")
    if declaration.choices and value not in declaration.choices and not callable(value):
        raise RefusedError(
            f"There is no {name} {value!r:.60}. Use one of: {', '.join(declaration.choices)}."
        )
    return value


def from_strings(options: Mapping[str, str], known: Mapping[str, Option]) -> dict[str, Any]:
    """A name may be spelled as its flag is, with dashes."""
    values = {}
    for spelled, text in options.items():
        name = spelled.removeprefix("--").replace("-", "_")
        if name not in known:
            raise RefusedError(f"There is no option {spelled!r} here. Use: {', '.join(known)}.")
        read = known[name].read
        try:
            values[name] = text.replace(",", " ").split() if known[name].many else read(text)
        except ValueError:
            wanted = "a whole number" if read is int else "a number"
            raise RefusedError(
                f"The option {spelled} must be {wanted}, not {text!r:.80}."
            ) from None
    return values
