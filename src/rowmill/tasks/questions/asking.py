"""One question of one row: its requests, and the answer that their results give."""

import datetime
import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from rowmill.engine.prefix_tree import common_length
from rowmill.engine.request import Pooling, Request, Result, Sampling, new_id
from rowmill.errors import PromptError, RefusedError
from rowmill.models.kinds import embeds_only
from rowmill.tasks.answers import Answers
from rowmill.tasks.questions import extraction
from rowmill.tasks.questions.fit import Fit
from rowmill.tasks.questions.spec import Question
from rowmill.tasks.questions.wording import (
    EMBEDDED,
    LISTED,
    LISTED_AFTER,
    LONG_STATE,
    SHOTS,
    TURNS,
    Form,
    Wording,
)
from rowmill.tasks.shots import Ids, Item, RowEncoder, Shot
from rowmill.tasks.task import ModelView, Reusable
from rowmill.tasks.thinking import with_room_to_think, without_thoughts

if TYPE_CHECKING:
    from rowmill.tasks.embedder import Embedder
    from rowmill.tasks.questions.regression import Array
    from rowmill.text.prompts import PromptEncoder

log = logging.getLogger(__name__)

LEAST_SCORE = -12.0  # below it, one form's log-probability would overrule all else


@dataclass(frozen=True)
class Decision:
    value: Any = None  # a scored question's probabilities, in its options' order
    error: str | None = None
    cut: bool = False  # by the token limit
    has_probs: bool = True  # else `value` only marks the option that an endpoint chose


@dataclass(frozen=True)
class Posed:
    """A row, put in one form. With hidden states there are two requests: the state, then all."""

    requests: tuple[Request, ...]
    truncated: bool
    layers: tuple[int, ...] = ()  # for each of the head's eighths

    def scores(self, results: Sequence[Result]) -> list[float]:
        return [max(LEAST_SCORE, score) for score in results[-1].label_scores]

    def states(self, results: Sequence[Result]) -> "Array":
        """[parts, hidden]. For each layer: the state's mean, the mean after it, the last token."""
        import numpy as np

        from rowmill.engine.pooling import unpack_states

        pooling = self.requests[0].pooling
        assert pooling is not None
        state, rest = (unpack_states(result.states, pooling) for result in results)
        places = [pooling.layers.index(layer) for layer in self.layers]
        return np.concatenate([[state[at, 0], *rest[at]] for at in places])


@dataclass(frozen=True, kw_only=True)
class _PosedToEmbed(Posed):
    embedder: "Embedder"

    def states(self, results: Sequence[Result]) -> "Array":
        return self.embedder.embedding(self.requests[0], results[0])[None]


class StateEmbedder:
    """A form, for an embedding model. A head reads the embedding in place of hidden states."""

    def __init__(self, model: ModelView, form: Form) -> None:
        self._embedder, self._template = model.embedder, form.template
        self._limit = self._embedder.limit(form.style.max_tokens)
        self._reports_cuts = form.style.max_tokens is None  # else the rows' `truncated` does

    def pose(self, item: Item) -> Posed:
        text = self._template.render(dict(zip(self._template.fields, item, strict=True)))
        request, cut = self._embedder.request(text, self._embedder.config.prompt(None), self._limit)
        if cut and self._reports_cuts:
            self._reports_cuts = False
            log.warning(
                "The model reads only the first %d tokens of a text, and some are longer. With "
                "--max-input-tokens, the field truncated says which.",
                self._limit,
            )
        return _PosedToEmbed((request,), cut, embedder=self._embedder)


