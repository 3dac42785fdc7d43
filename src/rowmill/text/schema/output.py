"""From a sample's text to its value."""

import json
import math
from typing import Any, NoReturn

from rowmill.errors import PromptError, RefusedError
from rowmill.text.schema.grammar import grammar_for


def parse_output(
    text: str, finish_reason: str, schema: str | None = None, *, confined: bool = True
) -> Any:
    """The value that a sample wrote. PromptError says why there is none, or what it breaks.

    `confined` says that our grammar guided the sample, so that what it enforces needs no check.
    """
    value = _whole_value(text, finish_reason)
    if schema is not None and not (confined and fully_enforced(schema)):
        from rowmill.text.schema.checking import checker_for

        try:
            checker_for(schema).check(value)
        except RefusedError as error:
            raise PromptError(str(error)) from error
    return value


def fully_enforced(schema: str) -> bool:
    """Whether every whole value that the grammar allows fits the schema."""
    return grammar_for(schema).exact


def _whole_value(text: str, finish_reason: str) -> Any:
    cut = (
        "The JSON was cut off at the token limit. Raise --max-new-tokens, or bound the schema's "
        "strings and lists with maxLength and maxItems."
    )
    try:
        value = json.loads(text, parse_float=_finite, parse_constant=_refuse_constant)
    except (ValueError, RecursionError) as error:
        if finish_reason == "length":
            raise PromptError(cut) from error
        raise PromptError(
            f"The output is not valid JSON ({error}). A stop string may have cut it off."
        ) from error
    if finish_reason == "length" and text[-1].isdigit():  # a bare number may have had more digits
        raise PromptError(cut)
    return value


def _refuse_constant(name: str) -> NoReturn:
    """Python's parser takes NaN and Infinity, which a sample without our grammar may hold."""
    raise PromptError(f"The output holds {name}, which is not a JSON value.")


def _finite(number: str) -> float:
    if not math.isfinite(value := float(number)):
        raise PromptError(f"The output holds the number {number:.40}, which is too large to keep.")
    return value
