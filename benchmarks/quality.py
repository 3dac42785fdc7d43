"""How far a precision is from float32: in its logits, and in its labels.

python benchmarks/quality.py --data DIR

The KL is from Transformers. Labels are those of `--question` on each task of DIR/tasks, with no
examples, and are compared with rowmill's own in float32.
"""

import argparse
import json
import sys
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from data_files import read_rows
from divergence import cached, divergence, engine_logits, exact_logits, passage

import rowmill
from rowmill.engine.settings import EngineSettings
from rowmill.executors.loader import load_native
from rowmill.models.digest import text_digest
from rowmill.tasks.statistics import balanced_accuracy

KL_TARGET, AGREEMENT_TARGET, ACCURACY_TARGET = 0.0035, 0.96, 0.01


def kept(folder: Path | None, key: object, compute: Callable[[], np.ndarray]) -> np.ndarray:
    return cached(folder / f"{text_digest(repr(key))}.npy", compute) if folder else compute()


def check_logits(args: argparse.Namespace) -> bool:
    settings = EngineSettings(args.model, precision=args.precision, threads=args.threads)
    with closing(load_native(settings)) as engine:
        assert engine.tokenizer is not None
        print(f"{args.model} on {engine.description}")
        tokens = passage(engine.tokenizer, args.data)
        logits = engine_logits(engine, tokens)
    exact = kept(args.keep, (args.model, tokens), partial(exact_logits, args.model, tokens))
    found = divergence(exact, logits)
    print(
        f"Mean KL: {found.mean_kl:.4f} (target: at most {KL_TARGET}). "
        f"Same top token: {found.same_top:.1%}."
    )
    return found.mean_kl <= KL_TARGET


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
        rows = read_rows(args.data / "tasks" / f"{name}.csv", args.rows)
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
