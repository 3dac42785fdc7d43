import errno
import io
import os
import sys
import time
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.tables import convert, fields, write

from rowmill.errors import RefusedError, RowmillError
from rowmill.formats import limits
from rowmill.formats.output import check_output, open_writer
from rowmill.formats.source import open_source

TABLES = ["csv", "tsv", "xlsx", "parquet"]
KINDS = ["jsonl", "json", "jsonl.gz", *TABLES]
AWKWARD = st.sampled_from(["_x000D_", "_x005F", "\r\n", "\0", '"', "]]>", "&amp;", "\uffff", "\t"])
TEXT = st.lists(st.text(max_size=4) | AWKWARD, max_size=4).map("".join)


@pytest.mark.parametrize("kind", KINDS)
@given(texts=st.lists(TEXT, min_size=1, max_size=4))
def test_any_text_survives_any_format(tmp_path, kind, texts):
    rows = [{"id": f"00{index}", "review": text} for index, text in enumerate(texts)]
    write(tmp_path / f"out.{kind}", rows)
    assert fields(tmp_path / f"out.{kind}") == rows


@pytest.mark.parametrize("kind", ["jsonl", "json", "xlsx"])
def test_a_lone_surrogate_survives_where_the_format_can_spell_it(tmp_path, kind):
    write(tmp_path / f"out.{kind}", [{"review": "a\ud83d"}])
    assert fields(tmp_path / f"out.{kind}") == [{"review": "a\ud83d"}]


@pytest.mark.parametrize("kind", TABLES)
def test_nested_results_become_columns_whichever_row_has_them_first(tmp_path, kind):
    empty = dict.fromkeys(["label_probs", "parsed", "samples", "error"])
    full = {
        "label_probs": {"positive": 0.75},
        "parsed": {"size": {"w": 2}, "tags": ["a"]},
        "samples": [{"text": "x"}, {"text": "y"}],
        "error": None,
    }
    write(tmp_path / f"out.{kind}", [{"id": "a"}, {"id": "b", "late": "c"}], [empty, full])
    first, second = fields(tmp_path / f"out.{kind}")
    assert list(second) == [
        *("id", "late", "label_probs.positive", "parsed.size.w", "parsed.tags"),
        *("samples.0.text", "samples.1.text", "error"),
    ]
    assert (float(second["label_probs.positive"]), second["samples.1.text"]) == (0.75, "y")
    assert second["parsed.tags"] == (["a"] if kind == "parquet" else '["a"]')
    assert not any(list(first.values())[1:])


def test_a_field_with_endless_keys_stays_one_column(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "COLUMNS_A_FIELD", 3)
    added = [{"parsed": {f"k{index}": index}} for index in range(5)]
    assert "one column of JSON" in write(tmp_path / "out.csv", [{}] * 5, added)
    assert fields(tmp_path / "out.csv") == [{"parsed": f'{{"k{i}": {i}}}'} for i in range(5)]


@pytest.mark.parametrize("kind", KINDS)
def test_the_same_rows_give_the_same_bytes_on_another_day(tmp_path, monkeypatch, kind):
    rows, added = [{"a": "x", "b": 1.5}], [{"parsed": {"c": 1}}]
    write(tmp_path / f"one.{kind}", rows, added)
    monkeypatch.setattr(time, "time", lambda: 2e9)
    write(tmp_path / f"two.{kind}", rows, added)
    assert (tmp_path / f"one.{kind}").read_bytes() == (tmp_path / f"two.{kind}").read_bytes()


@pytest.mark.parametrize("kind", KINDS)
def test_no_rows_make_a_valid_file(tmp_path, kind):
    (tmp_path / "in.csv").write_text("id,review\n")
    convert(tmp_path / "in.csv", tmp_path / f"out.{kind}", {"llm_output": None})
    assert fields(tmp_path / f"out.{kind}") == []


@pytest.mark.parametrize("kind", KINDS)
def test_a_full_disk_leaves_the_old_output_and_no_litter(tmp_path, monkeypatch, kind):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    output = tmp_path / f"out.{kind}"
    output.write_text("old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(RowmillError, match="No space left"):
        write(output, [{"a": 1}])
    assert (output.read_text(), list(tmp_path.iterdir())) == ("old", [output])


def test_nothing_appears_before_the_end_or_after_an_interruption(tmp_path):
    with pytest.raises(KeyboardInterrupt), open_writer(tmp_path / "out.jsonl") as writer:
        writer.write({"a": "x" * 10**6}, {})
        (partial,) = tmp_path.iterdir()
        assert partial.suffix == ".partial"
        raise KeyboardInterrupt
    assert not list(tmp_path.iterdir())
    partial.write_text("left by a run that was killed")
    write(tmp_path / "out.jsonl", [{"a": 1}])
    assert list(tmp_path.iterdir()) == [tmp_path / "out.jsonl"]


@pytest.mark.skipif(os.name != "posix", reason="links and modes")
def test_a_linked_private_output_stays_linked_and_private(tmp_path):
    real, link = tmp_path / "real.jsonl", tmp_path / "link.jsonl"
    real.touch(0o600)
    link.symlink_to(real)
    write(link, [{"a": 1}])
    assert (link.is_symlink(), real.stat().st_mode & 0o777) == (True, 0o600)
    assert fields(real) == [{"a": 1}]


def test_standard_output_is_utf8_whatever_the_console(monkeypatch):
    console = io.TextIOWrapper(io.BytesIO(), "cp437", newline="\r\n")
    monkeypatch.setattr(sys, "stdout", console)
    write(None, [{"a": "日本"}], [{"logprob": float("-inf")}])
    assert console.buffer.getvalue() == '{"a": "日本", "logprob": "-Infinity"}\n'.encode()


@pytest.mark.parametrize(
    ("output", "facts", "message"),
    [
        ("in.csv", {}, "is the input"),
        ("alias.csv", {}, "is the input"),
        ("out.docx", {}, "End it in .jsonl"),
        ("absent/out.csv", {}, "no folder"),
        (".", {}, "is a folder"),
        ("out.xlsx", {"rows": 1_048_576}, "1,048,575 rows"),
        ("out.jsonl", {"fields": ["error"], "added": ["error"]}, "--output-prefix"),
        ("out.csv", {"fields": ["parsed.a"], "added": ["parsed"]}, "--output-prefix"),
    ],
)
def test_an_output_that_cannot_work_is_refused_before_the_job(tmp_path, output, facts, message):
    (tmp_path / "in.csv").write_text("a\n1\n")
    os.link(tmp_path / "in.csv", tmp_path / "alias.csv")
    with open_source(tmp_path / "in.csv") as source, pytest.raises(RefusedError, match=message):
        check_output(tmp_path / output, source, **facts)


@pytest.mark.parametrize("kind", ["jsonl", "json", "csv", "xlsx"])
def test_memory_does_not_grow_with_the_file(tmp_path, kind):
    def peak(count):
        write(tmp_path / f"in.{kind}", [{"id": n, "review": f"{n:8}" * 2000} for n in range(count)])
        tracemalloc.start()
        try:
            convert(tmp_path / f"in.{kind}", tmp_path / f"out.{kind}", {"llm_output": "x"})
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    # The second file is 10 MB larger.
    assert -peak(200) + peak(825) < 2_000_000
