"""Runs the GPU tests, then the workloads on random weights beside Transformers and any vLLM.

It needs no network, tokenizer, data, weights or installed rowmill.
docs/benchmarks.md has the method.
"""

import argparse
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict
from pathlib import Path

from gpu_suite.report import ENGINES, Measurement, render
from gpu_suite.workloads import MODELS, TINY, TINY_EXPERTS, cases

ROOT = Path(__file__).resolve().parents[1]
TESTS = ROOT / "tests" / "backends" / "torch"
TEST_SHARE = 0.3  # of the time limit, at most


def main() -> int:
    installed = [name for name in ENGINES if name != "vllm" or importlib.util.find_spec(name)]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="a toy model on the CPU, as a check")
    parser.add_argument("--no-tests", action="store_true")
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=installed)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--seconds", type=float, default=570, help="the limit for the whole run")
    parser.add_argument("--json", type=Path, help="also write the measurements here")
    args = parser.parse_args()
    deadline = time.monotonic() + args.seconds
    device, models = ("cpu", [TINY, TINY_EXPERTS]) if args.tiny else ("cuda:0", args.models)
    if not args.tiny and run(["-m", "gpu_suite.measure", "--check", device], args.seconds):
        return 2

    if not args.tiny:
        os.environ["TRITON_INTERPRET"] = "0"
    problems = []
    if not args.no_tests and (problem := run(test_command(), TEST_SHARE * args.seconds)):
        problems.append(f"The tests {problem}.")
    # A process for each, so that one's memory, failure or hang cannot touch another.
    turns = [(model, engine) for engine in ENGINES if engine in args.engines for model in models]
    measurements: list[Measurement] = []
    with tempfile.TemporaryDirectory() as folder:
        for index, (model, engine) in enumerate(turns):
            path = Path(folder) / f"{index}.jsonl"
            path.touch()
            left = deadline - time.monotonic()
            share = min(left, 1.5 * left / (len(turns) - index))
            command = ["-m", "gpu_suite.measure", device, model, engine, str(path)]
            if problem := run(command, share):
                problems.append(f"{engine} on {model} {problem}.")
            lines = path.read_text("utf-8").splitlines()
            measurements += [Measurement(**json.loads(line)) for line in lines]
    print(render({model: cases(model) for model in models}, measurements), *problems, sep="\n")
    if args.json:
        document = {"measurements": list(map(asdict, measurements)), "problems": problems}
        args.json.write_text(json.dumps(document), "utf-8")
    return 1 if problems else 0


def test_command() -> list[str]:
    """Compiling for other GPUs is left to CI. Most of the time goes to compiling for this one."""
    parallel = ["-n", "8"] if importlib.util.find_spec("xdist") else []
    return ["-m", "pytest", "-q", str(TESTS), f"--ignore={TESTS / 'test_compile.py'}", *parallel]


def run(arguments: list[str], seconds: float) -> str | None:
    """What went wrong, if anything."""
    paths = [str(ROOT / "src"), str(ROOT / "benchmarks"), os.environ.get("PYTHONPATH", "")]
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
        "HF_HUB_OFFLINE": "1",
        "VLLM_NO_USAGE_STATS": "1",
        "DO_NOT_TRACK": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
    }
    command = [sys.executable, *arguments]
    try:
        status = subprocess.run(command, cwd=ROOT, env=environment, timeout=seconds).returncode
    except subprocess.TimeoutExpired:
        return f"ran out of time after {seconds:.0f} s"
    return f"failed with status {status}" if status else None


if __name__ == "__main__":
    sys.exit(main())
