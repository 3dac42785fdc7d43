"""Which task a job's options ask for, with its files read and its defaults filled in."""

import logging
import os
from collections.abc import Callable, Iterable
from dataclasses import replace

from rowmill.checks import check_number
from rowmill.declarations import flag
from rowmill.errors import RefusedError
from rowmill.formats.decoding import read_text
from rowmill.models.kinds import DEFAULT_EMBEDDING_MODEL
from rowmill.options import SAMPLING, Options
from rowmill.tasks.embedding import EmbeddingTask
from rowmill.tasks.prompt import TemplateTask, style_of, usual_new_tokens
from rowmill.tasks.questions import wording
from rowmill.tasks.questions.asking import ScoredAsker
from rowmill.tasks.questions.spec import Question, parse_task
from rowmill.tasks.questions.task import LabelTask, QuestionsTask, make_asker
from rowmill.tasks.task import Task
from rowmill.text.template import RowTemplate

log = logging.getLogger(__name__)

SENTIMENT_SYSTEM = (
    "You classify product reviews. Reply with exactly one word: positive or negative."
)
SENTIMENT_LABELS = ("positive", "negative")
TEXT_FIELD = "review"
MAX_FILE_BYTES = 16 * 2**20  # of a prompt or a schema

RowTask = TemplateTask | QuestionsTask
FindText = Callable[[Iterable[str]], str]  # the input's only text field, apart from these


def choose_task(options: Options, find_text: FindText) -> tuple[RowTask, Options]:
    """The task, and the options as it runs them. Raises RefusedError where they contradict."""
    options = _with_files_read(options)
    _check_labels(options)
    check_number("--agreement", options.agreement, 0.5, 0.9999)
    if "agreement" in options.named and options.proxy is None:
        raise RefusedError(f"--agreement needs --proxy, such as {DEFAULT_EMBEDDING_MODEL}.")
    if options.task is not None:
        return _several_questions(options, find_text)
    if options.question is not None:
        field = options.text_field or find_text([options.label_field, "predicted_label"])
        options, template = replace(options, text_field=field), RowTemplate.of_field(field)
    elif options.prompt is not None:
        template, options = RowTemplate(options.prompt), replace(options, text_field=None)
    else:
        options, template = _sentiment(options)
    if not options.labels:
        for name in options.given("label_mode", *["label_field"] * (options.examples is None)):
            raise RefusedError(f"{flag(name)} needs --labels.")
    task: RowTask = TemplateTask(*_as_prompt(options, template))  # which checks the sampling
    most = options.sampling(usual_new_tokens(options)).max_new_tokens
    options = replace(options, max_new_tokens=None if most == usual_new_tokens(options) else most)
    is_scored = options.labels and options.label_mode == "score"
    if is_scored and (options.question is not None or options.examples is not None):
        task = LabelTask(template, one_choice(options, template), options)
    return task, options


def choose_embedding(options: Options, find_text: FindText) -> tuple[Task, Options]:
    if (prompt := _with_files_read(options).prompt) is not None:
        return EmbeddingTask(RowTemplate(prompt), options), replace(options, text_field=None)
    field = options.text_field or find_text([options.label_field])
    return EmbeddingTask(RowTemplate.of_field(field), options), replace(options, text_field=field)


def _sentiment(options: Options) -> tuple[Options, RowTemplate]:
    for name in options.given("labels", "schema"):
        raise RefusedError(
            f"{flag(name)} needs a prompt that asks for it, since the built-in task is sentiment. "
            'Add a question, as in --question "Which topic?".'
        )
    field = TEXT_FIELD if options.text_field is None else options.text_field
    system = SENTIMENT_SYSTEM if options.system is None else options.system
    options = replace(options, labels=SENTIMENT_LABELS, system=system, text_field=field)
    return options, RowTemplate.of_field(field).between("Review: ", "\nSentiment:")


def _as_prompt(options: Options, template: RowTemplate) -> tuple[Options, RowTemplate]:
    """For a --question whose answer is written, `template` is only its state."""
    if (asked := options.question) is None:
        return options, template
    if options.labels:
        asked += f" Reply with one of these alone: {', '.join(options.labels)}."
    question = Question("", "extract" if options.schema else "text", asked, schema=options.schema)
    return options, wording.written_prompt(template, question)


def one_choice(options: Options, template: RowTemplate) -> ScoredAsker:
    labels, style = options.labels, style_of(options)
    descriptions = options.descriptions or (None,) * len(labels)
    question = Question("label", "choice", options.question or "", labels, descriptions)
    if options.question is None:
        return ScoredAsker(question, wording.users_wording(template, labels, style))
    return ScoredAsker(question, wording.own_wording(template, question, style))


def _several_questions(options: Options, find_text: FindText) -> tuple[QuestionsTask, Options]:
    for name in options.given("labels", "label_mode", "schema", "n", "pick"):
        raise RefusedError(f"{flag(name)} does not go with --task, whose questions have their own.")
    if isinstance(options.task, str | os.PathLike):
        from rowmill.tasks.questions.task_file import MAX_BYTES, parse_task_file

        text = read_text(options.task, what="--task", most_bytes=MAX_BYTES)
        state, questions = parse_task_file(os.fspath(options.task), text)
    else:
        state, questions = parse_task(options.task)
    if state is None:
        answers = [options.label_field, *(question.name for question in questions)]
        field = options.text_field or find_text(answers)
        options, template = replace(options, text_field=field), RowTemplate.of_field(field)
    else:
        options, template = replace(options, text_field=None), RowTemplate(state)
    task = QuestionsTask(template, [make_asker(template, q, options) for q in questions], options)
    task.check_names()
    return task, options


def _with_files_read(options: Options) -> Options:
    prompt, schema = options.prompt, options.schema
    if options.prompt_file is not None:  # the line break that an editor adds is no part of it
        prompt = _read(options.prompt_file, "prompt_file").removesuffix("\n")
    if prompt is not None and not prompt.strip():
        raise RefusedError('The prompt is empty. Write one, as in --prompt "Summarise: {review}".')
    if options.question is not None and not options.question.strip():
        raise RefusedError('The question is empty. Write one, as in --question "Which team?".')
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


def warn_of_idle_options(options: Options, task: Task) -> None:
    """What is allowed, but probably not meant."""
    if "text_field" in options.named and options.text_field is None:
        log.warning("--text-field is ignored: the prompt names its own fields, as {field}.")
    if not task.needs:
        log.warning("The prompt has no {field}, so every row gets the same one.")
    if options.question is not None and RowTemplate(options.question).fields:
        log.warning("A question is about the text field, and its {braces} are not filled in.")
    if stray := [label for label in options.labels if label.strip(",;") != label]:
        log.warning(
            "The label %r has a comma or a semicolon. Part labels by spaces alone.", stray[0]
        )
    scored = any(verdict.probs for verdict in task.verdicts)
    if options.thinking == "on" and scored:
        log.warning("Labels are scored at once, so the model does not think before them.")
    unused = [name for name in SAMPLING if name != "seed" or options.proxy is None]
    if scored and options.task is None and (idle := options.given(*unused)):
        log.warning(
            "Labels are scored and nothing is generated, so %s will change nothing. "
            "--label-mode generate has the model write them.",
            ", ".join(map(flag, idle)),
        )
    elif "pick" in options.named and options.n == 1:
        log.warning("--pick has only one sample to pick from. Add -n.")
