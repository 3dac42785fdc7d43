"""Runs Python with the rowmill of a chosen checkout, on this environment's libraries."""

import os
import subprocess
import sys
from functools import cache
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


@cache
def environment(tree: Path, benchmarks: Path) -> dict[str, str]:
    """Another checkout must have its kernels built into src/rowmill."""
    paths = [tree / "src", benchmarks, *[Path(__file__).parent] * (tree != ROOT)]
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, paths))}
    probe = [sys.executable, "-c", "import rowmill._kernels; print(rowmill.__file__)"]
    found = subprocess.run(probe, env=variables, capture_output=True, text=True)
    if found.returncode or Path(found.stdout.strip()).parents[2] != tree:
        raise SystemExit(f"rowmill does not load from {tree}: {found.stdout}{found.stderr}")
    return variables
