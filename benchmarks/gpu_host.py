"""The host's ceiling: whole jobs on a simulated H100, whose only cost is `rowmill plan`'s time.

    python benchmarks/gpu_host.py --data DATA_FOLDER [--release CHECKOUT]

No figure here is a GPU's. Each says how fast the host could feed one. gpu_suite/simulated.py is
the device.
"""

import argparse
import json
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

from checkouts import ROOT, environment
from comparison.workloads import read_workloads
from data_files import read_rows
from gpu_suite.simulated_job import Card
from interleaving import interleave

from rowmill.models.architectures import build_network
from rowmill.models.hub import locate
from rowmill.models.shapes import KNOWN_CONFIGS
from rowmill.models.synthetic import write_random_checkpoint
from rowmill.planning.arithmetic import Stages
from rowmill.planning.hardware import GPUS
from rowmill.text.tokenizer import Tokenizer

SMALL, LARGE = "Qwen2.5-0.5B-Instruct", "Qwen2-7B"
CLASSIFY = read_workloads()["classify"]  # its model lends the tokenizer and the chat template
GPU_SEQUENCES = 512

Figures = dict[str, float]


@dataclass(frozen=True)
class Workload:
    model: str
    rows: int
    options: Mapping[str, Any]
    mean_tokens: float = float("inf")  # after which a sample ends, each at a random length


WORKLOADS = {
    "classify": Workload(
        SMALL,
        20_000,
        {"system": CLASSIFY.system, "prompt": CLASSIFY.prompt, "labels": CLASSIFY.labels},
    ),
    "samples": Workload(
        LARGE,
        1,
        {"prompt": "{review}", "raw": True, "n": 64, "temperature": 1.0, "max_new_tokens": 256},
    ),
    "ragged": Workload(
        LARGE,
        4000,
        {"prompt": "Reply to this review: {review}", "temperature": 0.8, "max_new_tokens": 256},
        mean_tokens=100,
    ),
}


def card(model: str) -> Card:
    network, gpu = build_network(KNOWN_CONFIGS[model]), GPUS["H100"]
    stages, shape = Stages(network), network.shape
    return Card(
        gpu.bytes_per_second,
        gpu.ops_per_second,
        body=stages.body.weights,
        tail=stages.tail.weights,
        head=shape.vocabulary * shape.hidden,
        token_bytes=2 * sum(cache.values for cache in shape.caches),
        pair_ops=4 * shape.layers * shape.heads * shape.head_size,
    )


def write_model(folder: Path, model: str) -> None:
    config = KNOWN_CONFIGS[model]
    narrow = {"hidden_size": 2 * config["num_attention_heads"], "intermediate_size": 2}
    write_random_checkpoint(folder, {**config, **narrow, "tie_word_embeddings": True})
    for path in locate(CLASSIFY.model, weights=False).glob("tokenizer*"):
        shutil.copyfile(path, folder / path.name)


def write_rows(path: Path, name: str, rows: int, data: Path, tokenizer: Tokenizer) -> None:
    """Each row is a real review with its words shuffled, since equal rows are computed once."""
    if name == "samples":
        document = (data / "gpl-3.txt").read_text("utf-8")
        texts = [tokenizer.decode(tokenizer.encode(document)[:2048])]
    else:
        reviews = [row["review"].split() for row in read_rows(data / CLASSIFY.input)]
        generator, distinct = random.Random(0), dict[str, None]()
        while len(distinct) < rows:
            words = generator.choice(reviews)
            distinct[" ".join(generator.sample(words, len(words)))] = None
        texts = list(distinct)
    path.write_text("".join(json.dumps({"review": text}) + "\n" for text in texts), "utf-8")


def prepare(folder: Path, name: str, scale: float, data: Path) -> Path:
    """Writes a job's model, its input, and the JSON file for simulated_job.py, which it returns."""
    workload = WORKLOADS[name]
    model, source = folder / workload.model, folder / f"{name}.jsonl"
    if not model.exists():
        write_model(model, workload.model)
    tokenizer = Tokenizer(model)
    write_rows(source, name, round(scale * workload.rows), data, tokenizer)
    simulation = {
        "card": asdict(card(workload.model)),
        "scored": "labels" in workload.options,
        "end_token": tokenizer.end_token,
        "end_chance": 1 / workload.mean_tokens,
        "figures": str(folder / "figures.json"),
    }
    job = {"input": str(source), "output": str(folder / "out.jsonl"), "model": str(model)}
    job |= {"backend": "torch", "devices": ["cpu"], "batch_size": GPU_SEQUENCES, **workload.options}
    order = folder / f"{name}.json"
    order.write_text(json.dumps({"simulation": simulation, "job": job}), "utf-8")
    return order


def run(order: Path, tree: Path) -> Figures:
    done = subprocess.run(
        [sys.executable, "-m", "gpu_suite.simulated_job", str(order)],
        env=environment(tree, ROOT / "benchmarks") | {"TRITON_INTERPRET": "0"},
        stdout=subprocess.PIPE,
        check=True,
    )
    found = json.loads(done.stdout) | json.loads(order.with_name("figures.json").read_text("utf-8"))
    if found["failed_rows"] or found["lost"]:
        raise SystemExit(f"{found['failed_rows']} rows failed, and {found['lost']} workers died.")
    rows, steps = found["rows"], found["steps"]
    return {
        "rows a second": rows / found["job seconds"],
        "new tokens a second": found["output_tokens"] / found["job seconds"],
        "device busy, %": 100 * found["busy seconds"] / found["seconds"],
        "steps on graphs, %": 100 * found.get("replayed steps", 0) / steps,
        "steps": steps,
        "sequences a step": found["sequences"] / steps,
        "launches a step": found["launches"],
        "graphs captured": found.get("captures", 0),
        "step thread's CPU, ms a step": 1e3 * found["thread seconds"] / steps,
        "step thread's CPU, us a row": 1e6 * found["thread seconds"] / rows,
        "worker's CPU, us a row": 1e6 * found["process seconds"] / rows,
        "coordinator's CPU, us a row": 1e6 * found["coordinator seconds"] / rows,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--release", type=Path, help="a checkout to run in turn with this one")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--scale", type=float, default=1, help="of the number of rows")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    trees = {"this tree": ROOT} | ({"release": args.release.resolve()} if args.release else {})
    print("The host's ceiling on a simulated H100. These are not a GPU's figures.")
    with tempfile.TemporaryDirectory() as folder:
        for name in args.workloads:
            order = prepare(Path(folder), name, args.scale, args.data)
            contenders = {tree: partial(run, order, path) for tree, path in trees.items()}
            runs = interleave(contenders, args.rounds)
            print(f"\n{f'{name}, {WORKLOADS[name].model}':<34}", *(f"{t:>12}" for t in trees))
            for figure in runs["this tree"][0]:
                medians = (statistics.median(r[figure] for r in own) for own in runs.values())
                print(f"{figure:<34}", *(f"{median:>12,.1f}" for median in medians), flush=True)
            for tree, own in runs.items():
                rates = ", ".join(f"{r['rows a second']:,.1f}" for r in own)
                print(f"Rows a second in each round, {tree}: {rates}", flush=True)


if __name__ == "__main__":
    main()
