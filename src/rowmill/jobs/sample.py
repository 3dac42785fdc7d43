"""Made-up reviews for --sample: the same ones every time."""

import json
import random
from pathlib import Path

_PRODUCTS = ("kettle", "backpack", "desk lamp", "keyboard", "tent", "blender", "speaker", "drill")
_OPENINGS = (
    "I bought this {} last month.",
    "My second {}.",
    "This {} was a gift.",
    "About the {}:",
)
_VERDICTS = {
    "positive": (
        "It works perfectly and I love it.",
        "Sturdy, quiet and easy to use.",
        "Excellent quality for the price.",
        "I am delighted, and would recommend it to anyone.",
        "Still great after daily use.",
    ),
    "negative": (
        "It broke within a week.",
        "Flimsy parts and a terrible finish.",
        "A waste of money, so I asked for a refund.",
        "It stopped after two days. Very disappointing.",
        "Awful. I returned it.",
    ),
}


def write_sample(path: Path, rows: int) -> None:
    draw = random.Random(0).random  # the one method whose stream Python keeps across releases

    def choose(choices: tuple[str, ...]) -> str:
        return choices[int(draw() * len(choices))]

    with path.open("w", encoding="utf-8", newline="\n") as file:
        for number in range(1, rows + 1):
            product, label = choose(_PRODUCTS), choose(tuple(_VERDICTS))
            review = f"{choose(_OPENINGS).format(product)} {choose(_VERDICTS[label])}"
            row = {"id": number, "product": product, "review": review, "label": label}
            file.write(json.dumps(row) + "\n")
