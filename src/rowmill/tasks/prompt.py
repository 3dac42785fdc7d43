"""The user's own prompt, used exactly as typed: whole, or as a template that each row fills."""

import datetime
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

from rowmill.engine.request import Request, Result, new_id
from rowmill.errors import RefusedError
from rowmill.options import NEW_TOKENS, Options
from rowmill.tasks.answers import Answers
from rowmill.tasks.shots import Item, PromptStyle, RowEncoder, Shot
from rowmill.tasks.task import Fields, ModelView, Reusable, Task, Unfinished, Work
from rowmill.tasks.thinking import with_room_to_think, without_thoughts
from rowmill.text.template import RowTemplate

if TYPE_CHECKING:
    from rowmill.text.prompts import Encoded

LABEL_TOKENS = 8  # the most that --label-mode generate may write
THINKING_TOKENS = 2048


class _State(NamedTuple):
    truncated: bool
    prompt: tuple[int, ...] | None = None  # if the samples may still hold thoughts
    thoughts: tuple[str, ...] = ()  # of each sample


_WHOLE, _TRUNCATED = _State(False), _State(True)  # made once, since every row needs one


def usual_new_tokens(options: Options) -> int:
    if options.thinking == "on":
        return THINKING_TOKENS
    return LABEL_TOKENS if options.labels else NEW_TOKENS


def style_of(options: Options) -> PromptStyle:
    return PromptStyle(options.raw, options.system, options.max_input_tokens, bool(options.url))


class PromptTask(Task):
    """An item is a whole prompt: a string, a list of messages or a list of token ids."""

    def __init__(self, options: Options, *, keeps_samples: bool = False) -> None:
        """`options.schema` is JSON text. Raises RefusedError where the options contradict."""
        self.sampling = sampling = options.sampling(usual_new_tokens(options))
        self.answers = Answers(
            labels=options.labels,
            scored=bool(options.labels) and options.label_mode == "score",
            schema=sampling.schema,
            n=sampling.n,
            pick=options.pick,
            truncates=options.max_input_tokens is not None,
            thinks=options.thinking == "on",
            checks=not options.mock,
            confined=not options.url,
            keeps_samples=keeps_samples,
        )
        if sampling.n > 1 and sampling.temperature == 0:
            raise RefusedError(
                f"-n {sampling.n} at temperature 0 would give the same sample {sampling.n} times. "
                "Add --temperature, as in --temperature 0.8."
            )
        if sampling.n > 1 and self.answers.scored:
            raise RefusedError(
                "-n draws samples, and labels are scored. Add --label-mode generate."
            )
        self.style = style_of(options)
        self._picks_here = True  # false in a worker, if the caller's own function picks
        # A thought would come where the label or the JSON must.
        must_answer = options.labels or options.schema or options.question
        self._thinking = {"on": True, "off": False, None: False if must_answer else None}[
            options.thinking
        ]
        super().__init__(
            fields=self.answers.fields,
            labels=options.labels,
            verdicts=self.answers.verdicts,
        )

    def __getstate__(self) -> dict[str, Any]:
        """A lambda, or a function of the user's script, cannot be sent to a worker."""
        if isinstance(self.answers.pick, str):
            return vars(self)
        return vars(self) | {"answers": replace(self.answers, pick="first"), "_picks_here": False}

    def open(self, model: ModelView, date: datetime.date) -> None:
        self.encoder = model.encoder(date, self._thinking)
        self._label_ids: tuple[tuple[int, ...], ...] = ()
        if self.answers.scored:
            self._label_ids = self.encoder.label_ids(self.labels, raw=self.style.raw)

    def encode(self, item: Any, row: int) -> Work:
        style = self.style
        encoded = self.encoder.encode(
            item, raw=style.raw, system=style.system, max_tokens=style.max_tokens
        )
        return self.encode_tokenised(encoded, row)

    def tokenise(self, items: Sequence[Any]) -> "Sequence[Encoded | None]":
        if not all(type(item) is str for item in items):
            return super().tokenise(items)
        style = self.style
        return self.encoder.encode_plain(
            items, raw=style.raw, system=style.system, max_tokens=style.max_tokens
        )

    def encode_tokenised(self, encoded: "Encoded", row: int) -> Work:
        request = self.request(encoded.ids, row)
        if "thoughts" not in self.fields:
            return Work([request], _TRUNCATED if encoded.truncated else _WHOLE)
        request = with_room_to_think(request, self.encoder.tokenizer)
        return Work([request], _State(encoded.truncated, encoded.ids))

    def request(self, prompt: tuple[int, ...], row: int, adapter: str | None = None) -> Request:
        return Request(new_id(), prompt, self.sampling, self._label_ids, row, adapter)

    def finish(self, state: _State, results: Sequence[Result]) -> Fields | Unfinished:
        [result] = results
        if state.prompt is not None:
            result, thoughts = without_thoughts(result, state.prompt, self.encoder.tokenizer)
            state = _State(state.truncated, None, thoughts)
        if not self._picks_here:
            return Unfinished(state, [result])
        return self.answers.of(result, state.truncated, state.thoughts)

    def size(self, item: Any) -> int:
        return len(self.sort_key(item))

    def sort_key(self, item: Any) -> Any:
        return item if isinstance(item, str) else repr(item)


class TemplateTask(PromptTask):
    """An item is the text of each of the template's fields."""

    size = Task.size
    sort_key = Task.sort_key

    def __init__(self, options: Options, template: RowTemplate) -> None:
        super().__init__(options)
        self.template = template
        self.needs = template.fields
        self.shots: Sequence[Shot] = ()

    def open(self, model: ModelView, date: datetime.date) -> None:
        super().open(model, date)
        self._rows = RowEncoder(self.encoder, self.template, self.style, self.shots)

    def encode(self, item: Item, row: int) -> Work:
        return self.encode_tokenised(self._rows(item), row)

    def tokenise(self, items: Sequence[Item]) -> "Sequence[Encoded | None]":
        return self._rows.encode_plain(items)

    def parts(self) -> Sequence[Reusable]:
        answers, sampling = self.answers, None if self.answers.scored else self.sampling
        if answers.n == 1 or callable(answers.pick):  # --reuse refuses a function that has a say
            answers = replace(answers, pick="first")
        settings = "prompt", self.template, self.style, self.shots, self._thinking, answers
        return [Reusable((*settings, sampling), bool(sampling and sampling.temperature))]
