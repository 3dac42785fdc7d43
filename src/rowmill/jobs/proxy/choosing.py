"""Whether a job can have a proxy, what the proxy is asked, and what it costs."""

from dataclasses import replace
from typing import Any

from rowmill.errors import RefusedError
from rowmill.jobs.choosing import one_choice
from rowmill.jobs.job import ANSWERED_BY, Job
from rowmill.models.architectures import build_network
from rowmill.models.config import read_config
from rowmill.models.hub import locate
from rowmill.models.sentence_config import is_embedding_model
from rowmill.options import Options
from rowmill.tasks.prompt import TemplateTask
from rowmill.tasks.questions.imitation import EIGHTHS
from rowmill.tasks.questions.task import LabelTask, QuestionsTask, make_asker
from rowmill.tasks.questions.wording import EMBEDDED
from rowmill.text.template import RowTemplate


def proxy_options(options: Options) -> Options:
    """It runs on this machine, at its own default precision, wherever --model runs."""
    own = ("adapter", "precision", "backend", "url", "ray", "workers", "thinking")
    changes: dict[str, Any] = dict.fromkeys([*own, *["devices"] * bool(options.ray)])
    changes["model"] = options.proxy
    return replace(options, **changes)


def proxy_task(job: Job, options: Options) -> QuestionsTask:
    """The job's questions, with the same fields. `options` are the proxy's."""
    task = job.task
    if not isinstance(task, QuestionsTask | TemplateTask) or not (
        task.verdicts and task.verdicts[0].probs
    ):
        raise RefusedError(
            "--proxy answers scored questions, and this job has none. Give --labels, without "
            "--label-mode generate, or a --task of choice, yes_no or score questions."
        )
    if ANSWERED_BY in task.fields:
        raise RefusedError(f'--proxy adds the field "{ANSWERED_BY}". Rename that question.')
    own = _same_questions(task, options)
    if "truncated" in task.fields:  # a job of documents has it without --max-input-tokens
        own.report_truncation()
    return own


def _same_questions(task: QuestionsTask | TemplateTask, options: Options) -> QuestionsTask:
    if isinstance(task, QuestionsTask) and not task.labels:
        askers = [make_asker(task.state, asker.question, options) for asker in task.askers]
        return QuestionsTask(task.state, askers, options)
    state = task.state if isinstance(task, QuestionsTask) else task.template
    asker = one_choice(options, state)
    # The user's instructions would only blur an embedding, or push the row's text out of it.
    forms = asker.wording.forms
    forms[EMBEDDED] = replace(forms[EMBEDDED], template=_fields_alone(state))
    return LabelTask(state, asker, options)


def _fields_alone(template: RowTemplate) -> RowTemplate:
    if len(template.fields) == 1:
        return RowTemplate.of_field(*template.fields)
    return RowTemplate("\n".join(f"{{{name}}}" for name in template.fields))


def relative_cost(options: Options) -> float:
    """A row's cost on the proxy, as a share of --model's. 0 where their configs do not tell."""
    if options.mock or options.url or options.ray or options.proxy is None:
        return 0.0
    folders = [locate(model, weights=False) for model in (options.proxy, options.model)]
    try:
        proxy, model = (build_network(read_config(folder)).shape for folder in folders)
    except RefusedError:  # one of them runs on the transformers backend
        return 0.0
    depth = 1 if is_embedding_model(folders[0]) else max(EIGHTHS) / 8
    return depth * proxy.layers / model.layers * (proxy.hidden / model.hidden) ** 2
