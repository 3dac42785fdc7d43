import json
import logging

import pytest
from support.endpoint import MODEL, Canned, StandIn, saying
from support.jobs import read_rows, write_rows
from support.serving import running_server

import rowmill
from rowmill.cli.main import main
from rowmill.errors import RefusedError

TEAMS = ["billing", "shipping", "other"]
SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
TASK = {
    "questions": {
        "team": {"type": "choice", "instructions": "Which team?", "criteria": TEAMS},
        "urgent": {"type": "yes_no", "instructions": "Is it urgent?"},
        "anger": {"type": "score", "instructions": "How angry?", "criteria": ["calm", "furious"]},
        "summary": {"type": "text", "instructions": "Sum it up.", "max_new_tokens": 4},
        "order": {"type": "extract", "instructions": "Which?", "fields": {"paid": "bool"}},
    }
}


def flags(server):
    return ["--url", server.url, "--model", MODEL]


def test_a_prompt_is_sent_as_typed_with_its_settings(job):
    with StandIn() as server:
        [row] = job(server, ["café \ud83d"], system="Be brief.", stop=["\n"], max_new_tokens=9)
        [raw] = job(server, ["a"], prompt="{text}:", raw=True)
    chat, completion = server.rows
    assert chat.body == {
        "model": MODEL,
        "messages": [
            {"role": "system", "content": "Be brief."},
            {"role": "user", "content": "café \ufffd"},
        ],
        "max_tokens": 9,
        "temperature": 0,
        "stop": ["\n"],
    }
    assert row["llm_output"] == "CAFÉ \ufffd"
    assert (completion.path, raw["llm_output"]) == ("/v1/completions", "A:")


@pytest.mark.parametrize("asking", [{"prompt": "{text}"}, {"question": "Which team?"}])
@pytest.mark.parametrize("logprobs", [True, False])
def test_labels_have_probabilities_where_the_server_does_and_it_says_which(job, asking, logprobs):
    with StandIn(logprobs=logprobs) as server:
        rows = job(server, ["shipping", "other"], labels=TEAMS, **asking)
    assert [row["predicted_label"] for row in rows] == ["shipping", "other"]
    assert len(server.rows) == 2
    expected = pytest.approx({"billing": 0.1, "shipping": 0.8, "other": 0.1}) if logprobs else None
    assert rows[0]["label_probs"] == expected
    way = "log-probabilities" if logprobs else "a constrained answer, with null probabilities"
    assert way in job.report.backend


@pytest.mark.parametrize("logprobs", [True, False])
def test_all_five_types_of_question_are_answered_and_then_reused(job, tmp_path, logprobs):
    given = ["shipping, no, furious", "billing, yes, calm"]
    with StandIn(logprobs=logprobs) as server:
        first, second = rows = job(server, given, task=TASK)
        assert job(server, given, task=TASK, reuse=tmp_path / "kept") == rows
        assert job(server, given, task=TASK, reuse=tmp_path / "kept") == rows
    assert len(server.rows) == 2 * 2 * 5
    assert (first["team"], first["urgent"], second["urgent"]) == ("shipping", False, True)
    assert first["anger"] == pytest.approx(0.8 if logprobs else 1)
    assert (first["urgent_probs"] is not None) == logprobs
    assert first["summary"].endswith("SUM IT UP.")
    assert (list(first["order"]), first["error"]) == (["paid"], None)


def test_examples_are_turns_in_the_form_of_the_answer(job, tmp_path):
    known = [{"text": "parcel", "label": "shipping"}, {"text": "refund", "label": "billing"}]
    examples = write_rows(tmp_path / "known.jsonl", known)
    with StandIn() as server:
        job(server, ["other"], question="Which team?", labels=TEAMS, examples=examples)
        job(server, ["other"], prompt="Q: {text}", examples=examples)
    chosen, written = ([turn["content"] for turn in c.body["messages"]] for c in server.rows)
    assert len(chosen) == 6
    assert chosen[chosen.index('Text: "parcel"\n\nWhich team?') + 1] == '{"answer": "shipping"}'
    assert written == ["Q: parcel", "shipping", "Q: refund", "billing", "Q: other"]


def test_a_server_that_ignores_schemas_gives_plain_labels_and_is_refused_a_schema(job):
    with StandIn(schemas=False, logprobs=False) as server:
        rows = job(server, ["billing.", "who knows"], labels=TEAMS)
        assert "an unconstrained answer" in job.report.backend
        with pytest.raises(RefusedError, match="ignores response_format"):
            job(server, ["a"], schema=SCHEMA)
    assert rows[0]["predicted_label"] == "billing"
    assert "'WHO KNOWS', which is not a label" in rows[1]["error"]


