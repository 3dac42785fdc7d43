"""What --mock runs: a Stepper that answers by keywords. It loads nothing."""

import json
import math
import re
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any
from zlib import crc32

from rowmill.engine.request import EngineStats, Event, Request, Result, Sample
from rowmill.engine.settings import EngineSettings
from rowmill.executors.mock_json import example
from rowmill.tasks.task import ModelView
from rowmill.values import row_value

DESCRIPTION = "mock (keywords, no model)"
SEQUENCES = 512
CONTEXT = 8192

_WORD = re.compile(rb"[\w\x80-\xff']+")


def words(text: str) -> tuple[int, ...]:
    """The mock's tokens: a checksum of each word."""
    return tuple(map(crc32, _WORD.findall(text.lower().encode("utf-8", "replace"))))


_GOOD = frozenset(
    words(
        "amazing awesome best bright comfortable delighted easy excellent fantastic fast good "
        "great happy love loved lovely loves nice perfect perfectly pleased quiet recommend "
        "reliable solid sturdy superb well wonderful works worth"
    )
)
_BAD = frozenset(
    words(
        "awful bad broke broken cracked dead died disappointed disappointing doesn't don't failed "
        "flimsy hate junk leaked leaks never not poor refund returned slow stopped terrible "
        "useless waste worse worst"
    )
)
_POSITIVE = frozenset(words("positive good yes"))
_NEGATIVE = frozenset(words("negative bad no"))


@row_value
class _Words:
    """Stands in for an Encoded, whose module would import the chat templates."""

    ids: tuple[int, ...]
    truncated: bool = False


class MockEncoder:
    """Stands in for a PromptEncoder. Only a row's own texts count, or every row would match."""

    chat = False
    start = ()

    def __init__(self) -> None:
        self.tokenizer = self

    def label_ids(self, labels: Sequence[str], **options: object) -> tuple[tuple[int, ...], ...]:
        return tuple(map(words, labels))

    def reply_ids(self, text: str, *, raw: bool) -> tuple[int, ...]:
        return ()

    def encode(self, prompt: Any, **options: object) -> _Words:
        if isinstance(prompt, str):
            return _Words(words(prompt) or (0,))
        if prompt and isinstance(prompt[0], Mapping):
            return self.encode(prompt[-1]["content"])
        return _Words(tuple(prompt))

    def encode_row(
        self, _: object, fields: Mapping[str, str], *, max_tokens: int | None, **options: object
    ) -> _Words:
        ids = words(" ".join(fields.values()))
        return _Words(ids[:max_tokens], max_tokens is not None and len(ids) > max_tokens)

    def decode(self, ids: Iterable[int]) -> str:
        return " ".join(map(str, ids))


class MockView(ModelView):
    def _make_encoder(self, *_: object) -> Any:
        return MockEncoder()


class MockEngine:
    """A Stepper. A label scores for its own words in the row, and for words of its sentiment."""

    description = DESCRIPTION
    context = CONTEXT
    tokenizer: Any = MockEncoder()
    layers = 0

    def __init__(self, settings: EngineSettings, labels: Sequence[str] = ()) -> None:
        self.sequences = settings.batch_size or SEQUENCES
        self._labels = labels or ("positive", "negative")
        self._keywords = _keywords(tuple(map(words, self._labels)))
        self._waiting: deque[Request] = deque()
        self._steps = 0

    @property
    def busy(self) -> bool:
        return bool(self._waiting)

    @property
    def hungry(self) -> bool:
        return len(self._waiting) < self.sequences

    def add(self, request: Request) -> None:
        self._waiting.append(request)

    def abort(self, request_id: int) -> None:
        self._waiting = deque(request for request in self._waiting if request.id != request_id)

    def step(self) -> list[Event]:
        self._steps += 1
        count = min(len(self._waiting), self.sequences)
        return [self.answer(self._waiting.popleft()) for _ in range(count)]

    def answer(self, request: Request) -> Result:
        length = len(request.prompt)
        if length >= CONTEXT:
            error = (
                f"The prompt has {length:,} tokens and the mock's context is {CONTEXT:,}. "
                "Shorten it; in a job, --max-input-tokens does."
            )
            return Result(request.id, length, error=error)
        keywords = _keywords(request.labels) if request.labels else self._keywords
        weights: list[float] = [1 + 2 * len(k.intersection(request.prompt)) for k in keywords]
        if request.labels:
            total = sum(weights)
            probs = tuple([weight / total for weight in weights])
            wants_scores = request.label_bias or request.exact_labels
            # The mock favours no label by itself, so it ignores a bias that would correct for that.
            scores = tuple(map(math.log, probs)) if wants_scores else ()
            return Result(request.id, length, length, label_probs=probs, label_scores=scores)
        schema = request.sampling.schema
        if schema is None:
            text = self._labels[weights.index(max(weights))]
        else:
            text = json.dumps(example(json.loads(schema)))
        sample = Sample(text, words(text), 0.0, "stop")
        return Result(request.id, length, length, samples=(sample,) * request.sampling.n)

    def stats(self) -> EngineStats:
        return EngineStats(waiting=len(self._waiting), steps=self._steps)

    def reset(self) -> None:
        self._waiting.clear()

    close = reset


@lru_cache(maxsize=128)
def _keywords(labels: tuple[tuple[int, ...], ...]) -> list[frozenset[int]]:
    return [
        own | (_GOOD if own & _POSITIVE else _BAD if own & _NEGATIVE else frozenset())
        for own in map(frozenset, labels)
    ]
