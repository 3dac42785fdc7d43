"""Output confined to a JSON Schema, through llguidance, which is imported on first use."""

import json
from collections.abc import Mapping, Sequence
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np

from rowmill.backends.step import Ints
from rowmill.errors import PromptError, RefusedError
from rowmill.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    import llguidance

MAX_SCHEMA_CHARACTERS = 200_000
MAX_SCHEMA_DEPTH = 64  # of objects and lists in the schema's own JSON

# One optional space after a comma or a colon, and no other: a model cannot pad for ever.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_DATA_KEYWORDS = frozenset({"const", "enum", "default", "examples"})
_NAME_KEYWORDS = frozenset({"properties", "patternProperties", "$defs", "definitions"})


def schema_text(schema: object) -> str:
    """Check a schema (a dict, a Pydantic model or JSON text), and give it as JSON text."""
    if callable(export := getattr(schema, "model_json_schema", None)):
        schema = export()
    if isinstance(schema, Mapping):
        try:
            schema = json.dumps(dict(schema), allow_nan=False)
        except (TypeError, ValueError, RecursionError) as error:
            raise RefusedError(f"The schema cannot be written as JSON: {error}.") from error
    if not isinstance(schema, str):
        raise RefusedError(
            f"A schema must be a dict, a Pydantic model or JSON text, not {type(schema).__name__}."
        )
    return _checked(schema)


@lru_cache(maxsize=64)
def _checked(text: str) -> str:
    if len(text) > MAX_SCHEMA_CHARACTERS:
        raise RefusedError(
            f"The schema has {len(text):,} characters. The limit is {MAX_SCHEMA_CHARACTERS:,}."
        )
    try:
        schema = json.loads(text.removeprefix("\ufeff"))
    except RecursionError:
        raise RefusedError(f"The schema is nested more than {MAX_SCHEMA_DEPTH} deep.") from None
    except ValueError as error:
        raise RefusedError(f"The schema is not valid JSON: {error}.") from error
    if not isinstance(schema, dict):
        raise RefusedError('A schema must be a JSON object, such as {"type": "object"}.')
    _check_part(schema, 1, "schema")
    schema.pop("x-guidance", None)  # llguidance's own options could lift the bound on whitespace
    text = json.dumps(schema, separators=(",", ":"))

    import llguidance

    try:
        problem = llguidance.LLMatcher.validate_grammar(_grammar(text))
    except ValueError as error:
        problem = str(error)
    if problem:
        raise RefusedError(f"The schema cannot be enforced: {_first_line(problem)}")
    return text


def _check_part(part: object, depth: int, kind: str) -> None:
    """`kind` says what the keys of `part` are: a schema's keywords, field names, or data."""
    if not isinstance(part, dict | list):
        return
    if depth > MAX_SCHEMA_DEPTH:
        raise RefusedError(f"The schema is nested more than {MAX_SCHEMA_DEPTH} deep.")
    for key, value in part.items() if isinstance(part, dict) else enumerate(part):
        inner = "data" if kind == "data" else "schema"
        if kind == "schema":
            if key == "$ref" and not str(value).startswith("#"):
                raise RefusedError(
                    f"The schema refers to {value!r:.200}, outside itself. Nothing is fetched: "
                    'copy that part into "$defs", and refer to "#/$defs/NAME".'
                )
            inner = "data" if key in _DATA_KEYWORDS else "names" if key in _NAME_KEYWORDS else inner
        _check_part(value, depth + 1, inner)


def _grammar(schema: str) -> str:
    import llguidance

    layout: Any = _LAYOUT
    return llguidance.LLMatcher.grammar_from_json_schema(schema, overrides=layout)


def _first_line(message: str) -> str:
    """The rest of llguidance's messages is its parser's state."""
    return message.strip().partition("\n")[0][:500]


def parse_output(text: str, finish_reason: str) -> Any:
    """The value that a constrained sample wrote. PromptError says why there is none."""
    cut = (
        "The JSON was cut off at the token limit. Raise --max-new-tokens, or bound the schema's "
        "strings and lists with maxLength and maxItems."
    )
    try:
        value = json.loads(text, parse_float=_finite)
    except (ValueError, RecursionError) as error:
        if finish_reason == "length":
            raise PromptError(cut) from error
        raise PromptError(
            f"The output is not valid JSON ({error}). A stop string may have cut it off."
        ) from error
    if finish_reason == "length" and text[-1].isdigit():  # a bare number may have had more digits
        raise PromptError(cut)
    return value


def _finite(number: str) -> float:
    if not np.isfinite(value := float(number)):
        raise PromptError(f"The output holds the number {number:.40}, which is too large to keep.")
    return value


class Matcher:
    """Follows one sample. llguidance does not raise, so each call asks it whether it failed."""

    def __init__(self, matcher: "llguidance.LLMatcher", words: int) -> None:
        self._matcher = matcher
        self._words = words

    @property
    def finished(self) -> bool:
        """Whether the value is complete, and only an end token could follow."""
        return self._matcher.is_stopped()

    def mask(self) -> Ints:
        """Bit t % 32 of word t // 32 says whether token t may come next."""
        data = self._matcher.compute_bitmask()
        self._check()
        return np.frombuffer(data, np.int32, self._words).copy()

    def accept(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            raise PromptError(
                f"The schema could not be followed: {_first_line(self._matcher.get_error())}"
            )


class Grammars:
    """Compiles each schema once for a model. Costs nothing until the first one."""

    def __init__(self, tokenizer: Tokenizer, vocabulary: int, end_tokens: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        self._vocabulary = vocabulary
        self._end_tokens = list(end_tokens)
        self._compiled = lru_cache(maxsize=32)(self._compile)

    def matcher(self, schema: str) -> Matcher:
        return Matcher(self._compiled(schema).deep_copy(), (self._vocabulary + 31) // 32)

    def _compile(self, schema: str) -> "llguidance.LLMatcher":
        import llguidance

        try:
            grammar = _grammar(schema_text(schema))
            matcher = llguidance.LLMatcher(self._tokens, grammar, log_level=0)
        except (RefusedError, ValueError) as error:
            raise PromptError(str(error)) from error
        if matcher.is_error():
            raise PromptError(f"The schema cannot be enforced: {_first_line(matcher.get_error())}")
        return matcher

    @cached_property
    def _tokens(self) -> "llguidance.LLTokenizer":
        import llguidance

        return llguidance.LLTokenizer(
            self._tokenizer.backend.to_str(),
            n_vocab=max(self._vocabulary, self._tokenizer.size),
            eos_token=self._end_tokens or None,
        )
