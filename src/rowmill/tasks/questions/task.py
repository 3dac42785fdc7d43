"""Several questions of each row, and the three ways in which their answers become fields."""

import copy
import datetime
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Self

from rowmill.engine.request import Request, Result
from rowmill.errors import PromptError, RefusedError
from rowmill.options import Options
from rowmill.tasks.prompt import style_of, usual_new_tokens
from rowmill.tasks.questions.asking import Asker, Decision, Posed, ScoredAsker, WritingAsker
from rowmill.tasks.questions.extraction import answer_schema
from rowmill.tasks.questions.spec import Question
from rowmill.tasks.questions.wording import Form, own_wording, spoken_labels, written_prompt
from rowmill.tasks.shots import Item
from rowmill.tasks.task import CUT, Fields, ModelView, Reusable, Task, Work, row_texts, succeeded
from rowmill.tasks.verdicts import Verdict
from rowmill.text.template import RowTemplate

EXTRACT_TOKENS = 1024  # a limit reserves nothing, and the schema's bounds end the answer sooner
_ANSWERS = "_answers"  # the one field of a _Narrowed item

_Forms = dict[str, Posed] | PromptError  # a question in each of its forms, or why it cannot be put


class Excerpted(tuple[str, ...]):
    """An item that is too long, so that some questions get a state of their own in its place."""

    states: Mapping[str, Item] = {}  # by the question's name
    in_parts: Mapping[str, int] = {}  # the questions that need notes first, with their tokens' room
    method: str = ""  # by which the states were chosen

    @classmethod
    def of(
        cls, item: Item, states: Mapping[str, Item], in_parts: Mapping[str, int], method: str
    ) -> Self:
        excerpted = cls(item)
        excerpted.states, excerpted.in_parts, excerpted.method = states, in_parts, method
        return excerpted

    def with_state(self, name: str, state: Item) -> Self:
        excerpted = copy.copy(self)
        excerpted.states = {**self.states, name: state}
        return excerpted


class _Narrowed(Excerpted):
    """An item that gets only some questions, and gives a _StoredAnswer to each."""

    askers: Sequence[int]


class _StoredAnswer(NamedTuple):
    """A Decision as a --reuse file has it: a JSON list, so the fields must keep their order."""

    truncated: bool  # the state was
    value: Any
    error: str | None
    cut: bool
    has_probs: bool


def make_asker(state: RowTemplate, question: Question, options: Options) -> Asker:
    if question.scored:
        return ScoredAsker(question, own_wording(state, question, style_of(options)))
    schema = answer_schema(question) if question.type == "extract" else None
    options = replace(options, schema=schema)
    if (most := question.max_new_tokens) is not None:
        options = replace(
            options, max_new_tokens=most, min_new_tokens=min(most, options.min_new_tokens)
        )
    sampling = options.sampling(max(usual_new_tokens(options), EXTRACT_TOKENS if schema else 0))
    form = Form(written_prompt(state, question), style_of(options))
    return WritingAsker(question, form, sampling, checks=not options.mock)


def verdict_of(question: Question) -> Verdict:
    labels = spoken_labels(question) if question.type == "score" else question.options
    return Verdict(labels, question.name, f"{question.name}_probs", question.type)


