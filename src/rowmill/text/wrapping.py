"""What a chat template puts around a single user message, encoded once for all rows."""

from dataclasses import dataclass

from rowmill.text.chat import PROBE, ChatTemplate, one_turn
from rowmill.text.controls import Controls
from rowmill.text.tokenizer import Tokenizer


@dataclass(frozen=True, slots=True)
class Wrapping:
    """A prompt's ids are `head_ids`, then those of its `middle`, then `tail_ids`.

    The middle is the message with the nearest control token on each side. Tokenizers split at
    control tokens before all else, so the text beyond those two has the same ids in every row.
    """

    head: str  # ends with the opening control token
    tail: str  # starts with the closing one
    head_length: int  # in characters, without that token
    tail_length: int
    head_ids: list[int]  # without that token
    tail_ids: list[int]
    # If the template only pastes a message in: the middle's text before and after the message.
    around: tuple[str, str] | None

    def middle(self, prompt: str) -> str | None:
        """Of a rendered prompt. None if its message made the template write something else."""
        if prompt.startswith(self.head) and prompt.endswith(self.tail):
            return prompt[self.head_length : len(prompt) - self.tail_length]
        return None


def find_wrapping(
    tokenizer: Tokenizer, controls: Controls, template: ChatTemplate, system: str | None
) -> Wrapping | None:
    """None if a prompt cannot be encoded in three parts. `system` must spell no control token."""
    messages = one_turn(PROBE, system)
    prompt = template.render(messages)
    before, found, after = prompt.partition(PROBE)
    openings = [*controls.pattern.finditer(before)]
    closing = controls.pattern.search(after)
    if not (found and openings and closing):
        return None
    opening = openings[-1]
    head, tail = before[: opening.end()], after[closing.start() :]
    head_ids, tail_ids = tokenizer.encode(head)[:-1], tokenizer.encode(tail)[1:]
    around = before[opening.start() :], after[: closing.end()]
    if head_ids + tokenizer.encode(PROBE.join(around)) + tail_ids != tokenizer.encode(prompt):
        return None
    return Wrapping(
        head=head,
        tail=tail,
        head_length=opening.start(),
        tail_length=len(after) - closing.end(),
        head_ids=head_ids,
        tail_ids=tail_ids,
        around=around if template.pastes(messages) == (before, after) else None,
    )
