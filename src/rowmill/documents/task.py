"""A question about documents, as an item of a job."""

import datetime
from collections.abc import Mapping, Sequence
from typing import Any

from rowmill.documents.prompting import VERDICTS, Asked, Inquiry
from rowmill.documents.questions import FIELD
from rowmill.engine.prefix_tree import common_length
from rowmill.engine.request import Request, Result, new_id
from rowmill.errors import PromptError
from rowmill.tasks.answers import Answers
from rowmill.tasks.prompt import row_texts
from rowmill.tasks.task import Fields, ModelView, Task, Work

TEXT = Answers(truncates=True)
VERDICT = Answers(("yes", "no"), scored=True, truncates=True)
# Only so many claims with passages of their own are in an engine at once, so that the passages are
# still cached when the corrections need them.
CLAIMS_AT_ONCE = 8
_QUESTION_TOKENS = 4096  # cached beside the documents, for the ends of the latest prompts


def added_fields(check: bool) -> tuple[str, ...]:
    return (*(VERDICT if check else TEXT).fields, "pages", "passages")


class DocumentTask(Task):
    """`prompts` has, for each question's text, what it sees or why it can see nothing.

    Every request is row 0, so that even a sampled answer is that of the question asked alone.
    """

    def __init__(self, inquiry: Inquiry, prompts: Mapping[str, Asked | PromptError]) -> None:
        self._prompts = prompts
        self._sampling = inquiry.sampling
        self.asked = [entry for entry in prompts.values() if isinstance(entry, Asked)]
        limited = inquiry.check and any(entry.passages for entry in self.asked)
        super().__init__(
            fields=added_fields(inquiry.check),
            needs=(FIELD,),
            labels=VERDICT.labels if inquiry.check else (),
            verdicts=VERDICT.verdicts if inquiry.check else (),
            most_at_once=CLAIMS_AT_ONCE if limited else None,
        )

    def __getstate__(self) -> dict[str, Any]:
        """A worker gets only the prompts of its own items."""
        return vars(self) | {"_prompts": {}, "asked": []}

    def item(self, fields: Mapping[str, Any], keys: Sequence[str]) -> Asked:
        [question] = row_texts(fields, keys)
        if isinstance(found := self._prompts[question.strip()], PromptError):
            raise found
        return found

    def open(self, model: ModelView, date: datetime.date) -> None:
        self._verdicts = model.encoder(date, False).label_ids(VERDICTS) if self.labels else ()

    def encode(self, item: Asked, row: int) -> Work:
        request = Request(new_id(), item.prompts[0].ids, self._sampling, self._verdicts)
        return Work([request], (item, None))

    def finish(
        self, state: tuple[Asked, Fields | None], results: Sequence[Result]
    ) -> Fields | Work:
        """A claim that is judged false goes round again, for its correction."""
        asked, verdict = state
        if self.labels and verdict is None:
            fields = VERDICT.of(results[0], asked.passages is not None)
            if fields["predicted_label"] == "no":
                correction = Request(new_id(), asked.prompts[1].ids, self._sampling)
                return Work([correction], (asked, fields))
        else:
            fields = (verdict or {}) | TEXT.of(results[0], asked.passages is not None)
        passages = asked.passages or ()
        pages = dict.fromkeys(passage.page for passage in passages if passage.page is not None)
        places = [{"document": p.document, "page": p.page, "line": p.line} for p in passages]
        return fields | {"pages": list(pages) or None, "passages": places or None}

    def size(self, item: Asked) -> int:
        return len(item.prompts[0].tail)

    def sort_key(self, item: Asked) -> bool:
        return item.passages is not None

    def tokens_to_keep(self) -> int:
        """What must stay cached between one request and the next that shares it."""
        shared = max((len(a.prompts[0]) for a in self.asked if a.passages is None), default=0)
        own = max((len(a.prompts[0]) for a in self.asked if self.labels and a.passages), default=0)
        return shared + CLAIMS_AT_ONCE * own + _QUESTION_TOKENS

    def tokens_to_compute(self, workers: int) -> int:
        """Each worker with a question reads the documents once. Corrections are not foreseen."""
        heads = [len(a.prompts[0].head) for a in self.asked if a.passages is None]
        total = max(heads, default=0) * min(workers, len(heads))
        last: Sequence[int] = ()
        for tail in sorted(a.prompts[0].tail for a in self.asked):
            total += len(tail) - common_length(last, tail)
            last = tail
        return total
