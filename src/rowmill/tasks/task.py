"""What every task provides, and what it may know of the model."""

import datetime
import json
import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

from rowmill.engine.request import Request, Result
from rowmill.errors import PromptError, RefusedError
from rowmill.models.config import read_config
from rowmill.models.kinds import embeds_only, is_encoder
from rowmill.models.sentence_config import is_embedding_model
from rowmill.tasks.verdicts import Verdict
from rowmill.text.template import field_text

if TYPE_CHECKING:
    from rowmill.tasks.embedder import Embedder
    from rowmill.text.prompts import PromptEncoder
    from rowmill.text.tokenizer import Tokenizer

Fields = dict[str, Any]

CUT = "_cut"  # a note for the summary, which no output has: the token limit cut an answer


def row_texts(fields: Mapping[str, Any], keys: Sequence[str]) -> tuple[str, ...]:
    """A model would label a null, NaN or blank value as readily as a real one, so it sees none."""
    texts = []
    for key in keys:
        value = fields[key]
        text = "" if isinstance(value, float) and math.isnan(value) else field_text(value)
        if not text or text.isspace():
            raise PromptError(f'Its field "{key}" is empty.')
        texts.append(text)
    return tuple(texts)


def succeeded(results: Sequence[Result]) -> Sequence[Result]:
    """The same results. Raises PromptError for the first that failed."""
    for result in results:
        if result.error is not None:
            raise PromptError(result.error)
    return results


class ModelView:
    """What a task may know of a model.

    It lives as long as the model, so that a chat template is compiled once for all its tasks.
    """

    def __init__(self, tokenizer: "Tokenizer", context: int, layers: int = 0) -> None:
        self.tokenizer = tokenizer
        self.layers = layers  # 0 if it gives no hidden states
        self.context = context
        self.encoder = lru_cache(maxsize=8)(self._make_encoder)

    def _make_encoder(self, date: datetime.date, thinking: bool | None) -> "PromptEncoder":
        from rowmill.text.prompts import PromptEncoder

        if not self.writes:
            raise embeds_only("This model")
        return PromptEncoder(self.tokenizer, date=date, thinking=thinking, context=self.context)

    @cached_property
    def writes(self) -> bool:
        return not (self.made_to_embed and is_encoder(read_config(self.tokenizer.folder)))

    @cached_property
    def made_to_embed(self) -> bool:
        folder = getattr(self.tokenizer, "folder", None)  # the mock's has none
        return folder is not None and is_embedding_model(folder)

    @cached_property
    def embedder(self) -> "Embedder":
        from rowmill.tasks.embedder import Embedder

        if not self.layers:
            raise RefusedError(
                "Embeddings need hidden states, which the transformers backend and --mock do not "
                "give. Use a model that rowmill's own engine runs, on another backend."
            )
        return Embedder(self.tokenizer, self.context)


class Work(NamedTuple):
    """One or more requests, and whatever `finish` needs beside their results."""

    requests: Sequence[Request]
    state: Any = None


class Unfinished(NamedTuple):
    """The arguments of another `finish`, in the caller: only it has the user's own functions."""

    state: Any
    results: Sequence[Result]


class Reusable(NamedTuple):
    """A part of an item's answer that can be reused on its own, such as one question's."""

    settings: object  # all that decides it but the model and the item: JSON and dataclasses
    samples: bool = False  # it is drawn at random, so it also depends on the row


@dataclass(kw_only=True, eq=False)
class Task(ABC):
    """It is made by the caller, and pickled to each worker, where it is opened and then used."""

    fields: tuple[str, ...]  # those that it adds to a row
    needs: tuple[str, ...] = ()  # those that it reads
    labels: tuple[str, ...] = ()  # if `predicted_label` is among its fields
    verdicts: tuple[Verdict, ...] = ()  # each of its choices among labels
    vectors: tuple[str, ...] = ()  # its fields that hold little-endian float32s, in base64
    most_at_once: int | None = None  # the most items that one engine may have in flight

    def item(self, fields: Mapping[str, Any], keys: Sequence[str]) -> Any:
        """What a worker needs of a row. `keys` is `needs` as the row spells them.

        By default it is the text of each of those fields. Raises PromptError for a bad row.
        """
        return row_texts(fields, keys)

    @abstractmethod
    def open(self, model: ModelView, date: datetime.date) -> None:
        """`date` is the chat template's today. Raises RefusedError."""

    @abstractmethod
    def encode(self, item: Any, row: int) -> Work:
        """`row` picks the random stream. Raises PromptError."""

    @abstractmethod
    def finish(self, state: Any, results: Sequence[Result]) -> Fields | Work | Unfinished:
        """The item's fields, or more to compute. The results are in the requests' order."""

    def tokenise(self, items: Sequence[Any]) -> Sequence[Any]:
        """Does the part of `encode` that can be done for many items at once, on another thread.

        Returns for each what `encode_tokenised` takes, or None to leave the item to `encode`.
        """
        return [None] * len(items)

    def encode_tokenised(self, tokenised: Any, row: int) -> Work:
        raise NotImplementedError

    def failure(self, message: str) -> Fields:
        """An error row has the same fields as any other. Override it if none is finish_reason."""
        return dict.fromkeys(self.fields) | {"finish_reason": "error", "error": message}

    def size(self, item: Any) -> int:
        """Its characters, by which queues are bounded. By default an item is a tuple of texts."""
        return sum(map(len, item))

    def sort_key(self, item: Any) -> Any:
        """Brings items with a common prefix together."""
        return item

    # The rest is for reuse, and runs in the caller. Fields and answers are JSON text.

    def parts(self) -> Sequence[Reusable]:
        """Asked once the task is fitted. Without any, every item is computed."""
        return ()

    def content(self, item: Any, row: int) -> str:
        """Items with the same content have the same answers, unless a part samples."""
        return ascii(item)

    def narrowed(self, item: Any, parts: Sequence[int]) -> Any:
        """An item for which only these parts are computed."""
        return item

    def split(self, fields: str, count: int) -> Sequence[tuple[str, bool]]:
        """A narrowed item's answer to each of its `count` parts, and whether that is an error."""
        return [(fields, bool(json.loads(fields)["error"]))]

    def joined(self, answers: Sequence[str], item: Any, row: int, date: datetime.date) -> str:
        """The item's fields, from an answer to each part, which may be another row's."""
        return answers[0]
