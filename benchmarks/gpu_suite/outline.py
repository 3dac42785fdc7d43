"""Writes outlines.json from the real prompts: python -m gpu_suite.outline DATA_DIR."""

import json
import os
import sys
from pathlib import Path

from comparison.workloads import make_job, read_workloads

from gpu_suite.workloads import OUTLINES, Prompts
from rowmill.models.hub import locate


def outline(prompts: Prompts) -> dict[str, list[int]]:
    ordered = sorted(prompts)
    pairs = zip([[], *ordered], ordered, strict=False)
    return {
        "lengths": [len(prompt) for prompt in ordered],
        "shared": [len(os.path.commonprefix(list(pair))) for pair in pairs],  # noqa: RUF071
    }


def real_outlines(data: Path) -> dict[str, dict[str, list[int]]]:
    workloads = {name: read_workloads()[name] for name in ("classify", "concurrent", "document")}
    return {
        name: outline(make_job(workload, locate(workload.model, weights=False), data, 1).prompts)
        for name, workload in workloads.items()
    }


if __name__ == "__main__":
    text = json.dumps(real_outlines(Path(sys.argv[1])), separators=(",", ":"))
    OUTLINES.write_text(text + "\n", "utf-8")
