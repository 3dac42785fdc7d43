"""The prompts for each question: over the whole of the documents, or over its passages."""

from array import array
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from rowmill.documents.passages import Index, Passage, split
from rowmill.engine.prefix_tree import common_length
from rowmill.engine.request import Sampling
from rowmill.errors import PromptError, RefusedError
from rowmill.formats.documents.reading import Document
from rowmill.options import Options
from rowmill.tasks.shots import Ids
from rowmill.text.prompts import PromptEncoder

# The question comes last, so that all prompts share the document.
QUESTION = "Context: {context}\n\nQuestion: {question}"
# Told to "answer yes or no", a small model says yes to every claim.
CLAIM = (
    "Context: {context}\n\nQuestion: Going by the context, is this statement correct? {question}"
)
VERDICTS = ("Yes", "No")  # as a model opens its reply
CORRECTION = (
    "Context: {context}\n\nWrong claim: {question}\n\n"
    "Correct the claim, using the context. Reply with one sentence."
)

PASSAGE_TOKENS = 2048  # of a prompt of passages, unless --max-input-tokens says otherwise
PASSAGE_CHARACTERS = 600
ANSWER_ROOM = 64  # a prompt that leaves the answer fewer tokens does not fit

NEW_TOKENS = 1024


@dataclass(frozen=True)
class Inquiry:
    """The flags of `rowmill ask`."""

    options: Options
    documents: Sequence[str]
    questions: Sequence[str] = ()
    questions_file: str | None = None
    check: bool = False
    whole: bool = False

    @property
    def sampling(self) -> Sampling:
        return self.options.sampling(NEW_TOKENS)


@dataclass(frozen=True, slots=True)
class SharedPrompt:
    """Prompts over the whole documents have the same `head`, which is in memory once."""

    head: Ids
    tail: "array[int]"  # a tenth of the memory of a tuple

    def __len__(self) -> int:
        return len(self.head) + len(self.tail)

    @property
    def ids(self) -> Ids:
        return self.head + tuple(self.tail)


@dataclass(frozen=True, slots=True)
class Asked:
    prompts: tuple[SharedPrompt, ...]  # the question's; or the claim's, then its correction's
    passages: tuple[Passage, ...] | None = None  # best first; None if it sees everything
    matched: bool = True  # False if nothing bore on it, so that it sees the opening


class Prompter:
    """What a question sees depends on that question alone, and never on the others."""

    def __init__(
        self, inquiry: Inquiry, documents: Sequence[Document], encoder: PromptEncoder, context: int
    ) -> None:
        new_tokens = inquiry.sampling.max_new_tokens
        max_input_tokens = inquiry.options.max_input_tokens
        self._documents = documents
        self._encoder = encoder
        self._templates = (CLAIM, CORRECTION) if inquiry.check else (QUESTION,)
        self._whole = inquiry.whole
        room = context - min(new_tokens, ANSWER_ROOM, context // 4)
        self._limit = min(room, max_input_tokens or room)
        self._budget = min(room, max_input_tokens or PASSAGE_TOKENS)
        self._text = self._joined([(d.name, d.text) for d in documents])
        subject = f"{documents[0].name} has" if len(documents) == 1 else "The documents have"
        bound = f"The model's context of {context:,} tokens"
        if self._limit < room:
            bound = f"--max-input-tokens {self._limit}"
        self.too_long = (
            f"{subject} {sum(len(d.text) for d in documents):,} characters. "
            f"{bound} is too small for that with a question"
        )

    def ask(self, question: str) -> Asked:
        """Raises PromptError, or RefusedError if only the whole will do and it is too long."""
        bare = self._encode("", question)
        if max(map(len, bare)) >= self._limit:
            raise self._no_room(bare, self._limit)
        if (head := self._head) is not None:
            prompts = self._encode(self._text, question)
            if max(map(len, prompts)) <= self._limit:
                return Asked(tuple(_sharing(head, ids) for ids in prompts))
        if self._whole:
            raise RefusedError(
                f"{self.too_long}. Leave out --whole to answer from the passages that bear on each "
                "question, or allow more tokens, as with a model that has a longer context."
            )
        most = 16 * self._budget // self._passage_characters + 1  # no token is that long on average
        found = self._index.search(question, most)
        ranked = found or self._passages[:most]
        count = bisect_right(
            range(1, len(ranked) + 1),
            self._budget,
            key=lambda n: max(map(len, self._over(ranked[:n], question))),
        )
        if count == 0:
            raise self._no_room(bare, self._budget)
        chosen = tuple(ranked[:count])
        return Asked(
            tuple(_sharing((), ids) for ids in self._over(chosen, question)), chosen, bool(found)
        )

    def close(self) -> None:
        if "_index" in vars(self):
            self._index.close()

    @cached_property
    def _head(self) -> Ids | None:
        """The tokens that come before any question, or None if the documents alone are too long."""
        if len(self._encoder.tokenizer.token_ends(self._text, self._limit + 1)) > self._limit:
            return None
        a, b = (self._encode(self._text, question)[0] for question in "a1")
        return a[: common_length(a, b)]

    @cached_property
    def _passage_characters(self) -> int:
        """No more than a quarter of the budget holds of the documents' opening."""
        ends = self._encoder.tokenizer.token_ends(self._text, self._budget // 4 + 1)
        return max(20, min(PASSAGE_CHARACTERS, ends[-1]))

    @cached_property
    def _passages(self) -> list[Passage]:
        return split(self._documents, self._passage_characters)

    @cached_property
    def _index(self) -> Index:
        return Index(self._passages)

    def _over(self, passages: Sequence[Passage], question: str) -> list[Ids]:
        """In the order of reading. A blank line marks each gap, and each new page."""
        texts: dict[str, str] = {}
        last = None
        for passage in sorted(passages, key=lambda passage: passage.index):
            gap = "\n" if last == (passage.index - 1, passage.page) else "\n\n"
            before = texts.get(passage.document)
            texts[passage.document] = before + gap + passage.text if before else passage.text
            last = passage.index, passage.page
        return self._encode(self._joined(list(texts.items())), question)

    def _joined(self, named: Sequence[tuple[str, str]]) -> str:
        if len(self._documents) == 1:
            return "".join(text for _, text in named)
        return "\n\n".join(f"Document {name}:\n{text}" for name, text in named)

    def _encode(self, context: str, question: str) -> list[Ids]:
        texts = (form.format(context=context, question=question) for form in self._templates)
        return [self._encoder.encode(text).ids for text in texts]

    def _no_room(self, bare: Sequence[Ids], limit: int) -> PromptError:
        return PromptError(
            f"The question and the template take {max(map(len, bare)):,} tokens, which leaves no "
            f"room for a passage within {limit:,}. Shorten it, or raise --max-input-tokens."
        )


def _sharing(head: Ids, ids: Ids) -> SharedPrompt:
    if ids[: len(head)] != head:  # the question's first characters merged with those before
        head = head[: common_length(head, ids)]
    return SharedPrompt(head, array("i", ids[len(head) :]))
