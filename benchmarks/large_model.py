"""The memory in which a model of Llama-3.1-8B's shape labels rows at --precision int4.

    python benchmarks/large_model.py FOLDER

FOLDER gets a checkpoint of 16 GB, whose layers have the same random weights, and its packed form.
The figure is the sum of the peaks of the command and its worker, the first load included.
"""

import argparse
import json
import os
import sys
from pathlib import Path

from processes import running, sum_of_peaks
from random_checkpoint import write_checkpoint
from safetensors.numpy import load_file, save_file

from rowmill.models.shapes import KNOWN_CONFIGS

SHAPE = "Llama-3.1-8B"
MOST_BYTES = 6.5e9


def write_model(folder: Path) -> None:
    """A layer to a shard, so that writing it takes little memory too."""
    write_checkpoint(folder, SHAPE, num_hidden_layers=1)
    tensors = load_file(folder / "model.safetensors")
    depth = KNOWN_CONFIGS[SHAPE]["num_hidden_layers"]
    places = dict.fromkeys(tensors, "model-0.safetensors")
    (folder / "model.safetensors").rename(folder / "model-0.safetensors")
    for layer in range(1, depth):
        own = {k.replace(".0.", f".{layer}."): v for k, v in tensors.items() if ".0." in k}
        save_file(own, folder / f"model-{layer}.safetensors")
        places |= dict.fromkeys(own, f"model-{layer}.safetensors")
    config = json.loads((folder / "config.json").read_text()) | {"num_hidden_layers": depth}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path, help="a new one")
    parser.add_argument("--rows", default="32")
    parser.add_argument("--threads")
    args = parser.parse_args()
    args.folder.mkdir()
    write_model(args.folder / "model")
    words = ["--sample", args.rows, "--precision", "int4"]
    words += ["--model", args.folder / "model", "-o", args.folder / "out.jsonl"]
    words += ["--threads", args.threads] if args.threads else []
    environment = os.environ | {"ROWMILL_CACHE_DIR": str(args.folder / "cache")}
    with running("run", *words, env=environment) as job:
        peak_bytes = sum_of_peaks(job, poll_seconds=0.1)
    print(f"A peak of {peak_bytes / 1e9:.2f} GB (target: {MOST_BYTES / 1e9}).")
    return int(peak_bytes > MOST_BYTES)


if __name__ == "__main__":
    sys.exit(main())
