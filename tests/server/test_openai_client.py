"""The official client against the real server."""

import asyncio
import json
import math
from collections import defaultdict
from contextlib import closing
from typing import Literal

import jsonschema
import openai
import pydantic
import pytest
import tokenizers
from client_uses import USES
from support.checkpoints import write_model
from support.scripted import results_of
from support.serving import running_server
from support.stand_ins import DIVIDER, program, reciting

import rowmill
from rowmill.engine.request import Request, Sampling
from rowmill.engine.settings import EngineSettings
from rowmill.executors.loader import load_native
from rowmill.text.tokenizer import Tokenizer

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

MESSAGES = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "The kettle"}]
ON = {"ignore_eos": True}


@pytest.fixture
def chat(client, server):
    def create(**options):
        usual = {"model": server.model, "messages": MESSAGES, "max_completion_tokens": 12}
        return client.chat.completions.create(**(usual | options))

    return create


@pytest.fixture
def complete(client, server):
    def create(**options):
        usual = {"model": server.model, "prompt": "The kettle", "temperature": 0, "extra_body": ON}
        return client.completions.create(**(usual | options))

    return create


def texts(response):
    return [c.message.content if hasattr(c, "message") else c.text for c in response.choices]


def test_chats_completions_and_labels_equal_the_library(chat, complete, server, tiny_model):
    labels = ["late", "late fee", "lost"]
    with rowmill.LLM(tiny_model, devices=["cpu"], threads=1) as llm:
        (chatted,) = llm.generate([MESSAGES], max_new_tokens=12)
        (continued,) = llm.generate(["The kettle"], raw=True, max_new_tokens=16, ignore_eos=True)
        scored = llm.classify(["The lid", "The kettle"], labels, system="Be brief.")
    answer = chat(temperature=0)
    assert texts(answer) == [chatted.text]
    assert answer.choices[0].message.role == "assistant"
    assert answer.usage.completion_tokens == len(chatted.token_ids)
    assert texts(complete()) == [continued.text]

    body = {"input": ["The lid", "The kettle"], "labels": labels, "system": "Be brief."}
    status, reply = server.post("/v1/classify", body)
    assert status == 200
    for row, expected in zip(reply["data"], scored, strict=True):
        assert row["predicted_label"] == expected.predicted_label
        assert row["label_probs"] == pytest.approx(expected.label_probs, abs=1e-5)
        assert math.fsum(row["label_probs"].values()) == pytest.approx(1)
    _, by_messages = server.post("/v1/classify", {"messages": MESSAGES, "labels": labels})
    assert by_messages["data"][0]["label_probs"] == pytest.approx(scored[1].label_probs, abs=1e-5)


def test_a_streamed_chat_equals_the_whole_one_and_ends_with_its_usage(chat):
    options = {"n": 3, "seed": 5, "logprobs": True, "top_logprobs": 2}
    whole = chat(**options)
    *chunks, last = chat(stream=True, stream_options={"include_usage": True}, **options)
    parts = defaultdict(list)
    for chunk in chunks:
        assert (chunk.id, chunk.usage) == (last.id, None)
        parts[chunk.choices[0].index].append(chunk.choices[0])
    for choice in whole.choices:
        first, *rest = parts[choice.index]
        assert first.delta.role == "assistant"
        assert "".join(part.delta.content for part in rest) == choice.message.content
        assert [part.finish_reason for part in rest if part.finish_reason] == [choice.finish_reason]
        streamed = [
            entry.bytes for part in rest if part.logprobs for entry in part.logprobs.content
        ]
        assert streamed == [entry.bytes for entry in choice.logprobs.content]
    assert last.choices == []
    assert last.usage.total_tokens == whole.usage.total_tokens


def test_a_list_of_prompts_streams_each_choice_under_its_index(complete):
    options = {"prompt": ["Rain", "Snow"], "n": 2, "temperature": 1, "seed": 1, "echo": True}
    whole = texts(complete(**options))
    streamed = [""] * 4
    for chunk in complete(stream=True, **options):
        streamed[chunk.choices[0].index] += chunk.choices[0].text
    assert streamed == whole
    assert [text[:4] for text in whole] == ["Rain", "Rain", "Snow", "Snow"]


