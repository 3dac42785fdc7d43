"""Constrain answers about real reviews to a nested schema, and validate them independently.

python benchmarks/schemas.py --data DIR
"""

import argparse
import json
import sys
import time
from pathlib import Path
from typing import Any

import jsonschema
from data_files import REVIEWS, read_rows

import rowmill

FINISH_TARGET = 0.95
PROMPT = (
    "Review: {review}\n\nDescribe the review as JSON: its sentiment, the product (name and "
    "category), the aspects that it mentions with an opinion of each, and whether to recommend it."
)


def record(**properties: Any) -> dict[str, Any]:
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


# Nothing bounds its strings, so a model can still ramble and fail to finish. Without maxItems, a
# small model at temperature 0 often repeats one aspect up to the token limit: see --unbounded.
SCHEMA = record(
    sentiment=record(
        label={"enum": ["positive", "negative"]},
        stars={"type": "integer", "minimum": 1, "maximum": 5},
    ),
    product=record(
        name={"type": ["string", "null"]},
        category={"enum": ["phone", "headset", "charger", "case", "battery", "other"]},
    ),
    aspects={
        "type": "array",
        "maxItems": 3,
        "items": record(name={"type": "string"}, opinion={"enum": ["good", "bad", "mixed"]}),
    },
    recommend={"type": "boolean"},
)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--data", type=Path, required=True, help="the folder of reviews-1000.jsonl")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rows", type=int, default=200)
    parser.add_argument("--threads", type=int)
    parser.add_argument("--unbounded", action="store_true", help="drop the list's maxItems")
    args = parser.parse_args()
    if args.unbounded:
        del SCHEMA["properties"]["aspects"]["maxItems"]
    prompts = [PROMPT.format_map(row) for row in read_rows(args.data / REVIEWS, args.rows)]

    with rowmill.LLM(args.model, threads=args.threads) as llm:
        started = time.perf_counter()
        results = llm.generate(prompts, schema=SCHEMA)
        seconds = time.perf_counter() - started
    finished = [result for result in results if result.error is None]
    validator = jsonschema.Draft202012Validator(SCHEMA)
    valid = sum(validator.is_valid(json.loads(result.text)) for result in finished)
    tokens = sum(len(result.token_ids) for result in results)

    share = len(finished) / len(results)
    print(f"{args.model} on {llm.backend}: {tokens:,} new tokens in {seconds:.1f} s")
    print(f"finished  {len(finished)} of {len(results)}, {share:.1%} (target: {FINISH_TARGET:.0%})")
    print(f"valid     {valid} of {len(finished)} (target: all)")
    return 0 if share >= FINISH_TARGET and valid == len(finished) else 1


if __name__ == "__main__":
    sys.exit(main())
