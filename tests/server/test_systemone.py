"""POST /v1/systemone, against the format's own client and Transformers' reading of it."""

import pytest

import rowmill

QUESTIONS = {
    "team": {
        "type": "choice",
        "instructions": "Who?",
        "criteria": {"a": "Fees", "b": None, "c": {}},
    },
    "urgent": {"type": "noul", "instructions": {"ask": "Urgent?"}, "criteria": {"true": "Today"}},
    "anger": {"type": "score", "instructions": "How angry?", "criteria": ["calm", "cross", "wild"]},
}
STATE = {"subject": "Lid", "text": "It was late."}


def test_the_formats_own_client_gets_the_answers_of_decide(server, tiny_model):
    sdk = pytest.importorskip("typesafe_sdk")
    with sdk.TypeSafeClient(api_key="unused", base_url=server.url) as client:
        reply = client.system_one(state=STATE, questions=QUESTIONS)
        with pytest.raises(sdk.TypeSafeError, match="criteria"):
            client.system_one(state="a", questions={"q": {"type": "score", "criteria": ["a", "a"]}})
    with rowmill.LLM(tiny_model, threads=1) as llm:
        [expected] = llm.decide([STATE], QUESTIONS)
    assert reply.answers["team"].probabilities == expected["team"]["probabilities"]
    assert reply.answers["urgent"].noul == expected["urgent"]["noul"]
    assert reply.answers["anger"].score == expected["anger"]["score"]
    assert reply.model == server.model and reply.usage.input_tokens > 0


def test_confidence_and_score_are_as_transformers_computes_them(server):
    decision = pytest.importorskip("transformers.decision")
    answers = server.post("/v1/systemone", {"state": "lid", "questions": QUESTIONS})[1]["answers"]
    asked = {name: QUESTIONS[name] for name in ("team", "anger")}
    for question in decision.parse_questions(asked, decision.DecisionConfig()):
        ours = answers[question.name]
        theirs = question.answer(list(ours["probabilities"].values()))
        assert ours == theirs | {"confidence": pytest.approx(theirs["confidence"])}


def test_the_leaning_is_measured_once_and_for_each_adapter(server):
    def tokens_and_answers(model):
        before = server.metric("rowmill_prompt_tokens_total")
        body = {
            "model": model,
            "state": "lid",
            "questions": {"q": QUESTIONS["anger"] | {"instructions": "?"}},
        }
        reply = server.post("/v1/systemone", body)[1]
        return server.metric("rowmill_prompt_tokens_total") - before, reply["answers"]

    first, again, adapted = map(tokens_and_answers, (None, None, "a"))
    assert again[0] < first[0] == adapted[0]
    assert again[1] == first[1] != adapted[1]


@pytest.mark.parametrize(
    ("change", "status", "words"),
    [
        ({"questions": {}}, 422, "1 to 64"),
        ({"questions": {"q": {"type": "box"}}}, 422, "questions.q.type"),
        ({"assets": {"picture": {}}}, 422, "assets"),
        ({"state": 7}, 422, "state"),
        ({"state": " "}, 400, "empty"),
        ({"state": "moss " * 3000}, 400, "context"),
        ({"model": "other"}, 404, "other"),
    ],
)
def test_a_bad_request_is_refused_by_name(server, change, status, words):
    got, body = server.post("/v1/systemone", {"state": "lid", "questions": QUESTIONS} | change)
    assert got == status and words in body["error"]["message"]
