import json
import os
import subprocess
import sys
from itertools import product
from pathlib import Path

import pytest
from gpu_suite.outline import outline, real_outlines
from gpu_suite.report import ENGINES, Measurement, render
from gpu_suite.workloads import LARGE, OUTLINES, TINY, TINY_EXPERTS, cases

COMMAND = [sys.executable, Path(__file__).parents[2] / "benchmarks" / "gpu.py"]
ABSENT = "rowmill._kernels llguidance platformdirs pydantic starlette uvicorn openpyxl pypdfium2"


def test_the_one_command_runs_every_engine_without_the_other_packages(tmp_path):
    blocker = f"import sys\nsys.modules.update(dict.fromkeys({ABSENT.split()}))\n"
    (tmp_path / "sitecustomize.py").write_text(blocker)
    done = subprocess.run(
        [
            *COMMAND,
            "--tiny",
            "--no-tests",
            "--engines",
            *ENGINES[:3],
            "--json",
            tmp_path / "out.json",
        ],
        env=os.environ | {"PYTHONPATH": str(tmp_path), "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    found = json.loads((tmp_path / "out.json").read_text())["measurements"]
    assert {(m["model"], m["engine"], m["case"]) for m in found} == {
        (model, engine, case.name)
        for model in (TINY, TINY_EXPERTS)
        for engine in ENGINES[:3]
        for case in cases(model)
    }
    for turn in product((TINY, TINY_EXPERTS), ("concurrent", "ragged")):
        firsts = [m["first_tokens"] for m in found if (m["model"], m["case"]) == turn]
        assert firsts[0] == firsts[1] == firsts[2] != []
    assert "bandwidth: not measured" in done.stdout


def test_ragged_answers_end_at_many_lengths():
    [ragged] = (case for case in cases(LARGE) if case.ragged)
    assert len(set(ragged.wanted(256))) > 100
    assert (min(ragged.wanted(256)), max(ragged.wanted(4))) == (1, 4)


def test_random_prompts_have_the_outline_that_was_asked_for():
    for case in cases(LARGE):
        made = outline(case.prompts(seed=1))
        assert sorted(made["lengths"]) == sorted(case.lengths)
        assert sorted(made["shared"]) == sorted(case.shared)
    classify = cases(LARGE)[0]
    assert sum(classify.lengths) == 49_040
    assert sum(classify.lengths) - sum(classify.shared) == 21_788


@pytest.mark.real_model
def test_the_outlines_are_those_of_the_real_prompts(shared_data):
    assert json.loads(OUTLINES.read_text()) == real_outlines(shared_data)


def test_the_targets_are_worked_out_from_the_measurements_alone():
    def measured(case, engine, seconds):
        return Measurement(LARGE, case, engine, "", seconds, [], 1.5e12, 3e12)

    some = [
        measured("samples, 1 x 256", "rowmill", [9, 2, 2]),
        measured("samples, 64 x 256", "rowmill", [3]),
        measured("classify", "rowmill", [1]),
    ]
    text = render({LARGE: cases(LARGE)}, some)
    assert "over one's: 1.50 (target on an H100: at most 1.34)" in text
    assert "bandwidth: 0.50" in text
    assert "generate_batch's: not measured" in text
    more = [*some, measured("classify", "generate_batch", [4])]
    assert "generate_batch's: 4.00" in render({LARGE: cases(LARGE)}, more)
