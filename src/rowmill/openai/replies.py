"""From an engine's events to a response body, whole or in chunks."""

import math
import secrets
import time
from collections.abc import Sequence
from typing import Any

from rowmill.backends.choice import Candidate, Choice
from rowmill.engine.request import Delta, Result, Sample
from rowmill.openai.calls import Call
from rowmill.openai.failures import ApiError
from rowmill.text.tokenizer import Tokenizer

IMPOSSIBLE = -9999.0  # OpenAI's spelling of minus infinity, which JSON lacks

Json = dict[str, Any]


class Reply:
    """Writes the answer to one call. `position` is a prompt's place in the call."""

    def __init__(
        self,
        call: Call,
        tokenizer: Tokenizer,
        *,
        model: str,
        key: str | None = None,
        created: int | None = None,
    ) -> None:
        self._call = call
        self._tokenizer = tokenizer
        self._head = {
            "id": ("chatcmpl-" if call.chat else "cmpl-") + (key or secrets.token_hex(12)),
            "created": int(time.time()) if created is None else created,
            "model": model,
        }
        self._offsets: dict[int, int] = {}  # for each streamed choice, its characters so far

    def whole(self, results: Sequence[Result]) -> Json:
        """The body for one Result a prompt, in order. Raises ApiError if one of them failed."""
        choices: list[Json] = []
        for position, result in enumerate(results):
            check_result(result)
            samples: Sequence[Sample] = result.samples
            if self._call.keep < len(samples):
                samples = sorted(samples, key=lambda s: -s.logprob)[: self._call.keep]
            for sample in samples:
                choices.append(self._choice(len(choices), position, sample))
        kind = "chat.completion" if self._call.chat else "text_completion"
        return {**self._head, "object": kind, "choices": choices, "usage": usage(results)}

    def chunks(self, position: int, delta: Delta) -> list[Json]:
        """What to stream for a token: nothing, if it has nothing to show yet."""
        call = self._call
        index = position * call.keep + delta.sample
        parts: list[Json] = []
        if index not in self._offsets:
            self._offsets[index] = 0
            if call.chat:
                parts.append({"delta": {"role": "assistant", "content": ""}})
            elif call.echo:
                parts.append({"text": self._prompt_text(position)})
        part: Json = {"delta": {"content": delta.text}} if call.chat else {"text": delta.text}
        if call.sampling.logprobs is not None:
            part["logprobs"] = self._logprobs([delta.choice], self._offsets[index])
            self._offsets[index] += len(self._token_text(delta.choice.token))
        if delta.finish_reason not in (None, "error"):  # the Result brings an error's words
            part["finish_reason"] = delta.finish_reason
        if delta.text or len(part) > 1:
            parts.append(part)
        blank = {"index": index, "logprobs": None, "finish_reason": None}
        return [self._chunk([blank | part], None) for part in parts]

    def usage_chunk(self, results: Sequence[Result]) -> Json:
        return self._chunk([], usage(results))

    def _chunk(self, choices: list[Json], used: Json | None) -> Json:
        kind = "chat.completion.chunk" if self._call.chat else "text_completion"
        chunk = {**self._head, "object": kind, "choices": choices}
        if self._call.include_usage:
            chunk["usage"] = used
        return chunk

    def _choice(self, index: int, position: int, sample: Sample) -> Json:
        choice: Json = {"index": index}
        if self._call.chat:
            choice["message"] = {"role": "assistant", "content": sample.text, "refusal": None}
        else:
            choice["text"] = (self._prompt_text(position) if self._call.echo else "") + sample.text
        choice["logprobs"] = None if sample.logprobs is None else self._logprobs(sample.logprobs, 0)
        choice["finish_reason"] = sample.finish_reason
        return choice

    def _prompt_text(self, position: int) -> str:
        prompt: Any = self._call.prompts[position]
        return prompt if isinstance(prompt, str) else self._tokenizer.decode(prompt)

    def _logprobs(self, chosen: Sequence[Choice], offset: int) -> Json:
        if self._call.chat:
            content = [
                self._scored(c) | {"top_logprobs": [self._scored(a) for a in c.alternatives]}
                for c in chosen
            ]
            return {"content": content, "refusal": None}
        tokens = [self._token_text(c.token) for c in chosen]
        offsets = []
        for token in tokens:
            offsets.append(offset)
            offset += len(token)
        return {
            "tokens": tokens,
            "token_logprobs": [_finite(c.logprob) for c in chosen],
            "top_logprobs": [self._by_text((*c.alternatives, c)) for c in chosen],
            "text_offset": offsets,
        }

    def _by_text(self, candidates: Sequence[Candidate | Choice]) -> dict[str, float]:
        table: dict[str, float] = {}
        for candidate in candidates:  # of two tokens that read alike, the likelier stays
            table.setdefault(self._token_text(candidate.token), _finite(candidate.logprob))
        return table

    def _scored(self, candidate: Candidate | Choice) -> Json:
        spelling = self._tokenizer.token_bytes(candidate.token)
        return {
            "token": spelling.decode(errors="replace"),
            "logprob": _finite(candidate.logprob),
            "bytes": list(spelling),
        }

    def _token_text(self, token: int) -> str:
        return self._tokenizer.token_bytes(token).decode(errors="replace")


def check_result(result: Result) -> None:
    if result.error is not None:
        raise ApiError(result.error)
    if any(sample.finish_reason == "error" for sample in result.samples):
        raise ApiError("The model could not choose a next token under these settings.")


def usage(results: Sequence[Result]) -> Json:
    prompt = sum(result.prompt_tokens for result in results)
    output = sum(len(sample.token_ids) for result in results for sample in result.samples)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": output,
        "total_tokens": prompt + output,
        "prompt_tokens_details": {"cached_tokens": sum(r.cached_prompt_tokens for r in results)},
    }


def _finite(logprob: float) -> float:
    return logprob if math.isfinite(logprob) else IMPOSSIBLE
