"""A job of every kind, on small random models, so that a kill soon has work to interrupt."""

import csv
import json
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from tokenizers import ByteLevelBPETokenizer

from rowmill.models.synthetic import write_random_checkpoint

FORMATS = ("jsonl", "json", "csv", "tsv", "xlsx", "parquet", "jsonl.gz", "csv.gz")
REUSE_FILE = "answers.db"

_WORDS = [
    "the",
    "kettle",
    "lid",
    "handle",
    "water",
    "boils",
    "fast",
    "slowly",
    "leaks",
    "works",
    "well",
    "badly",
    "never",
    "always",
    "again",
    "great",
    "awful",
    "fine",
    "cheap",
    "heavy",
    "light",
    "broke",
    "after",
    "week",
    "month",
    "year",
    "positive",
    "negative",
    "café",
    "naïve",
]
_CONTROLS = ["<|end|>", "<|system|>", "<|user|>", "<|assistant|>"]
_TEMPLATE = (
    "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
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


def sentence(generator: random.Random) -> str:
    return " ".join(generator.choices(_WORDS, k=generator.randint(4, 30))).capitalize() + "."


def write_model(folder: Path, hidden: int, layers: int) -> Path:
    generator, tokenizer = random.Random(0), ByteLevelBPETokenizer()
    texts = [sentence(generator) for _ in range(200)]
    tokenizer.train_from_iterator(texts, 512, special_tokens=_CONTROLS, show_progress=False)
    config = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "vocab_size": 512}
    config |= {"hidden_size": hidden, "intermediate_size": 2 * hidden, "num_hidden_layers": layers}
    config |= {"num_attention_heads": hidden // 64, "max_position_embeddings": 4096}
    write_random_checkpoint(folder, config | {"rms_norm_eps": 1e-5, "eos_token_id": 0})
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"chat_template": _TEMPLATE, "eos_token": _CONTROLS[0]}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings), "utf-8")
    return folder


def write_table(path: Path, rows: Sequence[Mapping[str, object]]) -> Path:
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return path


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
        return write_table(folder / f"{name}.csv", rows)

    (task := folder / "task.json").write_text(json.dumps(_TASK), "utf-8")
    known = [
        {"text": sentence(generator), "mood": ("great", "awful")[n % 2], "broken": n % 3 == 0}
        for n in range(12)
    ]
    examples = write_table(folder / "examples.csv", known)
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