def test_a_value_is_checked_against_its_schema_whatever_the_server_promised(job):
    def fault(call):
        if "response_format" in call.body and call.body["response_format"]["json_schema"]["strict"]:
            return Canned(400, "Invalid schema for response_format")
        return saying('{"n": "seven"}') if "bad" in call.text else None

    extract = {"type": "extract", "instructions": "?", "schema": SCHEMA}
    with StandIn(fault) as server:
        good, bad = job(server, ["a", "bad"], schema=SCHEMA)
        [asked] = job(server, ["bad"], task={"questions": {"q": extract}})
    assert isinstance(good["parsed"]["n"], int)
    assert bad["parsed"] is asked["q"] is None
    assert "integer" in bad["error"]
    sent = server.rows[0].body["response_format"]["json_schema"]["schema"]
    assert sent["additionalProperties"] is False


def test_each_sample_has_a_seed_of_its_own_that_a_rerun_repeats(job):
    settings = {"n": 3, "temperature": 0.8, "pick": "logprob"}
    with StandIn() as server:
        rows = job(server, ["a", "a"], **settings)
        assert job(server, ["a", "a"], **settings) == rows
        assert job(server, ["a", "a"], seed=1, **settings) != rows
    assert len({sample["text"] for row in rows for sample in row["samples"]}) == 6
    assert rows[0]["llm_output"] == max(rows[0]["samples"], key=lambda s: s["logprob"])["text"]
    with StandIn(logprobs=False) as server:
        [row] = job(server, ["a"], **settings | {"pick": "vote"})
        assert row["samples"][0]["logprob"] is None
        with pytest.raises(RefusedError, match="--pick logprob needs"):
            job(server, ["a"], **settings)


@pytest.mark.parametrize(
    "reply",
    [saying("4", reasoning_content="Hm."), saying("4", reasoning="Hm."), saying("Hm.</think>\n4")],
)
def test_thoughts_are_kept_apart(job, reply):
    with StandIn(lambda call: reply if call.body else None, owner="vllm") as server:
        [row] = job(server, ["a"], thinking="on")
    assert (row["thoughts"], row["llm_output"]) == ("Hm.", "4")
    assert server.rows[0].body["chat_template_kwargs"] == {"enable_thinking": True}


@pytest.mark.parametrize(
    "starved",
    [
        Canned(200, {"choices": [{"message": {}, "finish_reason": "length"}]}),
        Canned(400, "The output limit was reached. Please try again with higher max_tokens."),
    ],
)
def test_it_gives_up_what_a_reasoning_model_refuses_unless_it_was_asked_for(job, caplog, starved):
    refusals = {
        "max_tokens": Canned(400, "'max_tokens' is not supported. Use 'max_completion_tokens'."),
        "temperature": Canned(400, "'temperature' does not support 0 with this model."),
        "reasoning_effort": Canned(400, "'reasoning_effort' does not support 'none'."),
        "logprobs": Canned(403, "You are not allowed to request logprobs from this model"),
    }

    def fault(call):
        for name in refusals.keys() & call.body.keys():
            return refusals[name]
        return starved if call.body.get("max_completion_tokens", 999) < 999 else None

    with StandIn(fault) as server:
        [row] = job(server, ["other"], labels=TEAMS)
        with pytest.raises(RefusedError, match="'temperature' does not support"):
            job(server, ["a"], temperature=0.5)
    assert (row["predicted_label"], row["label_probs"]) == ("other", None)
    assert "refuses temperature" in caplog.text
    assert "thinks before each label" in caplog.text


def test_settings_beyond_openais_go_only_to_servers_that_follow_them(job):
    with StandIn(owner="llamacpp") as server:
        job(server, ["a"], repetition_penalty=1.2)
        with pytest.raises(RefusedError, match="--min-new-tokens is no part"):
            job(server, ["a"], min_new_tokens=2)
    assert server.rows[0].body.items() >= {"repeat_penalty": 1.2, "top_k": 0, "min_p": 0}.items()
    with StandIn() as server, pytest.raises(RefusedError, match="--top-k is no part"):
        job(server, ["a"], top_k=5)


