"""A model that thinks, as a script plays it."""

import json
import shutil

import numpy as np
import pytest
import tokenizers
from support.scripted import scripted_engine

from rowmill.executors.answering import answer_list
from rowmill.executors.local import LocalExecutor
from rowmill.options import Options
from rowmill.tasks.prompt import PromptTask
from rowmill.text.tokenizer import Tokenizer

SWITCH = "{% if enable_thinking is defined and not enable_thinking %}<think></think>{% endif %}"


@pytest.fixture(scope="module")
def ask(tiny_model, tmp_path_factory):
    folder = shutil.copytree(tiny_model, tmp_path_factory.mktemp("thinker") / "model")
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    backend.add_tokens(["<think>", "</think>"])
    backend.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(Tokenizer(folder).chat_template + SWITCH)
    tokenizer = Tokenizer(folder)

    def logits(adapter, tokens):
        written = b"".join(map(tokenizer.token_bytes, tokens)).decode().rpartition("assistant\n")[2]
        whole = '<think></think>"no"' if "<think></" in written else '<think>the lid</think>"yes"'
        return 20 * np.eye(400)[[*tokenizer.encode(whole[len(written) :]), tokenizer.end_token][0]]

    ends = [tokenizer.end_token]
    engine = scripted_engine(logits, vocabulary=400, tokenizer=tokenizer, end_tokens=ends)
    executor = LocalExecutor(engine, "cpu")
    return lambda **options: answer_list(executor, PromptTask(Options(**options)), ["Why?"])[0]


def test_with_thinking_on_the_thoughts_come_apart_and_a_schema_follows_them(ask):
    fields = ask(thinking="on", schema=json.dumps({"enum": ["yes", "no"]}))
    assert (fields["thoughts"], fields["llm_output"], fields["parsed"]) == (
        "the lid",
        '"yes"',
        "yes",
    )


def test_thinking_is_off_for_a_schema_and_otherwise_the_templates_own(ask):
    assert ask(schema=json.dumps({"enum": ["yes", "no"]}))["parsed"] == "no"
    assert ask(thinking="off")["llm_output"] == '"no"'
    assert ask()["llm_output"] == '<think>the lid</think>"yes"'
