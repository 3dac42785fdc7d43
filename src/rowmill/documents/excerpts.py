"""A task's questions about a folder of documents, some of which may be too long for the model."""

import datetime
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property, partial
from itertools import chain, zip_longest
from typing import Any, NamedTuple

from rowmill.documents.meaning import Meanings, open_meanings
from rowmill.documents.parts import PartReader, Steps, needs_all
from rowmill.documents.passages import Passage, as_read
from rowmill.documents.prompting import (
    PASSAGE_TOKENS,
    model_context,
    most_that_fit,
    passage_characters,
)
from rowmill.documents.search import search
from rowmill.engine.request import Result
from rowmill.errors import PromptError, RefusedError
from rowmill.formats.documents.reading import Document
from rowmill.models.hub import locate
from rowmill.options import Options
from rowmill.tasks.questions.asking import Asker
from rowmill.tasks.questions.spec import Question, as_text
from rowmill.tasks.questions.task import Excerpted, QuestionsTask
from rowmill.tasks.questions.wording import LONG_STATE
from rowmill.tasks.shots import Item
from rowmill.tasks.task import Fields, ModelView, Work
from rowmill.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)

_ANSWER_ROOM = 256  # tokens that a whole document must leave, if the answer may be that long
_LEAST_ROOM = 16
_MOST_SEARCHES = 16  # for one question
_FILLER = "a " * LONG_STATE  # stands for a long state, while a prompt is measured


class _NoteTaking(NamedTuple):
    steps: Steps[Excerpted]
    row: int


class DocumentQuestions(QuestionsTask):
    """Before a question about the whole of a long document, it takes notes on each part."""

    def open(self, model: ModelView, date: datetime.date) -> None:
        super().open(model, date)
        self._model, self._date = model, date

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_model"}

    def encode(self, item: Item, row: int) -> Work:
        if not (isinstance(item, Excerpted) and item.in_parts):
            return super().encode(item, row)
        return self._read_on(_NoteTaking(self._take_notes(item), row), None)

    def finish(self, state: Any, results: Sequence[Result]) -> Fields | Work:
        if isinstance(state, _NoteTaking):
            return self._read_on(state, results)
        return super().finish(state, results)

    def _read_on(self, state: _NoteTaking, results: Any) -> Work:
        try:
            return Work(state.steps.send(results), state)
        except StopIteration as end:
            return super().encode(end.value, state.row)

    def _take_notes(self, item: Excerpted) -> Steps[Excerpted]:
        """The item with notes as states. Where they fail, only that question stays too long."""
        at, encoder = _longest(item), self._model.encoder(self._date, False)
        for question in (asker.question for asker in self._askers_of(item)):
            if room := item.in_parts.get(question.name):
                fits = partial(_fits, encoder.tokenizer, room)
                with suppress(PromptError):
                    reader = PartReader(encoder, room)
                    notes = yield from reader.notes(item[at], question.instructions, fits)
                    item = item.with_state(question.name, _with(item, at, notes))
        return item


@contextmanager
def open_excerpts(
    task: QuestionsTask, options: Options, date: datetime.date
) -> Iterator[Callable[[Item], Item]]:
    """Gives a function that makes an item that is too long an Excerpted. Fit the task first."""
    with ExitStack() as stack:
        try:
            folder = locate(options.model, weights=False)
        except RefusedError as error:
            if options.ray is None:
                raise
            log.warning("A long document gets no passages without the tokenizer here. %s", error)
            yield _unchanged
            return
        model = ModelView(Tokenizer(folder), model_context(folder), layers=1)
        yield _unchanged if model.made_to_embed else _Excerpter(task, options, model, date, stack)


def _unchanged(item: Item) -> Item:
    return item


