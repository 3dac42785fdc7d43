"""OpenAI's chat and completion formats, for the server and for Batch files."""

from rowmill.engine.openai.calls import Call, encode_prompts, parse_call
from rowmill.engine.openai.failures import ApiError
from rowmill.engine.openai.replies import Reply

__all__ = ["ApiError", "Call", "Reply", "encode_prompts", "parse_call"]
