"""`rowmill.LLM`: a loaded model that answers lists of prompts."""

import base64
import inspect
import os
import struct
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self, TypeVar

from rowmill.backends.choice import Choice
from rowmill.declarations import declared
from rowmill.engine.request import FinishReason, Sample
from rowmill.engine.settings import DEFAULT_MODEL
from rowmill.errors import RefusedError, RowmillError
from rowmill.executors.answering import answer_list
from rowmill.jobs.examples import read_examples
from rowmill.jobs.loaded import LoadedModel
from rowmill.jobs.preparing import fit_task, use_fits
from rowmill.models.digest import text_digest
from rowmill.models.hub import locate
from rowmill.options import SAMPLING, Options, group
from rowmill.tasks.embedding import EmbeddingTask
from rowmill.tasks.prompt import PromptTask
from rowmill.tasks.questions.asking import is_long
from rowmill.tasks.questions.fit import Fit
from rowmill.tasks.questions.spec import as_text, parse_questions
from rowmill.tasks.questions.task import SystemOneTask
from rowmill.tasks.task import Fields, Task
from rowmill.text.prompts import Prompt
from rowmill.text.schema import schema_text
from rowmill.text.template import RowTemplate

F = TypeVar("F", bound=Callable[..., Any])

_KEPT_FITS = 8
_LOADING = tuple(name for name in group("model") if name != "model")
_PROMPTING = ("system", "raw", "max_input_tokens", "thinking")
_DECIDING = (*_PROMPTING, *group("generation"))
_GENERATING = (*_PROMPTING, *SAMPLING, "pick", *group("library"), "schema")
_CLASSIFYING = (*_PROMPTING, "label_mode")
_EMBEDDING = (*group("embedding"), "max_input_tokens")


@dataclass(frozen=True)
class Completion:
    """The first fields are those of the picked sample."""

    text: str = ""
    token_ids: tuple[int, ...] = ()
    logprobs: tuple[Choice, ...] | None = None
    finish_reason: FinishReason = "error"
    parsed: Any = None
    samples: tuple[Sample, ...] = ()
    truncated: bool = False
    error: str | None = None
    thoughts: str | None = None  # with thinking="on"


@dataclass(frozen=True)
class Classification:
    predicted_label: str | None = None
    label_probs: dict[str, float] | None = None
    text: str = ""  # the label, or with label_mode="generate", what the model wrote
    truncated: bool = False
    error: str | None = None


@dataclass(frozen=True)
class Embedding:
    """`numpy.array` makes a matrix of a list of these."""

    embedding: list[float] | None = None
    truncated: bool = False
    error: str | None = None

    def __len__(self) -> int:
        return len(self._values())

    def __getitem__(self, index: Any) -> Any:
        return self._values()[index]

    def __iter__(self) -> Iterator[float]:
        return iter(self._values())

    def __bool__(self) -> bool:
        return self.embedding is not None

    def _values(self) -> list[float]:
        if self.embedding is None:
            raise RowmillError(f"This text has no embedding. {self.error}")
        return self.embedding


def _takes(names: Sequence[str]) -> Callable[[F], F]:
    """Lists these options in a method's signature, for `help` and for completion."""

    def describe(method: F) -> F:
        signature, keyword = inspect.signature(method), inspect.Parameter.KEYWORD_ONLY
        *own, rest = signature.parameters.values()
        added = [inspect.Parameter(n, keyword, default=declared(Options)[n].default) for n in names]
        method.__signature__ = signature.replace(parameters=[*own, *added, rest])  # type: ignore[attr-defined]
        return method

    return describe


