"""From a schema to llguidance's grammar, leaving out the rules that a grammar cannot hold."""

import itertools
import json
import logging
import re
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import TYPE_CHECKING, Any

from rowmill.errors import RefusedError
from rowmill.text.schema.closing import close_objects
from rowmill.text.schema.document import SchemaTree, Subschema, mapping, strings

if TYPE_CHECKING:
    import llguidance

log = logging.getLogger(__name__)

KEPT_SCHEMAS = 192  # more than the tools of one request, which a client sends again every turn
MAX_CHOICES = 2_000  # optional fields and alternative objects that may come at one place
# The parser holds about four items for each choice. Its default limits end at 500 choices.
_ROW_ITEMS = 10 * MAX_CHOICES
_STEP_ITEMS = 25 * _ROW_ITEMS

# One optional space after a comma or a colon, and no other: a model cannot pad for ever.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_NUMBER_RULES = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_PATTERN_PIECE = re.compile(r"\\.|\[(?:\\.|[^\]\\])*\]?|\(\?<?[=!]|.", re.DOTALL)


@dataclass(frozen=True)
class Grammar:
    source: str
    exact: bool  # every value that it allows fits the schema


@lru_cache(maxsize=KEPT_SCHEMAS)
def grammar_for(schema: str) -> Grammar:
    try:
        return _compile(schema, close=True)
    except RefusedError:
        # llguidance cannot join every kind of reference with the keys that closing adds.
        grammar = _compile(schema, close=False)
    log.warning('The output may have unlisted keys. Set "additionalProperties": false to stop it.')
    return grammar


def start(tokens: "llguidance.LLTokenizer", source: str) -> "llguidance.LLMatcher":
    import llguidance

    limits = llguidance.LLParserLimits(max_items_in_row=_ROW_ITEMS, step_max_items=_STEP_ITEMS)
    return llguidance.LLMatcher(tokens, source, log_level=0, limits=limits)


def reason(message: str) -> str:
    """The rest of llguidance's messages is its parser's state."""
    line = message.strip().partition("\n")[0][:500]
    return "it allows nothing to come next" if line == "NoExtensionBias" else line


def _compile(schema: str, *, close: bool) -> Grammar:
    document = SchemaTree(json.loads(schema))
    _check_choices(document)
    exact = True
    for node in document.nodes:
        if "format" in node and not _knows_format(str(node["format"])):
            del node["format"]  # an annotation, so there is nothing to check either
    # Closed alternatives may exclude each other where the schema's own do not.
    if any("oneOf" in node for node in document.nodes) and _problem(document.root):
        exact = False
    if close:
        close_objects(document)
    for node in document.nodes:
        if _drop_spent_patterns(node):
            exact = False
    if not _problem(document.root):
        return Grammar(_source(document.root), exact)
    for node in document.nodes:
        _loosen(node)
    if problem := _problem(document.root, lenient=True):
        raise RefusedError(f"The schema cannot be enforced: {problem}")
    return Grammar(_source(document.root, lenient=True), exact=False)


def _source(schema: Subschema, *, lenient: bool = False) -> str:
    """`lenient` skips the keywords that llguidance lacks, and reads oneOf as anyOf."""
    import llguidance

    options: Any = _LAYOUT | {"lenient": lenient, "coerce_one_of": lenient}
    return llguidance.LLMatcher.grammar_from_json_schema(json.dumps(schema), overrides=options)


@cache
def _bytes() -> "llguidance.LLTokenizer":
    import llguidance

    return llguidance.LLTokenizer("byte")


def _problem(schema: Subschema, opening: bytes = b"", *, lenient: bool = False) -> str | None:
    """Why no value of the schema can start with `opening`."""
    try:
        return grammar_problem(_source(schema, lenient=lenient), opening)
    except ValueError as error:
        return reason(str(error))


def grammar_problem(source: str, opening: bytes = b"") -> str | None:
    """The same for any grammar that names no token."""
    matcher = start(_bytes(), source)
    matcher.consume_tokens(list(opening))
    matcher.compute_bitmask()
    return reason(matcher.get_error()) if matcher.is_error() else None


def _beyond_grammar(schema: Subschema) -> bool:
    """A rule that no value can meet is the schema's fault, and stays in to be reported."""
    problem = _problem(schema)
    return problem is not None and not problem.startswith("Unsatisfiable")


@lru_cache(maxsize=64)
def _knows_format(name: str) -> bool:
    return not _problem({"type": "string", "format": name})


def _check_choices(document: SchemaTree) -> None:
    def choices(part: Subschema) -> int:
        required = set(strings(part.get("required")))
        runs = itertools.groupby(mapping(part, "properties"), required.__contains__)
        return max((1 if needed else len(list(keys)) for needed, keys in runs), default=0)

    counts = {id(node): choices(node) for node in document.nodes}
    for node in document.nodes:
        if (count := sum(counts[id(part)] for part in document.parts([node]))) > MAX_CHOICES:
            raise RefusedError(
                f"The schema offers {count:,} optional fields or alternatives at one place. The "
                f'limit is {MAX_CHOICES:,}. List more fields in "required", or split the object.'
            )


def _drop_spent_patterns(node: Subschema) -> bool:
    """A pattern that matches only listed keys would offer one more key, which has no spelling."""
    patterns = mapping(node, "patternProperties")
    listed = dict.fromkeys([*mapping(node, "properties"), *strings(node.get("required"))], False)
    if not (patterns and listed):
        return False
    closed = {"type": "object", "properties": listed, "additionalProperties": False}
    spent = [
        pattern
        for pattern in patterns
        if _problem(closed | {"patternProperties": {pattern: True}}, b'{"')
        and not _problem({"type": "string", "pattern": pattern})
    ]
    for pattern in spent:
        del patterns[pattern]
    if spent:
        node["properties"] = dict.fromkeys(listed, True) | mapping(node, "properties")
    return bool(spent)


def _loosen(node: Subschema) -> None:
    """Take out the values that llguidance cannot compile, of the keywords that it has."""
    pattern = node.get("pattern")
    if isinstance(pattern, str) and _beyond_grammar({"type": "string", "pattern": pattern}):
        node["pattern"] = _without_lookaround(pattern)
        if _problem({"type": "string", "pattern": node["pattern"]}):
            del node["pattern"]
    for rule in _NUMBER_RULES:
        if rule in node and _beyond_grammar({"type": "number", rule: node[rule]}):
            del node[rule]
    patterns = dict.fromkeys(mapping(node, "patternProperties"), True)
    if patterns and _beyond_grammar({"type": "object", "patternProperties": patterns}):
        del node["patternProperties"]
        node["additionalProperties"] = True
    if counts := node.keys() & {"minProperties", "maxProperties"}:
        outline = {rule: node[rule] for rule in {*counts, "required"} & node.keys()}
        outline["properties"] = dict.fromkeys(mapping(node, "properties"), True)
        outline["additionalProperties"] = node.get("additionalProperties") is not False
        if _beyond_grammar({"type": "object", **outline}):
            for rule in counts:
                del node[rule]


def _without_lookaround(pattern: str) -> str:
    """A pattern that matches all that this one does, and some more."""
    kept = []
    depth = 0  # of brackets, inside a lookahead or a lookbehind
    for piece in _PATTERN_PIECE.findall(pattern):
        if piece.startswith("(?") or (depth and piece == "("):
            depth += 1
        elif depth:
            depth -= piece == ")"
        elif piece not in (r"\b", r"\B"):
            kept.append(piece)
    return "".join(kept)