class _Excerpter:
    """The document is an item's longest field."""

    def __init__(
        self,
        task: QuestionsTask,
        options: Options,
        model: ModelView,
        date: datetime.date,
        stack: ExitStack,
    ) -> None:
        self._task = task
        self._options = options
        self._model = model
        self._stack = stack
        for asker in task.askers:
            asker.open(model, date, task.thinking)
        self._rooms = [self._room(asker) for asker in task.askers]

    def __call__(self, item: Item) -> Item:
        tokenizer, at = self._model.tokenizer, _longest(item)
        others = sum(len(tokenizer.encode(text)) for n, text in enumerate(item) if n != at)
        length = others + len(tokenizer.token_ends(item[at], max(0, *self._rooms) + 1))
        most = self._options.max_input_tokens or PASSAGE_TOKENS
        rooms = {
            asker.question.name: min(room, most) - others
            for asker, room in zip(self._task.askers, self._rooms, strict=True)
            if length > room >= others + _LEAST_ROOM
        }
        if not rooms:
            return item
        questions = [asker.question for asker in self._task.askers if asker.question.name in rooms]
        in_parts = {}
        if isinstance(self._task, DocumentQuestions):
            in_parts = {q.name: rooms[q.name] for q in questions if needs_all(q.instructions)}
        searched = [question for question in questions if question.name not in in_parts]
        states = dict.fromkeys(in_parts, item)
        for name, ranked in self._passages(item[at], searched, most).items():
            fits = partial(_passages_fit, tokenizer, rooms[name])
            states[name] = _with(item, at, as_read(most_that_fit(ranked, fits) or ranked[:1]))
        method = self._meanings.name if searched and self._meanings else "words"
        return Excerpted.of(item, states, in_parts, method)

    def _passages(
        self, text: str, questions: Sequence[Question], budget: int
    ) -> dict[str, list[Passage]]:
        """Best first. A question's searches take turns."""
        if not questions:
            return {}
        searches = {question.name: _searches(question) for question in questions}
        texts = list(chain.from_iterable(searches.values()))
        characters = passage_characters(self._model.tokenizer, text, budget)
        found = search([Document("", (text,), numbered=False)], texts, self._meanings, characters)
        by_text = {text: each.passages for text, each in zip(texts, found, strict=True)}
        turns = {
            name: zip_longest(*map(by_text.__getitem__, own)) for name, own in searches.items()
        }
        return {
            name: list(dict.fromkeys(filter(None, chain.from_iterable(each))))
            for name, each in turns.items()
        }

    @cached_property
    def _meanings(self) -> Meanings | None:
        log.info("A document that is too long gets the passages that bear on each question.")
        return self._stack.enter_context(open_meanings(self._options))

    def _room(self, asker: Asker) -> int:
        """The tokens that the question leaves for the state."""
        context, fields = self._model.context, len(self._task.needs)
        try:
            short, long = (
                [request for posed in asker.ask(item, 0).values() for request in posed.requests]
                for item in (("a",) * fields, (_FILLER, *("a",) * (fields - 1)))
            )
        except PromptError:
            return 0
        filler = len(self._model.tokenizer.encode(_FILLER))
        own = max(*(len(r.prompt) for r in short), *(len(r.prompt) - filler for r in long)) + 8
        written = max(r.sampling.max_new_tokens if r.generates else 16 for r in short)
        limit = context - min(written, _ANSWER_ROOM, context // 4)
        return min(limit, self._options.max_input_tokens or limit) - own


def _searches(question: Question) -> list[str]:
    """Its instructions, and then each of its fields or options."""
    named = question.options if question.type == "choice" else ()
    details = [
        *(name.replace("_", " ") for name in question.fields or ()),
        *(
            f"{name} {as_text(text)}"
            for name, text in zip(named, question.descriptions, strict=False)
        ),
    ]
    return [question.instructions or question.name, *details][:_MOST_SEARCHES]


def _fits(tokenizer: Tokenizer, room: int, text: str) -> bool:
    return len(tokenizer.token_ends(text, room + 1)) <= room


def _passages_fit(tokenizer: Tokenizer, room: int, passages: Sequence[Passage]) -> bool:
    return _fits(tokenizer, room, as_read(passages))


def _longest(item: Item) -> int:
    return max(range(len(item)), key=lambda at: len(item[at]))


def _with(item: Item, at: int, text: str) -> Item:
    return (*item[:at], text, *item[at + 1 :])