class LLM(LoadedModel):
    """Keyword arguments mirror the command line's flags. Calls from several threads take turns."""

    @_takes(_LOADING)
    def __init__(self, model: str | os.PathLike[str] = DEFAULT_MODEL, **settings: Any) -> None:
        if model is None:
            raise RefusedError("model must be a Hub id or a folder, not None.")
        options = Options.of(settings | {"model": model}, group("model"), "LLM has no argument")
        super().__init__(options)
        self._fits: dict[str, Mapping[str, Fit]] = {}  # by questions, least recently used first

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @_takes(_GENERATING)
    def generate(self, prompts: Iterable[Prompt], **settings: Any) -> list[Completion]:
        """A prompt is a string, a list of messages or a list of token ids."""
        options = Options.of(settings, _GENERATING, "LLM.generate has no argument")
        if options.schema is not None:
            options = replace(options, schema=schema_text(options.schema))
        task = PromptTask(options, keeps_samples=True)
        return list(map(_completion, self._answer(task, _listed(prompts))))

    @_takes(_CLASSIFYING)
    def classify(
        self, prompts: Iterable[Prompt], labels: Sequence[str], **settings: Any
    ) -> list[Classification]:
        known = (*_CLASSIFYING, "labels")
        options = Options.of(settings | {"labels": labels}, known, "LLM.classify has no argument")
        if not options.labels:
            raise RefusedError("labels must be a list of one or more strings.")
        return list(map(_classification, self._answer(PromptTask(options), _listed(prompts))))

    @_takes(_DECIDING)
    def decide(
        self,
        states: Iterable[Any],
        questions: Mapping[str, Mapping[str, Any]],
        examples: Any = None,
        **settings: Any,
    ) -> list[Fields]:
        """For each state, System One's answer to each question, by name.

        A state is text, a dict or a list. `examples` is a file or a list of dicts, each with a
        `state` and its answers under the questions' names.
        """
        options = Options.of(settings, _DECIDING, "LLM.decide has no argument")
        task = SystemOneTask(parse_questions(questions), options)
        known = read_examples(examples, task, options)
        items = [(_cell_text(state),) for state in _listed(states, "state")]
        lengths = sorted({is_long(item) for item in items})
        key = text_digest(ascii((questions, settings, known.answers, lengths)))
        with self._using() as executor:
            fits = self._fits.pop(key, None) or fit_task(task, known, executor, lengths)
            self._fits[key] = fits
            if len(self._fits) > _KEPT_FITS:
                del self._fits[next(iter(self._fits))]
            use_fits(task, fits)
            return answer_list(executor, task, items)

    @_takes(_EMBEDDING)
    def embed(self, texts: Iterable[str], **settings: Any) -> list[Embedding]:
        """A text that is blank, None or NaN gets an error in place of an embedding."""
        options = Options.of(settings, _EMBEDDING, "LLM.embed has no argument")
        items = [(_cell_text(text),) for text in _listed(texts, "text")]
        locate(self._options.model, weights=False, embeds=True)
        return list(
            map(_embedding, self._answer(EmbeddingTask(RowTemplate("{text}"), options), items))
        )

    def _answer(self, task: Task, items: Sequence[Any]) -> list[Fields]:
        with self._using() as executor:
            return answer_list(executor, task, items)


def _listed(prompts: Iterable[Any], noun: str = "prompt") -> list[Any]:
    if hasattr(type(prompts), "columns"):  # going over a table gives its columns, not its rows
        raise RefusedError(
            'This is a table. Pass one of its columns as a list, as in frame["text"].to_list(), '
            "or use rowmill.apply(frame, model=llm, ...)."
        )
    if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
        raise RefusedError(f"Give a list of {noun}s. For one {noun}, write [{noun}].")
    listed = list(prompts)
    if (
        noun == "prompt"
        and listed
        and all(isinstance(item, Mapping) and "role" in item for item in listed)
    ):
        raise RefusedError("These messages make one prompt, so write [messages].")
    return listed


def _cell_text(value: object) -> str:
    """A gap in a table's column is blank: None, NaN, or pandas' NA, which cannot be compared."""
    missing = type(value).__name__ == "NAType" or value != value
    return as_text(None if missing else value)


def _completion(fields: Fields) -> Completion:
    if (best := fields.get("picked")) is None:
        return Completion(error=fields["error"])
    return Completion(
        text=best.text,
        token_ids=best.token_ids,
        logprobs=best.logprobs,
        finish_reason=fields["finish_reason"],
        parsed=fields.get("parsed"),
        samples=fields["drawn"],
        thoughts=fields.get("thoughts"),
        truncated=bool(fields.get("truncated")),
        error=fields["error"],
    )


def _embedding(fields: Fields) -> Embedding:
    if fields["error"] is not None:
        return Embedding(error=fields["error"])
    data = base64.b64decode(fields["embedding"])
    return Embedding(list(struct.unpack(f"<{len(data) // 4}f", data)), fields["truncated"])


def _classification(fields: Fields) -> Classification:
    return Classification(
        predicted_label=fields["predicted_label"],
        label_probs=fields.get("label_probs"),
        text=fields["llm_output"] or "",
        truncated=bool(fields.get("truncated")),
        error=fields["error"],
    )
