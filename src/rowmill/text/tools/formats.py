"""How each family of models writes a call. A chat template shows which one it has."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

from rowmill.text.tokenizer import Tokenizer, template_of


@dataclass(frozen=True, kw_only=True)
class CallFormat:
    """A turn's calls are `opening`, one or more calls with `between` them, and `closing`.

    A call is `before`, its name, `middle`, its arguments as a JSON object, and `after`.
    """

    signs: tuple[str, ...] = ()  # the template has them all
    unless: str | None = None  # and lacks this
    marks: tuple[str, ...] = ()  # spellings that stand for one token each; the first begins a call
    opening: str = ""
    before: str = '{"name": "'
    middle: str = '", "arguments": '
    after: str = "}"
    between: str | None = None  # None where a turn has only one call
    closing: str = ""
    bare: bool = False  # a turn that starts with a brace is a call, with or without `opening`
    short_ids: bool = False  # the template demands that a call's id has nine characters
    tokens: Mapping[str, int] = field(default_factory=dict, compare=False)  # of the marks


# For a template that has no tools, or has them in another format. We then describe them ourselves.
PLAIN = CallFormat(bare=True)

_FORMATS = (
    # Qwen2.5, Qwen3 and Granite 4. Qwen3-Coder has the same marks around XML.
    CallFormat(
        signs=("<tool_call>", '"arguments'),
        unless="<function=",
        marks=("<tool_call>", "</tool_call>"),
        before='<tool_call>\n{"name": "',
        after="}\n</tool_call>",
        between="\n",
    ),
    # Llama 3.1 to 3.3
    CallFormat(
        signs=("ipython", '"parameters": '),
        marks=("<|python_tag|>",),
        opening="<|python_tag|>",
        middle='", "parameters": ',
        bare=True,
    ),
    # Mistral Small 3.2 and Ministral 3
    CallFormat(
        signs=("[TOOL_CALLS]", "[ARGS]"),
        marks=("[TOOL_CALLS]", "[ARGS]"),
        before="[TOOL_CALLS]",
        middle="[ARGS]",
        after="",
        between="",
        short_ids=True,
    ),
    # Mistral 7B v0.3
    CallFormat(
        signs=("[TOOL_CALLS] [",),
        marks=("[TOOL_CALLS]",),
        opening="[TOOL_CALLS] [",
        between=", ",
        closing="]",
        short_ids=True,
    ),
    # Mistral Nemo
    CallFormat(
        signs=("[TOOL_CALLS]",),
        marks=("[TOOL_CALLS]",),
        opening="[TOOL_CALLS][",
        between=", ",
        closing="]",
        short_ids=True,
    ),
    # Granite 3
    CallFormat(
        signs=("<|tool_call|>", "<|start_of_role|>"),
        marks=("<|tool_call|>",),
        opening="<|tool_call|>[",
        between=", ",
        closing="]",
    ),
)


@lru_cache(maxsize=4)
def call_format(tokenizer: Tokenizer) -> CallFormat:
    template = template_of(tokenizer)
    for entry in _FORMATS:
        if "tools" not in template or not all(sign in template for sign in entry.signs):
            continue
        tokens: dict[str, Any] = {mark: tokenizer.backend.token_to_id(mark) for mark in entry.marks}
        if None not in tokens.values() and not (entry.unless and entry.unless in template):
            return replace(entry, tokens=tokens)
    return PLAIN
