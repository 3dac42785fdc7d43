"""OpenAI's chat and completion formats, for the server and for Batch files."""

from rowmill.openai.calls import Call, encode_prompts, parse_call
from rowmill.openai.failures import ApiError
from rowmill.openai.replies import Reply

__all__ = ["ApiError", "Call", "Reply", "encode_prompts", "parse_call"]
