"""/tokenize and /detokenize, as vLLM has them."""

from typing import Any, ClassVar

from pydantic import Field

from rowmill.errors import PromptError, RefusedError
from rowmill.openai import ApiError
from rowmill.openai.bodies import MAX_TOOLS, Body, ChatBody, FunctionTool, Messages, TokenIds
from rowmill.openai.calls import chat_call, check_characters
from rowmill.text.prompts import PromptEncoder
from rowmill.text.tokenizer import Tokenizer


class TokenizeBody(Body):
    NEUTRAL: ClassVar = {"add_generation_prompt": (True,), "continue_final_message": (False,)}

    model: str | None = None
    prompt: str | None = Field(None, description="Text, encoded as for /v1/completions.")
    messages: Messages | None = Field(None, description="In place of prompt, as for a chat.")
    tools: list[FunctionTool] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    chat_template_kwargs: dict[str, Any] = Field({})
    add_special_tokens: bool = Field(True, description="Begin a prompt with the start token.")
    return_token_strs: bool = False

    def reply(self, encoder: PromptEncoder, context: int) -> dict[str, Any]:
        """It may be longer than the context, so that a client can learn by how much."""
        if (self.prompt is None) == (self.messages is None):
            raise ApiError("Give either prompt or messages.", param="prompt")
        tokenizer = encoder.tokenizer
        if self.prompt is not None:
            check_characters(self.prompt, context, "prompt")
            ids = tokenizer.encode(self.prompt, start=self.add_special_tokens)
        else:
            given = {
                name: getattr(self, name) for name in ("messages", "tools", "chat_template_kwargs")
            }
            (messages,), variables = chat_call(ChatBody.read(given), 0).laid_out(tokenizer)
            check_characters(messages, context, "messages")
            try:
                ids = list(encoder.encode(messages, variables=variables).ids)
            except (PromptError, RefusedError) as error:
                raise ApiError(str(error), param="messages") from None
        spellings = (
            list(map(tokenizer.backend.id_to_token, ids)) if self.return_token_strs else None
        )
        return {"count": len(ids), "max_model_len": context, "tokens": ids, "token_strs": spellings}


class DetokenizeBody(Body):
    model: str | None = None
    tokens: TokenIds

    def reply(self, tokenizer: Tokenizer) -> dict[str, Any]:
        return {"prompt": tokenizer.backend.decode(self.tokens, skip_special_tokens=False)}
