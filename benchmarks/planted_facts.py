"""Plant facts in a 92,780-character PDF, and see how `rowmill ask` finds, quotes and checks them.

    python benchmarks/planted_facts.py --data DIR --model HuggingFaceTB/SmolLM2-1.7B-Instruct

The PDF is the GPL and product reviews, with the invented facts of planted_facts.csv among them.
Each fact gives a true claim in other words than the PDF's, a false claim, a question, and a
reworded question that shares no rare word with it. It also gives a question and a claim that the
PDF does not address: for every other fact these are about its own subject, which is the hard kind.
A language model wrote the facts and the questions.

Prompts and thresholds are chosen on `--document tuning`, which has other facts in other text.
"""

import argparse
import csv
import json
import random
import subprocess
import sys
import tempfile
import textwrap
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from data_files import read_rows, reviews
from reportlab.pdfgen.canvas import Canvas  # type: ignore[import-untyped]

from rowmill.documents.words import terms
from rowmill.formats.documents.reading import read_document

CHARACTERS = 92_780
PAGE_LINES = 40
COMMON = 20  # a word that the PDF has so many times is not rare

Row = dict[str, Any]


@dataclass(frozen=True)
class Fact:
    document: str
    sentence: str  # in the PDF, with the true value
    claim: str  # with either value
    true: str
    false: str
    question: str
    reworded: str
    unanswerable: str
    unaddressed: str

    @property
    def planted(self) -> str:
        return self.sentence.format(self.true)

    def asked(self, kind: str) -> str:
        text: str = getattr(self, kind)
        return self.claim.format(text) if kind in ("true", "false") else text


def read_facts(document: str) -> list[Fact]:
    with Path(__file__).with_suffix(".csv").open(encoding="utf-8", newline="") as file:
        facts = [Fact(**row) for row in csv.DictReader(file, delimiter="|")]
    return [fact for fact in facts if fact.document == document]


