"""Chat templates for Ollama's models whose file holds none.

Ollama keeps theirs apart, in Go's language or in its own code. The marks that it uses there say
which of the usual formats the model has. These have turns alone: no tools, and no thoughts.
"""

from dataclasses import dataclass

_LEAD = "messages[0].content + '\n\n' if messages[0].role == 'system' else ''"


@dataclass(frozen=True)
class ChatFormat:
    name: str
    hints: tuple[str, ...]  # a mark in Ollama's template, or the name of its renderer
    opening: str  # of a turn, with ROLE for its role
    closing: str
    assistant: str = "assistant"
    has_system: bool = True  # otherwise a system message opens the first turn

    @property
    def template(self) -> str:
        lead = "''" if self.has_system else _LEAD
        return "".join(
            (
                f"{{% set lead = {lead} %}}",
                "{% for message in (messages[1:] if lead else messages) %}",
                f"{{% set role = message.role | replace('assistant', '{self.assistant}') %}}",
                self.opening.replace("ROLE", "{{ role }}"),
                "{{ (lead if loop.first else '') + message.content | trim }}",
                self.closing,
                "{% endfor %}{% if add_generation_prompt %}",
                self.opening.replace("ROLE", self.assistant),
                "{% endif %}",
            )
        )


FORMATS = (
    ChatFormat(
        "Gemma 3", ("<start_of_turn>",), "<start_of_turn>ROLE\n", "<end_of_turn>\n", "model", False
    ),
    ChatFormat("Gemma 4", ("<|turn>", "gemma4"), "<|turn>ROLE\n", "<turn|>\n", "model"),
    ChatFormat(
        "Llama 3",
        ("<|start_header_id|>",),
        "<|start_header_id|>ROLE<|end_header_id|>\n\n",
        "<|eot_id|>",
    ),
    ChatFormat(
        "ChatML", ("<|im_start|>", "qwen", "lfm2", "olmo3"), "<|im_start|>ROLE\n", "<|im_end|>\n"
    ),
)


def chat_format(hint: str) -> ChatFormat | None:
    return next((known for known in FORMATS if any(own in hint for own in known.hints)), None)
