"""What three questions of a long row cost beside one, and how many `extract` answers finish.

python benchmarks/typed_questions.py DATA_FOLDER
"""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

import jsonschema
from data_files import REVIEWS, read_rows

import rowmill

ROW_CHARACTERS = 2500
EXTRACTED_ROWS = 200
SCORED = {
    "subject": {
        "type": "choice",
        "instructions": "What is this passage mainly about?",
        "criteria": ["copying", "patents", "warranty", "source code", "termination"],
    },
    "duty": {"type": "yes_no", "instructions": "Does it oblige the reader to do something?"},
    "difficulty": {
        "type": "score",
        "instructions": "How hard is it to read?",
        "criteria": ["easy", "moderate", "hard"],
    },
}
EXTRACT = {
    "type": "extract",
    "instructions": "What does the review say?",
    "fields": {"product": "str", "aspects": ["str"], "months_used": "int", "recommends": "bool"},
}
ANSWER = {
    "type": "object",
    "properties": {
        "product": {"type": ["string", "null"]},
        "aspects": {"type": ["array", "null"], "items": {"type": "string"}},
        "months_used": {"type": ["integer", "null"]},
        "recommends": {"type": ["boolean", "null"]},
    },
    "required": list(EXTRACT["fields"]),
    "additionalProperties": False,
}


def shared_state(data: Path, folder: Path, settings: dict[str, Any]) -> None:
    text, source = (data / "gpl-3.txt").read_text(encoding="utf-8"), folder / "long.jsonl"
    starts = range(0, len(text) - ROW_CHARACTERS, ROW_CHARACTERS)
    lines = (json.dumps({"text": text[at : at + ROW_CHARACTERS]}) + "\n" for at in starts)
    source.write_text("".join(lines), encoding="utf-8")
    one, three = (
        rowmill.run(source, folder / "out.jsonl", task={"questions": questions}, **settings)
        for questions in ({"subject": SCORED["subject"]}, SCORED)
    )
    ratio = three.computed_prompt_tokens / one.computed_prompt_tokens
    print(f"Three questions of {one.rows} long rows compute {ratio:.2f} times the tokens of one.")


def extraction(data: Path, folder: Path, settings: dict[str, Any]) -> None:
    task, output = {"state": "{review}", "questions": {"facts": EXTRACT}}, folder / "out.jsonl"
    rowmill.run(data / REVIEWS, output, task=task, limit=EXTRACTED_ROWS, **settings)
    rows = read_rows(output)
    finished = [row["facts"] for row in rows if row["error"] is None]
    valid = sum(map(jsonschema.Draft202012Validator(ANSWER).is_valid, finished))
    filled = {name: sum(row[name] is not None for row in finished) for name in ANSWER["required"]}
    print(f"extract: {len(finished)} of {len(rows)} finish, {valid} validate. Not null: {filled}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--threads", type=int)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for measure in (shared_state, extraction):
            measure(args.data, Path(folder), {"model": args.model, "threads": args.threads})


if __name__ == "__main__":
    main()
