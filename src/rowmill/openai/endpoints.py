"""The routes that generate, as the server and Batch files share them."""

from collections.abc import Callable
from dataclasses import dataclass

from rowmill.openai.bodies import Body, ChatBody, CompletionBody
from rowmill.openai.calls import Call, chat_call, completion_call
from rowmill.openai.replies import ChatReply, CompletionReply, Reply
from rowmill.openai.response_bodies import ResponseBody, response_call
from rowmill.openai.response_replies import ResponseReply

CHAT = "/v1/chat/completions"
COMPLETION = "/v1/completions"
RESPONSE = "/v1/responses"


@dataclass(frozen=True)
class Endpoint:
    summary: str
    body: type[Body]
    # Checks a decoded body, or raises ApiError. The seed replaces a fresh one, if it gives none.
    parse: Callable[[object, int | None], Call]
    reply: type[Reply]


ENDPOINTS = {
    CHAT: Endpoint(
        "Answer messages, in OpenAI's format.",
        ChatBody,
        lambda data, seed: chat_call(ChatBody.read(data), seed),
        ChatReply,
    ),
    COMPLETION: Endpoint(
        "Continue text, as OpenAI does.",
        CompletionBody,
        lambda data, seed: completion_call(CompletionBody.read(data), seed),
        CompletionReply,
    ),
    RESPONSE: Endpoint(
        "OpenAI's Responses API, with nothing stored.", ResponseBody, response_call, ResponseReply
    ),
}
