import pytest
from processes import time_job


def test_a_job_with_error_rows_gets_no_time(tmp_path):
    source = tmp_path / "in.jsonl"
    source.write_text('{"review": "Good."}\n{"review": ""}\n')
    with pytest.raises(SystemExit, match="rowmill run ended with status 3"):
        time_job(source, tmp_path / "out.jsonl", 2, "--mock")


def test_a_refused_job_shows_its_own_message(tmp_path):
    with pytest.raises(SystemExit, match=r"absent\.jsonl"):
        time_job(tmp_path / "absent.jsonl", tmp_path / "out.jsonl", 1, "--mock")
