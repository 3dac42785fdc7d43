"""From a request to bodies that this server takes, which probes find out before any row is sent."""

import json
import logging
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any

from pydantic import BaseModel

from rowmill.declarations import flag
from rowmill.engine.request import Request, Sampling
from rowmill.errors import RefusedError
from rowmill.models.digest import text_digest
from rowmill.openai.client import printable
from rowmill.openai.remote.dispatch import Dispatcher, HttpCall
from rowmill.openai.remote.labels import as_answer, label_probabilities, label_schema, written_label
from rowmill.openai.remote.shapes import Counted, Generated, ListedModel, ModelList, VectorList
from rowmill.openai.remote.view import CharacterEncoder, is_chat, messages_of, text_of
from rowmill.options import Options
from rowmill.tasks.prompt import THINKING_TOKENS
from rowmill.text.schema.closing import close_objects
from rowmill.text.schema.document import SchemaTree

log = logging.getLogger(__name__)

ALTERNATIVES = (20, 5, 0)  # the most that OpenAI, vLLM and Ollama list; some services' most; none
ANSWER_TOKENS = 24  # allowed beyond the longest label's answer
USUAL_CONTEXT = 8192  # where the server does not say. It only sets the room for examples.
SHOWN_MODELS = 12

_PROBE = "Is snow white? Reply with yes or no alone."
_PROBE_LABELS = ("yes", "no")
_NO_MODEL = "rowmill-no-such-model"
_BATCH_PROBES: dict[str, dict[str, Any]] = {
    "/chat/completions": {"messages": [{"role": "user", "content": _PROBE}], "max_tokens": 16},
    "/completions": {"prompt": _PROBE, "max_tokens": 16},
    "/responses": {"input": _PROBE, "max_output_tokens": 16},
    "/embeddings": {"input": _PROBE},
}
# Settings beyond OpenAI's own, by the `owned_by` of the servers that are known to follow them.
# Others ignore them in silence. All are sent, since these servers' defaults are not neutral.
_VLLM = {"top_k": "top_k", "min_p": "min_p", "repetition_penalty": "repetition_penalty"}
_EXTRAS = {
    "vllm": _VLLM | {"min_new_tokens": "min_tokens"},
    "rowmill": _VLLM | {"min_new_tokens": "min_tokens"},
    "llamacpp": _VLLM | {"repetition_penalty": "repeat_penalty"},
}