class QuestionsTask(Task):
    """Each question adds a field of its name, and a scored one also its probabilities.

    Fit the askers before the task is used, or they will not correct for the model's leaning.
    """

    def __init__(self, state: RowTemplate, askers: Sequence[Asker], options: Options) -> None:
        self.state = state
        self.askers = askers
        self.thinking = options.thinking == "on"
        self._truncates = options.max_input_tokens is not None
        questions = [asker.question for asker in askers]
        names = [n for q in questions for n in (q.name, f"{q.name}_probs")[: 1 + q.scored]]
        super().__init__(
            fields=(*names, *["truncated"] * self._truncates, "error"),
            needs=state.fields,
            verdicts=tuple(verdict_of(question) for question in questions if question.scored),
        )

    def report_truncation(self) -> None:
        if not self._truncates:
            self._truncates, self.fields = True, (*self.fields[:-1], "truncated", "error")

    def check_names(self) -> None:
        for name in self.fields:
            if self.fields.count(name) > 1 or name == CUT:
                raise RefusedError(f'Two fields would be named "{name}". Rename that question.')

    def open(self, model: ModelView, date: datetime.date) -> None:
        for asker in self.askers:
            asker.open(model, date, self.thinking)

    def encode(self, item: Item, row: int) -> Work:
        """Equal requests, such as those for the state's hidden states, are made once."""
        asked: list[_Forms] = []
        for asker in self._askers_of(item):
            try:
                asked.append(asker.ask(state_of(item, asker), row))
            except PromptError as error:
                asked.append(error)
        requests = _distinct_requests(asked)
        # Hidden states need the state computed afresh, and the others can then share it.
        return Work(sorted(requests.values(), key=lambda r: r.pooling is None), (item, asked))

    def finish(self, state: Any, results: Sequence[Result]) -> Fields | Work:
        item, asked = state
        by_id = {result.id: result for result in results}
        found = {key: by_id[request.id] for key, request in _distinct_requests(asked).items()}
        pairs = list(zip(self._askers_of(item), asked, strict=True))
        decisions = [_decide(asker, state_of(item, asker), forms, found) for asker, forms in pairs]
        if isinstance(item, _Narrowed):
            decided = zip(pairs, decisions, strict=True)
            return {_ANSWERS: [_stored(item, *pair, decision) for pair, decision in decided]}
        fields = self._fields(decisions)
        if self._truncates:
            excerpted = isinstance(item, Excerpted)
            fields["truncated"] = excerpted or any(posed.truncated for posed in _posed(asked))
        return fields

    def _askers_of(self, item: Item) -> Sequence[Asker]:
        return [self.askers[n] for n in item.askers] if isinstance(item, _Narrowed) else self.askers

    def parts(self) -> Sequence[Reusable]:
        return [asker.part(self.thinking) for asker in self.askers]

    def content(self, item: Item, row: int) -> str:
        return ascii(item) + (item.method if isinstance(item, Excerpted) else "")

    def narrowed(self, item: Item, parts: Sequence[int]) -> Item:
        narrowed = _Narrowed(item)
        vars(narrowed).update(getattr(item, "__dict__", {}), askers=parts)
        return narrowed

    def split(self, fields: str, count: int) -> Sequence[tuple[str, bool]]:
        """If the whole row failed, its fields are each question's answer: an object, not a list."""
        found = json.loads(fields)
        if list(found) != [_ANSWERS]:
            return [(fields, True)] * count
        stored = map(_StoredAnswer._make, found[_ANSWERS])
        return [(json.dumps(answer), answer.error is not None) for answer in stored]

    def joined(self, answers: Sequence[str], item: Item, row: int, date: datetime.date) -> str:
        for answer in answers:
            if answer.startswith("{"):  # the whole row failed
                return answer
        stored = [*map(_StoredAnswer._make, json.loads(f"[{','.join(answers)}]"))]
        fields = self._fields([Decision(a.value, a.error, a.cut, a.has_probs) for a in stored])
        if self._truncates:
            fields["truncated"] = any(answer.truncated for answer in stored)
        return json.dumps(fields)

    def failure(self, message: str) -> Fields:
        return dict.fromkeys(self.fields) | {"error": message}

    def _fields(self, decisions: Sequence[Decision]) -> Fields:
        fields, errors = dict.fromkeys(self.fields), []
        verdicts = {verdict.field: verdict for verdict in self.verdicts}
        for asker, decision in zip(self.askers, decisions, strict=True):
            name, value = asker.question.name, decision.value
            if decision.error is not None:
                errors.append(f"{name}: {decision.error}")
            elif verdict := verdicts.get(name):
                if decision.has_probs:
                    fields[f"{name}_probs"] = dict(zip(verdict.labels, value, strict=True))
                value = _plain_answer(asker.question, value)
            fields[name] = value
        if any(decision.cut for decision in decisions):
            fields[CUT] = True
        return fields | {"error": " ".join(errors) or None}


