"""From an engine's events to the body of a chat or a completion, whole or in chunks."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar

from rowmill.engine.request import Delta, Request, Result, Sample
from rowmill.openai import logprobs
from rowmill.openai.calls import Call
from rowmill.openai.constraints import check_value
from rowmill.openai.failures import ApiError
from rowmill.openai.turns import Piece, Turn
from rowmill.text.tokenizer import Tokenizer

Json = dict[str, Any]


class Reply(ABC):
    """Writes the answer to one call. `position` is a prompt's place in the call."""

    NAMED_EVENTS: ClassVar = False  # each event of a stream has its type as a name, and no [DONE]

    def __init__(
        self,
        call: Call,
        requests: Sequence[Request],
        tokenizer: Tokenizer,
        *,
        model: str,
        key: str | None = None,
        created: int | None = None,
    ) -> None:
        self._call = call
        self._requests = requests
        self._tokenizer = tokenizer
        self._model = model
        self._key = key or secrets.token_hex(12)
        self._created = int(time.time()) if created is None else created
        self._turns: dict[int, Turn] = {}  # of a chat, by sample
        self._offsets: dict[int, int] = {}  # of a streamed completion: each choice's characters

    @property
    def slow(self) -> bool:
        """Whether `whole` and `ending` may take long enough to hold other clients up."""
        call = self._call
        unchecked = call.constraint is not None and not call.constraint.exact
        return unchecked or call.toolbox is not None or call.sampling.logprobs is not None

    @abstractmethod
    def whole(self, results: Sequence[Result]) -> Json:
        """The body for one Result a prompt, in order. Raises ApiError if one of them failed."""

    @abstractmethod
    def chunks(self, position: int, delta: Delta) -> list[Json]:
        """What to stream for a token: nothing, if it has nothing to show yet."""

    @abstractmethod
    def ending(self, results: Sequence[Result]) -> list[Json]:
        """What to stream after the last token. Raises ApiError as `whole` does."""

    def failure(self, error: ApiError) -> list[Json]:
        """What ends a stream in place of `ending`."""
        return [error.body()]

    def _turn(self, sample: int) -> Turn:
        if sample not in self._turns:
            self._turns[sample] = Turn(self._call, self._tokenizer, self._requests[0].prompt)
        return self._turns[sample]

    def _call_id(self, sample: int, index: int) -> str:
        return f"call_{self._key}_{sample}_{index}"

    def _entries(self, pieces: Iterable[Piece]) -> list[Json]:
        return logprobs.entries(self._tokenizer, (c for piece in pieces for c in piece.scored))


class _ChoicesReply(Reply):
    PREFIX: ClassVar[str]
    WHOLE: ClassVar[str]
    CHUNK: ClassVar[str]

    def _body(self, kind: str, choices: list[Json]) -> Json:
        head = {"id": self.PREFIX + self._key, "created": self._created, "model": self._model}
        return head | {"object": kind, "choices": choices}

    def _chunk(self, index: int, part: Json) -> Json:
        blank = {"index": index, "logprobs": None, "finish_reason": None}
        chunk = self._body(self.CHUNK, [blank | part])
        return chunk | {"usage": None} if self._call.include_usage else chunk

    def _usage_chunks(self, used: Json) -> list[Json]:
        return [self._body(self.CHUNK, []) | {"usage": used}] if self._call.include_usage else []


