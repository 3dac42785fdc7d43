"""Times any OpenAI-compatible server."""

import random
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import product
from multiprocessing.pool import ThreadPool
from typing import Any

from rowmill.errors import RefusedError, RowmillError
from rowmill.openai.client import Client, StatusError, objects, printable
from rowmill.planning.sweep.trial import Point, Trial

# With a space before it, each is one token in the common vocabularies.
_WORDS = (  # noqa: SIM905
    "the of and to in is that for it as with was on be by at this from or have an they which one "
    "you had not but what all were when we there can more if no out so up about into than them "
    "some time only new other could these two may first then do any like my now over such our "
    "man me even most made after also did many before must through back years where much your way "
    "well down should because each just those people how too little state good very make world "
    "still own see men work long get here between both life being under never day same another "
    "know while last might us great old year off come since against go came right used take three"
).split()
_PATHS = ("/completions", "/chat/completions")
_USAGE = {"stream_options": {"include_usage": True}}
_OPTIONS: tuple[Mapping[str, Any], ...] = (_USAGE | {"ignore_eos": True}, _USAGE, {})
_TEMPLATE_TOKENS = 64  # room for what a server puts around a prompt
_PROBE = Trial(prompt_tokens=4, new_tokens=2)
_DECLINED = (400, 404, 405, 422, 501)


@dataclass
class _TimedReply:
    first_tokens: dict[int, float] = field(default_factory=dict)  # when, by the choice's index
    streamed: bool = True
    usage: object = None


class RemoteTarget:
    """Making one sends a few tiny requests, to learn what the server takes."""

    def __init__(self, url: str, model: str | None, api_key: str | None) -> None:
        self._client = Client(url, api_key)
        self._random = random.Random()  # unseeded, or a second sweep would find the first's prompts
        self._first_words: list[str] = []
        self.notes: list[str] = []
        self.context: int | None = None  # if the server lists it
        try:
            self.model, self.base_model = self._find_model(model)
            self._find_dialect()
            self._takes_n = self._try_n()
        except RowmillError as error:
            raise RefusedError(str(error)) from error
        self.description = f"{printable(self.model)} at {self._client.base}"

    def time(self, trial: Trial, n: int) -> Point:
        if trial.distinct:
            bodies = [self._body(trial) for _ in range(n)]
        elif self._takes_n and n > 1:
            bodies = [self._body(trial) | {"n": n}]
        else:
            bodies = [self._body(trial)] * n
        with ThreadPool(len(bodies)) as pool:  # its threads are daemons, so Ctrl-C ends the sweep
            started = time.perf_counter()
            replies = pool.map(self._complete, bodies, chunksize=1)
            seconds = time.perf_counter() - started
        firsts = [at for reply in replies for at in reply.first_tokens.values()]
        if len(firsts) != n:
            raise RowmillError(f"{self.description} gave {len(firsts)} samples where {n} were due.")
        prefill = max(firsts) - started if all(reply.streamed for reply in replies) else None
        prompts = _usage(replies, "prompt_tokens")
        cached = _usage(replies, "prompt_tokens_details", "cached_tokens")
        return Point(
            n,
            seconds,
            prefill_seconds=prefill,
            decode_seconds=None if prefill is None else seconds - prefill,
            prompt_tokens=_usage(replies[:1], "prompt_tokens"),
            computed_prompt_tokens=None if prompts is None or cached is None else prompts - cached,
            output_tokens=_usage(replies, "completion_tokens"),
        )

    def _complete(self, body: Mapping[str, Any]) -> _TimedReply:
        reply = _TimedReply()
        for item, streamed in self._client.request(self._path, body):
            reply.streamed, reply.usage = streamed, item.get("usage") or reply.usage
            for choice in objects(item, "choices"):
                # A chat stream opens with the role alone, before the prompt has been read.
                delta = choice.get("delta")
                opening = isinstance(delta, dict) and "role" in delta and not delta.get("content")
                if not opening or choice.get("finish_reason"):
                    reply.first_tokens.setdefault(_count(choice, "index") or 0, time.perf_counter())
        if not reply.first_tokens:
            url = self._client.base + self._path
            raise RowmillError(f"{url} sent no choices. Is it OpenAI-compatible?")
        return reply

    def _prompt(self, trial: Trial) -> str:
        """A first word that no recent prompt had misses the prefix cache. The other words are
        random too, since first words repeat in a long sweep."""
        if not self._first_words:
            self._first_words = self._random.sample(_WORDS, len(_WORDS))
        rest = self._random.choices(_WORDS, k=trial.prompt_tokens - 1)
        return " " + " ".join([self._first_words.pop(), *rest])

    def _body(self, trial: Trial) -> dict[str, Any]:
        """Each call makes a new prompt."""
        prompt = self._prompt(trial)
        body = {"model": self.model, "max_tokens": trial.new_tokens, "temperature": 1.0}
        body |= {"top_p": trial.top_p, "stream": True, **self._options}
        if self._path == "/completions":
            return body | {"prompt": prompt}
        return body | {"messages": [{"role": "user", "content": prompt}]}

    def _find_model(self, given: str | None) -> tuple[str, str]:
        """The name to ask for, and the model whose shape it has: an adapter's is its parent's."""
        try:
            reply = self._client.request("/models", timeout=30)
            cards = (card for item, _ in reply for card in objects(item, "data"))
            listed = [card for card in cards if isinstance(card.get("id"), str)]
        except StatusError as error:
            if error.status not in _DECLINED:
                raise
            listed = []
        if given is None and not listed:
            raise RefusedError(f"{self._client.base} lists no models. Name one with --model.")
        name: str = listed[0]["id"] if given is None else given
        entry = next((entry for entry in listed if entry["id"] == name), {})
        parent = next((other for other in listed if other["id"] == entry.get("parent")), entry)
        if type(length := parent.get("max_model_len")) is int:
            self.context = length - _TEMPLATE_TOKENS
        return name, printable(parent.get("root") or parent.get("id") or name)

    def _find_dialect(self) -> None:
        """Sets `_path` and `_options` to the first endpoint and fields that the server takes."""
        declined: list[StatusError] = []
        for path, options in product(_PATHS, _OPTIONS):
            self._path, self._options = path, options
            try:
                self._complete(self._body(_PROBE))
            except StatusError as error:
                if error.status not in _DECLINED:
                    raise
                declined.append(error)
                continue
            if "ignore_eos" not in self._options:
                self.notes.append("The server declines ignore_eos, so samples may end early.")
            return
        raise next((error for error in reversed(declined) if error.status != 404), declined[0])

    def _try_n(self) -> bool:
        try:
            reply = self._complete(self._body(_PROBE) | {"n": 2})
            if len(reply.first_tokens) == 2:
                return True
        except StatusError as error:
            if error.status not in (*_DECLINED, 500):
                raise
        self.notes.append("The server does not take n, so samples went as requests side by side.")
        return False


def _count(value: object, *keys: str) -> int | None:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value if type(value) is int and 0 <= value < 2**40 else None


def _usage(replies: list[_TimedReply], *keys: str) -> int | None:
    """The sum of one figure of `usage`, if every reply has it."""
    counts = [_count(reply.usage, *keys) for reply in replies]
    return None if None in counts else sum(filter(None, counts))
