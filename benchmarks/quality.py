"""How far the default precision is from Transformers in float32.

python benchmarks/quality.py --data DIR
"""

import argparse
import json
import sys
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM

import rowmill
from rowmill.backends.protocol import PAGE_SIZE
from rowmill.backends.step import Probe, Scores, Step
from rowmill.engine.settings import EngineSettings
from rowmill.executors.loader import load_native

KL_TARGET, AGREEMENT_TARGET = 0.0035, 0.98
FIRST_CHARACTER, TOKENS = 3000, 640
TASK = json.loads(Path(__file__).with_name("workloads.json").read_text())["classify"]


def divergence(model: str, text: str) -> tuple[float, float]:
    """The mean KL, and how often the top token is the same. Decodes, as generation does."""
    engine = load_native(EngineSettings(model))
    assert engine.tokenizer is not None
    tokens = engine.tokenizer.encode(text[FIRST_CHARACTER:])[:TOKENS]
    with torch.no_grad():
        exact = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
        expected = exact(torch.tensor([tokens])).logits[0].log_softmax(-1)
    whole_head = Probe(tuple(range(engine.shape.vocabulary)))
    rows = []
    for position, token in enumerate(tokens):
        arrays = ([token], [position], [0, 1], [range(TOKENS // PAGE_SIZE)], [0], [], [], [0])
        ids, positions, starts, tables, adapters, sources, targets, outputs = (
            np.array(values, np.int32) for values in arrays
        )
        step = Step(
            ids, positions, starts, tables, adapters, sources, targets, outputs, (whole_head,)
        )
        (scores,) = engine.backend.run(step)()
        assert isinstance(scores, Scores)
        rows.append(np.array(scores.logits, np.float32))
    found = torch.from_numpy(np.stack(rows)).log_softmax(-1)
    kl = (expected.exp() * (expected - found)).sum(-1).mean()
    return float(kl), float((expected.argmax(-1) == found.argmax(-1)).float().mean())


def labels(model: str, precision: str, rows: list[dict[str, str]]) -> list[str | None]:
    prompts = [TASK["prompt"].format_map(row) for row in rows]
    with rowmill.LLM(model, devices=["cpu"], precision=precision) as llm:
        results = llm.classify(prompts, TASK["labels"], system=TASK["system"])
    return [result.predicted_label for result in results]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--data", type=Path, required=True, help="the folder of gpl-3.txt")
    parser.add_argument("--model", default=TASK["model"])
    args = parser.parse_args()

    kl, same_top = divergence(args.model, (args.data / "gpl-3.txt").read_text("utf-8"))
    print(f"Mean KL: {kl:.4f} (target: at most {KL_TARGET}). Same top token: {same_top:.1%}.")
    with (args.data / "reviews-1000.jsonl").open(encoding="utf-8") as lines:
        rows = [json.loads(line) for line in lines]
    found = {precision: labels(args.model, precision, rows) for precision in ("int8", "float32")}
    agreement = np.mean(np.array(found["int8"]) == np.array(found["float32"]))
    print(f"Labels equal to float32's: {agreement:.1%} (target: at least {AGREEMENT_TARGET:.0%}).")
    for precision, predicted in found.items():
        right = np.mean([label == row["label"] for label, row in zip(predicted, rows, strict=True)])
        print(f"Accuracy in {precision}: {right:.1%}.")
    return 0 if kl <= KL_TARGET and agreement >= AGREEMENT_TARGET else 1


if __name__ == "__main__":
    sys.exit(main())
