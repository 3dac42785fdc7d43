"""`rowmill.LLM`: a loaded model that answers lists of prompts."""

import difflib
import os
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from rowmill.backends.choice import Choice
from rowmill.engine.request import FinishReason, Request, Result, Sample, Sampling, check_integer
from rowmill.engine.settings import DEFAULT_MODEL, EngineSettings
from rowmill.errors import PromptError, RefusedError, RowmillError
from rowmill.executors.placement import replicas
from rowmill.executors.runners import Runner, open_runner
from rowmill.models.hub import locate
from rowmill.planning.fit import check_fits
from rowmill.sizes import parse_size
from rowmill.tasks import picking
from rowmill.text.labels import match_label
from rowmill.text.prompts import Encoded, Prompt, PromptEncoder
from rowmill.text.schema import parse_output, schema_text
from rowmill.text.tokenizer import Tokenizer

LABEL_TOKENS = 8  # that label_mode="generate" may write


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


@dataclass(frozen=True)
class Classification:
    predicted_label: str | None = None
    label_probs: dict[str, float] | None = None
    text: str = ""  # the label, or with label_mode="generate", what the model wrote
    truncated: bool = False
    error: str | None = None


class LLM:
    """Keyword arguments mirror the command line's flags. Calls from several threads take turns."""

    def __init__(
        self,
        model: str | os.PathLike[str] = DEFAULT_MODEL,
        *,
        devices: Sequence[str] | None = None,
        threads: int | None = None,
        cache_memory: int | str | None = None,
        precision: str | None = None,
        backend: str | None = None,
        adapter: str | os.PathLike[str] | None = None,
        batch_size: int | None = None,
        **unknown: object,
    ) -> None:
        _refuse(unknown, LLM.__init__)
        settings = EngineSettings(
            model=_location("model", model),
            backend=backend,
            precision=precision,
            threads=threads,
            cache_memory=None if cache_memory is None else parse_size(cache_memory),
            batch_size=batch_size,
            adapter=None if adapter is None else _location("adapter", adapter),
            use="library",
        )
        placed = replicas(settings, devices)
        check_fits(settings, [replica.device for replica in placed])
        tokenizer = Tokenizer(locate(settings.model, weights=False))
        runner = open_runner(placed)
        self.backend = runner.description
        self._runner: Runner | None = runner
        self._writing = PromptEncoder(tokenizer, context=runner.context)
        self._labelling = PromptEncoder(tokenizer, context=runner.context, thinking=False)
        self._lock = threading.Lock()
        self._next_id = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        with self._lock:
            runner, self._runner = self._runner, None
            if runner is not None:
                runner.close()

    def generate(
        self,
        prompts: Iterable[Prompt],
        *,
        system: str | None = None,
        raw: bool = False,
        max_input_tokens: int | None = None,
        max_new_tokens: int | None = None,
        min_new_tokens: int = 0,
        temperature: float = 0.0,
        top_p: float = 1.0,
        top_k: int = 0,
        repetition_penalty: float = 1.0,
        stop: str | Sequence[str] | None = None,
        seed: int = 0,
        n: int = 1,
        pick: picking.Pick = "first",
        logprobs: int | None = None,
        ignore_eos: bool = False,
        schema: object = None,
        **unknown: object,
    ) -> list[Completion]:
        """A prompt is a string, a list of messages or a list of token ids."""
        _refuse(unknown, LLM.generate)
        picking.check_pick(pick)
        check_integer("min_new_tokens", min_new_tokens, 0)
        sampling = Sampling(
            max_new_tokens=max(256, min_new_tokens) if max_new_tokens is None else max_new_tokens,
            min_new_tokens=min_new_tokens,
            temperature=temperature,
            top_p=top_p,
            top_k=top_k,
            repetition_penalty=repetition_penalty,
            stop=(stop,)
            if isinstance(stop, str)
            else _strings("stop", () if stop is None else stop),
            seed=seed,
            n=n,
            logprobs=logprobs,
            ignore_eos=ignore_eos,
            schema=None if schema is None else schema_text(schema),
        )
        if n > 1 and temperature == 0:
            raise RefusedError(f"At temperature 0, all {n} samples are the same. Raise it.")
        encoded = _encode(self._writing, prompts, system, raw, max_input_tokens)
        results = self._answer(encoded, Request(0, (), sampling))
        return [
            replace(_completion(result, pick, schema is not None), truncated=_was_cut(prompt))
            for prompt, result in zip(encoded, results, strict=True)
        ]

    def classify(
        self,
        prompts: Iterable[Prompt],
        labels: Sequence[str],
        *,
        system: str | None = None,
        raw: bool = False,
        max_input_tokens: int | None = None,
        label_mode: str = "score",
        **unknown: object,
    ) -> list[Classification]:
        _refuse(unknown, LLM.classify)
        if label_mode not in ("score", "generate"):
            raise RefusedError(f"There is no label_mode {label_mode!r}. Use score or generate.")
        labels = _strings("labels", labels)
        ids = self._labelling.label_ids(labels, raw=raw)
        pattern = Request(0, (), Sampling(LABEL_TOKENS), ids if label_mode == "score" else ())
        encoded = _encode(self._labelling, prompts, system, raw, max_input_tokens)
        return [
            replace(_classification(result, labels), truncated=_was_cut(prompt))
            for prompt, result in zip(encoded, self._answer(encoded, pattern), strict=True)
        ]

    def _answer(self, encoded: Sequence[Encoded | PromptError], pattern: Request) -> list[Result]:
        """Sorted by their tokens, prompts that share a prefix are computed together."""
        with self._lock:
            if self._runner is None:
                raise RowmillError("This LLM is closed. Make a new one.")
            first, self._next_id = self._next_id, self._next_id + len(encoded)
            results, requests = {}, []
            for row, prompt in enumerate(encoded):
                if isinstance(prompt, PromptError):
                    results[row] = Result(first + row, 0, error=str(prompt))
                else:
                    requests.append(replace(pattern, id=first + row, row=row, prompt=prompt.ids))
            requests.sort(key=lambda request: request.prompt)
            results |= {result.id - first: result for result in self._runner.run(requests)}
        return [results[row] for row in range(len(encoded))]


