"""Workers that die, hang or lie. Every job must still give each row once, in order."""

import dataclasses

import psutil
import pytest
from support.jobs import read_rows, reviews, write_rows

import rowmill
from rowmill.executors.pool import Pool
from rowmill.executors.process import ProcessLink
from rowmill.executors.protocol import Progress
from rowmill.executors.supervisor import RetryPolicy
from rowmill.planning import launch


def run_job(tmp_path, rows, **settings):
    source, output = write_rows(tmp_path / "in.jsonl", rows), tmp_path / "out.jsonl"
    report = rowmill.run(source, output, mock=True, batch_size=16, **settings)
    written = read_rows(output)
    assert [{"id": row["id"], "review": row["review"]} for row in written] == rows
    for row in written:
        if "awful" in row["review"] or "great" in row["review"]:
            assert row["predicted_label"] == ("negative", "positive")["great" in row["review"]]
    return report, written


def losses(report):
    return sum(worker["lost"] for worker in report.workers)


def test_a_killed_workers_rows_are_done_once_by_another(tmp_path, faulty):
    report, _ = run_job(tmp_path, reviews(300, at10="5 crash"), devices=["cpu", "cpu"])
    assert report.failed_rows == 0
    assert losses(report) == 1
    assert sum(worker["rows"] for worker in report.workers) == 300


@pytest.mark.parametrize("fault", ["hang", "spin"])
def test_a_worker_that_makes_no_progress_is_replaced(tmp_path, faulty, caplog, fault):
    report, _ = run_job(tmp_path, reviews(100, at10=f"5 {fault}"), timeout=1)
    assert report.failed_rows == 0
    assert "no progress for 1 s" in caplog.text


def test_a_row_that_keeps_killing_workers_becomes_the_only_error_row(tmp_path, faulty):
    report, written = run_job(tmp_path, reviews(200, at150="0 poison"))
    assert [row["id"] for row in written if row["error"]] == [150]
    assert "ended every worker" in written[150]["error"]
    assert written[150]["finish_reason"] == "error"
    assert losses(report) == 4


def test_several_such_rows_side_by_side_do_not_end_the_job(tmp_path, faulty):
    rows = reviews(8, **{f"at{index}": f"! poison {index}" for index in range(3)})
    _, written = run_job(tmp_path, rows)
    assert [row["id"] for row in written if row["error"]] == [0, 1, 2]


def test_a_resumed_job_finishes_though_only_such_rows_are_left(tmp_path, faulty, monkeypatch):
    rows = reviews(19, **{f"at{index}": f"the last: poison {index}" for index in range(3)})
    with monkeypatch.context() as patch:
        patch.setattr(Pool, "reset_restarts", lambda *_: None)  # so that the first run gives up
        patch.setattr(launch, "BATCH_POLICY", RetryPolicy(deaths=99, isolates=True))
        with pytest.raises(rowmill.RowmillError, match="No worker is left"):
            run_job(tmp_path, rows)
    report, written = run_job(tmp_path, rows)
    assert report.resumed_rows == 16
    assert [row["id"] for row in written if row["error"]] == [0, 1, 2]


def test_a_broken_machine_fails_the_job_and_no_row_takes_the_blame(tmp_path, faulty, monkeypatch):
    rows = reviews(17, at3="the last to run: meltdown")  # a step of 16, then this one alone
    with pytest.raises(rowmill.RowmillError, match="No worker is left"):
        run_job(tmp_path, rows)
    pids = [int(path.stem) for path in faulty.glob("*.pid")]
    assert len(pids) == 4  # the first life and three restarts
    assert not any(map(psutil.pid_exists, pids))
    assert not (tmp_path / "out.jsonl").exists()

    monkeypatch.undo()
    report, _ = run_job(tmp_path, rows)
    assert report.failed_rows == 0
    assert 0 < report.resumed_rows < 17


def test_a_row_that_the_engine_drops_is_done_again(tmp_path, faulty, caplog):
    report, _ = run_job(tmp_path, reviews(100, at10="5 vanish"))
    assert report.failed_rows == 0
    assert "short by 1" in caplog.text


def with_answers(message, answers):
    return [dataclasses.replace(message, events=message.events._replace(answers=answers))]


def answered_twice(message):
    return with_answers(message, [*message.events.answers, message.events.answers[0]])


def sent_twice(message):
    return [message, message]


def cut_short(message):
    return with_answers(message, message.events.answers[1:])


@pytest.mark.parametrize(
    ("tamper", "complaint"),
    [(answered_twice, "duplicate"), (sent_twice, "duplicate"), (cut_short, "short by 1")],
)
def test_a_wrong_reply_is_rejected(tmp_path, monkeypatch, caplog, tamper, complaint):
    pending = [tamper]

    def link(spec, deliver):
        def relay(message):
            spoil = isinstance(message, Progress) and message.events.answers and pending
            for each in pending.pop()(message) if spoil else [message]:
                deliver(each)

        return ProcessLink(spec, relay)

    monkeypatch.setattr(launch, "ProcessLink", link)
    report, _ = run_job(tmp_path, reviews(200))
    assert report.failed_rows == 0
    assert complaint in caplog.text
    assert report.workers[0]["rows"] == 200
