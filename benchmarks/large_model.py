"""The memory in which a model of Llama-3.1-8B's shape labels rows at --precision int4.

    python benchmarks/large_model.py FOLDER

FOLDER gets a checkpoint of 16 GB, whose layers have the same random weights, and its packed form.
The figure is the sum of the peaks of the command and its worker, the first load included.
"""

import argparse
import json
import os
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
from plan_accuracy import resident_peak
from random_checkpoint import write_checkpoint
from safetensors.numpy import load_file, save_file

from rowmill.models.shapes import KNOWN_CONFIGS

SHAPE = "Llama-3.1-8B"
MOST_BYTES = 6.5e9


def write_model(folder: Path) -> None:
    """A layer to a shard, so that writing it takes little memory too."""
    write_checkpoint(folder, SHAPE, num_hidden_layers=1)
    tensors, depth = (
        load_file(folder / "model.safetensors"),
        KNOWN_CONFIGS[SHAPE]["num_hidden_layers"],
    )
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
    command = [sys.executable, "-m", "rowmill", "run", "--sample", args.rows, "--precision", "int4"]
    command += ["--model", args.folder / "model", "-o", args.folder / "out.jsonl"]
    command += ["--threads", args.threads] if args.threads else []
    job = psutil.Popen(command, env=os.environ | {"ROWMILL_CACHE_DIR": str(args.folder / "cache")})
    peaks: dict[int, int] = {}
    while job.poll() is None:
        with suppress(psutil.Error, OSError):
            for process in (job, *job.children(recursive=True)):
                peaks[process.pid] = max(peaks.get(process.pid, 0), resident_peak(process))
        time.sleep(0.1)
    print(f"A peak of {sum(peaks.values()) / 1e9:.2f} GB (target: {MOST_BYTES / 1e9}).")
    return job.returncode or int(sum(peaks.values()) > MOST_BYTES)


if __name__ == "__main__":
    sys.exit(main())
