"""Takes items through an executor, but computes no answer that is stored or already on its way."""

import json
from collections.abc import Container, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from xxhash import xxh3_128_digest

from rowmill.executors.answering import WINDOW_CHARACTERS, WINDOW_ITEMS, Outcomes, answer_stream
from rowmill.executors.executor import Assignment, Executor, Outcome
from rowmill.jobs.reuse.keys import key_of
from rowmill.jobs.reuse.store import Store

LOOKUP_ROWS = 512
# The input is read no further while this much waits for the answers of equal rows.
WAITING_CHARACTERS = 2 * WINDOW_CHARACTERS
_ROW_CHARACTERS = WINDOW_CHARACTERS // WINDOW_ITEMS  # what any row counts for, beside its text
_TOKENS = b"#"  # after a row's first key, in a temporary store: its counts of tokens

Entry = tuple[int, Any]  # a row's index, and its item
OutcomeStream = Generator[Outcomes, None, None]  # several lists a second, some of them empty


@dataclass(slots=True)
class _Pending:
    """A row, until it has an answer to each of the task's parts, such as its questions."""

    index: int
    item: Any
    keys: list[bytes]  # of each part
    answers: list[Any]  # of each part, or None
    asked: Sequence[int] = ()  # the parts that it computes, for itself and for its equals
    tokens: Sequence[int] = ()  # the counts of its Outcome


class Reuser:
    """For one task, once it is fitted. `model` is its `model_key`.

    Only the items in `looked_up` are sought in the store, or all of them if it is None. A row that
    repeats another of this run reports that row's prompt and output tokens, but no computed ones.
    """

    def __init__(
        self,
        executor: Executor,
        assignment: Assignment,
        store: Store,
        model: str,
        looked_up: Container[Any] | None,
    ) -> None:
        self.reused = 0  # rows for which nothing was computed
        self.partly_reused = 0
        self._executor = executor
        self._assignment = assignment
        self._task = task = assignment.task
        self._store = store
        self._counts_tokens = store.path is None  # --reuse's rows count none, as resumed ones do
        self._looked_up = looked_up
        self._parts = [(key_of(model, part.settings), part.samples) for part in task.parts()]
        self._asking: dict[int, _Pending] = {}  # by index
        self._waiting: dict[bytes, list[_Pending]] = {}  # for each key that is being computed
        self._waiting_size = 0
        self._ready: Outcomes = []
        self._ready_size = 0

    def stream(self, entries: Iterable[Entry]) -> OutcomeStream:
        """As `answer_stream`."""
        wanted = self._to_compute(entries) if self._parts else entries
        with closing(answer_stream(self._executor, self._assignment, wanted)) as stream:
            for outcomes in stream:
                yield self._settle(outcomes)
        yield self._settle([])

    def _to_compute(self, entries: Iterable[Entry]) -> Iterator[Entry | None]:
        """A None has `answer_stream` give back its outcomes before it takes more entries."""
        looked_up, batch, size = self._looked_up, [], 0
        for entry in entries:
            index, item = entry
            if looked_up is None or item in looked_up:
                batch.append(entry)
                size += self._task.size(item)
            else:
                yield entry
            if batch and (index - batch[0][0] >= LOOKUP_ROWS or size >= WINDOW_CHARACTERS):
                yield from self._look_up(batch)
                batch, size = [], 0
                while (
                    self._ready_size >= WINDOW_CHARACTERS
                    or self._waiting_size >= WAITING_CHARACTERS
                ):
                    yield None
        yield from self._look_up(batch)

    def _look_up(self, batch: Sequence[Entry]) -> list[Entry]:
        """Those that must be computed. It is a list, since no answer may come in between."""
        keyed = [self._keys(item, index) for index, item in batch]
        stored, wanted = self._store.get({key for keys in keyed for key in keys}), []
        repeated = {keys[0] for keys in keyed if keys[0] in stored} if self._counts_tokens else ()
        counts = self._store.get({key + _TOKENS for key in repeated})
        for (index, item), keys in zip(batch, keyed, strict=True):
            row = _Pending(index, item, keys, [*map(stored.get, keys)])
            if None not in row.answers:
                if counts:
                    row.tokens = json.loads(counts.get(keys[0] + _TOKENS, "[]"))
                self._finish(row)
                continue
            for part, key in enumerate(keys):
                if row.answers[part] is None:
                    if key not in self._waiting:
                        row.asked = (*row.asked, part)
                    self._waiting.setdefault(key, []).append(row)
            if row.asked:
                self._asking[index] = row
                wanted.append((index, self._task.narrowed(item, row.asked)))
            else:
                self._waiting_size += _ROW_CHARACTERS + self._task.size(item)
        return wanted

    def _keys(self, item: Any, index: int) -> list[bytes]:
        """A sampled answer is drawn from its row's own random stream."""
        content = self._task.content(item, index).encode()
        return [
            xxh3_128_digest(b"%b%d %b" % (settings, index if samples else -1, content))
            for settings, samples in self._parts
        ]

    def _settle(self, outcomes: Outcomes) -> Outcomes:
        """The outcomes that were not looked up, and those of every row that is now complete."""
        asking = self._asking
        plain = [entry for entry in outcomes if entry[0] not in asking]
        for index, outcome in outcomes if len(plain) < len(outcomes) else ():
            if (computed := asking.pop(index, None)) is not None:
                self._share(computed, outcome)
        ready, self._ready, self._ready_size = self._ready, [], 0
        return plain + ready

    def _share(self, computed: _Pending, outcome: Outcome) -> None:
        """Store a row's new answers, and give them to each row that waits for them, itself too."""
        computed.tokens = outcome[1:]
        repeated = (outcome.prompt_tokens, 0, outcome.output_tokens) if self._counts_tokens else ()
        if repeated and 0 in computed.asked:
            self._store.put(computed.keys[0] + _TOKENS, json.dumps(repeated))
        answers = self._task.split(outcome.fields, len(computed.asked))
        for part, (answer, failed) in zip(computed.asked, answers, strict=True):
            key = computed.keys[part]
            if not failed:
                self._store.put(key, answer)
            for row in self._waiting.pop(key):
                pairs = enumerate(zip(row.keys, row.answers, strict=True))
                row.answers[next(n for n, pair in pairs if pair == (key, None))] = answer
                if None not in row.answers:
                    if not row.asked:
                        row.tokens = repeated
                        self._waiting_size -= _ROW_CHARACTERS + self._task.size(row.item)
                    self._finish(row)

    def _finish(self, row: _Pending) -> None:
        fields = self._task.joined(row.answers, row.item, row.index, self._assignment.date)
        self._ready.append((row.index, Outcome(fields, *row.tokens)))
        self._ready_size += _ROW_CHARACTERS + len(fields)
        self.reused += not row.asked
        self.partly_reused += 0 < len(row.asked) < len(row.keys)
