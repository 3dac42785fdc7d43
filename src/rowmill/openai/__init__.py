"""OpenAI's chat, completion and response formats, for the server and for Batch files."""

from rowmill.openai.calls import Call, encode_prompts
from rowmill.openai.endpoints import ENDPOINTS, Endpoint
from rowmill.openai.failures import ApiError
from rowmill.openai.replies import Reply

__all__ = ["ENDPOINTS", "ApiError", "Call", "Endpoint", "Reply", "encode_prompts"]
