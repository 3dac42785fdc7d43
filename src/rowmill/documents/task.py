"""A question about documents, as an item of a job: find its quote, and then answer it."""

import datetime
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from typing import Any, NamedTuple

from rowmill.documents.judging import SIMILARITY_WEIGHT, ClaimAsker, Relevance
from rowmill.documents.parts import PartReader, Steps, is_general, needs_all
from rowmill.documents.passages import Passage, ScoredSentence, Sentence
from rowmill.documents.prompting import Inquiry, Prompter, Reading
from rowmill.documents.questions import FIELD
from rowmill.documents.search import Findings
from rowmill.documents.wording import NOT_FOUND
from rowmill.engine.request import Request, Result, new_id
from rowmill.errors import PromptError
from rowmill.tasks.answers import Answers
from rowmill.tasks.shots import Ids
from rowmill.tasks.task import Fields, ModelView, Task, Work, row_texts, succeeded

_TEXT = Answers(truncates=True)
_VERDICT = Answers(("yes", "no"), scored=True, truncates=True)

MOST_EVIDENCE = 3  # sentences, for a verdict; and passages that are named where nothing is found
_FIRST_MARGIN = 0.3  # candidates that score so near the best are judged first
_TEMPLATE_TOKENS = 16  # around a sentence that is judged


def added_fields(check: bool) -> tuple[str, ...]:
    return (*(_VERDICT if check else _TEXT).fields, "pages", "passages", "quote", "found")


@dataclass(frozen=True, slots=True)
class Asked:
    question: str
    fits: bool  # in one prompt with the whole documents
    findings: Findings


class _Answering(NamedTuple):
    steps: Steps[Fields]
    asked: Asked
    started: bool


