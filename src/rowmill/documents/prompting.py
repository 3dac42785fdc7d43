"""The prompts from which an answer is written: over the whole documents, or over passages."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from rowmill.documents.passages import Passage, Sentence, as_read
from rowmill.documents.wording import CORRECTION, QUESTION, QUOTED
from rowmill.engine.request import Sampling
from rowmill.errors import PromptError, UnsupportedModelError
from rowmill.formats.documents.reading import Document
from rowmill.models.architectures import build_network
from rowmill.models.config import read_config, stated_context
from rowmill.options import Options
from rowmill.tasks.shots import Ids
from rowmill.text.prompts import PromptEncoder
from rowmill.text.template import RowTemplate
from rowmill.text.tokenizer import Tokenizer

PASSAGE_TOKENS = 2048  # of a prompt of passages or a part, unless --max-input-tokens says otherwise
PASSAGE_CHARACTERS = 600
ANSWER_ROOM = 64  # a prompt that leaves the answer fewer tokens does not fit
NEW_TOKENS = 1024

_LEAST_EVIDENCE = 8  # tokens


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


@dataclass(frozen=True)
class Reading:
    """The documents as one text, and how many tokens a prompt about them may have."""

    text: str
    several: bool  # there is more than one document, so each is named
    limit: int  # of any prompt
    budget: int  # of one that has passages or a part
    too_long: str  # what to say if the text does not fit

    @classmethod
    def of(cls, inquiry: Inquiry, documents: Sequence[Document], context: int) -> "Reading":
        most, several = inquiry.options.max_input_tokens, len(documents) > 1
        room = context - min(inquiry.sampling.max_new_tokens, ANSWER_ROOM, context // 4)
        whole = [Passage(0, document.name, None, 1, document.text) for document in documents]
        subject = "The documents have" if several else f"{documents[0].name} has"
        bound = f"The model's context of {context:,} tokens"
        if most and most < room:
            bound = f"--max-input-tokens {most}"
        return cls(
            as_read(whole, named=several),
            several,
            min(room, most or room),
            min(room, most or PASSAGE_TOKENS),
            f"{subject} {sum(len(each.text) for each in whole):,} characters. "
            f"{bound} is too small for that with a question",
        )


class Prompter:
    def __init__(self, reading: Reading, encoder: PromptEncoder, check: bool) -> None:
        self._reading = reading
        self._encoder = encoder
        self._template = CORRECTION if check else QUESTION

    @cached_property
    def whole_tokens(self) -> int:
        """Of the text alone. Counting stops just past the limit."""
        return len(self._encoder.tokenizer.token_ends(self._reading.text, self._reading.limit + 1))

    def fits_whole(self, question: str) -> bool:
        """Raises PromptError if not even a passage would fit."""
        reading, bare = self._reading, len(self._encode(self._template, "", question))
        if self.whole_tokens + bare + _LEAST_EVIDENCE <= reading.limit or (
            self.whole_tokens <= reading.limit and self.fits(reading.text, question, reading.limit)
        ):
            return True
        if bare + _LEAST_EVIDENCE > reading.budget:
            raise PromptError(
                f"The question and the template take {bare:,} tokens, which leaves no room for a "
                f"passage within {reading.budget:,}. Shorten it, or raise --max-input-tokens."
            )
        return False

    def fits(self, context: str, question: str, limit: int) -> bool:
        if len(self._encoder.tokenizer.token_ends(context, limit + 1)) > limit:
            return False
        return len(self._encode(self._template, context, question)) <= limit

    def over(self, context: str, question: str, quote: Sentence | None = None) -> Ids:
        """The quote is repeated before the question, if there is room, so that the answer rests on
        it. A context that is too long loses its end.
        """
        if quote is not None and quote.text != context.strip():
            ids = self._encode(QUOTED, context, question, quote.evidence)
            if len(ids) <= self._reading.limit:
                return ids
        return self._encode(self._template, context, question, most=self._reading.limit)

    def over_passages(
        self, ranked: Sequence[Passage], question: str, quote: Sentence
    ) -> tuple[Ids, Sequence[Passage]]:
        """Also gives the passages that the prompt has, the quote's own first."""
        named, budget = self._reading.several, self._reading.budget

        def fit(passages: Sequence[Passage]) -> bool:
            context = as_read(passages, named=named)
            return len(self._encode(QUOTED, context, question, quote.evidence)) <= budget

        ranked = sorted(ranked, key=lambda passage: passage.index != quote.passage)
        if chosen := most_that_fit(ranked, fit):
            return self.over(as_read(chosen, named=named), question, quote), chosen
        return self.over(quote.evidence, question), ()

    def _encode(
        self, template: RowTemplate, context: str, question: str, quote: str = "", most: int = 0
    ) -> Ids:
        values = {"context": context, "question": question, "quote": quote}
        return self._encoder.encode_row(template, values, max_tokens=most or None).ids


def model_context(folder: Path) -> int:
    config = read_config(folder)
    try:
        return build_network(config).shape.context
    except UnsupportedModelError:  # it will run on the transformers backend
        return stated_context(config.get("text_config") or config)


def passage_characters(tokenizer: Tokenizer, text: str, budget: int) -> int:
    """A passage's length: at most a quarter of `budget` tokens, going by the text's opening."""
    return max(20, min(PASSAGE_CHARACTERS, tokenizer.token_ends(text, budget // 4 + 1)[-1]))


def most_that_fit(
    ranked: Sequence[Passage], fit: Callable[[Sequence[Passage]], bool]
) -> Sequence[Passage]:
    counts = range(1, len(ranked) + 1)
    return ranked[: bisect_right(counts, False, key=lambda count: not fit(ranked[:count]))]
