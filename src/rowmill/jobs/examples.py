"""Rows whose answers are known: read from a file or a list, checked, and freed of conflicts."""

import logging
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from rowmill.errors import PromptError, RefusedError
from rowmill.formats.row import Row, spellings
from rowmill.formats.source import open_source
from rowmill.jobs.items import item_of
from rowmill.jobs.wording import count, printable
from rowmill.options import Options
from rowmill.tasks.questions.extraction import example_answer
from rowmill.tasks.questions.spec import Question
from rowmill.tasks.questions.task import LabelTask, QuestionsTask
from rowmill.tasks.shots import Item, Shot
from rowmill.tasks.task import Task
from rowmill.tasks.verdicts import Verdict
from rowmill.text.template import field_text

log = logging.getLogger(__name__)

MAX_EXAMPLES = 100_000
_SHOWN = 5


@dataclass(frozen=True)
class Examples:
    answers: Mapping[str, Sequence[Shot]] = field(default_factory=dict)  # by question
    keys: frozenset[Item] = frozenset()  # of every row that has an answer


@dataclass(frozen=True)
class _Wanted:
    """One question's answers, which are in the first of `columns` that the rows have."""

    name: str
    columns: tuple[str, ...]
    verdict: Verdict | None
    question: Question | None = None
    schema: str | None = None  # of the user's own, as JSON text

    def read(self, row: Row, column: str) -> str | None:
        key = row.key(column)
        value = None if key is None else row.fields[key]
        if self.verdict is not None:
            return self.verdict.read(value)
        parts = _parts(row, column)
        if (question := self.question) is not None and question.fields:
            own = Row(row.line, parts)
            cells = {name: parts.get(own.key(name) or "") for name in question.fields}
            try:
                return example_answer(question, value or cells)
            except PromptError as error:
                raise RefusedError(
                    f"The example on row {row.line} cannot be used. {error}"
                ) from error
        text = field_text(None if value != value else value).strip()  # NaN: an empty cell
        if parts and not text:
            from rowmill.text.schema.cells import from_cells

            text = field_text(from_cells(self.schema or "{}", parts))
        return text or None


def _parts(row: Row, column: str) -> dict[str, Any]:
    """A table spreads an object over columns such as order.number."""
    split = ((key.partition("."), value) for key, value in row.fields.items())
    return {rest.strip(): v for (head, _, rest), v in split if rest and spellings(column, [head])}


def text_key(item: Item) -> Item:
    """Rows that differ only in case and spacing are the same example."""
    return tuple(" ".join(text.split()).casefold() for text in item)


def read_examples(given: Any, task: Task, options: Options) -> Examples:
    """`given` is a file, or a list of dicts."""
    if given is None:
        return Examples()
    name = os.fspath(given) if isinstance(given, str | os.PathLike) else "examples"
    rows, items, unread = [], [], []
    for row in _rows(given, task):
        try:
            items.append(item_of(task, row))
            rows.append(row)
        except PromptError as error:
            unread.append(f"row {row.line}: {printable(error, 200)}")
        if len(rows) + len(unread) > MAX_EXAMPLES:
            raise RefusedError(f"{name} has over {MAX_EXAMPLES:,} rows. A few hundred are plenty.")
    if not rows:
        raise RefusedError(
            f"{name} has no row that can be an example. {' '.join(unread[:1])}".strip()
        )
    if unread:
        log.warning("%s: %s cannot be used, such as %s", name, count(len(unread)), unread[0])
    names = dict.fromkeys(key for row in rows for key in row.fields)
    header, answers, everything = Row(0, names), {}, _wanted(task, options)
    for wanted in everything:
        spread = wanted.verdict is None
        present = (c for c in wanted.columns if header.key(c) or (spread and _parts(header, c)))
        column = next(present, None)
        found = [column and wanted.read(row, column) for row in rows]
        known = [(item, answer) for item, answer in zip(items, found, strict=True) if answer]
        if usable := _agreed(name, wanted, _among_labels(name, wanted, known)):
            answers[wanted.name] = usable
    if not answers:
        raise RefusedError(
            f"{name} holds no answers. They belong in a column named "
            f"{' or '.join(wanted.columns[0] for wanted in everything)}, or in the one that "
            f"--label-field names. It has: {', '.join(map(printable, list(names)[:30]))}."
        )
    for wanted in everything:
        _warn_of_gaps(name, wanted, answers.get(wanted.name, ()))
    return Examples(answers, frozenset(text_key(i) for shots in answers.values() for i, _ in shots))


