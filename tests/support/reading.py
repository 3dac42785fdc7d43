"""Stand-ins for a model that reads documents."""

import re
from contextlib import closing
from unittest.mock import patch

import numpy as np
from support.scripted import scripted_engine

from rowmill.documents import wording
from rowmill.documents.judging import Relevance, Scale
from rowmill.executors.local import LocalExecutor
from rowmill.tasks.task import ModelView
from rowmill.text.tokenizer import Tokenizer

_CASE = re.compile(r'(?s).*Text: "?(.*?)"?\n+(?:Question|Claim): "?(.*?)"?\n')


def finding_everything():
    """Any model then takes a candidate for the answer, as a random one would not."""
    return patch.object(Relevance, "measure", lambda *_: Scale(centre=-100))


class Reader:
    """It knows the solved cases. Else a text bears on a question if they share a long word, a claim
    is false if it says "late", and anything that it writes is `text`.
    """

    def __init__(self, model):
        self.tokenizer = Tokenizer(model)
        self.text = "It is great"
        self.leaning = 0  # towards true
        self.learns = None  # a word that makes a claim false, once an example in the prompt has it
        self.prompts = []

    def open_pool(self, _, settings, **__):
        options = {"page_size": 16, "end_tokens": [2], "keep_tokens": settings.keep_tokens}
        engine = scripted_engine(self._logits, vocabulary=384, tokenizer=self.tokenizer, **options)
        return closing(LocalExecutor(engine, "cpu", ModelView(self.tokenizer, engine.context)))

    def _logits(self, adapter, tokens):
        whole = self.tokenizer.decode(tokens)
        is_chat = "assistant\n" in whole
        prompt, _, written = whole.rpartition("assistant\n" if is_chat else "Answer:")
        self.prompts.append(prompt)
        if is_chat and "true or false?" not in prompt:
            replies = {self.text: 0}
        else:
            case, opening = _CASE.match(prompt).groups(), "The claim is " if is_chat else " "
            lead = self.leaning + (-4 if self._is_false(case, prompt) else 4)
            replies = {f"{opening}true": lead / 2, f"{opening}false": -lead / 2}
            if not is_chat:
                replies[" unknown"] = -8 if _bears(case) else 12
        row = np.full(384, -30.0)
        for reply, logit in replies.items():
            if reply.startswith(written):
                token = [*self.tokenizer.encode(reply), 2][len(self.tokenizer.encode(written))]
                row[token] = np.logaddexp(row[token], logit)
        return row

    def _is_false(self, case, prompt):
        learnt = self.learns and self.learns in case[1] and prompt.count(f"The {self.learns}") > 2
        return learnt or case in wording.CONTRADICTED or bool(re.search(r"\blate", case[1]))


def _bears(case):
    if case in (*wording.UNANSWERED, *wording.UNADDRESSED):
        return False
    text, question = (set(re.findall(r"[a-z]{5,}", each.lower())) for each in case)
    return case in (*wording.ANSWERED, *wording.SUPPORTED, *wording.CONTRADICTED) or text & question
