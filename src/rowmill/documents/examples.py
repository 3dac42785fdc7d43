"""Claims whose verdicts are known, from --examples."""

import datetime
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from rowmill.declarations import flag
from rowmill.documents.prompting import Inquiry
from rowmill.documents.questions import FIELD
from rowmill.documents.search import Findings
from rowmill.documents.wording import VERDICT
from rowmill.errors import RefusedError
from rowmill.formats.row import spellings
from rowmill.jobs.examples import read_examples
from rowmill.tasks.shots import Item, Shot
from rowmill.tasks.task import ModelView, Task, row_texts
from rowmill.tasks.verdicts import Verdict
from rowmill.text.template import field_text


class _Claims(Task):
    """Says what an example is: its quote, which may be empty, and its claim. It is never run."""

    def __init__(self) -> None:
        verdict = Verdict(VERDICT.labels, type="noul")  # which also reads yes and no
        super().__init__(fields=(), needs=(FIELD,), labels=verdict.labels, verdicts=(verdict,))

    def item(self, fields: Mapping[str, Any], keys: Sequence[str]) -> Item:
        quotes = (fields[key] for key in spellings("quote", fields))
        [claim] = row_texts(fields, keys)
        return " ".join(field_text(next(quotes, None)).split()), claim.strip()

    def open(self, model: ModelView, date: datetime.date) -> None:
        pass

    def encode(self, *_: Any) -> NoReturn:
        raise TypeError("An example is only read.")

    def finish(self, state: Any, results: Any) -> NoReturn:
        self.encode()


def read_claims(inquiry: Inquiry) -> Sequence[Shot]:
    options = inquiry.options
    for name in () if inquiry.check else options.given("examples", "label_field"):
        raise RefusedError(f"{flag(name)} is for claims with known verdicts, so it needs --check.")
    return read_examples(options.examples, _Claims(), options).answers.get("label", ())


def unquoted(examples: Sequence[Shot]) -> list[str]:
    """The claims whose evidence must be searched for."""
    return [claim for (quote, claim), _ in examples if not quote]


def with_evidence(examples: Sequence[Shot], found: Mapping[str, Findings]) -> list[Shot]:
    """One that has no quote of its own gets the best sentence."""
    return [
        ((quote or found[claim].candidates[0].sentence.evidence, claim), answer)
        for (quote, claim), answer in examples
    ]
