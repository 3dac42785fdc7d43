"""With --thinking on, a model's thoughts are kept apart, and a schema applies after them."""

from dataclasses import replace
from typing import TYPE_CHECKING

from rowmill.engine.request import Request, Result

if TYPE_CHECKING:
    from rowmill.text.tokenizer import Tokenizer


def with_room_to_think(request: Request, tokenizer: "Tokenizer") -> Request:
    from rowmill.text.thoughts import thinking_after

    sampling = request.sampling
    if sampling.schema is None or (thinking := thinking_after(tokenizer, request.prompt)) is None:
        return request
    schema, end = thinking.confine(sampling.schema)
    return replace(request, sampling=replace(sampling, schema=schema, thinking_end=end))


def without_thoughts(
    result: Result, prompt: tuple[int, ...], tokenizer: "Tokenizer"
) -> tuple[Result, tuple[str, ...]]:
    """The result with only each sample's content, and each sample's thoughts."""
    from rowmill.text.thoughts import split_thoughts

    if any(sample.thoughts for sample in result.samples):  # an endpoint has parted them
        return result, tuple(sample.thoughts for sample in result.samples)
    parts = [split_thoughts(tokenizer, prompt, s.text, s.token_ids) for s in result.samples]
    samples = (replace(s, text=part.content) for s, part in zip(result.samples, parts, strict=True))
    return replace(result, samples=tuple(samples)), tuple(part.thoughts for part in parts)