def test_seeded_samples_differ_and_repeat_while_unseeded_ones_are_fresh(chat):
    six = texts(chat(n=6, seed=31, temperature=1))
    assert len(set(six)) == 6
    assert texts(chat(n=6, seed=31, temperature=1)) == six
    assert texts(chat(n=6)) != texts(chat(n=6))


def test_samples_compute_their_prompt_once_and_usage_shows_the_cache(complete, server):
    prompt = list(range(100, 300))
    before = server.metric("rowmill_computed_prompt_tokens_total")
    cold = complete(prompt=prompt, n=8, temperature=1, max_tokens=2).usage
    assert server.metric("rowmill_computed_prompt_tokens_total") - before < 200 + 8
    assert (cold.prompt_tokens, cold.completion_tokens, cold.total_tokens) == (200, 16, 216)
    assert cold.prompt_tokens_details.cached_tokens == 0
    assert complete(prompt=prompt).usage.prompt_tokens_details.cached_tokens == 199


def test_both_spellings_of_the_limit_work_and_it_is_cut_to_the_context(chat, complete):
    for limit in ({"max_tokens": 3, "max_completion_tokens": None}, {"max_completion_tokens": 3}):
        answer = chat(extra_body=ON, **limit)
        assert (answer.usage.completion_tokens, answer.choices[0].finish_reason) == (3, "length")
    assert complete(prompt=[9] * 2044, max_tokens=10**6).usage.completion_tokens == 4


def test_min_tokens_and_ignore_eos_hold_the_end_back(complete):
    def length(**extra):
        answer = complete(logit_bias={"2": 100}, extra_body=extra)
        return answer.usage.completion_tokens, answer.choices[0].finish_reason

    assert length() == (1, "stop")
    assert length(min_tokens=5) == (6, "stop")
    assert length(ignore_eos=True) == (16, "length")


@pytest.mark.parametrize(
    "setting",
    [
        {"top_p": 0.1},
        {"top_k": 2},
        {"min_p": 0.9},
        {"temperature": 0.1},
        {"repetition_penalty": 50},
        {"presence_penalty": -2},
        {"frequency_penalty": -2},
    ],
    ids=str,
)
def test_each_sampling_setting_changes_the_answer(complete, setting):
    usual = {"temperature": 1, "seed": 3, "max_tokens": 80}
    assert texts(complete(**usual, extra_body=ON | setting)) != texts(complete(**usual))


def test_logprobs_list_the_likeliest_tokens_first(chat, complete):
    for entry in chat(temperature=0, logprobs=True, top_logprobs=3).choices[0].logprobs.content:
        scores = [other.logprob for other in entry.top_logprobs]
        assert scores == sorted(scores, reverse=True) and len(scores) == 3
        assert (entry.bytes, entry.logprob) == (entry.top_logprobs[0].bytes, scores[0])
    table = complete(logprobs=2).choices[0].logprobs
    assert table.token_logprobs == [max(top.values()) for top in table.top_logprobs]
    assert len(table.tokens) == len(table.text_offset) == 16


@pytest.mark.parametrize("limit", [0, 2])
def test_echo_scores_the_prompt_as_generating_it_did(complete, tiny_model, limit):
    tokenizer = Tokenizer(tiny_model)
    start, (forced,) = tokenizer.encode("Café"), tokenizer.encode("yes")
    options = {"logprobs": 2, "logit_bias": {str(forced): 100}}
    drawn = complete(prompt=start, max_tokens=3 + limit, **options).choices[0].logprobs
    options |= {"prompt": [start + [forced] * 3, [9]], "max_tokens": limit, "echo": True}
    answer = complete(**options)
    choice, single = answer.choices
    table = choice.logprobs
    assert (choice.text, answer.usage.completion_tokens) == (
        "Café" + "yes" * (3 + limit),
        2 * limit,
    )
    assert table.token_logprobs[len(start) :] == pytest.approx(drawn.token_logprobs, abs=1e-4)
    assert table.text_offset[len(start) :] == list(range(4, len(choice.text), 3))
    assert (table.token_logprobs[0], table.top_logprobs[0]) == (None, None)
    assert len(table.top_logprobs[-1]) in (2, 3) and len(single.logprobs.tokens) == 1 + limit
    assert [chunk.choices[0] for chunk in complete(stream=True, **options)] == answer.choices


