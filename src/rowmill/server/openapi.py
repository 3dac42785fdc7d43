"""The OpenAPI document, and a page that shows it without fetching anything from elsewhere."""

from collections.abc import Iterable
from typing import Any

from apispec import APISpec
from jinja2 import Template
from pydantic.json_schema import models_json_schema
from starlette.routing import compile_path

from rowmill.openai.bodies import Body
from rowmill.server.options import MAX_N

_ERRORS = {
    400: "A parameter is invalid or unsupported, or the prompt is too long.",
    401: "The API key is missing or wrong.",
    404: "There is no such model.",
    413: "The body is too large.",
    429: "The queue is full, or there are too many connections.",
    503: "The worker was lost, or the server is shutting down.",
}
_PAGE = """<!doctype html><html lang="en"><meta charset="utf-8"><title>rowmill API</title>
<meta name="color-scheme" content="light dark">
<style>body{font:16px/1.5 system-ui;max-width:60em;margin:2em auto} td{padding:.3em .6em}</style>
{%- macro kind(f) %}
  {%- if "$ref" in f %}{% set name = f["$ref"].split("/")[-1] %}<a href="#{{name}}">{{name}}</a>
  {%- elif f.anyOf or f.oneOf %}
    {%- for one in f.anyOf or f.oneOf if one.type != "null" %}
      {{- " or " if not loop.first}}{{kind(one)}}
    {%- endfor %}
  {%- elif f.enum or f.const %}"{{(f.enum or [f.const]) | join('" or "')}}"
  {%- elif f.type == "array" %}list of {{kind(f["items"])}}
  {%- else %}{{f.type}}{% if "maximum" in f %} from {{f.minimum}} to {{f.maximum}}{% endif %}
  {%- endif %}
{%- endmacro %}
<h1>rowmill API</h1><p>The OpenAPI document is <a href="openapi.json">openapi.json</a>.
{% for path, methods in paths.items() %}{% for method, route in methods.items()
  if method != "parameters" %}
<h2>{{method | upper}} {{path}}</h2><p>{{route.summary}}
{% if route.requestBody %}Body: {{kind(route.requestBody.content["application/json"].schema)}}
{% endif %}{% endfor %}{% endfor %}
<h2>Errors</h2>{% for status, cause in errors.items() %}<p>{{status}}: {{cause}}{% endfor %}
{% for name, schema in components.schemas.items() %}<h2 id="{{name}}">{{name}}</h2>
<table><tr><th>Field<th>Type<th>Default<th>Meaning
{% for field, f in schema.properties.items() %}<tr><td>{{field}}<td>{{kind(f)}}<td>
{%- if field in schema.required %}required
{%- elif f.get("default") is not none %}{{f.default | tojson}}{% endif %}<td>{{f.description}}
{% endfor %}</table>{% endfor %}"""


def document(routes: Iterable[tuple[str, str, type[Body] | None]]) -> dict[str, Any]:
    """Each route is its path, its summary, and its body if it takes a POST."""
    spec = APISpec("rowmill", "1", "3.1.0", security=[{}, {"apiKey": []}])
    spec.components.security_scheme("apiKey", {"type": "http", "scheme": "bearer"})
    answer = {200: {"description": "The answer."}}
    failures = {status: {"description": text, **_json("Error")} for status, text in _ERRORS.items()}
    bodies = []
    for pattern, summary, body in routes:
        _, path, names = compile_path(pattern)
        operation: dict[str, Any] = {"summary": summary, "responses": dict(answer)}
        if body is not None:
            bodies.append(body)
            operation["requestBody"] = {"required": True, **_json(body.__name__)}
            operation["responses"] |= failures
        parameters = [{"name": name, "in": "path", "schema": {"type": "string"}} for name in names]
        spec.path(path, operations={"post" if body else "get": operation}, parameters=parameters)
    _, found = models_json_schema(
        [(body, "validation") for body in bodies], ref_template="#/components/schemas/{model}"
    )
    for name, schema in found["$defs"].items():
        if "n" in schema["properties"]:  # the server's limit is lower than a Batch file's
            schema["properties"]["n"]["maximum"] = MAX_N
        spec.components.schema(name, schema)
    fields = {name: {"type": ["string", "null"]} for name in ("message", "type", "param", "code")}
    error = {"type": "object", "properties": fields}
    spec.components.schema("Error", {"type": "object", "properties": {"error": error}})
    return spec.to_dict()


def page(document: dict[str, Any]) -> str:
    template: Template = Template(_PAGE, autoescape=True)
    return template.render(document, errors=_ERRORS)


def _json(schema: str) -> dict[str, Any]:
    return {"content": {"application/json": {"schema": schema}}}
