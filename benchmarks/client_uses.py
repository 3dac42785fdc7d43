"""The basic uses of each client, which clients.py runs: python client_uses.py CLIENT URL MODEL

They check the API and not the model, so a call that must be made is forced, and the schemas have
only choices. No setting is given that a first program would leave out.
"""

import json
import math
import sys
import time
import traceback
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

Use = Callable[[str, str], None]  # takes the URL and the model, and raises if it fails
USES: dict[str, list[Use]] = defaultdict(list)

KEY = "unused"
QUESTION = "What is the capital of France? Answer in one word."
ASKED = [{"role": "user", "content": QUESTION}]
WEATHER = "What is the weather in Paris? Answer in one short sentence."


class Capital(BaseModel):
    """A country's capital."""

    city: Literal["Paris", "Rome"]
    in_europe: bool


def get_weather(city: Literal["Paris", "Rome"]) -> str:
    """Gives the weather in a city."""
    return "It is sunny."


CITY = {"type": "string", "enum": ["Paris", "Rome"]}
FUNCTION = {
    "name": "get_weather",
    "description": "Gives the weather in a city.",
    "parameters": {"type": "object", "properties": {"city": CITY}, "required": ["city"]},
}
TOOLS = [{"type": "function", "function": FUNCTION}]


def use(client: str) -> Callable[[Use], Use]:
    def register(function: Use) -> Use:
        USES[client].append(function)
        return function

    return register


def check_call(name: str, arguments: str | dict[str, Any]) -> None:
    value = json.loads(arguments) if isinstance(arguments, str) else arguments
    assert name == "get_weather" and value in ({"city": "Paris"}, {"city": "Rome"}), (name, value)


def openai_client(url: str) -> Any:
    import openai

    return openai.OpenAI(base_url=url, api_key=KEY)


@use("openai")
def chat(url: str, model: str) -> None:
    with openai_client(url) as client:
        answer = client.chat.completions.create(model=model, messages=ASKED)
    assert isinstance(answer.choices[0].message.content, str) and answer.usage.completion_tokens


@use("openai")
def chat_streamed(url: str, model: str) -> None:
    with openai_client(url) as client:
        chunks = list(client.chat.completions.create(model=model, messages=ASKED, stream=True))
    assert chunks[0].choices[0].delta.role == "assistant" and chunks[-1].choices[0].finish_reason


@use("openai")
def parse_whole_and_streamed(url: str, model: str) -> None:
    body = {"model": model, "messages": ASKED, "response_format": Capital}
    with openai_client(url) as client, client.chat.completions.stream(**body) as stream:
        for answer in (stream.get_final_completion(), client.chat.completions.parse(**body)):
            assert isinstance(answer.choices[0].message.parsed, Capital)


@use("openai")
def tool_and_its_result(url: str, model: str) -> None:
    messages = [{"role": "user", "content": WEATHER}]
    body = {"model": model, "messages": messages, "tools": TOOLS}
    with openai_client(url) as client:
        message = client.chat.completions.create(**body, tool_choice="required").choices[0].message
        messages.append(message)
        for call in message.tool_calls:
            check_call(call.function.name, call.function.arguments)
            messages.append({"role": "tool", "tool_call_id": call.id, "content": "It is sunny."})
        assert client.chat.completions.create(**body).usage.completion_tokens


@use("openai")
def tool_streamed(url: str, model: str) -> None:
    import openai

    named = {"type": "function", "function": {"name": "Capital"}}
    tools = [*TOOLS, openai.pydantic_function_tool(Capital)]
    tools[0] = {"type": "function", "function": FUNCTION | {"strict": True}}
    body = {"model": model, "messages": ASKED, "tools": tools, "tool_choice": named}
    with openai_client(url) as client, client.chat.completions.stream(**body) as stream:
        (call,) = stream.get_final_completion().choices[0].message.tool_calls
    assert isinstance(call.function.parsed_arguments, Capital)


@use("openai")
def response_whole_and_streamed(url: str, model: str) -> None:
    body = {"model": model, "instructions": "Be brief.", "input": QUESTION}
    with openai_client(url) as client:
        assert client.responses.create(**body).output[-1].type == "message"
        *events, last = client.responses.create(**body, stream=True)
    text = "".join(event.delta for event in events if event.type == "response.output_text.delta")
    assert text == last.response.output_text and last.response.usage.output_tokens


@use("openai")
def response_parsed_whole_and_streamed(url: str, model: str) -> None:
    body = {"model": model, "input": ASKED, "text_format": Capital}
    with openai_client(url) as client, client.responses.stream(**body) as stream:
        for answer in (stream.get_final_response(), client.responses.parse(**body)):
            assert isinstance(answer.output_parsed, Capital)


