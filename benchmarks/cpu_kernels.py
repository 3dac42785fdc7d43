"""The cpu backend's kernels against the machine's limits, on real models' shapes.

python benchmarks/cpu_kernels.py

Weights are random. Each timed step follows a measurement of the limit, and the table has the
median of their ratios. ROWMILL_ISA picks another instruction set.
"""

import argparse
import random
import time
from collections.abc import Iterator, Mapping, Sequence
from statistics import median
from typing import Any

import numpy as np

from rowmill.backends.cpu import kernels
from rowmill.backends.cpu.backend import CpuBackend
from rowmill.backends.cpu.formats import fastest_format
from rowmill.backends.protocol import PAGE_SIZE, Network
from rowmill.backends.step import Draw, Step
from rowmill.backends.weights import Linear
from rowmill.executors.cores import usable_cores
from rowmill.models.architectures import build_network
from rowmill.models.config import read_config
from rowmill.models.hub import locate
from rowmill.models.shapes import KNOWN_CONFIGS
from rowmill.models.synthetic import RandomWeights

MATMUL_TARGET, SAMPLING_TARGET = 0.8, 0.05
CHUNK, CONTEXT, SAMPLES = 512, 1024, 64


def step(starts: Sequence[int], tokens: int, draws: Sequence[Draw]) -> Step:
    """Sequences that share all the pages before their start, each with `tokens` new tokens."""
    count, shared = len(starts), starts[0] // PAGE_SIZE
    own = -(-tokens // PAGE_SIZE)
    tables = [
        [*range(shared), *range(shared + s * own, shared + (s + 1) * own)] for s in range(count)
    ]
    positions = np.array([s + t for s in starts for t in range(tokens)], np.int32)
    ends = np.arange(count + 1, dtype=np.int32) * np.int32(tokens)
    none = np.zeros(0, np.int32)
    return Step(
        tokens=np.random.default_rng(0).integers(10_000, size=len(positions), dtype=np.int32),
        positions=positions,
        starts=ends,
        page_tables=np.array(tables, np.int32),
        adapters=np.zeros(count, np.int32),
        copy_from=none,
        copy_to=none,
        outputs=ends[1:] - np.int32(1),
        queries=tuple(draws),
    )


def timed(backend: CpuBackend, work: Step) -> dict[str, float]:
    before = backend.seconds()
    backend.run(work)
    return {kind: seconds - before[kind] for kind, seconds in backend.seconds().items()}


def matmul_ops(network: Network, tokens: int, outputs: int) -> int:
    """Past the last layer's first matrix, only the outputs are computed."""
    sizes = [w.inputs * w.outputs for w in network.weights if isinstance(w, Linear)][:-1]
    return 2 * (tokens * sum(sizes[:-3]) + outputs * sum(sizes[-3:]))


def row(name: str, config: Mapping[str, Any], threads: int, rounds: int) -> str:
    network, backend = build_network(config), CpuBackend("int8", threads, on_disk=False)
    backend.load(network, RandomWeights(network))
    shape, start = network.shape, CONTEXT - CHUNK
    backend.run(step([0], start, [Draw()]))
    prefill = step([start], CHUNK, [Draw()])
    draws = [Draw(0.8, 0, 0.9, random.Random(sample).random()) for sample in range(SAMPLES)]
    decode = step([start] * SAMPLES, 1, draws)
    pairs = (shape.layers - 1) * (CHUNK * start + CHUNK * (CHUNK + 1) // 2)
    figures = []
    for _ in range(rounds):
        peak = kernels.extension().peak_ops_per_second(
            kernels.instruction_set(), fastest_format("int8").name, threads
        )
        long, wide = timed(backend, prefill), timed(backend, decode)
        figures.append(
            (
                matmul_ops(network, CHUNK, 1) / long["matmul"] / peak,
                matmul_ops(network, CHUNK, 1) / (long["matmul"] + long["rounding"]) / peak,
                matmul_ops(network, SAMPLES, SAMPLES) / wide["matmul"] / peak,
                4 * pairs * shape.heads * shape.head_size / long["attention"] / peak,
                wide["sampling"] / sum(wide.values()),
                peak,
            )
        )
    *shares, peak = map(median, zip(*figures, strict=True))
    return f"| {name} | {' | '.join(f'{share:.1%}' for share in shares)} | {peak / 1e9:.0f} |"


def sharing_rows(config: Mapping[str, Any], threads: int, many: int) -> Iterator[str]:
    """`many` threads need not have cores: they only show which barriers would lack tasks."""
    network = build_network(config)
    own, crowded = (CpuBackend("int8", count, on_disk=False) for count in (threads, many))
    for backend in (own, crowded):
        backend.load(network, RandomWeights(network))
        backend.run(step([0], CONTEXT, [Draw()]))
    for name, work in {
        f"{CHUNK} prompt tokens": step([CHUNK], CHUNK, [Draw()]),
        f"Decoding {SAMPLES}": step([CHUNK] * SAMPLES, 1, [Draw()] * SAMPLES),
        "Decoding one": step([CHUNK], 1, [Draw()]),
    }.items():
        serial = []
        for _ in range(9):
            shared, started = own.sharing().seconds, time.perf_counter()
            own.run(work)
            serial.append(1 - (own.sharing().seconds - shared) / (time.perf_counter() - started))
        before, _, after = crowded.sharing(), crowded.run(work), crowded.sharing()
        barriers, thin = after.barriers - before.barriers, after.thin - before.thin
        yield f"| {name} | {median(serial):.1%} | {barriers} | {thin} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--many", type=int, default=16, help="threads for which tasks are counted")
    args = parser.parse_args()
    hub = ("HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2")
    configs = {name.partition("/")[2]: read_config(locate(name, weights=False)) for name in hub}
    configs["Qwen2.5-0.5B-Instruct"] = dict(KNOWN_CONFIGS["Qwen2.5-0.5B-Instruct"])
    print(f"{kernels.instruction_set()}, {args.threads} threads.")
    print(
        f"Targets: matmul at {MATMUL_TARGET:.0%} of peak; "
        f"sampling of 150,000 tokens under {SAMPLING_TARGET:.0%}.\n"
    )
    print(
        f"| Shape | Matmul, {CHUNK} rows | With norms and rounding | Matmul, {SAMPLES} rows "
        "| Attention | Top-p's share of a step | Peak, GOP/s |\n|---|---|---|---|---|---|---|"
    )
    for name, config in configs.items():
        print(row(name, config, args.threads, args.rounds), flush=True)
    print(
        f"\n| A step of SmolLM2-135M | Serial time | Barriers on {args.many} threads "
        "| With fewer tasks than threads |\n|---|---|---|---|"
    )
    print(*sharing_rows(configs["SmolLM2-135M-Instruct"], args.threads, args.many), sep="\n")


if __name__ == "__main__":
    main()
