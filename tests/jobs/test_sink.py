"""Answers go from the journal to JSON Lines as they are, unless it spells them otherwise."""

import json

import pytest
from support.jobs import write_rows

import rowmill
from rowmill.formats import jsonl


@pytest.mark.parametrize(("label", "encoded"), [("bad", 0), ("très mauvais", 3)])
def test_only_answers_with_escapes_are_encoded_again(tmp_path, monkeypatch, label, encoded):
    calls, encode = [], jsonl.added_json
    monkeypatch.setattr(jsonl, "added_json", lambda added: calls.append(1) or encode(added))
    source = write_rows(tmp_path / "in.jsonl", [{"text": f"é {n}"} for n in range(3)])
    rowmill.run(source, tmp_path / "out.jsonl", mock=True, prompt="{text}", labels=["good", label])
    assert len(calls) == encoded
    for before, line in zip(
        source.read_text("utf-8").splitlines(),
        (tmp_path / "out.jsonl").read_text("utf-8").splitlines(),
        strict=True,
    ):
        added = {name: value for name, value in json.loads(line).items() if name != "text"}
        assert line == f"{before[:-1]}, {json.dumps(added, ensure_ascii=False)[1:]}"