@use("openai")
def response_tool_streamed_and_its_result(url: str, model: str) -> None:
    items = [{"role": "user", "content": WEATHER}]
    body = {"model": model, "input": items, "tools": [{"type": "function", **FUNCTION}]}
    with openai_client(url) as client:
        with client.responses.stream(**body, tool_choice="required") as stream:
            output = stream.get_final_response().output
        items += output
        for call in (item for item in output if item.type != "reasoning"):
            check_call(call.name, call.arguments)
            items.append(
                {"type": "function_call_output", "call_id": call.call_id, "output": "Sun."}
            )
        assert client.responses.create(**body).usage.output_tokens


@use("embeddings")
def embeddings(url: str, model: str) -> None:
    with openai_client(url) as client:
        cat, kitten, tax = client.embeddings.create(
            model=model, input=["cat", "kitten", "tax"]
        ).data
    assert math.dist(cat.embedding, kitten.embedding) < math.dist(cat.embedding, tax.embedding)


def langchain_model(url: str, model: str, **options: object) -> Any:
    from langchain_openai import ChatOpenAI

    return ChatOpenAI(model=model, base_url=url, api_key=KEY, **options)


@use("langchain")
def invoke_and_stream(url: str, model: str) -> None:
    llm = langchain_model(url, model)
    assert llm.invoke(QUESTION).content and "".join(c.content for c in llm.stream(QUESTION))


@use("langchain")
def structured_output_by_schema_and_by_tool(url: str, model: str) -> None:
    for options in ({}, {"method": "function_calling"}):
        llm = langchain_model(url, model).with_structured_output(Capital, **options)
        assert isinstance(llm.invoke(QUESTION), Capital)


def langchain_tools(llm: Any) -> None:
    from langchain_core.tools import tool

    weather = tool(get_weather)
    answer = llm.bind_tools([weather], tool_choice="any").invoke(WEATHER)
    check_call(answer.tool_calls[0]["name"], answer.tool_calls[0]["args"])
    results = [weather.invoke(call) for call in answer.tool_calls]
    last = llm.bind_tools([weather]).invoke([("user", WEATHER), answer, *results])
    assert last.text or last.tool_calls


@use("langchain")
def bound_tools(url: str, model: str) -> None:
    langchain_tools(langchain_model(url, model))


@use("langchain")
def bound_tools_by_responses(url: str, model: str) -> None:
    langchain_tools(langchain_model(url, model, use_responses_api=True))


def llamaindex_model(url: str, model: str, **options: object) -> Any:
    from llama_index.llms.openai_like import OpenAILike

    return OpenAILike(model=model, api_base=url, api_key=KEY, **options)


@use("llamaindex")
def complete(url: str, model: str) -> None:
    # It needs a limit here, or it would fetch tiktoken's files to work one out.
    assert llamaindex_model(url, model, max_tokens=8).complete("The capital of France is").text


@use("llamaindex")
def chat_whole_and_streamed(url: str, model: str) -> None:
    from llama_index.core.llms import ChatMessage

    llm, messages = llamaindex_model(url, model, is_chat_model=True), [ChatMessage(QUESTION)]
    assert (
        llm.chat(messages).message.content and list(llm.stream_chat(messages))[-1].message.content
    )


@use("llamaindex")
def structured_predict_and_tools(url: str, model: str) -> None:
    from llama_index.core import PromptTemplate
    from llama_index.core.tools import FunctionTool

    llm = llamaindex_model(url, model, is_chat_model=True, is_function_calling_model=True)
    assert isinstance(llm.structured_predict(Capital, PromptTemplate(QUESTION)), Capital)
    tools = [FunctionTool.from_defaults(get_weather)]
    (call,) = llm.get_tool_calls_from_response(
        llm.chat_with_tools(tools, WEATHER, tool_required=True)
    )
    check_call(call.tool_name, call.tool_kwargs)


def litellm_with(url: str, model: str) -> tuple[Any, dict[str, str]]:
    import litellm

    litellm.telemetry = False
    return litellm, {"model": f"openai/{model}", "api_base": url, "api_key": KEY}


@use("litellm")
def completion_whole_and_streamed(url: str, model: str) -> None:
    litellm, place = litellm_with(url, model)
    assert litellm.completion(**place, messages=ASKED).choices[0].message.content
    chunks = litellm.completion(**place, messages=ASKED, stream=True)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks)


