"""The request and the reply of /v1/embeddings, for the server and for Batch files."""

import base64
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import Field

from rowmill.engine.request import Request, Result
from rowmill.errors import RefusedError
from rowmill.openai.bodies import Body, Limit, Texts, TokenIds
from rowmill.openai.failures import ApiError
from rowmill.openai.replies import Json, check_result
from rowmill.tasks.task import ModelView

EMBEDDINGS = "/v1/embeddings"


class EmbeddingBody(Body):
    IGNORED = frozenset({"metadata"})

    model: str | None = Field(None, description="The model, or an adapter's name.")
    input: str | Texts | TokenIds | Annotated[list[TokenIds], Field(fail_fast=True)] = Field(
        description="A text, or a list of them. Or the model's own tokens, its marks included."
    )
    encoding_format: Literal["float", "base64"] = Field(
        "float", description="base64 holds little-endian float32s."
    )
    dimensions: Limit | None = Field(None, description="Only the model's own number.")
    prompt_name: str | None = Field(None, description="One of the model's prompts, such as query.")
    user: str = Field("", description="Clients that differ in it share the workers evenly.")

    def inputs(self, most: int) -> list[str | list[int]]:
        given: Any = self.input
        single = isinstance(given, str) or (given and isinstance(given[0], int))
        inputs = [given] if single else given
        if not 0 < len(inputs) <= most:
            message = f"There are {len(inputs):,} inputs. Give from 1 to {most:,}."
            raise ApiError(message, param="input", code="invalid_value")
        for index, each in enumerate(inputs):
            if not (each.strip() if isinstance(each, str) else each):
                message = f"Input {index} is empty, so it has no embedding. Leave it out."
                raise ApiError(message, param="input", code="invalid_value")
        return list(inputs)


class EmbeddingCall:
    """A body, encoded for a model. `name` is the model's in the reply."""

    def __init__(
        self, body: EmbeddingBody, most: int, model: ModelView, name: str, adapter: str | None
    ) -> None:
        self.body, self._name = body, name
        try:
            self._embedder = embedder = model.embedder
            self._limit = embedder.limit()
        except RefusedError as error:
            raise ApiError(str(error), param="model") from None
        try:
            prompt = embedder.config.prompt(body.prompt_name)
        except RefusedError as error:
            raise ApiError(str(error), param="prompt_name", code="invalid_value") from None
        if body.dimensions not in (None, embedder.size):
            message = f"This model's embeddings have {embedder.size} dimensions. Leave it out."
            raise ApiError(message, param="dimensions", code="invalid_value")
        encoded = [
            embedder.request(each, prompt, self._limit)
            if isinstance(each, str)
            else self._of_tokens(tuple(each))
            for each in body.inputs(most)
        ]
        self.requests = [replace(request, adapter=adapter) for request, _ in encoded]
        self._truncated = [truncated for _, truncated in encoded]

    def whole(self, results: Sequence[Result]) -> Json:
        """Raises ApiError if one of the results failed."""
        data = []
        for index, (request, result) in enumerate(zip(self.requests, results, strict=True)):
            check_result(result)
            vector = self._embedder.embedding(request, result)
            as_floats = self.body.encoding_format == "float"
            shown = vector.tolist() if as_floats else base64.b64encode(vector.tobytes()).decode()
            entry = {"object": "embedding", "index": index, "embedding": shown}
            data.append(entry | {"truncated": self._truncated[index]})
        tokens = sum(result.prompt_tokens for result in results)
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        return {"object": "list", "model": self._name, "data": data, "usage": usage}

    def _of_tokens(self, ids: tuple[int, ...]) -> tuple[Request, bool]:
        """Some clients send OpenAI's own tokens, which this model would read as other words."""
        start, end = self._embedder.framer.start, self._embedder.framer.end
        kept = len(ids) - len(end)
        if ids[: len(start)] != start or ids[kept:] != end:
            raise ApiError(
                f"These are not this model's tokens, which start with {list(start)} and end with "
                f"{list(end)}. Send text: in LangChain, set check_embedding_ctx_length=False.",
                param="input",
                code="invalid_value",
            )
        cut = ids[: min(kept, self._limit - len(end))] + end
        return self._embedder.request_of(cut), len(cut) < len(ids)