class _Prompts:
    """A form, encoded for one model."""

    def __init__(
        self, encoder: "PromptEncoder", form: Form, labels: Sequence[str], shots: Sequence[Shot]
    ) -> None:
        style = form.style
        self._opening: Ids = ()
        spelled = encoder.label_ids(labels, raw=style.raw, opening=form.opening)
        if form.opening:  # its last token may merge with a label's first
            opening = encoder.reply_ids(form.opening, raw=style.raw)
            length = max(0, min(min(common_length(opening, ids), len(ids) - 1) for ids in spelled))
            self._opening, spelled = opening[:length], tuple(ids[length:] for ids in spelled)
        if style.max_tokens is not None:
            style = replace(style, max_tokens=max(1, style.max_tokens - len(self._opening)))
        self.labels = spelled
        self._rows = RowEncoder(encoder, form.template, style, shots)
        self._probes = [self._rows(form.filled(text)).ids for text in ("a", "1", ".")]

    def encode(self, item: Item) -> tuple[Ids, bool]:
        encoded = self._rows(item)
        return encoded.ids + self._opening, encoded.truncated

    def state_span(self, ids: Ids) -> tuple[int, int]:
        """The tokens that differ from row to row, and always at least one."""
        start = min(common_length(ids, probe) for probe in self._probes)
        ends = ids[: len(ids) - len(self._opening)][::-1]
        stop = len(ends) - min(common_length(ends, probe[::-1]) for probe in self._probes)
        stop = max(1, min(stop, len(ids) - 1))
        return min(start, stop - 1), stop


def is_long(item: Item) -> bool:
    return sum(map(len, item)) > LONG_STATE


def form_for(name: str, item: Item) -> str:
    return LISTED_AFTER if name == LISTED and is_long(item) else name


class ScoredAsker:
    """A question with options, whose labels are scored as its `fit` says."""

    # Solved cases, as many for each label. If there are any, they measure the model's leaning.
    cases: Sequence[Item] = ()

    def __init__(self, question: Question, wording: Wording) -> None:
        self.question = question
        self.wording = wording
        self.fit = self.usual_fit

    @property
    def usual_fit(self) -> Fit:
        """Without examples, and not yet corrected for the model's leaning."""
        return Fit(weights=dict.fromkeys(self.wording.usual, 1 / len(self.wording.usual)))

    def __getstate__(self) -> dict[str, Any]:
        return {name: vars(self)[name] for name in ("question", "wording", "fit")}

    def open(self, model: ModelView, date: datetime.date, thinking: bool) -> None:
        if self.fit.head is not None and not model.layers:
            raise RefusedError(
                "This job was fitted on hidden states, which the transformers backend does not "
                "give. Use the backend that it began on, or --restart."
            )
        if self.fit.head is not None and self.fit.head.form == EMBEDDED:
            self._embedder = StateEmbedder(model, self.wording.forms[EMBEDDED])
            return
        if model.made_to_embed:
            raise embeds_only("This model")
        self._encoder = model.encoder(date, thinking)
        self._layers = model.layers
        self._prompts: dict[tuple[str, tuple[Shot, ...]], _Prompts] = {}

    def pose(
        self,
        name: str,
        item: Item,
        shots: tuple[Shot, ...],
        bias: Sequence[float] | None,
        eighths: Sequence[int],
    ) -> Posed:
        """The item in the form `name`. An empty `bias` asks for exact scores, and None for none.

        `eighths` names the layers whose hidden states are wanted, as in `Head`.
        """
        if name == EMBEDDED:
            return self._embedder.pose(item)
        key = name, shots if name in (SHOTS, TURNS) else ()
        if key not in self._prompts:
            form = self.wording.forms[name]
            self._prompts[key] = _Prompts(self._encoder, form, self.wording.labels, key[1])
        prompts = self._prompts[key]
        ids, truncated = prompts.encode(item)
        request = Request(
            new_id(),
            ids,
            labels=() if bias is None else prompts.labels,
            label_bias=tuple(bias or ()),
            exact_labels=bias is not None and not bias,
        )
        if not (eighths and self._layers):
            return Posed((request,), truncated)
        layers = tuple(max(1, round(self._layers * eighth / 8)) for eighth in eighths)
        distinct, (start, stop) = tuple(sorted(set(layers))), prompts.state_span(ids)
        state = Request(new_id(), ids[:stop], pooling=Pooling(distinct, start))
        whole = replace(request, pooling=Pooling(distinct, min(stop, len(ids) - 1)))
        return Posed((state, whole), truncated, layers)

    def ask(self, item: Item, row: int) -> dict[str, Posed]:
        fit, posed = self.fit, {}
        for name in fit.forms:
            form = form_for(name, item)
            bias = fit.biases.get(form, ()) if name in fit.weights else None
            eighths = fit.head.eighths if fit.head and fit.head.form == name else ()
            posed[name] = self.pose(form, item, fit.shots, bias, eighths)
        return posed

    def decide(
        self, item: Item, posed: dict[str, Posed], results: dict[str, list[Result]]
    ) -> Decision:
        fit, logits = self.fit, [0.0] * len(self.wording.labels)
        if TURNS in results and (chosen := results[TURNS][0].chosen_label) is not None:
            return Decision([float(at == chosen) for at in range(len(logits))], has_probs=False)
        if fit.head is not None:
            logits = fit.head.scores(posed[fit.head.form].states(results[fit.head.form]))
        for name, weight in fit.weights.items():
            scores = posed[name].scores(results[name])
            logits = [logit + weight * score for logit, score in zip(logits, scores, strict=True)]
        top = max(logits)
        mass = [math.exp(logit - top) for logit in logits]
        total = math.fsum(mass)
        return Decision([share / total for share in mass])

    def part(self, thinking: bool) -> Reusable:
        fit = replace(self.fit, way="none", examples=0, accuracy=None)  # those only describe it
        used = {*fit.forms, *([LISTED_AFTER] if LISTED in fit.forms else [])}
        forms = {name: self.wording.forms[name] for name in sorted(used)}
        return Reusable(("scored", self.wording.labels, forms, fit, thinking))


