"""What `rowmill ask` costs over a document that is read whole.

    python benchmarks/ask_cost.py --data DIR [--long]

Five questions about the GPL, with their quotes, against one: the processor time of the command and
its worker, from start to end. With --long, the peak memory of the two, added up, for one question
over 24,000 tokens at Qwen2.5-0.5B's shape.
"""

import argparse
import json
import os
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from data_files import read_rows
from plan_accuracy import LONG_BYTES, LONG_TOKENS
from processes import running, sum_of_peaks
from random_checkpoint import write_checkpoint

from rowmill.engine.settings import EngineSettings
from rowmill.executors.loader import prepare
from rowmill.text.tokenizer import Tokenizer

MOST_RATIO = 1.5
QUESTIONS = (
    "What is object code?",
    "Is sublicensing permitted?",
    "Must I accept the licence to run the program?",
    "Who publishes new versions of the licence?",
    "Is there a warranty?",
)


@dataclass(frozen=True)
class Cost:
    seconds: float  # of the processor
    peak_bytes: int
    tokens: int  # of the prompts, computed


def ask(document: Path, questions: Sequence[str], flags: Sequence[str], folder: Path) -> Cost:
    report, output = folder / "report.json", folder / "answers.jsonl"
    words = [document, "--whole", *flags, "--report", report, "-o", output]
    before = os.times()
    with running("ask", *words, *(f"-q{text}" for text in questions)) as job:
        peak_bytes = sum_of_peaks(job, poll_seconds=0.5)
    after = os.times()
    if not all(row["quote"] for row in read_rows(output)):
        sys.exit("A question got no quote, so the document was not read for it.")
    seconds = after.children_user + after.children_system
    seconds -= before.children_user + before.children_system
    tokens = json.loads(report.read_text("utf-8"))["computed_prompt_tokens"]
    return Cost(seconds, peak_bytes, tokens)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--data", type=Path, required=True, help="the folder of gpl-3.txt")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--long", action="store_true", help="memory, on a random checkpoint")
    parser.add_argument("--random", type=Path, help="where to keep that checkpoint")
    parser.add_argument("--threads")
    args = parser.parse_args()
    document = args.data / "gpl-3.txt"
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        model = str(write_checkpoint(args.random or folder / "random")) if args.long else args.model
        prepare(EngineSettings(model, backend="cpu"))
        flags = ["--model", model, "--devices", "cpu", "--max-new-tokens", "40"]
        flags += ["--threads", args.threads] if args.threads else []
        if args.long:
            text = document.read_text("utf-8") * 4
            text = text[: Tokenizer(model).token_ends(text, LONG_TOKENS)[-1]]
            (document := folder / "long.txt").write_text(text, "utf-8")
            cost = ask(document, QUESTIONS[:1], flags, folder)
            print(f"{cost.tokens:,} tokens: a peak of {cost.peak_bytes / 1e9:.2f} GB (target: 2)")
            return 0 if cost.peak_bytes < LONG_BYTES else 1
        one, five = (ask(document, QUESTIONS[:count], flags, folder) for count in (1, 5))
    for count, cost in (("One question", one), ("Five", five)):
        print(f"{count:13}{cost.seconds:7.1f} s{cost.tokens:8,} tokens")
    print(f"Five take {five.seconds / one.seconds:.2f} times one (target: {MOST_RATIO})")
    return 0 if five.seconds <= MOST_RATIO * one.seconds else 1


if __name__ == "__main__":
    sys.exit(main())