def write_pdf(path: Path, data: Path, facts: list[Fact]) -> list[int]:
    """Returns each fact's page. The lines and their ends come to CHARACTERS."""
    filler = (data / "gpl-3.txt").read_text("utf-8").split()
    if facts[0].document == "tuning":
        texts = [row["text"] for row in read_rows(data / "tasks" / "food.csv")]
    else:
        texts = reviews(data)
    filler += (word for text in texts for word in text.split())
    sentences = [fact.planted for fact in facts]
    room = CHARACTERS - sum(len(sentence) + 1 for sentence in sentences)
    lines = textwrap.wrap(" ".join(filler * 2)[:room], 90, break_on_hyphens=False)
    ends = [number + 1 for number, line in enumerate(lines) if line.endswith(".")]
    places = sorted(random.Random(0).sample(ends, len(facts)), reverse=True)
    for place, sentence in zip(places, sentences, strict=True):
        lines.insert(place, sentence)
    canvas = Canvas(str(path))
    for start in range(0, len(lines), PAGE_LINES):
        text = canvas.beginText(50, 780)
        text.setFont("Helvetica", 11)
        text.textLines(lines[start : start + PAGE_LINES])
        canvas.drawText(text)
        canvas.showPage()
    canvas.save()
    return [lines.index(sentence) // PAGE_LINES + 1 for sentence in sentences]


def check_rewording(facts: list[Fact], text: str) -> None:
    counts = Counter(terms(text))
    for fact in facts:
        shared = set(terms(fact.planted)) & set(terms(fact.reworded))
        if rare := [word for word in shared if counts[word] < COMMON]:
            sys.exit(f'"{fact.reworded}" shares {rare} with its fact.')


def ask(pdf: Path, questions: list[str], args: argparse.Namespace, *flags: str) -> list[Row]:
    command = [sys.executable, "-m", "rowmill", "ask", str(pdf), *flags, "-o", "-"]
    command += ["--model", args.model, "--max-input-tokens", str(args.max_input_tokens)]
    command += ["--max-new-tokens", "24", *(["--threads", args.threads] if args.threads else [])]
    command += [word for question in questions for word in ("-q", question)]
    output = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout
    return [json.loads(line) for line in output.splitlines()]


def show(title: str, hits: list[bool], target: float | None = None) -> bool:
    share = sum(hits) / max(1, len(hits))
    aim = "" if target is None else f" (target: {target:.0%})"
    print(f"{title:58}{sum(hits):3} of {len(hits)}, {share:.0%}{aim}")
    return share >= (target or 0)


def report(facts: list[Fact], pages: list[int], text: str, rows: dict[str, list[Row]]) -> bool:
    def of(*kinds: str) -> list[tuple[Fact, int, Row]]:
        return [each for kind in kinds for each in zip(facts, pages, rows[kind], strict=True)]

    def holding(field: str, *kinds: str) -> list[bool]:
        return [fact.true.lower() in (row[field] or "").lower() for fact, _, row in of(*kinds)]

    def quoting(*kinds: str) -> list[bool]:
        return [fact.planted in (row["quote"] or "") for fact, _, row in of(*kinds)]

    def found(wanted: bool, *kinds: str) -> list[bool]:
        return [row["found"] is wanted for _, _, row in of(*kinds)]

    accepted = [row["predicted_label"] == "yes" for row in rows["true"]]
    denied = [row["predicted_label"] == "no" for row in rows["false"]]
    quotes = [row["quote"] for _, _, row in of(*rows) if row["quote"]]
    near = [page in (row["pages"] or ())[:3] for _, page, row in of("reworded")]
    met = [
        show("Claims right", accepted + denied, 0.85),
        show("  false ones", denied, 0.75),
        show("  false ones whose correction has the true value", holding("llm_output", "false")),
        show("  claims with found true", found(True, "true", "false")),
        show("Unaddressed claims with found false", found(False, "unaddressed")),
        show("Quotes that are in the document", [quote in text for quote in quotes], 1),
        show(
            "Claims and questions whose quote holds the fact",
            quoting("true", "false", "question"),
            0.85,
        ),
        show("  reworded questions", quoting("reworded")),
        show("Unanswerable questions with found false", found(False, "unanswerable"), 0.8),
        show("  those about a planted subject", found(False, "unanswerable")[::2]),
        show("Answerable questions with found true", found(True, "question"), 0.9),
        show("  reworded questions", found(True, "reworded")),
        show("Answers that have the true value", holding("llm_output", "question")),
        show("Reworded questions whose page is among the first three", near, 0.8),
        show("  and that have found true", [*map(min, near, found(True, "reworded"))]),
    ]
    return all(met)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    add = parser.add_argument
    add("--data", type=Path, required=True, help="the folder of reviews-1000.jsonl and gpl-3.txt")
    add("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    add("--document", choices=("measuring", "tuning"), default="measuring")
    add("--facts", type=int, help="how many of them to ask about")
    add("--max-input-tokens", type=int, default=1024, help="of each question with its passages")
    add("--threads")
    add("--rows", type=Path, help="write every answer to this file, as JSON")
    args = parser.parse_args()
    planted = read_facts(args.document)
    facts, rows = planted[: args.facts], {}
    with tempfile.TemporaryDirectory() as folder:
        pdf = Path(folder, "planted.pdf")
        pages = write_pdf(pdf, args.data, planted)[: args.facts]
        text = read_document(pdf).text
        check_rewording(facts, text)
        for kinds in (("true", "false", "unaddressed"), ("question", "reworded", "unanswerable")):
            check = "true" in kinds
            texts = [fact.asked(kind) for fact in facts for kind in kinds]
            answers = ask(pdf, texts, args, *["--check"] * check)
            rows |= {kind: answers[at :: len(kinds)] for at, kind in enumerate(kinds)}
    if args.rows:
        args.rows.write_text(json.dumps(rows, indent=1), "utf-8")
    print(f"{args.model}, the {args.document} document, {args.max_input_tokens:,} tokens a prompt")
    return 0 if report(facts, pages, text, rows) else 1


if __name__ == "__main__":
    sys.exit(main())
