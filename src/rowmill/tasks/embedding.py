"""An embedding for each row."""

import base64
import datetime
from collections.abc import Sequence
from typing import Any

from rowmill.engine.request import Request, Result
from rowmill.options import Options
from rowmill.tasks.shots import Item
from rowmill.tasks.task import Fields, ModelView, Reusable, Task, Work, row_texts
from rowmill.text.template import RowTemplate


class EmbeddingTask(Task):
    """An item is the text of each of the template's fields."""

    def __init__(self, template: RowTemplate, options: Options) -> None:
        super().__init__(
            fields=("embedding", "truncated", "error"),
            needs=template.fields,
            vectors=("embedding",),
        )
        self._template = template
        self._prompt_name = options.prompt_name
        self._max_tokens = options.max_input_tokens

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_embedder"}

    def open(self, model: ModelView, date: datetime.date) -> None:
        self._embedder = model.embedder
        self._prompt = self._embedder.config.prompt(self._prompt_name)
        self._limit = self._embedder.limit(self._max_tokens)

    def encode(self, item: Item, row: int) -> Work:
        values = dict(zip(self.needs, item, strict=True))
        row_texts(values, self.needs)  # an item from `LLM.embed` has not been through `item`
        text = self._template.fill(values, self._template.literals)
        request, truncated = self._embedder.request(text, self._prompt, self._limit)
        return Work([request], (request, truncated))

    def finish(self, state: tuple[Request, bool], results: Sequence[Result]) -> Fields:
        (request, truncated), [result] = state, results
        if result.error is not None:
            return self.failure(result.error)
        stored = base64.b64encode(self._embedder.embedding(request, result).tobytes()).decode()
        return {"embedding": stored, "truncated": truncated, "error": None}

    def failure(self, message: str) -> Fields:
        return dict.fromkeys(self.fields) | {"error": message}

    def parts(self) -> Sequence[Reusable]:
        return [Reusable(("embedding", self._template, self._prompt_name, self._max_tokens))]
