"""The OpenAPI document, and a page that shows it without fetching anything from elsewhere."""

from functools import cache
from html import escape
from typing import Any

from pydantic.json_schema import models_json_schema

from rowmill.openai.bodies import Body, ChatBody, CompletionBody
from rowmill.server.classify import ClassifyBody
from rowmill.server.options import MAX_N

Json = dict[str, Any]

_POSTS: dict[str, tuple[type[Body], str]] = {
    "/v1/chat/completions": (ChatBody, "Answer a conversation, in OpenAI's format."),
    "/v1/completions": (CompletionBody, "Continue text, in OpenAI's format."),
    "/v1/classify": (ClassifyBody, "Give each label its probability after each prompt."),
}
_GETS = {
    "/v1/models": "The model and its adapters.",
    "/v1/models/{name}": "One of them.",
    "/health": "The state of each worker. The status is 503 if none is ready.",
    "/metrics": "Figures for Prometheus.",
}
_ERRORS = {
    "400": "A parameter is invalid or unsupported, or the prompt is too long.",
    "401": "The API key is missing or wrong.",
    "404": "There is no such model.",
    "413": "The body is too large.",
    "429": "The queue is full, or there are too many connections.",
    "503": "The worker was lost, or the server is shutting down.",
}
_STYLE = (
    "body{font:16px/1.5 system-ui;max-width:60em;margin:2em auto;padding:0 1em}"
    "table{border-collapse:collapse;width:100%}"
    "td,th{border-top:1px solid #8886;padding:.3em .6em;text-align:left;vertical-align:top}"
)


@cache
def document() -> Json:
    _, found = models_json_schema(
        [(body, "validation") for body, _ in _POSTS.values()],
        ref_template="#/components/schemas/{model}",
    )
    schemas = found["$defs"]
    for body in (ChatBody, CompletionBody):
        schemas[body.__name__]["properties"]["n"]["maximum"] = MAX_N
    fields = {name: {"type": ["string", "null"]} for name in ("message", "type", "param", "code")}
    error = {"type": "object", "properties": fields}
    schemas["Error"] = {"type": "object", "properties": {"error": error}}
    failures = {code: {"description": text, **_content("Error")} for code, text in _ERRORS.items()}
    answer = {"200": {"description": "The answer."}}
    paths: Json = {
        path: {
            "post": {
                "summary": summary,
                "requestBody": {"required": True, **_content(body.__name__)},
                "responses": answer | failures,
            }
        }
        for path, (body, summary) in _POSTS.items()
    }
    paths |= {path: {"get": {"summary": text, "responses": answer}} for path, text in _GETS.items()}
    paths["/v1/models/{name}"]["parameters"] = [
        {"name": "name", "in": "path", "required": True, "schema": {"type": "string"}}
    ]
    return {
        "openapi": "3.1.0",
        "info": {"title": "rowmill", "version": "1"},
        "paths": paths,
        "security": [{}, {"apiKey": []}],
        "components": {
            "schemas": schemas,
            "securitySchemes": {"apiKey": {"type": "http", "scheme": "bearer"}},
        },
    }


def _content(schema: str) -> Json:
    return {"content": {"application/json": {"schema": {"$ref": f"#/components/schemas/{schema}"}}}}


@cache
def page() -> str:
    schemas = dict(document()["components"]["schemas"])
    parts = [
        '<!doctype html><html lang="en"><meta charset="utf-8"><title>rowmill API</title>',
        f'<meta name="color-scheme" content="light dark"><style>{_STYLE}</style>',
        '<h1>rowmill API</h1><p>The OpenAPI document is <a href="openapi.json">openapi.json</a>.',
    ]
    for path, (body, summary) in _POSTS.items():
        parts.append(f"<h2>POST {path}</h2><p>{summary}{_fields(schemas.pop(body.__name__))}")
    parts += [f"<h2>GET {path}</h2><p>{summary}" for path, summary in _GETS.items()]
    parts.append("<h2>Errors</h2>" + _table(("Status", "Cause"), list(_ERRORS.items())))
    parts.append("<h2>Objects</h2>")
    parts += [f"<h3>{name}</h3>{_fields(schema)}" for name, schema in schemas.items()]
    return "\n".join(parts)


def _fields(schema: Json) -> str:
    rows: list[tuple[str, ...]] = []
    for name, field in schema["properties"].items():
        usual = "required" if name in schema.get("required", ()) else field.get("default")
        shown = "" if usual is None else str(usual).lower()
        rows.append((name, _kind(field), shown, field.get("description", "")))
    return _table(("Field", "Type", "Default", "Meaning"), rows)


def _kind(field: Json) -> str:
    if "$ref" in field:
        return str(field["$ref"].rpartition("/")[2])
    if "anyOf" in field:
        return " or ".join(_kind(one) for one in field["anyOf"] if one.get("type") != "null")
    if "enum" in field or "const" in field:
        return " or ".join(f'"{value}"' for value in field.get("enum") or [field["const"]])
    if field["type"] == "array":
        return f"list of {_kind(field['items'])}"
    if "minimum" in field and "maximum" in field:
        return f"{field['type']} from {field['minimum']:g} to {field['maximum']:g}"
    return str(field["type"])


def _table(names: tuple[str, ...], rows: list[tuple[str, ...]]) -> str:
    head = "".join(f"<th>{name}" for name in names)
    body = "".join("<tr>" + "".join(f"<td>{escape(cell)}" for cell in row) for row in rows)
    return f"<table><tr>{head}{body}</table>"