def _rows(given: Any, task: Task) -> Iterator[Row]:
    if isinstance(given, str | os.PathLike):
        with open_source(given, task.needs) as source:
            yield from source
            for note in source.notes:
                log.info("%s", note)
        return
    for number, fields in enumerate(given if isinstance(given, Iterable) else [given], 1):
        if not isinstance(fields, Mapping):
            raise RefusedError(
                'examples must be a file or a list of dicts, as from frame.to_dict("records").'
            )
        yield Row(number, {str(name): value for name, value in fields.items()})


def _wanted(task: Task, options: Options) -> list[_Wanted]:
    """A job's own output, corrected, has its answers in the columns that the job added."""
    prefix, named = options.output_prefix, tuple(options.given("label_field").values())
    if isinstance(task, QuestionsTask) and not isinstance(task, LabelTask):
        verdicts = {verdict.field: verdict for verdict in task.verdicts}
        questions = [asker.question for asker in task.askers]
        first, last = (named, ("label",)) if len(questions) == 1 else ((), ())
        return [
            _Wanted(
                q.name, (*first, prefix + q.name, q.name, *last), verdicts.get(q.name), q, q.schema
            )
            for q in questions
        ]
    own = "predicted_label" if task.labels else "parsed" if options.schema else "llm_output"
    # True labels beat predicted ones. Beside a schema's objects, `label` is only the input's field.
    usual = (prefix + own, own, "label") if options.schema else ("label", prefix + own, own)
    columns = named or usual
    verdict = task.verdicts[0] if task.verdicts else None
    return [_Wanted("label", columns, verdict, schema=options.schema)]


def _among_labels(name: str, wanted: _Wanted, known: list[Shot]) -> list[Shot]:
    if wanted.verdict is None:
        return known
    labels = set(wanted.verdict.labels)
    if strangers := Counter(answer for _, answer in known if answer not in labels):
        problem = (
            f"{name} has answers to {wanted.name} that are none of its labels: "
            f"{', '.join(printable(answer) for answer, _ in strangers.most_common(_SHOWN))}."
        )
        if strangers.total() == len(known):
            listed = ", ".join(map(printable, wanted.verdict.labels[:30]))
            raise RefusedError(f"{problem} The labels are: {listed}.")
        log.warning("%s That leaves out %s.", problem, count(strangers.total(), "example"))
    return [shot for shot in known if shot[1] in labels]


def _agreed(name: str, wanted: _Wanted, known: list[Shot]) -> list[Shot]:
    """Each text once, with its commonest answer. One whose answers tie is left out."""
    texts: dict[Item, tuple[Item, Counter[str]]] = {}
    for item, answer in known:
        texts.setdefault(text_key(item), (item, Counter()))[1][answer] += 1
    if conflicts := [item for item, votes in texts.values() if len(votes) > 1]:
        log.warning(
            '%s gives %s more than one answer to %s, such as "%s". The commonest counts, and a '
            "tie is left out.",
            *(name, count(len(conflicts), "text"), wanted.name, printable(" ".join(conflicts[0]))),
        )
    ranked = ((item, votes.most_common(2)) for item, votes in texts.values())
    return [(item, top[0][0]) for item, top in ranked if len(top) == 1 or top[0][1] > top[1][1]]


def _warn_of_gaps(name: str, wanted: _Wanted, shots: Sequence[Shot]) -> None:
    if not shots:
        log.info("%s has no answers to %s, which is asked without examples.", name, wanted.name)
    elif wanted.verdict is not None:
        counts = Counter(answer for _, answer in shots)
        for number, words in enumerate(("no example", "only one example")):
            if few := [label for label in wanted.verdict.labels if counts[label] == number]:
                log.warning(
                    "%s has %s of %s%s. Such a label is often missed: add three or more.",
                    *(name, words, ", ".join(map(printable, few[:_SHOWN]))),
                    f" and {len(few) - _SHOWN:,} more" * (len(few) > _SHOWN),
                )