def _refuse(unknown: Mapping[str, object], function: Callable[..., object]) -> None:
    known = list(function.__kwdefaults__ or ())
    for name in unknown:
        close = difflib.get_close_matches(name, known, 1)
        advice = f"Did you mean {close[0]}?" if close else f"It takes: {', '.join(known)}."
        raise RefusedError(f"{function.__qualname__} has no argument {name!r}. {advice}")


def _location(name: str, value: object) -> str:
    if not isinstance(value, str | os.PathLike):
        raise RefusedError(f"{name} must be a Hub id or a folder, not {value!r:.60}.")
    return os.fsdecode(value)


def _strings(name: str, values: object) -> tuple[str, ...]:
    """Plain strings, also out of a NumPy array or a pandas Series."""
    if isinstance(values, Iterable) and not isinstance(values, str | bytes):
        items = tuple(values)
        if all(isinstance(item, str) for item in items):
            return tuple(map(str.__str__, items))
    raise RefusedError(f"{name} must be a list of strings, not {values!r:.60}.")


def _encode(
    encoder: PromptEncoder,
    prompts: Iterable[Prompt],
    system: str | None,
    raw: bool,
    max_tokens: int | None,
) -> list[Encoded | PromptError]:
    if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
        raise RefusedError("Give a list of prompts. For one prompt, write [prompt].")
    prompts = list(prompts)
    if prompts and all(isinstance(item, Mapping) and "role" in item for item in prompts):
        raise RefusedError("These messages make one prompt, so write [messages].")
    if not isinstance(system, str | None):
        raise RefusedError(f"system must be a string, not {type(system).__name__}.")
    if max_tokens is not None:
        check_integer("max_input_tokens", max_tokens, 1)
    encoded: list[Encoded | PromptError] = []
    for prompt in prompts:
        try:
            encoded.append(encoder.encode(prompt, raw=raw, system=system, max_tokens=max_tokens))
        except PromptError as error:
            encoded.append(error)
    return encoded


def _was_cut(prompt: Encoded | PromptError) -> bool:
    return isinstance(prompt, Encoded) and prompt.truncated


def _completion(result: Result, pick: picking.Pick, parse: bool) -> Completion:
    if result.error is not None:
        return Completion(error=result.error)
    best = result.samples[picking.pick(result.samples, pick)]
    completion = Completion(
        best.text, best.token_ids, best.logprobs, best.finish_reason, samples=result.samples
    )
    if not parse:
        return completion
    try:
        return replace(completion, parsed=parse_output(best.text, best.finish_reason))
    except PromptError as error:
        return replace(completion, finish_reason="error", error=str(error))


def _classification(result: Result, labels: Sequence[str]) -> Classification:
    if result.error is not None:
        return Classification(error=result.error)
    if result.samples:
        text = result.samples[0].text
        return Classification(match_label(text, labels), text=text)
    probs = dict(zip(labels, result.label_probs, strict=True))
    best = max(probs, key=probs.__getitem__)
    return Classification(best, probs, best)
