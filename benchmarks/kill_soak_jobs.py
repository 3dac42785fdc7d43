"""A job of every kind, on small random models, so that a kill soon has work to interrupt."""

import json
import random
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from data_files import write_csv
from tiny_model import sentence, write_model

FORMATS = ("jsonl", "json", "csv", "tsv", "xlsx", "parquet", "jsonl.gz", "csv.gz")
REUSE_FILE = "answers.db"

_TASK = {
    "state": "{text}",
    "questions": {
        "mood": {"type": "choice", "instructions": "Which mood?", "criteria": ["great", "awful"]},
        "broken": {"type": "yes_no", "instructions": "Did it break?"},
        "gist": {"type": "text", "instructions": "Sum it up.", "max_new_tokens": 6},
    },
}


@dataclass(frozen=True)
class Kind:
    words: Sequence[object]  # of its command, without the output
    keeps: Sequence[str] = ()  # the files that it leaves beside its output
    says: str = ""  # in its log, if it took the path that is meant


def kinds(folder: Path, model: Path, url: str, scale: float) -> dict[str, Kind]:
    """Writes their inputs to `folder`. `url` serves `model`. Each takes a second or two."""
    generator = random.Random(1)

    def texts(count: int) -> list[str]:
        return [sentence(generator) for _ in range(max(4, round(count * scale)))]

    def table(name: str, count: int) -> Path:
        """One row in ten repeats another, and one is bad."""
        some = texts(count)
        some = [generator.choice(some) if n % 10 == 9 else text for n, text in enumerate(some)]
        rows = [{"id": n, "text": "" if n == 2 else text} for n, text in enumerate(some)]
        return write_csv(folder / f"{name}.csv", rows)

    (task := folder / "task.json").write_text(json.dumps(_TASK), "utf-8")
    known = [
        {"text": sentence(generator), "mood": ("great", "awful")[n % 2], "broken": n % 3 == 0}
        for n in range(12)
    ]
    examples = write_csv(folder / "examples.csv", known)
    (documents := folder / "documents").mkdir()
    for number, text in enumerate(texts(300)):
        (documents / f"{number}.md").write_text(f"{text}\n\n{sentence(generator)}\n", "utf-8")
    (manual := folder / "manual.txt").write_text(" ".join(map(sentence, [generator] * 12)), "utf-8")
    (questions := folder / "questions.txt").write_text("\n".join(texts(60)), "utf-8")
    cheap = write_model(folder / "cheap", 64, 1)

    own = "--model", model, "--threads", 1, "--batch-size", 16
    one, two = (*own, "--devices", "cpu"), (*own, "--devices", "cpu", "cpu")
    labels = "--labels", "positive", "negative"
    asked = "--question", "Which mood?", "--text-field", "text", *labels
    drawn = "--prompt", "{text}", "--temperature", 1, "--max-new-tokens", 12
    proxied = "--proxy", cheap, "--agreement", 0.7
    words_only = "--embedding-model", "none"
    return {
        "labels": Kind(["run", table("labels", 1500), "--prompt", "{text}", *labels, *two]),
        "samples": Kind(["run", table("samples", 350), *drawn, "-n", 3, "--pick", "logprob", *one]),
        "task": Kind(["run", table("task", 150), "--task", task, "--examples", examples, *one]),
        "embeddings": Kind(["embed", table("embeddings", 1200), "--text-field", "text", *one]),
        "reuse": Kind(
            ["run", table("reuse", 700), *asked, "--reuse", REUSE_FILE, *one], [REUSE_FILE]
        ),
        "proxy": Kind(
            ["run", table("proxy", round(1500 / min(scale, 1))), *asked, *proxied, *one],
            says="The proxy answered",
        ),
        "endpoint": Kind(["run", table("endpoint", 300), *drawn, "--url", url, "--model", model]),
        "folder": Kind(["run", documents, "--task", task, *words_only, *one]),
        "ask": Kind(
            ["ask", manual, "--questions", questions, "--max-new-tokens", 12, *words_only, *one]
        ),
    }
