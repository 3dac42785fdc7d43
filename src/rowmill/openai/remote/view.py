"""What a task sees of a model at an endpoint. Its tokens are characters, so it needs no files.

`mend` takes the surrogates out of every text, so three of them are free to mark a chat's turns.
"""

import datetime
import re
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY
from typing import Any

from rowmill.engine.request import Pooling, Request, Result, new_id
from rowmill.errors import PromptError
from rowmill.tasks.shots import Ids
from rowmill.tasks.task import ModelView
from rowmill.text.prompts import MAX_CHARACTERS, Encoded
from rowmill.text.template import RowTemplate
from rowmill.text.tokenizer import mend
from rowmill.values import row_value

_MARKS = {"system": "\ud800", "user": "\ud801", "assistant": "\ud802"}
_ROLES = {mark: role for role, mark in _MARKS.items()}
_TURN = re.compile("([\ud800-\ud802])([^\ud800-\ud802]*)")


@row_value
class Forwarded(Request):
    """A Batch file's line. Its one sample is JSON: the reply's status, body and any fault."""

    _: KW_ONLY
    path: str
    body: str


def ids_of(text: str) -> Ids:
    if len(text) > MAX_CHARACTERS:
        raise PromptError(
            f"The prompt has {len(text):,} characters, and the limit is {MAX_CHARACTERS:,}. "
            "Shorten it."
        )
    return tuple(map(ord, text))


def text_of(ids: Ids) -> str:
    return "".join(map(chr, ids))


def messages_of(ids: Ids) -> list[dict[str, str]]:
    """Empty for a raw prompt."""
    return [{"role": _ROLES[mark], "content": text} for mark, text in _TURN.findall(text_of(ids))]


def is_chat(ids: Ids) -> bool:
    return bool(ids) and chr(ids[0]) in _ROLES


def shown(request: Request) -> str:
    """For a person to read."""
    if isinstance(request, Forwarded):
        return f"to {request.path}\n{request.body}"
    labels = " | ".join(map(text_of, request.labels))
    turns = [f"[{turn['role']}]\n{turn['content']}" for turn in messages_of(request.prompt)]
    return "\n".join([labels and f"chooses among: {labels}", *(turns or [text_of(request.prompt)])])


class CharacterEncoder:
    """Stands in for a PromptEncoder."""

    chat = True
    start = ()

    def __init__(self) -> None:
        self.tokenizer = self

    def label_ids(self, labels: Sequence[str], **options: object) -> tuple[Ids, ...]:
        return tuple(ids_of(mend(label)) for label in labels)

    def reply_ids(self, text: str, *, raw: bool) -> Ids:
        return ids_of(" " * raw + mend(text))

    def encode(
        self,
        prompt: str | Sequence[Mapping[str, str]],
        *,
        raw: bool = False,
        system: str | None = None,
        max_tokens: None = None,
    ) -> Encoded:
        if isinstance(prompt, str):
            if raw:
                return Encoded(ids_of(mend(f"{system}\n\n{prompt}" if system else prompt)))
            prompt = [{"role": "user", "content": prompt}]
        turns = [{"role": "system", "content": system}, *prompt] if system else prompt
        return Encoded(ids_of("".join(_MARKS[t["role"]] + mend(t["content"]) for t in turns)))

    def encode_row(self, template: RowTemplate, fields: Mapping[str, str], **style: Any) -> Encoded:
        return self.encode(template.render(fields), **style)


class CharacterEmbedder:
    """Stands in for an Embedder, and for its config. Only the server knows if it cut a text."""

    def __init__(self) -> None:
        self.config = self

    def prompt(self, name: None) -> str:
        return ""

    def limit(self, asked: None) -> None:
        """The server has its own."""

    def request(self, text: str, prompt: str, limit: None) -> tuple[Request, None]:
        return Request(new_id(), ids_of(mend(text)), pooling=Pooling(())), None

    def embedding(self, request: Request, result: Result) -> memoryview:
        return memoryview(result.states)


class RemoteView(ModelView):
    writes = True
    made_to_embed = False
    embedder: Any = CharacterEmbedder()

    def __init__(self) -> None:
        tokenizer: Any = CharacterEncoder()
        super().__init__(tokenizer, MAX_CHARACTERS)

    def _make_encoder(self, date: datetime.date, thinking: bool | None) -> Any:
        return self.tokenizer