class ServerDialect:
    """Making one connects. `labelled` says that the job has labels, or may have."""

    def __init__(self, dispatcher: Dispatcher, options: Options, labelled: bool) -> None:
        self._dispatcher = dispatcher
        self._options = options
        self._where = f"{printable(options.model)} at {dispatcher.base}"
        self.thinking: bool | None = None  # None leaves it to the server
        if options.thinking is not None or labelled or options.schema or options.question:
            self.thinking = options.thinking == "on"
        self._dropped: set[str] = set()  # parameters that the server refused, and that can go
        self._loose: set[str] = set()  # schemas that it refused to keep strictly
        self._limit_name = "max_tokens"
        self._alternatives = ALTERNATIVES[0]
        self._constrains = not options.raw  # whether a label is asked for as JSON
        self._thought_tokens = 0  # more for a label or a probe, where the model must think first
        self._tried: set[object] = set()
        self._listed: list[ListedModel] = []
        self._card = self._find_model()
        self._name_checked = self._card is not None
        self._extras = _EXTRAS.get(self._card.owned_by or "", {}) if self._card else {}
        self.context = (self._card and self._card.context) or USUAL_CONTEXT
        for name in options.given("top_k", "repetition_penalty", "min_new_tokens"):
            if name not in self._extras and getattr(options, name) != getattr(Sampling(), name):
                raise RefusedError(
                    f"{flag(name)} is no part of OpenAI's format, and {dispatcher.base} is not "
                    "known to follow it. Leave it out."
                )
        self.description = self._where
        if labelled and options.label_mode == "score":
            self.description += f" (labels by {self._find_label_way()})"

    @property
    def has_probabilities(self) -> bool:
        return self._alternatives > 0

    def calls(self, request: Request) -> list[HttpCall]:
        """One for each sample, since many servers ignore or refuse `n`."""
        if (kind := (request.sampling, request.labels)) not in self._tried:
            self._try_settings(request)
            self._tried.add(kind)
        return [self._generating(request, sample) for sample in range(request.sampling.n)]

    def embedding(self, texts: list[str]) -> HttpCall:
        self._try_route("/embeddings", VectorList)
        return self._call("/embeddings", {"input": texts}, VectorList)

    def forwarding(self, path: str, body: dict[str, Any]) -> HttpCall:
        self._try_route(path, Counted)
        return self._call(path, body, Counted)

    def _call(self, path: str, body: dict[str, Any], shape: type[BaseModel]) -> HttpCall:
        return HttpCall(path, body | {"model": self._options.model}, shape)

    def _generating(self, request: Request, sample: int = 0) -> HttpCall:
        sampling, messages = request.sampling, messages_of(request.prompt)
        most, schema, scores = sampling.max_new_tokens, sampling.schema, 0
        if labels := [text_of(label) for label in request.labels]:
            most = max(len(as_answer(label).encode()) for label in labels)
            most += ANSWER_TOKENS + self._thought_tokens
            schema, scores = label_schema(labels) if self._constrains else None, self._alternatives
            for message in messages if schema else ():
                if message["role"] == "assistant":
                    message["content"] = as_answer(message["content"])
        body: dict[str, Any] = {self._limit_name: most, "temperature": sampling.temperature}
        body |= {theirs: getattr(sampling, ours) for ours, theirs in self._extras.items()}
        if sampling.top_p < 1 or self._extras:
            body["top_p"] = max(sampling.top_p, 1e-6)  # vLLM refuses 0
        if sampling.temperature:
            key = text_digest(ascii((sampling.seed, request.row, sample)))
            body["seed"] = int(key[:8], 16) >> 1
        if sampling.stop:
            body["stop"] = list(sampling.stop)
        if schema is not None:
            body["response_format"] = _response_format(schema, schema not in self._loose)
        if not messages:
            body["prompt"] = text_of(request.prompt)
            if scores or sampling.n > 1:
                body["logprobs"] = scores or 1
        else:
            body |= {"messages": messages} | self._thinking_fields(
                False if labels else self.thinking
            )
            if scores or sampling.n > 1:
                body |= {"logprobs": True, "top_logprobs": scores or 1}
        dropped = self._dropped - ({"logprobs", "top_logprobs"} if labels else set())
        body = {name: value for name, value in body.items() if name not in dropped}
        return self._call("/chat/completions" if messages else "/completions", body, Generated)

    def _thinking_fields(self, thinking: bool | None) -> dict[str, Any]:
        if thinking is None:
            return {}
        if self._extras:
            return {"chat_template_kwargs": {"enable_thinking": thinking}}
        return {"reasoning_effort": "medium" if thinking else "none"}

    def _find_model(self) -> ListedModel | None:
        """Some services have no list, and some have models that are not on theirs."""
        call = self._dispatcher.probe(HttpCall("/models", None, ModelList))
        self._listed = (call.reply and call.reply.data) or []
        names = (self._options.model, f"{self._options.model}:latest")
        cards = (card for card in self._listed if {card.id, *(card.aliases or ())} & set(names))
        return next(cards, None)

    def _find_label_way(self) -> str:
        """Settles how labels are asked for and read, and says how in words."""
        encoder = CharacterEncoder()
        prompt = encoder.encode(_PROBE, raw=self._options.raw).ids
        request = Request(0, prompt, labels=encoder.label_ids(_PROBE_LABELS))
        written = self._probe(request, settles_labels=True).choices[0]
        thoughts, text = written.parts(True)
        if thoughts or (not text.strip() and written.finish_reason == "length"):
            self._thought_tokens = THINKING_TOKENS
            written = self._probe(request, settles_labels=True).choices[0]
            text = written.parts(True)[1]
        if self._thought_tokens:
            log.warning("%s thinks before each label, and cannot be told not to.", self._where)
        self._constrains &= text.lstrip().startswith("{") and '"answer"' in text
        if self._constrains and written_label(text, _PROBE_LABELS) is not None:
            scored = label_probabilities(written.tokens, _PROBE_LABELS) is not None
        else:
            scored = any(token.top_logprobs for token in written.tokens)
        answer = "a constrained answer" if self._constrains else "an unconstrained answer"
        if not scored:
            self._alternatives = 0
            return f"{answer}, with null probabilities"
        return f"the log-probabilities of {answer}"

    def _try_settings(self, request: Request) -> None:
        """So that a setting that the server refuses stops the job, and does not fail every row."""
        prompt = CharacterEncoder().encode(_PROBE, raw=not is_chat(request.prompt)).ids
        sampling = request.sampling
        written = self._probe(replace(request, prompt=prompt)).choices[0]
        if sampling.n > 1 and self._options.pick == "logprob" and not written.tokens:
            raise RefusedError(
                f"--pick logprob needs log-probabilities, which {self._where} does not give. "
                "Use --pick vote."
            )
        text = written.parts(True)[1].strip()
        if sampling.schema and text and text[0] not in '{["-0123456789tfn':
            raise RefusedError(
                f"{self._where} ignores response_format, so it cannot follow a schema or an "
                "extract question. Ask for JSON in the prompt, or use another server."
            )

    def _try_route(self, path: str, shape: type[BaseModel]) -> None:
        def call() -> HttpCall:
            body = dict(_BATCH_PROBES[path])
            if "max_tokens" in body:
                body[self._limit_name] = body.pop("max_tokens") + self._thought_tokens
            return self._call(path, body, shape)

        if path not in self._tried:
            self._negotiate(call, self._concede)
            self._tried.add(path)

    def _probe(self, request: Request, settles_labels: bool = False) -> Generated:
        concede = partial(self._concede, request=request, settles_labels=settles_labels)
        reply: Generated = self._negotiate(partial(self._generating, request), concede)
        return reply

    def _negotiate(self, make: Callable[[], HttpCall], concede: Callable[[HttpCall], bool]) -> Any:
        """The reply to a probe, which is made again for as long as `concede` changes it."""
        while (call := self._dispatcher.probe(make())).reply is None:
            if call.exchange.status not in (400, 403, 422, 500, 501) or not concede(call):
                raise self._refusal(call)
        if not self._name_checked and self._listed:  # llama.cpp answers to any name
            other = HttpCall(call.path, (call.body or {}) | {"model": _NO_MODEL}, call.shape)
            if self._dispatcher.probe(other).reply is not None:
                name = printable(self._options.model)
                raise RefusedError(f"{self._dispatcher.base} has no {name}. {self._model_advice()}")
        self._name_checked = True
        return call.reply

    def _concede(
        self, call: HttpCall, request: Request | None = None, settles_labels: bool = False
    ) -> bool:
        """Gives up one thing that the server names, if the user did not ask for it."""
        body, said = call.body or {}, call.exchange.reason.lower()
        if "max_tokens" in body and "max_completion_tokens" in said:
            self._limit_name = "max_completion_tokens"
            return True
        is_our_limit = settles_labels or request is None
        if "higher max_tokens" in said and is_our_limit and not self._thought_tokens:
            self._thought_tokens = THINKING_TOKENS  # OpenAI's words, when thoughts took them all
            return True
        if request is None:
            return False
        asked = self._options.named
        words = {
            "reasoning_effort": () if self.thinking else ("reasoning", "think"),
            "temperature": () if "temperature" in asked else ("temperature",),
            "seed": () if "seed" in asked else ("seed",),
            "logprobs": ("logprob",) if settles_labels or not request.labels else (),
            "response_format": ("response_format", "schema"),
        }
        offered = [name for name in words if name in body and words[name]]
        named = [name for name in offered if any(word in said for word in words[name])]
        # A server that names nothing may still mean one of the two that fewest servers have.
        match named or [name for name in offered if name in ("reasoning_effort", "logprobs")]:
            case ["logprobs", *_] if request.labels:
                self._alternatives = ALTERNATIVES[ALTERNATIVES.index(self._alternatives) + 1]
            case ["logprobs", *_]:
                self._dropped |= {"logprobs", "top_logprobs"}
            case ["response_format", *_] if settles_labels:
                self._constrains = False
            case ["response_format", *_] if body["response_format"]["json_schema"]["strict"]:
                labels = [text_of(label) for label in request.labels]
                self._loose.add(request.sampling.schema or label_schema(labels))
                log.info("The server will not keep this schema strictly, so more rows may fail.")
            case [name, *_] if name != "response_format":
                self._dropped.add(name)
                if name != "reasoning_effort" or "thinking" in asked:
                    log.warning("%s refuses %s, so its own default applies.", self._where, name)
            case _:
                return False
        return True

    def _refusal(self, call: HttpCall) -> RefusedError:
        message = f"{self._dispatcher.base}{call.path} cannot be used: {call.exchange.reason}."
        if not self._name_checked and self._listed:
            message += f" {self._model_advice()}"
        elif call.exchange.status in (200, 404, 405) and not self._listed:
            message += " Check --model, and --url, which usually ends in /v1."
        return RefusedError(message)

    def _model_advice(self) -> str:
        names = [printable(card.id) for card in self._listed]
        more = f", and {len(names) - SHOWN_MODELS:,} more" * (len(names) > SHOWN_MODELS)
        return f"Give --model one of its models: {', '.join(names[:SHOWN_MODELS])}{more}."


@cache
def _closed(schema: str) -> Any:
    """OpenAI's strict mode needs each object closed, and our own engine closes them too."""
    document = SchemaTree(json.loads(schema))
    close_objects(document)
    return document.root


def _response_format(schema: str, strict: bool) -> dict[str, Any]:
    named = {"name": "answer", "strict": strict, "schema": _closed(schema)}
    return {"type": "json_schema", "json_schema": named}
