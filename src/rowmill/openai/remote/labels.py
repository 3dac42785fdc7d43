"""A choice among labels, from one written answer and the alternatives to each of its tokens."""

import json
import math
import re
from collections.abc import Sequence

from rowmill.openai.remote.shapes import ScoredToken
from rowmill.text.labels import match_label

_IN_JSON = re.compile(rb'"answer"\s*:\s*"')
_WRAPPING = b" \t\r\n\"'`*"
_LEAST = 1e-30


def label_schema(labels: Sequence[str]) -> str:
    """OpenAI takes only an object at the root."""
    answer = {"type": "string", "enum": list(labels)}
    return json.dumps({"type": "object", "properties": {"answer": answer}, "required": ["answer"]})


def as_answer(label: str) -> str:
    return json.dumps({"answer": label}, ensure_ascii=False)


def written_label(text: str, labels: Sequence[str]) -> int | None:
    """From our JSON, even if blanks ran on to the token limit, or from a plain first line."""
    if found := re.search(r'"answer"\s*:\s*(?=")', text):
        try:
            text = json.JSONDecoder().raw_decode(text, found.end())[0]
        except ValueError:
            return None
    label = text if text in labels else match_label(text.strip().partition("\n")[0], labels)
    return None if label is None else labels.index(label)


def label_probabilities(tokens: Sequence[ScoredToken], labels: Sequence[str]) -> list[float] | None:
    """None if the tokens say nothing of the labels.

    It follows the written tokens for as long as they fit several labels. At each, the alternatives
    that continue a label share what probability is left, and the others are ignored. So it is the
    same whether a server reports its scores before the constraint or after it.
    """
    spelled = [token.spelling for token in tokens]
    whole = b"".join(spelled)
    thought = whole.rfind(b"</think>")
    start = thought + len(b"</think>") if thought >= 0 else 0
    if openings := list(_IN_JSON.finditer(whole, start)):
        start = openings[-1].end()
        escaped = b"\\u" in whole[start:]
        texts = [json.dumps(label, ensure_ascii=escaped)[1:-1].encode() for label in labels]
    else:
        start = len(whole) - len(whole[start:].lstrip(_WRAPPING))
        texts = [label.encode() for label in labels]
    folds = len({text.lower() for text in texts}) == len(texts)
    texts = [text.strip().lower() if folds else text.strip() for text in texts]

    def continued(written: bytes, among: Sequence[int]) -> list[int]:
        text = (written.lower() if folds else written)[start:].lstrip()
        if not text or written[:start] != whole[:start]:
            return []
        ended = [
            label
            for label in among
            if text.startswith(texts[label]) and not text[len(texts[label]) :][:1].isalnum()
        ]
        longest = sorted(ended, key=lambda label: len(texts[label]))[-1:]
        return [label for label in among if texts[label].startswith(text)] or longest

    probs, alive, left, at = [0.0] * len(labels), list(range(len(labels))), 1.0, 0
    for token, own in zip(tokens, spelled, strict=True):
        before, at = whole[:at], at + len(own)
        if at <= start:
            continue
        if not token.top_logprobs:
            return None
        listed = {each.spelling: _probability(each) for each in (*token.top_logprobs[::-1], token)}
        fits = {text: found for text in listed if (found := continued(before + text, alive))}
        if not fits:
            break
        unseen = set(alive).difference(*fits.values())
        # Such a label is less likely than any listed token, and than the one that was written.
        guess = min(*listed.values(), max(_LEAST, 1 - sum(listed.values()))) / (len(unseen) + 1)
        total = sum(listed[text] for text in fits) + guess * len(unseen)
        for label in unseen:
            probs[label] += left * guess / total
        for text, found in fits.items():
            for label in found if text != own else ():
                probs[label] += left * listed[text] / total / len(found)
        alive, left = fits.get(own, []), left * listed[own] / total
        if len(alive) < 2:
            break
    if len(alive) == len(labels) and not any(probs):
        return None
    finished = [label for label in alive if label in continued(whole + b"\n", alive)] or alive
    for label in finished:
        probs[label] += left / len(finished)
    return [max(_LEAST, share) for share in probs]


def _probability(token: ScoredToken) -> float:
    return _LEAST if token.logprob is None else max(_LEAST, math.exp(min(0.0, token.logprob)))