class DocumentTask(Task):
    """`asked` has, for each question's text, what was found for it or why it cannot be put.

    Every request is row 0, so that even a sampled answer is that of the question asked alone.
    """

    def __init__(
        self, inquiry: Inquiry, reading: Reading, asked: Mapping[str, Asked | PromptError]
    ) -> None:
        super().__init__(
            fields=added_fields(inquiry.check),
            needs=(FIELD,),
            labels=_VERDICT.labels if inquiry.check else (),
            verdicts=_VERDICT.verdicts if inquiry.check else (),
        )
        self.relevance = Relevance(inquiry.check)
        self.judge = ClaimAsker() if inquiry.check else None
        self.asked = [entry for entry in asked.values() if isinstance(entry, Asked)]
        self._by_text = asked
        self._reading = reading
        self._sampling = inquiry.sampling

    def __getstate__(self) -> dict[str, Any]:
        """A worker gets only the findings of its own items."""
        own = {name: value for name, value in vars(self).items() if name != "_opened"}
        return own | {"_by_text": {}, "asked": []}

    def item(self, fields: Mapping[str, Any], keys: Sequence[str]) -> Asked:
        [question] = row_texts(fields, keys)
        if isinstance(found := self._by_text[question.strip()], PromptError):
            raise found
        return found

    def open(self, model: ModelView, date: datetime.date) -> None:
        self.relevance.open(model, date)
        if self.judge is not None:
            self.judge.open(model, date, thinking=False)
        encoder = model.encoder(date, False if self.judge else None)
        prompter = Prompter(self._reading, encoder, self.judge is not None)
        self._opened = _Opened(
            prompter, PartReader(model.encoder(date, False), self._reading.budget)
        )

    def encode(self, item: Asked, row: int) -> Work:
        steps = self._answer(item) if self.judge is None else self._check(item, self.judge)
        return Work((), _Answering(steps, item, started=False))

    def finish(self, state: _Answering, results: Sequence[Result]) -> Fields | Work:
        try:
            requests = state.steps.send(results) if state.started else next(state.steps)
            return Work(requests, state._replace(started=True))
        except StopIteration as end:
            fields: Fields = dict.fromkeys(self.fields) | end.value
            return fields | {"truncated": not state.asked.fits}
        except PromptError as error:
            return self.failure(str(error))

    def size(self, item: Asked) -> int:
        return len(item.question) + sum(len(passage.text) for passage in item.findings.passages)

    def sort_key(self, item: Asked) -> bool:
        return not item.fits

    def _answer(self, asked: Asked) -> Steps[Fields]:
        question, prompter, reading = asked.question, self._opened.prompter, self._reading
        quote = None
        if not is_general(question):
            bearing, _ = yield from self._find(asked)
            if not bearing:
                return _not_found(asked)
            quote = bearing[0]
        seen: Sequence[Passage] = ()
        if asked.fits:
            prompt = prompter.over(reading.text, question, quote)
        elif quote is None or needs_all(question):
            fit = partial(prompter.fits, question=question, limit=reading.budget)
            notes = yield from self._opened.reader.notes(reading.text, question, fit)
            prompt = prompter.over(notes, question)
        else:
            prompt, seen = prompter.over_passages(asked.findings.passages, question, quote)
        return (yield from self._write(prompt)) | _grounds(quote, seen)

    def _check(self, asked: Asked, judge: ClaimAsker) -> Steps[Fields]:
        """A claim that the documents do not address is not supported."""
        bearing, odds = yield from self._find(asked)
        if not bearing:
            return _not_found(asked) | _verdict(math.exp(odds) / (1 + math.exp(odds)) / 2)
        claim, seen = asked.question, bearing[:MOST_EVIDENCE]
        evidence = self._evidence(seen, claim)
        posed = judge.ask(item := (evidence, claim), 0)
        requests = [request for each in posed.values() for request in each.requests]
        results = iter(succeeded((yield requests)))
        own = {form: list(islice(results, len(each.requests))) for form, each in posed.items()}
        fields = _verdict(judge.decide(item, posed, own).value[0]) | _grounds(seen[0], seen[1:])
        if fields["predicted_label"] == "yes":
            return fields | {"llm_output": "yes", "finish_reason": "stop"}
        return fields | (yield from self._write(self._opened.prompter.over(evidence, claim)))

    def _find(self, asked: Asked) -> Steps[tuple[list[Sentence], float]]:
        """The sentences that bear on it, best first, and the highest log-odds of any candidate."""
        most = -math.inf
        for matches in _rounds(asked.findings.candidates):
            results = yield [self._judging(match, asked.question) for match in matches]
            odds = [self.relevance.log_odds(*pair) for pair in zip(matches, results, strict=True)]
            most = max(most, *odds)
            merits = {
                match.sentence: own + SIMILARITY_WEIGHT * match.score
                for match, own in zip(matches, odds, strict=True)
                if own > 0
            }
            if merits:
                return sorted(merits, key=lambda sentence: -merits[sentence]), most
        return [], most

    def _judging(self, match: ScoredSentence, question: str) -> Request:
        return self.relevance.request((self._evidence([match.sentence], question), question))

    def _evidence(self, sentences: Sequence[Sentence], question: str) -> str:
        """In the order of reading, and no longer than a prompt may be without its solved cases."""
        text = "\n".join(each.evidence for each in sorted(sentences, key=lambda each: each.index))
        tokenizer = self._opened.reader.encoder.tokenizer
        room = max(1, self._reading.budget - len(tokenizer.encode(question)) - _TEMPLATE_TOKENS)
        ends = tokenizer.token_ends(text, room + 1)
        return text[: ends[room - 1]] if len(ends) > room else text

    def _write(self, prompt: Ids) -> Steps[Fields]:
        [result] = succeeded((yield [Request(new_id(), prompt, self._sampling)]))
        return _TEXT.of(result)

    def foreseen(self, asked: Asked) -> list[Request]:
        """For `plan`: a question's requests, if its best candidate turns out to be its quote."""
        question, prompter = asked.question, self._opened.prompter
        candidates = asked.findings.candidates
        requests = [self._judging(m, question) for m in chain(*_rounds(candidates)[:1])]
        quote = candidates[0].sentence if candidates else None
        if asked.fits:
            prompt = prompter.over(self._reading.text, question, quote)
        elif needs_all(question):
            return requests + self._opened.reader.requests(self._reading.text, question)
        else:
            assert quote is not None
            prompt, _ = prompter.over_passages(asked.findings.passages, question, quote)
        return [*requests, Request(new_id(), prompt, self._sampling)]


@dataclass(frozen=True)
class _Opened:
    prompter: Prompter
    reader: PartReader


def _rounds(candidates: Sequence[ScoredSentence]) -> list[Sequence[ScoredSentence]]:
    """The second is judged only if nothing in the first bears on the question."""
    near = sum(m.score >= candidates[0].score - _FIRST_MARGIN for m in candidates[:MOST_EVIDENCE])
    return [matches for matches in (candidates[:near], candidates[near:]) if matches]


def _verdict(yes: float) -> Fields:
    label = "yes" if yes > 0.5 else "no"
    return {"predicted_label": label, "label_probs": {"yes": yes, "no": 1 - yes}}


def _not_found(asked: Asked) -> Fields:
    """The places are those that came nearest, if the documents were too long to be read whole."""
    nearest = _places(() if asked.fits else asked.findings.passages[:MOST_EVIDENCE])
    return {"llm_output": NOT_FOUND, "finish_reason": "stop", "found": False} | nearest


def _grounds(quote: Sentence | None, seen: Sequence[Passage]) -> Fields:
    if quote is None:
        return {"found": True}
    others = (each for each in seen if isinstance(each, Sentence) or each.index != quote.passage)
    return {"quote": quote.text, "found": True} | _places([quote, *others])


def _places(passages: Sequence[Passage]) -> Fields:
    pages = dict.fromkeys(passage.page for passage in passages if passage.page is not None)
    places = [{"document": p.document, "page": p.page, "line": p.line} for p in passages]
    return {"pages": list(pages) or None, "passages": places or None}
