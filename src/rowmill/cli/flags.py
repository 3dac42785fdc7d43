"""Flags, derived from the options' declarations. One that is not given is None."""

import argparse
import logging
from collections.abc import Callable, Iterable
from typing import Any

from rowmill.declarations import Option, declared, flag
from rowmill.errors import RefusedError
from rowmill.options import JOB, Options

log = logging.getLogger(__name__)


def add_flags(
    parser: argparse.ArgumentParser, names: Iterable[str], settings: type = Options
) -> None:
    """Each goes under the title of its group."""
    groups = {group.title: group for group in parser._action_groups}
    for name in names:
        option = declared(settings)[name]
        if option.group not in groups:
            groups[option.group] = parser.add_argument_group(option.group)
        once: dict[str, Any] = {"action": _Once} if name in ("prompt", "question") else {}
        groups[option.group].add_argument(flag(name), **_argument(option), **once)


def _argument(option: Option) -> dict[str, Any]:
    shown = f" (default: {option.default})" if option.default else ""
    argument: dict[str, Any] = {"help": (option.help + shown).replace("%", "%%"), "default": None}
    if option.read is bool:
        return argument | {"action": "store_true"}
    argument |= {"type": _type(option.read), "metavar": option.metavar, "choices": option.choices}
    if option.many:
        return argument | {"nargs": "+", "action": "extend"}
    return argument | ({"nargs": "?", "const": option.bare} if option.bare else {})


class _Once(argparse.Action):
    """People repeat --prompt and --question in the hope of an answer to each."""

    def __call__(self, _: Any, args: argparse.Namespace, value: Any, name: Any = None) -> None:
        if getattr(args, self.dest) is not None:
            log.warning("Only the last %s counts. For several questions, use --task.", name)
        setattr(args, self.dest, value)


def _type(read: Callable[[str], Any]) -> Callable[[str], Any]:
    def checked(text: str) -> Any:
        try:
            return read(text)
        except RefusedError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return read if isinstance(read, type) else checked


def keywords(args: argparse.Namespace, names: Iterable[str] = JOB) -> dict[str, Any]:
    """The flags that were given, as keyword arguments."""
    return {name: value for name in names if (value := getattr(args, name, None)) is not None}
