"""Which task a job's options ask for, with its files read and its defaults filled in."""

import logging
import os
from dataclasses import replace

from rowmill.declarations import flag
from rowmill.errors import RefusedError
from rowmill.formats.decoding import read_text
from rowmill.options import SAMPLING, Options
from rowmill.tasks.prompt import TemplateTask, usual_new_tokens
from rowmill.text.template import RowTemplate

log = logging.getLogger(__name__)

SENTIMENT_SYSTEM = (
    "You classify product reviews. Reply with exactly one word: positive or negative."
)
SENTIMENT_LABELS = ("positive", "negative")
TEXT_FIELD = "review"
MAX_FILE_BYTES = 16 * 2**20  # of a prompt or a schema


def choose_task(options: Options) -> tuple[TemplateTask, Options]:
    """The task, and the options as it runs them. Raises RefusedError where they contradict."""
    options = _with_files_read(options)
    _check_labels(options)
    if options.prompt is None:
        for name in options.given("labels", "schema"):
            raise RefusedError(
                f"{flag(name)} needs a prompt that asks for it, since the built-in task is "
                'sentiment. Add one, as in --prompt "Which topic? {review}".'
            )
        field = TEXT_FIELD if options.text_field is None else options.text_field
        system = SENTIMENT_SYSTEM if options.system is None else options.system
        options = replace(options, labels=SENTIMENT_LABELS, system=system, text_field=field)
        template = RowTemplate("Review: {review}\nSentiment:")
        template.slots = template.fields = (field,)  # its name may hold braces or quotes
    else:
        template, options = RowTemplate(options.prompt), replace(options, text_field=None)
    if not options.labels:
        for name in options.given("label_mode", "label_field"):
            raise RefusedError(f"{flag(name)} needs --labels.")
    task = TemplateTask(options, template)
    most = task.sampling.max_new_tokens
    return task, replace(
        options, max_new_tokens=None if most == usual_new_tokens(options) else most
    )


def _with_files_read(options: Options) -> Options:
    prompt, schema = options.prompt, options.schema
    if options.prompt_file is not None:  # the line break that an editor adds is no part of it
        prompt = _read(options.prompt_file, "prompt_file").removesuffix("\n")
    if prompt is not None and not prompt.strip():
        raise RefusedError('The prompt is empty. Write one, as in --prompt "Summarise: {review}".')
    if schema is not None:
        from rowmill.text.schema import schema_text

        is_name = isinstance(schema, str) and not schema.lstrip().startswith("{")
        if is_name or isinstance(schema, os.PathLike):
            schema = _read(schema, "schema")
        schema = schema_text(schema)
    return replace(options, prompt=prompt, schema=schema)


def _read(path: str | os.PathLike[str], name: str) -> str:
    return read_text(path, what=flag(name), most_bytes=MAX_FILE_BYTES)


def _check_labels(options: Options) -> None:
    if "labels" not in options.named:
        return
    labels = options.labels
    if not all(label.strip() for label in labels):
        raise RefusedError("Each of --labels must be text that is not empty.")
    if len(labels) < 2:
        raise RefusedError("--labels needs two or more, with spaces between: --labels yes no")
    if len(set(labels)) < len(labels):
        raise RefusedError("--labels has the same label twice. Give each once.")
    if options.schema is not None:
        raise RefusedError("Give --labels or --schema, not both. A schema can have an enum.")


def warn_of_idle_options(options: Options, task: TemplateTask) -> None:
    """What is allowed, but probably not meant."""
    if "text_field" in options.named and options.prompt is not None:
        log.warning("--text-field is ignored: the prompt names its own fields, as {field}.")
    if not task.needs:
        log.warning("The prompt has no {field}, so every row gets the same one.")
    if task.answers.scored and (idle := options.given(*SAMPLING)):
        log.warning(
            "Labels are scored and nothing is generated, so %s will change nothing. "
            "--label-mode generate has the model write them.",
            ", ".join(map(flag, idle)),
        )
    elif "pick" in options.named and options.n == 1:
        log.warning("--pick has only one sample to pick from. Add -n.")