class ChatReply(_ChoicesReply):
    PREFIX, WHOLE, CHUNK = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def whole(self, results: Sequence[Result]) -> Json:
        check_result(result := results[0])
        choices = [self._choice(index, sample) for index, sample in enumerate(result.samples)]
        return self._body(self.WHOLE, choices) | {"usage": self._usage(results)}

    def chunks(self, position: int, delta: Delta) -> list[Json]:
        index = delta.sample
        opening = [] if index in self._turns else [{"delta": {"role": "assistant", "content": ""}}]
        turn = self._turn(index)
        calls = len(turn.calls)
        parts: list[Json] = []
        for piece in turn.push(delta):
            calls += piece.kind == "call"
            parts.append({"delta": self._delta(piece, index, calls - 1)})
            if piece.scored:
                parts[-1]["logprobs"] = {"content": self._entries([piece]), "refusal": None}
        if turn.finish_reason not in (None, "error"):  # the Result brings an error's words
            parts = parts or [{"delta": {"content": ""}}]
            parts[-1]["finish_reason"] = turn.finish_reason
        return [self._chunk(index, part) for part in (*opening, *parts)]

    def ending(self, results: Sequence[Result]) -> list[Json]:
        check_result(results[0])
        for turn in self._turns.values():
            turn.check()
        return self._usage_chunks(self._usage(results))

    def _choice(self, index: int, sample: Sample) -> Json:
        turn = self._turn(index)
        turn.read(sample)
        turn.check()
        message: Json = {"role": "assistant", "content": turn.text("content"), "refusal": None}
        if thoughts := turn.text("thoughts"):
            message["reasoning_content"] = thoughts
        if turn.calls:
            message["content"] = message["content"] or None
            message["tool_calls"] = [
                self._tool_call(index, place, made.name, made.arguments)
                for place, made in enumerate(turn.calls)
            ]
        scores = None
        if sample.logprobs is not None:
            scores = {"content": self._entries(turn.pieces), "refusal": None}
        reason = turn.finish_reason
        return {"index": index, "message": message, "logprobs": scores, "finish_reason": reason}

    def _delta(self, piece: Piece, sample: int, place: int) -> Json:
        match piece.kind:
            case "thoughts":
                return {"reasoning_content": piece.text}
            case "content":
                return {"content": piece.text}
            case "call":
                entry = self._tool_call(sample, place, piece.text, "")
            case "arguments":
                entry = {"function": {"arguments": piece.text}}
        return {"tool_calls": [{"index": place, **entry}]}

    def _tool_call(self, sample: int, place: int, name: str, arguments: str) -> Json:
        function = {"name": name, "arguments": arguments}
        return {"id": self._call_id(sample, place), "type": "function", "function": function}

    def _usage(self, results: Sequence[Result]) -> Json:
        if thought := sum(turn.thought_tokens for turn in self._turns.values()):
            return usage(results) | {"completion_tokens_details": {"reasoning_tokens": thought}}
        return usage(results)


class CompletionReply(_ChoicesReply):
    PREFIX, WHOLE, CHUNK = "cmpl-", "text_completion", "text_completion"

    def whole(self, results: Sequence[Result]) -> Json:
        return self._body(self.WHOLE, self._choices(results)) | {"usage": usage(results)}

    def chunks(self, position: int, delta: Delta) -> list[Json]:
        call = self._call
        index = position * call.keep + delta.sample
        parts: list[Json] = []
        if index not in self._offsets:
            self._offsets[index] = 0
            if call.echo:
                parts.append({"text": self._prompt_text(position)})
        part: Json = {"text": delta.text}
        if call.sampling.logprobs is not None:
            part["logprobs"] = logprobs.table(self._tokenizer, [delta.choice], self._offsets[index])
            self._offsets[index] += len(part["logprobs"]["tokens"][0])
        if delta.finish_reason not in (None, "error"):  # the Result brings an error's words
            part["finish_reason"] = delta.finish_reason
        if delta.text or len(part) > 1:
            parts.append(part)
        return [self._chunk(index, part) for part in parts]

    def ending(self, results: Sequence[Result]) -> list[Json]:
        if self._call.scores_prompt:  # its scores come last, so nothing was streamed before them
            chunks = [self._chunk(choice["index"], choice) for choice in self._choices(results)]
            return chunks + self._usage_chunks(usage(results))
        for result in results:
            self._kept(result)
        return self._usage_chunks(usage(results))

    def _kept(self, result: Result) -> Sequence[Sample]:
        check_result(result)
        samples: Sequence[Sample] = result.samples
        if self._call.keep < len(samples):
            samples = sorted(samples, key=lambda s: -s.logprob)[: self._call.keep]
        if (constraint := self._call.constraint) and not constraint.exact:
            for sample in samples:
                if sample.finish_reason == "stop":
                    check_value(sample.text, constraint.schema, constraint.param)
        return samples

    def _choices(self, results: Sequence[Result]) -> list[Json]:
        choices: list[Json] = []
        tokenizer = self._tokenizer
        for position, result in enumerate(results):
            samples, request, scored = self._kept(result), self._requests[position], None
            opening = self._prompt_text(position) if self._call.echo else ""
            if self._call.echo and samples[0].logprobs is not None:
                scored = logprobs.prompt_table(
                    tokenizer, request.prompt, opening, result.prompt_logprobs
                )
            for sample in samples:
                scores = None
                if sample.logprobs is not None:
                    scores = logprobs.table(tokenizer, sample.logprobs, len(opening))
                    scores = (
                        {key: scored[key] + scores[key] for key in scores} if scored else scores
                    )
                choice = {"index": len(choices), "text": opening + sample.text, "logprobs": scores}
                choices.append(choice | {"finish_reason": sample.finish_reason})
        return choices

    def _prompt_text(self, position: int) -> str:
        prompt: Any = self._call.prompts[position]
        return prompt if isinstance(prompt, str) else self._tokenizer.decode(prompt)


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
