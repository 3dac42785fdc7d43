"""What a job asks of each row: its prompt, labels and sampling, from the flags."""

import os
from collections.abc import Iterator
from dataclasses import dataclass

from rowmill.engine.request import Sampling
from rowmill.errors import RefusedError
from rowmill.jobs.answers import Answers
from rowmill.jobs.options import SAMPLING, Options, flag, read_text_file
from rowmill.text.template import RowTemplate

SENTIMENT_SYSTEM = (
    "You classify product reviews. Reply with exactly one word: positive or negative."
)
SENTIMENT_LABELS = ("positive", "negative")
TEXT_FIELD = "review"
NEW_TOKENS = 256
LABEL_TOKENS = 8


@dataclass(frozen=True)
class Prompting:
    template: RowTemplate
    system: str | None
    raw: bool
    max_input_tokens: int | None
    sampling: Sampling
    answers: Answers
    built_in: bool  # the sentiment task

    @property
    def usual_new_tokens(self) -> int:
        return LABEL_TOKENS if self.answers.labels else NEW_TOKENS


def prompting(options: Options) -> Prompting:
    """Raises RefusedError where the flags contradict each other."""
    prompt, system, labels = _prompt(options), options.system, _labels(options)
    if built_in := prompt is None:
        for name in options.given("labels", "schema"):
            raise RefusedError(
                f"{flag(name)} needs a prompt that asks for it, since the built-in task is "
                'sentiment. Add one, as in --prompt "Which topic? {review}".'
            )
        labels = SENTIMENT_LABELS
        system = SENTIMENT_SYSTEM if system is None else system
    template = _sentiment(options.text_field) if prompt is None else RowTemplate(prompt)
    if labels and options.schema is not None:
        raise RefusedError("Give --labels or --schema, not both. A schema can have an enum.")
    if not labels:
        for name in options.given("label_mode", "label_field"):
            raise RefusedError(f"{flag(name)} needs --labels.")
    scored = bool(labels) and options.label_mode != "generate"
    sampling = _sampling(options, LABEL_TOKENS if labels else NEW_TOKENS)
    _check_samples(options, sampling, scored)
    answers = Answers(
        labels=labels,
        scored=scored,
        parse=sampling.schema is not None,
        n=sampling.n,
        pick=options.pick or "first",
        truncates=options.max_input_tokens is not None,
    )
    return Prompting(
        template, system, options.raw, options.max_input_tokens, sampling, answers, built_in
    )


def _prompt(options: Options) -> str | None:
    prompt = options.prompt
    if options.prompt_file is not None:  # the line break that an editor adds is no part of it
        prompt = read_text_file(options.prompt_file, "prompt_file").removesuffix("\n")
    if prompt is not None and not prompt.strip():
        raise RefusedError('The prompt is empty. Write one, as in --prompt "Summarise: {review}".')
    return prompt


def _sentiment(field: str | None) -> RowTemplate:
    """The field is set afterwards, since its name may hold braces or quotes."""
    template = RowTemplate("Review: {review}\nSentiment:")
    template.slots = template.fields = (TEXT_FIELD if field is None else field,)
    return template


def _labels(options: Options) -> tuple[str, ...]:
    if options.labels is None:
        return ()
    labels = tuple(options.labels)
    if not all(isinstance(label, str) and label.strip() for label in labels):
        raise RefusedError("Each of --labels must be text that is not empty.")
    if len(labels) < 2:
        raise RefusedError("--labels needs two or more, with spaces between: --labels yes no")
    if len(set(labels)) < len(labels):
        raise RefusedError("--labels has the same label twice. Give each once.")
    return labels


def _sampling(options: Options, new_tokens: int) -> Sampling:
    given = options.given(*SAMPLING)
    given["stop"] = tuple(given.get("stop", ()))
    least = options.min_new_tokens
    given.setdefault("max_new_tokens", max(new_tokens, least if isinstance(least, int) else 0))
    if (schema := options.schema) is not None:
        from rowmill.text.schema import schema_text

        if isinstance(schema, os.PathLike) or (isinstance(schema, str) and not _is_json(schema)):
            schema = read_text_file(schema, "schema")
        given["schema"] = schema_text(schema)
    return Sampling(**given)


def _is_json(schema: str) -> bool:
    return schema.lstrip().startswith("{")


def _check_samples(options: Options, sampling: Sampling, scored: bool) -> None:
    if sampling.n > 1 and sampling.temperature == 0:
        raise RefusedError(
            f"-n {sampling.n} at temperature 0 would give the same sample {sampling.n} times. "
            "Add --temperature, as in --temperature 0.8."
        )
    if sampling.n > 1 and scored:
        raise RefusedError("-n draws samples, and labels are scored. Add --label-mode generate.")


def remarks(options: Options, job: Prompting) -> Iterator[str]:
    """What is allowed, but probably not meant."""
    if options.text_field is not None and not job.built_in:
        yield "--text-field is ignored: the prompt names its own fields, as {field}."
    if not job.template.fields:
        yield "The prompt has no {field}, so every row gets the same one."
    if job.answers.scored and (idle := options.given(*SAMPLING)):
        yield (
            f"Labels are scored and nothing is generated, so {', '.join(map(flag, idle))} will "
            "change nothing. --label-mode generate has the model write them."
        )
    elif options.pick is not None and job.sampling.n == 1:
        yield "--pick has only one sample to pick from. Add -n."
