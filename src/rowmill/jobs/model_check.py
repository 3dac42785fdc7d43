"""Whether a job's model can do what the job asks, as far as its small files tell."""

from rowmill.jobs.job import Job
from rowmill.models.config import read_config
from rowmill.models.hub import locate, plain_name
from rowmill.models.kinds import embeds_only, is_encoder
from rowmill.models.sentence_config import read_sentence_config
from rowmill.tasks.embedding import EmbeddingTask
from rowmill.tasks.prompt import TemplateTask
from rowmill.tasks.questions.task import QuestionsTask


def check_model(job: Job) -> None:
    """It comes before the weights are downloaded. On Ray the workers refuse, once they load."""
    task, options = job.task, job.options
    if options.mock or options.ray is not None or options.url is not None:
        return
    embeds = isinstance(task, EmbeddingTask)
    folder = locate(options.model, weights=False, embeds=embeds)
    if embeds:
        read_sentence_config(folder).prompt(options.prompt_name)
    elif is_encoder(read_config(folder)) and (
        isinstance(task, TemplateTask)
        or (isinstance(task, QuestionsTask) and not _learns(job, task))
    ):
        raise embeds_only(plain_name(options.model))


def _learns(job: Job, task: QuestionsTask) -> bool:
    questions = (asker.question for asker in task.askers)
    return all(question.scored and question.name in job.examples.answers for question in questions)
