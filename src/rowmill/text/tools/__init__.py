"""Function calls: how a model is offered tools, held to their schemas, and read."""

from rowmill.text.tools.formats import CallFormat, call_format
from rowmill.text.tools.offering import Tool, Toolbox, conversation_for
from rowmill.text.tools.reading import CallReader, ToolCall

__all__ = [
    "CallFormat",
    "CallReader",
    "Tool",
    "ToolCall",
    "Toolbox",
    "call_format",
    "conversation_for",
]
