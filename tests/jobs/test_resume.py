"""Jobs that are stopped from outside, and the same command run again."""

import json
import os
import random
import signal
import subprocess
import sys
import time

import psutil
import pytest
from support import faults
from support.checkpoints import write_adapter, write_model
from support.jobs import committed_rows, read_rows, reviews, start, wait_until, write_rows
from support.stand_ins import paced, program

import rowmill
from rowmill.cli.main import main
from rowmill.errors import RefusedError
from rowmill.executors.supervisor import Supervisor
from rowmill.jobs.sink import Sink

posix = pytest.mark.skipif(os.name != "posix", reason="needs signals and resource limits")


@pytest.fixture
def files(tmp_path):
    return write_rows(tmp_path / "in.jsonl", reviews(1500)), tmp_path / "out.jsonl"


def unbroken(source):
    output = source.with_name("unbroken.jsonl")
    rowmill.run(source, output, mock=True)
    return output.read_bytes()


def start_slowly(source, output, monkeypatch):
    """Returns once the job has its journal and has begun."""
    monkeypatch.setenv(faults.PAUSE, "0.02")
    job = start(source, "-o", output, "--mock", "--batch-size", 2, module="support.faults")
    assert any(line.startswith("Running on") for line in job.stderr)
    monkeypatch.delenv(faults.PAUSE)
    return job


def alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def stop_before_writing(source, output, **settings):
    def interrupt(*_):
        raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Sink, "finish", interrupt)
        rowmill.run(source, output, **settings)


def test_a_parent_killed_at_random_moments_resumes_to_the_same_bytes(files, faulty, monkeypatch):
    source, output = files
    chance = random.Random(3)
    for is_last in (False, False, False, True):
        with start_slowly(source, output, monkeypatch) as job:
            workers = psutil.Process(job.pid).children(recursive=True)
            if is_last:
                wait_until(lambda: committed_rows(output))
            time.sleep(chance.uniform(0, 0.6))
            job.kill()
        assert workers
        wait_until(lambda: not any(map(alive, workers)))  # noqa: B023
        assert not output.exists()
    report = rowmill.run(source, output, mock=True, devices=["cpu", "cpu"])
    assert 0 < report.resumed_rows < report.rows == 1500
    assert output.read_bytes() == unbroken(source)
    assert [path.name for path in output.parent.glob("*out.jsonl*")] == ["out.jsonl"]


@posix
def test_a_second_run_is_refused_and_ctrl_c_keeps_the_progress(files, faulty, monkeypatch):
    source, output = files
    with start_slowly(source, output, monkeypatch) as job:
        for restart in (False, True):
            with pytest.raises(RefusedError, match="Another run"):
                rowmill.run(source, output, mock=True, restart=restart)
        wait_until(lambda: committed_rows(output))
        job.send_signal(signal.SIGINT)
        messages = job.stderr.read()
    assert job.returncode == 130
    assert "same command to resume" in messages
    assert "Traceback" not in messages
    assert rowmill.run(source, output, mock=True).resumed_rows > 0
    assert output.read_bytes() == unbroken(source)
    assert rowmill.run(source, output, mock=True).resumed_rows == 0


@posix
@pytest.mark.parametrize(("room", "victim"), [(30_000, "journal"), (400_000, "Cannot write")])
def test_a_full_disk_fails_cleanly_and_the_job_resumes(tmp_path, room, victim):
    import resource

    rows = [row | {"padding": "x" * 400 * (victim != "journal")} for row in reviews(1500)]
    source, output = write_rows(tmp_path / "in.jsonl", rows), tmp_path / "out.jsonl"
    output.write_text("an older result\n")

    def fill_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))

    with start(source, "-o", output, "--mock", preexec_fn=fill_disk) as job:
        messages = job.stderr.read()
    assert job.returncode == 1
    assert victim in messages.splitlines()[-1]
    assert output.read_text() == "an older result\n"
    report = rowmill.run(source, output, mock=True)
    assert victim == "journal" or report.resumed_rows > 0
    assert output.read_bytes() == unbroken(source)


