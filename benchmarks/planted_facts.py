"""Plant facts in a 92,780-character PDF, and see whether `rowmill ask` finds and checks them.

    python benchmarks/planted_facts.py --data DIR

The PDF is the GPL and product reviews, with invented facts among them. Each fact gives one true
claim, in other words than the PDF's, and one false claim, so a coin would be right half the time.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import textwrap
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from reportlab.pdfgen.canvas import Canvas  # type: ignore[import-untyped]

CHARACTERS = 92_780
PAGE_LINES = 40


@dataclass(frozen=True)
class Fact:
    sentence: str  # in the PDF, with the true value
    claim: str  # with either value
    true: str
    false: str


_FACTS = """
The keeper of the Varnholt lighthouse is {}.|{} keeps the lighthouse at Varnholt.|Marisol Quill|Peter Dunn
A ticket for the island ferry costs {} crowns.|The ferry fare is {} crowns.|nineteen|forty
The hill observatory was completed in {}.|Work on the observatory ended in {}.|1911|1964
The doors of the town library are painted {}.|The library has {} doors.|green|yellow
The orchard behind the mill grows only {}.|The mill's orchard produces {}.|pears|cherries
The archive's oldest map was drawn in {}.|The oldest map comes from {}.|Lisbon|Oslo
The tram depot employs {} mechanics.|{} mechanics work at the depot.|37|82
The bakery on Cord Street is closed on {}.|The bakery does not open on {}.|Tuesdays|Fridays
The footbridge over the canal is made of {}.|The canal's footbridge is built from {}.|iron|oak
The harbour choir is conducted by {}.|{} conducts the choir.|Tomas Ekberg|Lena Ruiz
The reservoir is {} metres deep.|The depth of the reservoir is {} metres.|64|23
The school's mascot is a {}.|A {} is the mascot of the school.|heron|badger
The lantern festival takes place in {}.|The festival of lanterns is held in {}.|October|April
The museum's largest exhibit is a {}.|The biggest exhibit in the museum is a {}.|whale skeleton|steam engine
The company's warehouse moved to {} last year.|The warehouse is now in {}.|Rotterdam|Hamburg
The battery of the survey drone lasts {} minutes.|The drone's battery runs for {} minutes.|52|15
The foundation's license fee is paid in {}.|The foundation pays its fee in {}.|euros|dollars
The night train reaches the coast at {}.|The night train arrives at {}.|six o'clock|nine o'clock
The mayor's dog is called {}.|The mayor has a dog named {}.|Biscuit|Pepper
The glassworks exports most of its bottles to {}.|Most of the bottles go to {}.|Canada|Brazil
"""  # noqa: E501
FACTS = [Fact(*line.split("|")) for line in _FACTS.strip().splitlines()]


def write_pdf(path: Path, data: Path) -> list[int]:
    """Returns each fact's page. The lines and their ends come to CHARACTERS."""
    reviews = (data / "reviews-1000.jsonl").read_text("utf-8").splitlines()
    filler = (data / "gpl-3.txt").read_text("utf-8").split()
    filler += (word for line in reviews for word in json.loads(line)["review"].split())
    sentences = [fact.sentence.format(fact.true) for fact in FACTS]
    room = CHARACTERS - sum(len(sentence) + 1 for sentence in sentences)
    lines = textwrap.wrap(" ".join(filler * 2)[:room], 90, break_on_hyphens=False)
    ends = [number + 1 for number, line in enumerate(lines) if line.endswith(".")]
    places = sorted(random.Random(0).sample(ends, len(FACTS)), reverse=True)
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


def check(pdf: Path, claims: list[str], args: argparse.Namespace) -> list[dict[str, Any]]:
    command = [sys.executable, "-m", "rowmill", "ask", str(pdf), "--check", "-o", "-"]
    command += ["--model", args.model, "--max-input-tokens", str(args.max_input_tokens)]
    command += ["--max-new-tokens", "40", *(["--threads", args.threads] if args.threads else [])]
    command += [word for claim in claims for word in ("-q", claim)]
    output = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout
    return [json.loads(line) for line in output.splitlines()]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    add = parser.add_argument
    add("--data", type=Path, required=True, help="the folder of reviews-1000.jsonl and gpl-3.txt")
    add("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    add("--facts", type=int, default=len(FACTS), help="how many of them to check")
    add("--max-input-tokens", type=int, default=1024, help="of each claim with its passages")
    add("--threads")
    args = parser.parse_args()
    facts = FACTS[: args.facts]
    claims = [fact.claim.format(value) for fact in facts for value in (fact.true, fact.false)]
    with tempfile.TemporaryDirectory() as folder:
        pdf = Path(folder, "planted.pdf")
        pages = write_pdf(pdf, args.data)
        rows = check(pdf, claims, args)

    found = sum(pages[index // 2] in row["pages"] for index, row in enumerate(rows))
    first = sum(pages[index // 2] == row["pages"][0] for index, row in enumerate(rows))
    true, false = rows[0::2], rows[1::2]
    accepted = sum(row["predicted_label"] == "yes" for row in true)
    denied = [
        (f, row) for f, row in zip(facts, false, strict=True) if row["predicted_label"] == "no"
    ]
    corrected = sum(fact.true.lower() in row["llm_output"].lower() for fact, row in denied)
    right = accepted + len(denied)
    print(f"{args.model}, prompts of at most {args.max_input_tokens:,} tokens")
    print(f"the fact's page is among those chosen  {found} of {len(rows)} (target: all)")
    print(f"the fact's page comes first            {first} of {len(rows)}")
    print(f"--check is right                       {right} of {len(rows)}, {right / len(rows):.0%}")
    print(f"  true claims get yes                  {accepted} of {len(true)}")
    print(f"  false claims get no                  {len(denied)} of {len(false)}")
    print(f"  their correction has the true value  {corrected} of {len(denied)}")
    return 0 if found == len(rows) else 1


if __name__ == "__main__":
    sys.exit(main())
