"""The rates of four-bit weights beside int8, on one model.

    python benchmarks/four_bits.py --gguf SmolLM2-1.7B-Instruct-Q4_K_M.gguf

Each round times one prompt and then one stream's decode on every side in turn. The table has each
side's median rate, and the median of its ratios to int8 within a round.
"""

import argparse
import time
from statistics import median

from cpu_kernels import step

from rowmill.backends.protocol import Backend
from rowmill.backends.step import Draw
from rowmill.engine.settings import EngineSettings
from rowmill.executors.cores import usable_cores
from rowmill.executors.loader import load_native

DECODE_TARGET, PREFILL_TARGET = 1.4, 0.8


def rates(backend: Backend, prompt: int, new: int) -> tuple[float, float]:
    """Prompt tokens and output tokens a second."""
    steps = [step([0], prompt, [Draw()]), *(step([prompt + at], 1, [Draw()]) for at in range(new))]
    seconds = []
    for work in steps:
        started = time.perf_counter()
        backend.run(work)()
        seconds.append(time.perf_counter() - started)
    return prompt / seconds[0], new / sum(seconds[1:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--gguf", nargs="*", default=[], help="files of the same model")
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--prompt", type=int, default=256, help="tokens, a multiple of 16")
    parser.add_argument("--new", type=int, default=16, help="tokens, up to 16")
    args = parser.parse_args()
    sides = [(args.model, "int8"), (args.model, "int4"), *((file, None) for file in args.gguf)]
    backends = [
        load_native(EngineSettings(model, precision=precision, threads=args.threads)).backend
        for model, precision in sides
    ]
    for backend in backends:
        rates(backend, 16, 2)
    rounds = [[rates(own, args.prompt, args.new) for own in backends] for _ in range(args.rounds)]
    print(f"{args.threads} threads. Targets: prefill {PREFILL_TARGET}, decode {DECODE_TARGET}.\n")
    print(
        "| Weights | Prompt tokens/s | Of int8 | Output tokens/s | Of int8 |\n|---|---|---|---|---|"
    )
    for side, backend in enumerate(backends):
        cells = [
            f"{median(own[side][phase] for own in rounds):.1f} | "
            f"{median(own[side][phase] / own[0][phase] for own in rounds):.2f}"
            for phase in range(2)
        ]
        print(f"| {backend.description} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