def test_a_changed_setting_or_input_is_refused_by_name(files):
    source, output = files
    settings = {"mock": True, "prompt": "Sum up: {review}", "temperature": 0.5}
    stop_before_writing(source, output, **settings)
    for change, words in [
        ({"temperature": 0.7}, "--temperature was 0.5 and is now 0.7"),
        ({"prompt": "{review}"}, "--prompt was"),
        ({"limit": 9, "seed": 4}, "--limit was not given.*--seed"),
    ]:
        with pytest.raises(RefusedError, match=words):
            rowmill.run(source, output, **settings | change)
    original = source.read_bytes()
    source.write_bytes(original.replace(b"great", b"grate", 1))
    with pytest.raises(RefusedError, match=r"the input changed.*--restart"):
        rowmill.run(source, output, **settings)
    source.write_bytes(original)
    assert rowmill.run(source, output, **settings, batch_size=3, seed=0).resumed_rows == 1500


def test_restart_drops_the_progress_unless_it_is_refused(files):
    source, output = files
    stop_before_writing(source, output, mock=True)
    with pytest.raises(RefusedError, match="no field"):
        rowmill.run(source, output, mock=True, prompt="{typo}", restart=True)
    with pytest.raises(RefusedError, match="no folder"):
        rowmill.run(source, output, mock=True, reuse=source.parent / "typo" / "a.db", restart=True)
    with pytest.raises(RefusedError, match="1,500 finished rows"):
        rowmill.run(source, output, mock=True, prompt="{review}")
    report = rowmill.run(source, output, mock=True, prompt="{review}", restart=True)
    assert report.resumed_rows == 0
    assert "predicted_label" not in read_rows(output)[0]


def test_rows_of_an_input_edited_during_the_job_never_reach_the_journal(files, monkeypatch):
    source, output = files
    expected, original, hand_out = unbroken(source), source.read_bytes(), Supervisor.submit

    def edit_once_begun(executor, *args):
        if source.read_bytes() == original:
            source.write_bytes(original.replace(b"great", b"awful"))
        return hand_out(executor, *args)

    with monkeypatch.context() as patch, pytest.raises(rowmill.RowmillError, match="changed"):
        patch.setattr("rowmill.executors.answering.WINDOW_ITEMS", 10)
        patch.setattr(Supervisor, "submit", edit_once_begun)
        rowmill.run(source, output, mock=True)
    source.write_bytes(original)
    rowmill.run(source, output, mock=True)
    assert output.read_bytes() == expected


def test_new_weights_under_the_same_name_are_refused(tmp_path):
    source, output = write_rows(tmp_path / "in.jsonl", reviews(2)), tmp_path / "out.jsonl"
    model = write_model(tmp_path / "model")
    settings = {"model": model, "adapter": write_adapter(tmp_path / "lora", model), "threads": 1}
    stop_before_writing(source, output, **settings)
    write_adapter(tmp_path / "lora", model, seed=1)
    write_model(model, seed=1)
    with pytest.raises(RefusedError, match="--adapter changed; the model's files changed"):
        rowmill.run(source, output, **settings)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux ends a stopped worker")
def test_a_stopped_worker_does_not_outlive_its_parent(files, faulty, monkeypatch):
    with start_slowly(*files, monkeypatch) as job:
        [worker] = psutil.Process(job.pid).children()
        worker.suspend()
        job.kill()
    wait_until(lambda: not alive(worker))


def test_ask_resumes_after_a_kill(tmp_path, tiny_model):
    (document := tmp_path / "notes.txt").write_text("The kettle is great. " * 20)
    (questions := tmp_path / "questions.txt").write_text(
        "".join(f"{('Why', 'Summarise')[n % 2]} {n}?\n" for n in range(40))
    )
    output, report = tmp_path / "out.jsonl", tmp_path / "report.json"
    words = ["ask", document, "--questions", questions, "--model", tiny_model, "--threads", 1]
    words = [*map(str, words), "--min-new-tokens", "10", "--max-new-tokens", "10"]
    words += ["--embedding-model", "none"]
    slowly = [sys.executable, *program(paced), *words, "--batch-size", "1", "-o", output]
    with subprocess.Popen(slowly, stderr=subprocess.PIPE, text=True) as job:
        assert any(line.startswith("Running on") for line in job.stderr)
        wait_until(lambda: committed_rows(output))
        job.kill()
    assert main([*words, "-o", str(output), "--report", str(report)]) == 0
    assert 0 < json.loads(report.read_text())["resumed_rows"] < 40
    assert main([*words, "-o", str(tmp_path / "unbroken.jsonl")]) == 0
    assert output.read_bytes() == (tmp_path / "unbroken.jsonl").read_bytes()