class LabelTask(QuestionsTask):
    """One choice, with the same fields as a prompt whose --labels are scored."""

    def __init__(self, state: RowTemplate, asker: ScoredAsker, options: Options) -> None:
        super().__init__(state, [asker], options)
        added = ("llm_output", "predicted_label", "label_probs", "finish_reason")
        self.fields = (*added, *self.fields[2:])
        self.labels = options.labels
        self.verdicts = (Verdict(options.labels),)

    failure = Task.failure

    def _fields(self, decisions: Sequence[Decision]) -> Fields:
        [decision] = decisions
        if decision.error is not None:
            return self.failure(decision.error)
        label = self.labels[decision.value.index(max(decision.value))]
        probs = dict(zip(self.labels, decision.value, strict=True))
        return dict.fromkeys(self.fields) | {
            "llm_output": label,
            "predicted_label": label,
            "label_probs": probs if decision.has_probs else None,
            "finish_reason": "stop",
        }


class SystemOneTask(QuestionsTask):
    """An item is a state's text, and its fields are System One's answers, by question."""

    def __init__(self, questions: Sequence[Question], options: Options) -> None:
        state = RowTemplate("{state}")
        super().__init__(state, [make_asker(state, each, options) for each in questions], options)
        self._truncates = False

    def encode(self, item: Item, row: int) -> Work:
        return super().encode(row_texts({"state": item[0]}, self.needs), row)

    def failure(self, message: str) -> Fields:
        return self._fields([Decision(error=message)] * len(self.askers))

    def _fields(self, decisions: Sequence[Decision]) -> Fields:
        pairs = zip((asker.question for asker in self.askers), decisions, strict=True)
        return {q.name: {"type": q.type, **_system_one(q, decision)} for q, decision in pairs}


def state_of(item: Item, asker: Asker) -> Item:
    return item.states.get(asker.question.name, item) if isinstance(item, Excerpted) else item


def _posed(asked: Sequence[_Forms]) -> Iterator[Posed]:
    return (posed for forms in asked if isinstance(forms, dict) for posed in forms.values())


def _distinct_requests(asked: Sequence[_Forms]) -> dict[tuple[object, ...], Request]:
    return {_content(request): request for posed in _posed(asked) for request in posed.requests}


def _content(request: Request) -> tuple[object, ...]:
    return request.prompt, request.labels, request.label_bias, request.pooling, request.sampling


def _decide(
    asker: Asker, state: Item, forms: _Forms, results: Mapping[tuple[object, ...], Result]
) -> Decision:
    """`results` is keyed by each request's content."""
    if isinstance(forms, PromptError):
        return Decision(error=str(forms))
    own = {name: [results[_content(r)] for r in posed.requests] for name, posed in forms.items()}
    try:
        for found in own.values():
            succeeded(found)
        return asker.decide(state, forms, own)
    except PromptError as error:
        return Decision(error=str(error))


def _stored(item: _Narrowed, asker: Asker, forms: _Forms, decision: Decision) -> _StoredAnswer:
    truncated = asker.question.name in item.states or any(p.truncated for p in _posed([forms]))
    return _StoredAnswer(
        truncated, decision.value, decision.error, decision.cut, decision.has_probs
    )


def _plain_answer(question: Question, probs: Sequence[float]) -> Any:
    if question.type == "score":
        return sum(level * probability for level, probability in enumerate(probs))
    best = question.options[probs.index(max(probs))]
    return best == "true" if question.type == "noul" else best


def _system_one(question: Question, decision: Decision) -> Fields:
    """Its confidence is 1 for a sure answer, and 0 for one that is no surer than an even guess."""
    if decision.error is not None:
        return {"error": decision.error}
    if not question.scored:
        return {
            question.type: decision.value,
            "finish_reason": "length" if decision.cut else "stop",
        }
    probs, count = decision.value, len(question.options)
    if question.type == "noul":
        return {"noul": probs[0]}
    answer = {question.type: _plain_answer(question, probs)}
    if question.type == "choice":
        doubt, most = 1 - max(probs), 1 - 1 / count
    else:
        answer["legend"] = dict(zip(question.options, question.descriptions, strict=True))
        best = probs.index(max(probs))
        doubt = sum(abs(level - best) * share for level, share in enumerate(probs))
        most = sum(abs(level - (count - 1) / 2) for level in range(count)) / count
    answer["confidence"] = max(0.0, 1 - doubt / most) if count > 1 else 1.0
    return answer | {"probabilities": dict(zip(question.options, probs, strict=True))}