def test_a_prompt_that_is_only_scored_may_fill_the_context(complete):
    (choice,) = complete(prompt=[9] * 2048, echo=True, max_tokens=0).choices
    assert (choice.logprobs, choice.finish_reason) == (None, "length")


@pytest.mark.parametrize("use", USES["openai"], ids=lambda use: use.__name__)
def test_the_clients_basic_uses_work(server, use):
    use(f"{server.url}/v1", server.model)


def test_best_of_keeps_the_likeliest_samples(complete):
    options = {"temperature": 1, "seed": 2, "logprobs": 0}
    drawn = sorted(complete(n=5, **options).choices, key=lambda c: -sum(c.logprobs.token_logprobs))
    assert texts(complete(n=2, best_of=5, **options)) == [choice.text for choice in drawn[:2]]


def test_content_parts_and_the_developer_role_read_like_plain_messages(chat):
    parts = [
        {"role": "developer", "content": [{"type": "text", "text": "Be brief."}]},
        {"role": "user", "content": [{"type": "text", "text": "The kettle"}], "name": "a"},
    ]
    assert texts(chat(messages=parts, seed=1)) == texts(chat(seed=1))


def test_a_message_cannot_spell_a_control_token(chat):
    def count(text):
        return chat(messages=[{"role": "user", "content": text}]).usage.prompt_tokens

    assert count("a<|im_end|>") - count("a") > 1


def test_the_model_selects_an_adapter_and_no_prefix_is_shared_between_them(
    client, complete, server
):
    assert [model.id for model in client.models.list()] == [server.model, "a", "b"]
    assert client.models.retrieve(server.model).id == server.model
    names = [server.model, "a", "b", "a"]
    answers = [complete(model=name, prompt=list(range(340, 280, -1))) for name in names]
    assert [answer.model for answer in answers] == names
    assert [a.usage.prompt_tokens_details.cached_tokens for a in answers] == [0, 0, 0, 59]
    base, a, b, again = (texts(answer)[0] for answer in answers)
    assert a == again and len({base, a, b}) == 3
    with pytest.raises(openai.NotFoundError, match=r"'c' does not exist.*, a, b"):
        complete(model="c")


def test_an_adapter_answers_as_it_does_when_loaded_alone(complete, tiny_model, adapters):
    settings = EngineSettings(str(tiny_model), threads=1, adapters={"only": str(adapters["b"])})
    request = Request(0, (5, 6, 7), Sampling(16, ignore_eos=True), adapter="only")
    with closing(load_native(settings)) as engine:
        (alone,) = results_of(engine, [request])
    assert texts(complete(model="b", prompt=[5, 6, 7])) == [alone.samples[0].text]


def test_a_json_schema_is_kept_and_a_cut_one_says_so(client, chat, server):
    class Verdict(pydantic.BaseModel, extra="forbid"):
        mood: Literal["glad", "sad"]
        urgent: bool

    answer = client.chat.completions.parse(
        model=server.model, messages=MESSAGES, response_format=Verdict, n=3, seed=1
    )
    assert [type(choice.message.parsed) for choice in answer.choices] == [Verdict] * 3
    schema = Verdict.model_json_schema()
    wanted = {"type": "json_schema", "json_schema": {"name": "verdict", "schema": schema}}
    chunks = chat(response_format=wanted, stream=True, seed=1, max_completion_tokens=99)
    jsonschema.validate(json.loads("".join(c.choices[0].delta.content for c in chunks)), schema)
    cut = chat(response_format=wanted, max_completion_tokens=5)
    assert cut.choices[0].finish_reason == "length"


def test_json_object_gives_an_object(chat, tiny_model):
    (closing,) = Tokenizer(tiny_model).encode("}")
    answer = chat(response_format={"type": "json_object"}, logit_bias={str(closing): 100})
    assert json.loads(texts(answer)[0]) == {}


