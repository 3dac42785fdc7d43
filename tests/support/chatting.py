"""Bodies answered without HTTP, by a real engine over a model that tries to say a given text."""

import json

import numpy as np
import tokenizers
from support.checkpoints import CHAT_TEMPLATE, write_tokenizer
from support.scripted import scripted_engine

from rowmill.engine.request import Delta, Result
from rowmill.openai import ENDPOINTS
from rowmill.text.prompts import PromptEncoder
from rowmill.text.tokenizer import Tokenizer

CHAT, TEXT, RESPONSE = ENDPOINTS
CONTEXT = 4096
MARKUP = ["<tool_call>", "</tool_call>", "<tool_response>", "<think>", "</think>"]
SPECIAL = ["<|python_tag|>", "<|tool_call|>", "[TOOL_CALLS]", "[ARGS]", "[THINK]", "[/THINK]"]


def template(call, *, note="", prompt=""):
    """ChatML that writes an earlier call as `call` does. `note` holds a family's other words."""
    return (
        "{# " + note + " #}{% if tools %}{{ tools | tojson }}{% endif %}{{ greeting }}"
        "{% for m in messages %}<|im_start|>{{ m.role }} {{ m.tool_call_id }}\n"
        "{{ m.reasoning_content }}{{ m.content }}" + call + "<|im_end|>{% endfor %}"
        "<|im_start|>assistant\n" + prompt
    )


def _each(text):
    return "{% for c in m.tool_calls %}" + text + " {{ c.id }}{% endfor %}"


_QWEN = _each(
    '{# "arguments" #}'
    + "<tool_call>{{ c.function.name }} {{ c.function.arguments | tojson }}</tool_call>"
)
_OFF = "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}"
TEMPLATES = {
    "plain": CHAT_TEMPLATE,
    "qwen": template(_QWEN, note="<tool_response>", prompt=_OFF),
    "always thinking": template(_QWEN, prompt="<think>\n"),
    "qwen xml": template(_QWEN, note="<function="),
    "llama": template(_each('"parameters": {{ c.function | tojson }}'), note="ipython"),
    "mistral 7b": template(_each("[TOOL_CALLS] [{{ c.function | tojson }}]")),
    "mistral nemo": template(_each("[TOOL_CALLS][{{ c.function | tojson }}]")),
    "ministral": template(_each("[TOOL_CALLS]{{ c.function.name }}[ARGS]"), note="[THINK]"),
    "granite 3": template("", note="<|tool_call|> <|start_of_role|>"),
}


def write_family(folder, family):
    write_tokenizer(folder)
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    backend.add_tokens([tokenizers.AddedToken(mark, normalized=False) for mark in MARKUP])
    backend.add_special_tokens(SPECIAL)
    backend.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(TEMPLATES[family])
    return folder


class Speaker:
    """Where a grammar bars its next token, it takes the lowest that is allowed."""

    def __init__(self, folder):
        self.tokenizer = tokenizer = Tokenizer(folder)
        self._encoder = PromptEncoder(tokenizer)
        self._engine = scripted_engine(
            self._logits,
            vocabulary=tokenizer.size,
            tokenizer=tokenizer,
            end_tokens=[tokenizer.end_token],
            page_size=16,
        )

    def _logits(self, adapter, tokens):
        row = -np.arange(self.tokenizer.size) / 100
        row[self.tokenizer.end_token] = 10
        if self._says[(place := len(tokens) - len(self.prompt_ids)) :]:
            row[self._says[place]] = 50
        return row

    @property
    def prompt(self):
        return self.tokenizer.backend.decode(list(self.prompt_ids), skip_special_tokens=False)

    def _run(self, url, body, says):
        call = ENDPOINTS[url].parse({"temperature": 0} | body, 0)
        (request,) = requests = call.requests(self._encoder, CONTEXT)
        self.prompt_ids = request.prompt
        self._says = self.tokenizer.encode(says) if isinstance(says, str) else says
        self._engine.add(request)
        events = []
        while self._engine.busy:
            events += self._engine.step()
        reply = ENDPOINTS[url].reply(call, requests, self.tokenizer, model="m", key="k", created=0)
        deltas = [event for event in events if isinstance(event, Delta)]
        return reply, deltas, [event for event in events if isinstance(event, Result)]

    def whole(self, url, body, says=""):
        reply, _, results = self._run(url, body, says)
        return json.loads(json.dumps(reply.whole(results)))

    def streamed(self, url, body, says=""):
        reply, deltas, results = self._run(url, body | {"stream": True}, says)
        chunks = [json.dumps(chunk) for delta in deltas for chunk in reply.chunks(0, delta)]
        return [*map(json.loads, chunks), *reply.ending(results)]

    def chat(self, says="", **body):
        """The one choice, once the openai client has put the same together from a stream."""
        from openai.lib.streaming.chat import ChatCompletionStreamState
        from openai.types.chat import ChatCompletion, ChatCompletionChunk

        body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 400} | body
        state, self.chunks = ChatCompletionStreamState(), self.streamed(CHAT, body, says)
        for chunk in self.chunks:
            state.handle_chunk(ChatCompletionChunk.model_validate(chunk))
        self.reply = self.whole(CHAT, body, says)
        (choice,) = ChatCompletion.model_validate(self.reply).choices
        assert _gist(state.current_completion_snapshot.choices[0]) == _gist(choice)
        return choice


def calls_of(choice):
    return [(c.function.name, c.function.arguments) for c in choice.message.tool_calls or ()]


def _gist(choice):
    message = choice.message
    ids = [call.id for call in message.tool_calls or ()]
    thoughts = getattr(message, "reasoning_content", None)
    scores = choice.logprobs.content if choice.logprobs else []
    return message.content or "", thoughts, calls_of(choice), ids, choice.finish_reason, scores
