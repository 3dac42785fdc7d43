"""Where the answers go: to the terminal as they finish, or to a file in order."""

import logging

from rowmill.documents import answering
from rowmill.documents.answering import Fields
from rowmill.documents.display import print_answer
from rowmill.documents.inquiry import Inquiry
from rowmill.documents.prompting import Asked
from rowmill.documents.questions import Question
from rowmill.formats.output import check_output, open_writer
from rowmill.formats.source import Source

log = logging.getLogger(__name__)


class Delivery:
    """Making one checks that the output can be written."""

    def __init__(self, inquiry: Inquiry, questions: list[Question], source: Source | None) -> None:
        self.answers = answering.VERDICT if inquiry.check else answering.TEXT
        self.questions = questions
        self.rows: dict[int, Fields] = {}
        self.prints = inquiry.output is None
        self._inquiry = inquiry
        self._source = source
        self._added = (*self.answers.fields, "pages", "passages")
        names = dict.fromkeys(name for question in questions for name in question.row.fields)
        check_output(inquiry.output, source, rows=len(questions), fields=names, added=self._added)

    def add(self, index: int, fields: Fields, asked: Asked | None) -> None:
        passages = (asked and asked.passages) or ()
        pages = dict.fromkeys(passage.page for passage in passages if passage.page is not None)
        places = [{"document": p.document, "page": p.page, "line": p.line} for p in passages]
        self.rows[index] = fields | {"pages": list(pages) or None, "passages": places or None}
        if self.prints:
            self._print(index)

    def write(self) -> None:
        if not self.prints:
            with open_writer(self._inquiry.output, self._source, self._added) as writer:
                for index, question in enumerate(self.questions):
                    writer.write(question.row, self.rows[index])
            for note in writer.notes:
                log.info("%s", note)

    def salvage(self) -> None:
        """The output will not be written, so print the answers that there are."""
        if self._inquiry.output not in (None, "-"):
            for index in sorted(self.rows):
                self._print(index)

    def _print(self, index: int) -> None:
        several = len(self._inquiry.documents) > 1
        print_answer(
            index + 1, self.questions[index].text, self.rows[index], name_documents=several
        )
