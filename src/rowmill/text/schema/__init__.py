"""Output confined to a JSON Schema.

llguidance enforces what a grammar can, token by token, and jsonschema checks the rest on the
finished value. Each is imported on first use.
"""

from rowmill.text.schema.cuts import cut_strings
from rowmill.text.schema.matcher import Grammars, Matcher
from rowmill.text.schema.output import fully_enforced, parse_output
from rowmill.text.schema.reading import schema_text

__all__ = ["Grammars", "Matcher", "cut_strings", "fully_enforced", "parse_output", "schema_text"]