def test_what_cannot_work_is_refused_by_name_before_any_request(job):
    settings = {"precision": "int8", "adapter": "a", "threads": 1, "max_input_tokens": 9}
    with StandIn() as server:
        for name, value in (settings | {"mock": True, "ray": "auto", "concurrency": 0}).items():
            with pytest.raises(RefusedError, match="--" + name.replace("_", "-")):
                job(server, ["a"], **{name: value})
        with pytest.raises(RefusedError, match="--api-key needs --url"):
            job(server, ["a"], url=None, api_key="k")
        with pytest.raises(RefusedError, match=r"no column|no field"):
            job(server, ["a"], prompt="{missing}")
    assert not server.calls


def test_embed_sends_texts_in_groups_and_a_bad_one_costs_the_others_nothing(tmp_path):
    texts = ["x" * length for length in range(40, 0, -1)]
    source, target = (
        write_rows(tmp_path / "in.jsonl", [{"t": t} for t in texts]),
        tmp_path / "o.jsonl",
    )
    with StandIn(lambda call: Canned(400) if texts[0] in call.text else None) as server:
        assert main(["embed", str(source), "-o", str(target), *flags(server)]) == 3
    vectors = [row["embedding"] for row in read_rows(target)]
    assert vectors == [None, *([len(text), 0.5] for text in texts[1:])]
    assert len(server.rows) < 40


def test_a_batch_files_lines_are_forwarded_as_they_are(tmp_path):
    picture = [{"type": "image_url", "image_url": {"url": "data:,"}}]
    bodies = [
        ("/v1/chat/completions", {"model": "x", "messages": [{"content": picture}], "new": 1}),
        ("/v1/embeddings", {"input": "abc"}),
        ("/v1/completions", {"prompt": "bad"}),
        ("/v1/completions", {"prompt": "a", "stream": True}),
    ]
    lines = [{"custom_id": str(n), "url": url, "body": b} for n, (url, b) in enumerate(bodies)]
    source, target = write_rows(tmp_path / "in.jsonl", lines), tmp_path / "out.jsonl"
    with StandIn(lambda call: Canned(400, b"No") if call.text == "bad" else None) as server:
        report = rowmill.run(source, target, url=server.url, model=MODEL)
    chat, vector, bad, streamed = read_rows(target)
    assert bodies[0][1] | {"model": MODEL} in [call.body for call in server.rows]
    assert "IMAGE_URL" in chat["response"]["body"]["choices"][0]["message"]["content"]
    assert vector["response"]["body"]["data"][0]["embedding"] == [3, 0.5]
    assert (bad["response"]["status_code"], bad["error"]) == (400, None)
    assert "cannot be streamed" in streamed["error"]["message"]
    assert report.failed_rows == 2


def test_eval_measures_an_endpoint_that_gives_no_probabilities(tmp_path, capsys):
    rows = [{"text": "yes", "urgent": True}, {"text": "no", "urgent": False}]
    source = write_rows(tmp_path / "in.jsonl", [*rows, {"text": "yes!", "urgent": False}])
    (task := tmp_path / "task.json").write_text(json.dumps(TASK))
    with StandIn(logprobs=False) as server:
        words = ["eval", str(source), "--task", str(task), *flags(server)]
        assert main([*words, "--json"]) == 0
        [model] = json.loads(capsys.readouterr().out)["models"]
        assert main(words) == 0
    assert model["questions"]["urgent"]["accuracy"] == pytest.approx(2 / 3)
    assert "66.7" in capsys.readouterr().out


def test_show_prompt_sends_nothing(tmp_path, capsys):
    source = write_rows(tmp_path / "in.jsonl", [{"text": "a"}])
    with StandIn() as server:
        asking = ["--question", "Which?", "--labels", *TEAMS, "--show-prompt"]
        assert main(["run", str(source), *asking, *flags(server)]) == 0
    assert '[user]\nText: "a"\n\nWhich?' in capsys.readouterr().out
    assert not server.calls


def test_rowmills_own_server_gives_the_text_of_a_local_job(job, tiny_model, caplog):
    caplog.set_level(logging.INFO, "rowmill")
    texts, model = ["one two", "three"], str(tiny_model)
    with rowmill.LLM(model, devices=["cpu"], threads=1) as llm:
        expected = [each.text for each in llm.generate(texts, max_new_tokens=6)]
    with running_server(model, "--api-key", "k") as server:
        rows = job(server, texts, model=model, api_key="k", max_new_tokens=6)
        [labelled] = job(server, texts[:1], model=model, api_key="k", labels=TEAMS)
    assert [row["llm_output"] for row in rows] == expected
    assert labelled["predicted_label"] in TEAMS
    assert "a constrained answer" in caplog.text
