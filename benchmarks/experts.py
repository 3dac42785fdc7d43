"""`classify` on a model with experts, beside a dense one, for each active parameter.

python benchmarks/experts.py --data DIR

Active parameters are the weights of the matrices that a token passes through, without the
embedding and the head. The models take turns on the same rows.
"""

import argparse
import sys
import time
from pathlib import Path
from statistics import median

from comparison.workloads import read_workloads
from data_files import read_rows

import rowmill
from rowmill.backends.trace import Trace
from rowmill.backends.weights import Linear
from rowmill.models.architectures import build_network
from rowmill.models.config import read_config
from rowmill.models.hub import locate

TARGET = 0.7
CLASSIFY = read_workloads()["classify"]


def active_parameters(model: str) -> int:
    network, trace = build_network(read_config(locate(model, weights=False))), Trace()
    network.forward(trace)
    idle = {w for own in trace.mixtures for e in own.experts[own.active :] for w in (e.up, e.down)}
    used = (w for w in trace.weights if isinstance(w, Linear) and w not in idle)
    return sum(weight.inputs * weight.outputs for weight in used)


def rows_a_second(llm: rowmill.LLM, prompts: list[str], threads: int) -> float:
    """Idle threads spin, so CPU time is the steadier clock only if there is one."""
    clock = time.process_time if threads == 1 else time.perf_counter
    start = clock()
    llm.classify(prompts, CLASSIFY.labels, system=CLASSIFY.system)
    return len(prompts) / (clock() - start)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--data", type=Path, required=True, help=f"the folder of {CLASSIFY.input}")
    parser.add_argument("--experts", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--dense", default="ibm-granite/granite-4.0-350m")
    parser.add_argument("--rows", type=int, default=24, help="in each round")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=1)
    args = parser.parse_args()
    prompts = [CLASSIFY.prompt.format_map(row) for row in read_rows(args.data / CLASSIFY.input)]

    with (
        rowmill.LLM(args.experts, devices=["cpu"], threads=args.threads) as experts,
        rowmill.LLM(args.dense, devices=["cpu"], threads=args.threads) as dense,
    ):
        for llm in (experts, dense):  # loads the model, and computes the shared prefix
            rows_a_second(llm, prompts[-2:], args.threads)
        rounds = [prompts[index * args.rows :][: args.rows] for index in range(args.rounds)]
        rates = [
            [rows_a_second(m, some, args.threads) for m in (experts, dense)] for some in rounds
        ]

    sizes = [active_parameters(model) for model in (args.experts, args.dense)]
    for at, model in enumerate((args.experts, args.dense)):
        rate = median(pair[at] for pair in rates)
        print(f"{model}: {rate:.2f} rows a second, {sizes[at] / 1e6:.0f} million active parameters")
    shares = [routed * sizes[0] / (plain * sizes[1]) for routed, plain in rates]
    print(
        f"For each active parameter, experts run at {median(shares):.0%} of the dense rate "
        f"({min(shares):.0%} to {max(shares):.0%}; target: at least {TARGET:.0%})."
    )
    return 0 if median(shares) >= TARGET else 1


if __name__ == "__main__":
    sys.exit(main())
