"""How far a precision is from float32: in its logits, and in its labels.

python benchmarks/quality.py --data DIR

The KL is from Transformers. Labels are those of `--question` on each task of DIR/tasks, with no
examples, and are compared with rowmill's own in float32.
"""

import argparse
import csv
import json
import sys
from collections.abc import Callable
from functools import partial
from itertools import islice
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

import rowmill
from rowmill.backends.protocol import PAGE_SIZE
from rowmill.backends.step import Probe, Scores, Step
from rowmill.engine.settings import EngineSettings
from rowmill.executors.loader import load_native
from rowmill.models.digest import text_digest
from rowmill.tasks.statistics import balanced_accuracy

KL_TARGET, AGREEMENT_TARGET, ACCURACY_TARGET = 0.0035, 0.96, 0.01
FIRST_CHARACTER, TOKENS, CHUNK = 3000, 640, 64


def kept(folder: Path | None, key: object, compute: Callable[[], np.ndarray]) -> np.ndarray:
    if folder is None:
        return compute()
    path = folder / f"{text_digest(repr(key))}.npy"
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        np.save(path, compute())
    return np.asarray(np.load(path))


def exact_logits(model: str, tokens: list[int]) -> np.ndarray:
    import torch
    from transformers import AutoModelForCausalLM

    with torch.no_grad():
        exact = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
        return np.asarray(exact(torch.tensor([tokens])).logits[0])


def log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits.astype(np.float64) - logits.max(-1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(-1, keepdims=True)))


def check_logits(args: argparse.Namespace) -> bool:
    """Every key and value is read from the cache, so chunks give the bits that decoding would."""
    engine = load_native(EngineSettings(args.model, precision=args.precision, threads=args.threads))
    assert engine.tokenizer is not None
    text = (args.data / "gpl-3.txt").read_text("utf-8")
    tokens = list(engine.tokenizer.encode(text[FIRST_CHARACTER:])[:TOKENS])
    exact = kept(args.keep, (args.model, tokens), partial(exact_logits, args.model, tokens))
    whole_head = Probe(tuple(range(engine.shape.vocabulary)))
    divergences, same = [], []
    for start in range(0, TOKENS, CHUNK):
        stop, pages = start + CHUNK, range(TOKENS // PAGE_SIZE)
        arrays = (tokens[start:stop], range(start, stop), [0, CHUNK], [pages], [0], [], [])
        ids, positions, starts, tables, adapters, sources, targets, outputs = (
            np.array(values, np.int32) for values in (*arrays, range(CHUNK))
        )
        queries = (whole_head,) * CHUNK
        step = Step(ids, positions, starts, tables, adapters, sources, targets, outputs, queries)
        rows = [each.logits for each in engine.backend.run(step)() if isinstance(each, Scores)]
        expected, found = log_softmax(exact[start:stop]), log_softmax(np.array(rows))
        divergences += list((np.exp(expected) * (expected - found)).sum(-1))
        same += list(expected.argmax(-1) == found.argmax(-1))
    kl = fmean(divergences)
    print(f"{args.model} on {engine.description}")
    print(f"Mean KL: {kl:.4f} (target: at most {KL_TARGET}). Same top token: {fmean(same):.1%}.")
    return kl <= KL_TARGET


def probabilities(
    args: argparse.Namespace, precision: str, question: str, labels: list[str], texts: list[str]
) -> np.ndarray:
    """[rows, labels]"""
    with rowmill.LLM(args.model, devices=["cpu"], precision=precision, threads=args.threads) as llm:
        rows: list[dict[str, Any]] = [{"text": text} for text in texts]
        rows = rowmill.apply(rows, model=llm, question=question, labels=labels)
        print(f"  {len(rows)} rows on {llm.backend}", file=sys.stderr)
    return np.array([[row["label_probs"][label] for label in labels] for row in rows])


def check_labels(args: argparse.Namespace) -> bool:
    """The distance is the total variation: half the sum of the probabilities' differences."""
    print(f"| Task | Same label | Mean distance | Balanced accuracy: {args.precision} | float32 |")
    print("|---|---|---|---|---|")
    table = {}
    for name, task in json.loads((args.data / "tasks" / "tasks.json").read_text("utf-8")).items():
        with (args.data / "tasks" / f"{name}.csv").open(encoding="utf-8", newline="") as file:
            rows = list(islice(csv.DictReader(file), args.rows))
        asked = (task["instructions"], task["labels"], [row["text"] for row in rows])
        exact = kept(
            args.keep, (args.model, asked), partial(probabilities, args, "float32", *asked)
        )
        found, truths = probabilities(args, args.precision, *asked), [row["label"] for row in rows]
        table[name] = [
            np.mean(found.argmax(1) == exact.argmax(1)),
            np.abs(found - exact).sum(1).mean() / 2,
            *(
                balanced_accuracy(truths, [task["labels"][at] for at in each.argmax(1)])[0]
                for each in (found, exact)
            ),
        ]
    table["Mean"] = list(np.mean(list(table.values()), axis=0))
    for name, (same, distance, accuracy, best) in table.items():
        print(f"| {name} | {same:.1%} | {distance:.4f} | {accuracy:.1%} | {best:.1%} |")
    print(f"Targets: {AGREEMENT_TARGET:.0%} the same, and accuracy within {ACCURACY_TARGET:.0%}.")
    same, _, accuracy, best = table["Mean"]
    return bool(same >= AGREEMENT_TARGET and abs(accuracy - best) <= ACCURACY_TARGET)


def main() -> int:
    checks = {"logits": check_logits, "labels": check_labels}
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--data", type=Path, required=True, help="has gpl-3.txt and tasks/")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--precision", default="int8")
    parser.add_argument("--only", choices=checks)
    parser.add_argument("--rows", type=int, help="only the first of each task")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--keep", type=Path, help="a folder that keeps float32's results")
    args = parser.parse_args()
    met = [check(args) for name, check in checks.items() if args.only in (None, name)]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
