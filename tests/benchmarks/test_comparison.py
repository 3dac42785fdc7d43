from dataclasses import replace

import pytest
from comparison import chart, tables
from comparison.bench import agreement, incomplete
from comparison.engines import ENGINES
from comparison.floor import least_seconds
from comparison.results import Agreement, Gap, Results, Run
from comparison.rounds import Rounds
from comparison.targets import targets
from comparison.workloads import read_workloads
from peers.job import Job, Outcome
from support.checkpoints import TINY_LLAMA

from rowmill.errors import RefusedError
from rowmill.models.architectures import build_network


def runs(workload, engine, *times, prompts=1000, of=1000, started="today", **fields):
    return [
        Run(workload, engine, number, started, seconds, prompts, of, **fields)
        for number, seconds in enumerate(times, 1)
    ]


@pytest.fixture
def results():
    ours = {"agreement": Agreement(990, 1000), "peak_bytes": 600_000_000, "least_seconds": 8.0}
    return Results(
        "a test machine",
        [
            *runs("classify", "rowmill", 10, 9, 14, **ours),
            *runs("classify", "ctranslate2", 8, 8, 8, agreement=Agreement(854, 1000)),
            *runs("classify", "llama.cpp", 5, prompts=100, agreement=Agreement(970, 1000)),
            *runs("classify", "openvino", 3, prompts=100, agreement=Agreement(969, 1000)),
            *runs("samples", "rowmill", 6, prompts=1, of=1),
            *runs("samples-1", "rowmill", 2, prompts=1, of=1, started="yesterday"),
        ],
        [Gap("samples", "llama.cpp", "stopped after 90 s")],
    )


def target(results, workload, words):
    (found,) = [t for t in targets(results) if t.workload == workload and words in t.what]
    return found


def test_a_figure_is_the_median_scaled_from_its_subset(results):
    figures = results.figures("classify")
    assert (figures["rowmill"].seconds, figures["rowmill"].spread) == (10, 0.5)
    assert figures["rowmill"].share_of_limit == 0.8
    assert figures["llama.cpp"].seconds == 50


def test_a_peer_that_wins_is_bold_and_the_target_is_missed(results):
    text = tables.markdown(results, read_workloads())
    assert "| rows/s | 100 (50%) | **125** (0%) | 33.3 (1 run) | 20.0 (1 run) |  |  | 80% |" in text
    assert "(CTranslate2) | 0.80× | at least 1.80× | **no** |" in tables.against_targets(results)
    assert "Target" not in text
    assert "llama.cpp: stopped after 90 s" in text
    assert "OpenVINO GenAI: 100; llama.cpp: 100" in text


def test_the_faithful_peer_is_the_fastest_that_keeps_97_percent(results):
    found = target(results, "classify", "97%")
    assert (found.value, found.met) == (5, True)
    assert "llama.cpp" in found.what


def test_bounds_point_the_right_way_and_a_missing_run_meets_nothing(results):
    cost = target(results, "samples", "rowmill's for one")
    assert (cost.value, cost.met, cost.side_by_side) == (3, True, False)
    assert target(results, "classify", "Peak memory").met is False
    assert target(results, "samples", "fastest peer").met is None


def test_redoing_a_workload_keeps_the_others_in_the_file(results, tmp_path):
    kept = results.figures("classify")
    results.forget("samples", ENGINES)
    results.save(tmp_path / "results.json")
    saved = Results.read(tmp_path / "results.json")
    assert saved.figures("classify") == kept
    assert (saved.figures("samples"), saved.gaps) == ({}, [])


def test_only_long_runs_far_behind_are_left_out_of_later_rounds(tmp_path):
    times = {"rowmill": 60, "ctranslate2": 20, "openvino": 24, "llama.cpp": 60}
    results = Results("", [run for e, s in times.items() for run in runs("concurrent", e, s)])
    rounds = Rounds(results, tmp_path / "results.json", 90, slow_once=True)
    assert [e for e in times if not rounds.is_due("concurrent", e, 2)] == ["llama.cpp"]
    assert not rounds.is_due("concurrent", "rowmill", 1)
    assert replace(rounds, slow_once=False).is_due("concurrent", "llama.cpp", 2)


def test_agreement_matches_labels_by_row_and_tokens_up_to_the_first_difference():
    fp32 = Outcome(1, [2, 0, 1], "", None, labels=["a", "b", "b"])
    assert agreement(Outcome(1, [0, 2], "", None, labels=["b", None]), fp32) == Agreement(1, 2)
    fp32 = Outcome(1, [0, 1], "", None, outputs=[[1, 2, 3], [4, 5, 6]])
    assert agreement(replace(fp32, outputs=[[1, 9, 3], [4, 5, 6]]), fp32) == Agreement(4, 6)


def test_an_engine_that_does_less_than_the_work_gets_no_time():
    job = Job("samples", "", [[1]], new_tokens=2, n=2)
    whole = Outcome(1, [0], "", None, outputs=[[1, 2], [3, 4]])
    assert incomplete(job, whole) is None
    for outputs in ([[1, 2]], [[1, 2], [3]], [[1, 2], [1, 2]]):
        assert incomplete(job, replace(whole, outputs=outputs))


def test_a_subset_is_whole_batches_evenly_spaced_by_length():
    job = Job("classify", "", [[0] * length for length in range(12, 0, -1)], subset=4)
    assert job.batches(2) == [[9, 8], [3, 2]]


def test_the_floor_reads_the_weights_once_a_token_or_computes_at_the_peak():
    network, job = build_network(TINY_LLAMA), Job("stream", "", [[1]], new_tokens=5)
    weights = 2 * (64 * 128 + 64 * 64 + 3 * 64 * 128) + 64 * 384
    kernels = {"matmul_ops_per_second": 0.5, "attention_ops_per_second": 0.5}
    slow_memory = kernels | {"bytes_per_second": 1, "peak_ops_per_second": 1e12}
    slow_cores = kernels | {"bytes_per_second": 1e12, "peak_ops_per_second": 1}
    assert least_seconds(network, job, slow_memory) == pytest.approx(5 * weights, rel=0.02)
    assert least_seconds(network, job, slow_cores) == pytest.approx(10 * weights, rel=0.02)


def test_the_tables_replace_only_what_lies_between_the_marks(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(f"before\n\n{tables.OPENING}\nold\n{tables.CLOSING}\nafter\n")
    tables.insert(page, "new\n")
    assert page.read_text() == f"before\n\n{tables.OPENING}\n\nnew\n\n{tables.CLOSING}\nafter\n"
    page.write_text(f"{tables.OPENING}\nthe rest of the page\n")
    with pytest.raises(RefusedError, match="/comparison"):
        tables.insert(page, "new\n")


def test_the_chart_names_each_engines_figure(results, tmp_path):
    chart.draw(results, read_workloads(), tmp_path / "chart.svg")
    assert "125 rows/s, 85.4% as fp32" in (tmp_path / "chart.svg").read_text()
