"""The request and the reply of /v1/classify."""

from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import AliasChoices, Field

from rowmill.engine.request import Result
from rowmill.openai import ApiError
from rowmill.openai.bodies import Body, Messages, Texts
from rowmill.openai.replies import usage
from rowmill.tasks.prompt import PromptTask
from rowmill.text.prompts import Prompt

MAX_LABELS = 256


class ClassifyBody(Body):
    IGNORED = frozenset({"user", "metadata"})

    model: str | None = Field(None, description="The model, or an adapter's name.")
    input: str | Annotated[Texts, Field(min_length=1)] | None = Field(
        None,
        validation_alias=AliasChoices("input", "prompt"),
        description="A prompt, or a list of them. Each is one user turn. Also spelled prompt.",
    )
    messages: Messages | None = Field(None, description="A conversation, in place of input.")
    labels: Texts = Field(min_length=1, max_length=MAX_LABELS, description="Spelled as scored.")
    system: str = Field("", description="A system message before each prompt.")
    raw: bool = Field(False, description="Skip the chat template, and score labels after a space.")

    def prompts(self) -> list[Prompt]:
        opening = [{"role": "system", "content": self.system}] if self.system else []
        if self.messages is not None and self.input is None:
            if self.raw:
                raise ApiError("messages need the chat template, which raw skips.", param="raw")
            return [opening + [message.plain() for message in self.messages]]
        if self.input is None or self.messages is not None:
            raise ApiError("Give either input or messages.", param="input")
        texts = [self.input] if isinstance(self.input, str) else self.input
        if self.raw:
            return [f"{self.system}\n\n{text}" if self.system else text for text in texts]
        return [[*opening, {"role": "user", "content": text}] for text in texts]

    def reply(self, task: PromptTask, results: Sequence[Result], model: str) -> dict[str, Any]:
        answers = (task.answers.of(result) for result in results)
        data = [
            {"index": index, **{name: fields[name] for name in ("predicted_label", "label_probs")}}
            for index, fields in enumerate(answers)
        ]
        return {"object": "list", "model": model, "data": data, "usage": usage(results)}