class WritingAsker:
    """A `text` or `extract` question. `checks` is false for the mock, which follows no schema."""

    def __init__(self, question: Question, form: Form, sampling: Sampling, checks: bool) -> None:
        self.question = question
        self.fit = Fit()
        self._form = form
        self._sampling = sampling
        self._answers = Answers(
            schema=sampling.schema, checks=checks, confined=not form.style.remote
        )

    def __getstate__(self) -> dict[str, Any]:
        return {
            name: value for name, value in vars(self).items() if name not in ("_rows", "_thinker")
        }

    def open(self, model: ModelView, date: datetime.date, thinking: bool) -> None:
        encoder, form = model.encoder(date, thinking), self._form
        self._rows = RowEncoder(encoder, form.template, form.style, self.fit.shots)
        self._thinker = model.tokenizer if thinking else None

    def ask(self, item: Item, row: int) -> dict[str, Posed]:
        encoded = self._rows(item)
        request = Request(new_id(), encoded.ids, self._sampling, row=row)
        if self._thinker is not None:
            request = with_room_to_think(request, self._thinker)
        return {"": Posed((request,), encoded.truncated)}

    def decide(
        self, item: Item, posed: dict[str, Posed], results: dict[str, list[Result]]
    ) -> Decision:
        [request], [result] = posed[""].requests, results[""]
        if self._thinker is not None:
            result, _ = without_thoughts(result, request.prompt, self._thinker)
        fields = self._answers.of(result)
        if fields["error"] is not None:
            raise PromptError(fields["error"])
        cut = fields["finish_reason"] == "length"
        if self._sampling.schema is None:
            return Decision(fields["llm_output"].strip(), cut=cut)
        value = fields["parsed"]
        if self.question.fields is not None:
            value = extraction.held_by("\n".join(item), self.question.fields, value)
        return Decision(value, cut=cut)

    def part(self, thinking: bool) -> Reusable:
        settings = self._form, self.fit.shots, self._sampling, self.question.fields, thinking
        return Reusable(("written", *settings), self._sampling.temperature > 0)


Asker = ScoredAsker | WritingAsker
