"""The compiled extension, which an install without a compiler lacks."""

import importlib
import os
from functools import cache
from typing import Any

from rowmill.errors import RefusedError
from rowmill.extras import rebuild_command

ISA_SETTING = "ROWMILL_ISA"


@cache
def _imported() -> Any:
    try:
        return importlib.import_module("rowmill._kernels")
    except ImportError as error:
        return error


def available() -> bool:
    return not isinstance(_imported(), ImportError)


def why_missing() -> str:
    return (
        f"rowmill's CPU kernels are missing ({_imported()}). To get them, install a C++ compiler "
        "(Windows: Visual Studio Build Tools; macOS: xcode-select --install; Linux: g++), then "
        f"run: {rebuild_command()}"
    )


def extension() -> Any:
    if not available():
        raise RefusedError(why_missing())
    return _imported()


def instruction_set() -> str:
    """The best that this processor has, unless ROWMILL_ISA names another."""
    usable: list[str] = extension().instruction_sets()
    chosen = os.environ.get(ISA_SETTING) or usable[0]
    if chosen not in usable:
        raise RefusedError(f"{ISA_SETTING} is {chosen!r}. This machine has: {', '.join(usable)}.")
    return chosen