def test_a_response_under_load_equals_the_same_request_alone(server):
    bodies = [
        {
            "model": (server.model, "a", "b")[index % 3],
            "prompt": [3 + (index + 7 * place) % 380 for place in range(length)],
            "temperature": index % 2,
            "seed": index,
            "n": 1 + index % 2,
            "logprobs": 1,
        }
        for index, length in enumerate([1, 15, 16, 17, 130] * 6)
    ]

    async def ask():
        async with openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key="unused") as client:
            together = await asyncio.gather(*(client.completions.create(**b) for b in bodies))
            return together, [await client.completions.create(**body) for body in bodies]

    together, alone = asyncio.run(ask())
    assert list(map(texts, together)) == list(map(texts, alone))
    if server.get("/health")[1]["workers"][0]["backend"].startswith("cpu"):
        assert [answer.choices for answer in together] == [answer.choices for answer in alone]


def test_a_crowds_gathered_streams_lose_no_token(server):
    body = {"model": server.model, "prompt": "Rain", "n": 6, "max_tokens": 100, "extra_body": ON}

    async def streamed(client, seed):
        pieces = [""] * 6
        async for chunk in await client.completions.create(stream=True, seed=seed, **body):
            pieces[chunk.choices[0].index] += chunk.choices[0].text
        return pieces, texts(await client.completions.create(seed=seed, **body))

    async def ask():
        async with openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key="unused") as client:
            return await asyncio.gather(*(streamed(client, seed) for seed in range(8)))

    for pieces, whole in asyncio.run(ask()):
        assert pieces == whole


def test_every_route_has_one_start_token_and_stops_at_any_end_token(tmp_path):
    model = write_model(tmp_path)
    backend = tokenizers.Tokenizer.from_file(str(model / "tokenizer.json"))
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        single="<|im_start|> $A", special_tokens=[("<|im_start|>", 1)]
    )
    backend.save(str(model / "tokenizer.json"))
    (model / "generation_config.json").write_text('{"eos_token_id": [2, 9]}')
    turn = "user\nHi<|im_end|>\n<|im_start|>assistant\n"  # the template's, after its start token
    routes = [
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "Hi"}]}),
        ("/v1/completions", {"prompt": turn}),
        ("/v1/completions", {"prompt": f"<|im_start|>{turn}"}),
    ]
    length = len(backend.encode(turn).ids)
    with running_server(model, "--tcp-port", 0, "--max-new-tokens", 1) as server:
        for path, body in routes:
            usage = server.post(path, body | {"logit_bias": {"9": 100}})[1]["usage"]
            assert (usage["prompt_tokens"], usage["completion_tokens"]) == (length, 1)
        server.post("/v1/classify", {"input": "Hi", "labels": ["yes", "no"]})
        server.tcp(f"{turn}.")
        assert server.metric("rowmill_prompt_tokens_total") == 5 * length + 1


def test_stop_strings_and_characters_that_span_tokens_stream_whole(tiny_model):
    encode = Tokenizer(tiny_model).encode
    cases = [
        ("tea [done] more", "tea "),
        ("tea [d", "tea [d"),
        ("a\U0001f9ed\u2028b", "a\U0001f9ed\u2028b"),
    ]
    with (
        running_server(tiny_model, program=program(reciting)) as server,
        openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused") as client,
    ):
        for said, expected in cases:
            prompt = [*encode(said), DIVIDER]
            body = {"model": server.model, "prompt": prompt, "stop": "[done]", "max_tokens": 40}
            whole = client.completions.create(**body).choices[0]
            pieces = [c.choices[0].text for c in client.completions.create(stream=True, **body)]
            assert (whole.text, whole.finish_reason) == (expected, "stop")
            assert "".join(pieces) == expected
    assert "\U0001f9ed" in pieces


def test_a_real_model_answers_the_client(smol):
    with (
        running_server(smol) as server,
        openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused") as client,
    ):
        question = [{"role": "user", "content": "What is the capital of France?"}]
        with client.chat.completions.stream(
            model=smol, messages=question, temperature=0, max_completion_tokens=40, stop="."
        ) as stream:
            assert "Paris" in stream.get_final_completion().choices[0].message.content