@use("litellm")
def schema_and_tools(url: str, model: str) -> None:
    litellm, place = litellm_with(url, model)
    answer = litellm.completion(**place, messages=ASKED, response_format=Capital)
    Capital.model_validate_json(answer.choices[0].message.content)
    messages = [{"role": "user", "content": WEATHER}]
    place |= {"messages": messages, "tools": TOOLS}
    message = litellm.completion(**place, tool_choice="required").choices[0].message
    messages.append(message)
    for call in message.tool_calls:
        check_call(call.function.name, call.function.arguments)
        messages.append({"role": "tool", "tool_call_id": call.id, "content": "It is sunny."})
    assert litellm.completion(**place).usage.completion_tokens


@use("litellm")
def responses(url: str, model: str) -> None:
    litellm, place = litellm_with(url, model)
    assert litellm.responses(**place, input=QUESTION).output[-1].content[0].text


@use("instructor")
def extract_whole_and_partial(url: str, model: str) -> None:
    import instructor

    client = instructor.from_openai(openai_client(url))
    body = {"model": model, "messages": ASKED, "response_model": Capital}
    assert isinstance(client.create(**body), Capital)
    *_, last = client.create_partial(**body)
    Capital.model_validate(last.model_dump())


def pydantic_agents(url: str, model: str, **options: object) -> list[Any]:
    """One for chat completions, and one for the Responses API."""
    from pydantic_ai import Agent
    from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
    from pydantic_ai.providers.openai import OpenAIProvider

    return [
        Agent(kind(model, provider=OpenAIProvider(base_url=url, api_key=KEY)), **options)
        for kind in (OpenAIChatModel, OpenAIResponsesModel)
    ]


@use("pydantic-ai")
def text_with_history_and_streamed(url: str, model: str) -> None:
    for agent in pydantic_agents(url, model, instructions="Be brief."):
        first = agent.run_sync(QUESTION)
        second = agent.run_stream_sync("And of Italy?", message_history=first.all_messages())
        assert first.output and second.get_output()


@use("pydantic-ai")
def output_type_by_tool_and_by_schema(url: str, model: str) -> None:
    from pydantic_ai import NativeOutput

    for output_type in (Capital, NativeOutput(Capital)):
        for agent in pydantic_agents(url, model, output_type=output_type):
            assert isinstance(agent.run_sync(QUESTION).output, Capital)


def dspy_with(url: str, model: str) -> Any:
    import dspy

    dspy.configure(lm=dspy.LM(f"openai/{model}", api_base=url, api_key=KEY))
    return dspy


@use("dspy")
def call(url: str, model: str) -> None:
    assert dspy_with(url, model).settings.lm(QUESTION)[0]


@use("dspy")
def predict(url: str, model: str) -> None:
    program = dspy_with(url, model).Predict("question -> city: Literal['Paris', 'Rome']")
    assert program(question=QUESTION).city in ("Paris", "Rome")


def harness(kind: str, url: str, model: str, task: dict[str, Any], **options: object) -> Any:
    import lm_eval
    from lm_eval.tasks import TaskManager

    rows = [
        {"country": "France", "cities": ["Paris", "Tokyo", "Cairo"], "right": 0, "city": "Paris"},
        {"country": "Italy", "cities": ["Lima", "Rome", "Oslo"], "right": 1, "city": "Rome"},
    ]
    Path("capitals.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    task |= {
        "task": "capitals",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": "capitals.jsonl"}},
        "test_split": "test",
        "doc_to_text": "The capital of {{country}} is",
    }
    found = lm_eval.simple_evaluate(
        model=kind,
        model_args={"model": model, "base_url": url},
        tasks=[task],
        task_manager=TaskManager(include_defaults=False),
        **options,
    )
    return found["results"]["capitals"], found["samples"]["capitals"]


@use("lm-eval")
def multiple_choice(url: str, model: str) -> None:
    task = {"output_type": "multiple_choice", "doc_to_choice": "cities", "doc_to_target": "right"}
    scores, _ = harness("local-completions", f"{url}/completions", model, task)
    assert scores["acc,none"] == 1


@use("lm-eval")
def generate_until(url: str, model: str) -> None:
    task = {"output_type": "generate_until", "doc_to_target": "city"}
    task["generation_kwargs"] = {"until": ["."]}
    for kind, path, options in (
        ("local-completions", "completions", {}),
        ("local-chat-completions", "chat/completions", {"apply_chat_template": True}),
    ):
        _, samples = harness(kind, f"{url}/{path}", model, dict(task), **options)
        assert all(sample["target"] in sample["resps"][0][0] for sample in samples), samples


def main(client: str, url: str, model: str) -> int:
    failures = 0
    for function in USES[client]:
        started, verdict = time.perf_counter(), "passed"
        try:
            function(url, model)
        except Exception:
            traceback.print_exc(-4)
            failures, verdict = failures + 1, "FAILED"
        seconds = time.perf_counter() - started
        print(f"{client:12}{function.__name__:42}{verdict}{seconds:7.1f} s", flush=True)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
