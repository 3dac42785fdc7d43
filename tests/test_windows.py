"""Windows' locks on open and mapped files. .ci/cross-windows runs these under Wine."""

import sys

import pytest
from support.jobs import read_rows, reviews, start, write_rows

import rowmill

pytestmark = pytest.mark.skipif(sys.platform != "win32", reason="only Windows locks open files")


def finish(*words):
    with start(*words) as process:
        return process.stderr.read(), process.wait()


def test_no_row_is_lost_to_a_program_that_has_the_output_open(tmp_path):
    rows, output = write_rows(tmp_path / "rows.jsonl", reviews(20)), tmp_path / "out.jsonl"
    with write_rows(output, [{"old": 1}]).open():
        said, status = finish(rows, "-o", output, "--mock")
    assert status == 1 and "close" in said.lower(), said
    assert read_rows(output) == [{"old": 1}]
    said, status = finish(rows, "-o", output, "--mock")
    assert status == 0 and "20 of them came from the earlier run" in said, said
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out.jsonl", "rows.jsonl"]


def test_a_job_ends_well_while_a_program_has_its_journal_open(tmp_path):
    rows, output = write_rows(tmp_path / "rows.jsonl", reviews(20)), tmp_path / "out.jsonl"
    with (tmp_path / "out.jsonl.journal").open("wb"):
        said, status = finish(rows, "-o", output, "--mock")
    assert status == 0 and "Traceback" not in said, said
    assert len(read_rows(output)) == 20


def test_a_job_runs_while_another_maps_its_packed_weights(tmp_path, tiny_model):
    rows, output = write_rows(tmp_path / "rows.jsonl", reviews(4)), tmp_path / "out.jsonl"
    with rowmill.LLM(tiny_model, threads=1, devices=["cpu"]):
        for precision in ("int8", "w8a16"):
            said, status = finish(
                rows, "-o", output, "--model", tiny_model, "--precision", precision
            )
            assert status == 0, said
    assert len(read_rows(output)) == 4
