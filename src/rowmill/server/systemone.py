"""POST /v1/systemone: typed questions about one state, in System One's format."""

import asyncio
import datetime
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from typing import Any, ClassVar

from pydantic import Field

from rowmill.engine.request import Request, Result
from rowmill.errors import PromptError, RefusedError
from rowmill.models.digest import text_digest
from rowmill.openai import ApiError
from rowmill.openai.bodies import Body
from rowmill.options import Options
from rowmill.tasks.questions.asking import ScoredAsker, is_long
from rowmill.tasks.questions.measuring import MeasuringTask, bias_from, forms_needed, probes
from rowmill.tasks.questions.spec import as_text, parse_questions
from rowmill.tasks.questions.task import SystemOneTask
from rowmill.tasks.task import Fields, ModelView, Task, Work

KEPT_BIASES = 1024
MAX_TOKENS = 2**21  # in all the prompts of one call
_INVALID = 422  # System One's status for a body that it cannot use

Compute = Callable[[Sequence[Request]], Awaitable[list[Result]]]


class SystemOneBody(Body):
    NEUTRAL: ClassVar[dict[str, tuple[Any, ...]]] = {"assets": ({},)}

    model: str | None = Field(None, description="The model, or an adapter's name.")
    state: str | dict[str, Any] | list[Any] = Field(description="What the questions are about.")
    questions: dict[str, dict[str, Any]] = Field(description="By name, as in a task file.")

    @property
    def own_model(self) -> str | None:
        """System One's clients ask for one of its jev- models by default. That gets ours."""
        return None if (self.model or "").startswith("jev-") else self.model

    @classmethod
    def with_task(cls, data: object) -> tuple["SystemOneBody", SystemOneTask]:
        try:
            body = cls.read(data)
            return body, SystemOneTask(parse_questions(body.questions), Options())
        except (ApiError, RefusedError) as error:
            param = getattr(error, "param", "questions")
            raise ApiError(str(error), status=_INVALID, param=param, code="invalid_value") from None


class Decider:
    """Keeps the label biases of the latest questions, so that each is measured only once."""

    def __init__(self) -> None:
        self._biases: dict[str, list[float]] = {}  # least recently used first

    async def answer(
        self,
        body: SystemOneBody,
        task: SystemOneTask,
        model: ModelView,
        adapter: str | None,
        compute: Compute,
    ) -> dict[str, Any]:
        async def run(task: Task, items: Sequence[Any]) -> tuple[list[Fields], list[Result]]:
            works = await asyncio.to_thread(_encode, task, items, model)
            requests = [replace(r, adapter=adapter) for work in works for r in work.requests]
            results = await compute(requests)
            found = iter(results)
            answers = [task.finish(w.state, [next(found) for _ in w.requests]) for w in works]
            return [fields for fields in answers if isinstance(fields, dict)], results

        item = (as_text(body.state),)
        for asker in (asker for asker in task.askers if isinstance(asker, ScoredAsker)):
            biases = {}
            for form in forms_needed(asker.usual_fit.weights, [is_long(item)]):
                question = replace(asker.question, name="")
                key = text_digest(ascii((question, form, adapter, datetime.date.today())))
                if (bias := self._biases.pop(key, None)) is None:
                    found, _ = await run(MeasuringTask(asker, task.thinking), probes(asker, form))
                    try:
                        bias = bias_from(asker, found)
                    except RefusedError as error:
                        raise ApiError(str(error), param="questions") from None
                biases[form] = self._biases[key] = bias
                if len(self._biases) > KEPT_BIASES:
                    del self._biases[next(iter(self._biases))]
            asker.fit = replace(asker.usual_fit, biases=biases)
        [answers], results = await run(task, [item])
        for name, answer in answers.items():
            if "error" in answer:  # the format has no place for one question's error
                raise ApiError(f"{name}: {answer['error']}", param="questions")
        written = sum(len(sample.token_ids) for result in results for sample in result.samples)
        read = sum(result.prompt_tokens for result in results)
        return {"answers": answers, "usage": {"input_tokens": read, "output_tokens": written}}


def _encode(task: Task, items: Sequence[Any], model: ModelView) -> list[Work]:
    try:
        task.open(model, datetime.date.today())
        works = [task.encode(item, 0) for item in items]
    except (PromptError, RefusedError) as error:
        raise ApiError(str(error), param="state") from None
    if sum(len(request.prompt) for work in works for request in work.requests) > MAX_TOKENS:
        raise ApiError(f"The prompts come to over {MAX_TOKENS:,} tokens. Ask fewer questions.")
    return works
