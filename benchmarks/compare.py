"""Measure rowmill beside Transformers, llama.cpp, OpenVINO GenAI and CTranslate2 on this CPU.

    python benchmarks/compare.py --data DIR

installs the peers in a folder of their own, converts the models, times the workloads of
workloads.json, and writes the docs' tables and the README's chart. README.md here has the details.
"""

import argparse
import contextlib
import os
import platform
import re
import sys
from pathlib import Path

from comparison import chart, tables
from comparison.bench import Bench
from comparison.engines import ENGINES, OURS
from comparison.install import BENCHMARKS, Peers
from comparison.results import Results
from comparison.rounds import FAILED, FAR_BEHIND, LONG_RUN, Rounds
from comparison.workloads import Workload, read_workloads

from rowmill.backends.cpu import kernels
from rowmill.errors import RefusedError, RowmillError
from rowmill.executors.cores import usable_cores

ROOT = BENCHMARKS.parent


def parse(workloads: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    add = parser.add_argument
    add("--data", type=Path, help="the folder of reviews-1000.jsonl and gpl-3.txt")
    add("--peers-dir", type=Path, default=ROOT / ".peers", help="where the peers are installed")
    add("--workloads", nargs="+", choices=workloads, default=workloads, help="default: all")
    add("--engines", nargs="+", choices=ENGINES, default=list(ENGINES), help="default: all")
    add("--rounds", type=positive, default=3)
    add("--threads", type=positive, default=usable_cores())
    add("--time-limit", type=positive, default=90, metavar="S", help="for one run, with loading")
    add("--resume", action="store_true", help="keep the saved runs, and add those that are missing")
    add(
        "--slow-once",
        action="store_true",
        help=f"don't repeat a peer that needs {LONG_RUN:g} s and {FAR_BEHIND} times the best time",
    )
    only = parser.add_mutually_exclusive_group().add_argument
    only("--prepare-only", action="store_true", help="install and convert, and time nothing")
    only("--report-only", action="store_true", help="write the tables and chart from saved runs")
    add("--results", type=Path, default=BENCHMARKS / "results" / "comparison.json")
    add("--page", type=Path, default=ROOT / "docs" / "benchmarks.md")
    add("--chart", type=Path, default=ROOT / "docs" / "images" / "comparison.png")
    args = parser.parse_args()
    if args.data is None and not args.report_only:
        parser.error("name the folder of reviews-1000.jsonl and gpl-3.txt with --data")
    return args


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def describe_machine(threads: int) -> str:
    name = platform.processor() or platform.machine()
    with contextlib.suppress(OSError):
        found = re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())
        name = re.sub(r"\((R|TM)\)", "", found[1]) if found else name
    if kernels.available():  # a cloud gives several generations one name
        name += f" ({kernels.instruction_set()})"
    return f"{name}, {platform.system()}, {threads} thread{'s' * (threads > 1)}"


def open_results(path: Path, machine: str) -> Results:
    results = Results.read(path) if path.exists() else Results(machine)
    if results.machine != machine:
        raise RefusedError(
            f"{path} is from another machine ({results.machine}). "
            "Delete it, or name another file with --results."
        )
    return results


def measure(args: argparse.Namespace, workloads: dict[str, Workload]) -> int:
    """Returns how many runs failed."""
    if OURS in args.engines and not kernels.available():
        raise RefusedError(f"rowmill would run on a slow backend. {kernels.why_missing()}")
    results = open_results(args.results, describe_machine(args.threads))
    peers = Peers(args.peers_dir.resolve(), build_jobs=os.cpu_count() or 1)
    plan = []
    for name, workload in workloads.items():
        engines = [engine for engine in workload.engines if engine in args.engines]
        if name in args.workloads and engines:
            plan.append((Bench(name, workload, peers, args.data, args.threads), engines))
    if not plan:
        raise RefusedError("None of these engines runs these workloads. See workloads.json.")
    for bench, engines in plan:
        for engine in engines:
            if engine not in bench.workload.skipped:
                bench.prepare(engine)
    if args.prepare_only:
        return 0

    rounds = Rounds(results, args.results, args.time_limit, args.slow_once)
    for number in range(1, args.rounds + 1):
        for bench, engines in plan:
            if number == 1:
                failed = [engine for engine in engines if results.gap(bench.name, engine) == FAILED]
                results.forget(bench.name, failed if args.resume else engines)
            rounds.play(bench, engines, number)
    return rounds.failures


def main() -> int:
    workloads = read_workloads()
    args = parse(list(workloads))
    try:
        failures = 0 if args.report_only else measure(args, workloads)
        if not args.prepare_only:
            results = Results.read(args.results)
            text = tables.markdown(results, workloads)
            print(text)
            print(tables.against_targets(results))
            tables.insert(args.page, text)
            chart.draw(results, workloads, args.chart)
    except RowmillError as error:
        print(error, file=sys.stderr)
        return 2 if isinstance(error, RefusedError) else 1
    except KeyboardInterrupt:
        print("Interrupted. The finished runs are saved: go on with --resume.", file=sys.stderr)
        return 130
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
