"""/openapi.json. The routes read their own bodies, so the framework cannot describe them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from kvbaton import __version__
from kvbaton_router.api.dialects.interface import Dialect
from kvbaton_router.api_types import replies
from kvbaton_router.api_types.fields import Fields, Json
from kvbaton_router.api_types.tokens import DetokenizeRequest, TokenizeRequest

_REFERENCE = "#/components/schemas/{model}"
_ERRORS = {
    400: "The request is malformed or unsupported, or does not fit",
    401: "The API key is wrong",
    404: "The model is unknown",
    408: "The body came too slowly",
    413: "The body is too large",
    429: "The server is overloaded",
    500: "The request failed on a worker",
    503: "No worker is ready, or the router is draining",
}


class _Route(NamedTuple):
    summary: str
    reply: type[BaseModel]
    request: type[Fields] | None = None  # a route without one answers GET
    error: type[BaseModel] = replies.Error
    events_summary: str = ""  # if it can stream


_OTHER_ROUTES = {
    "/tokenize": _Route("Turn a text into token ids", replies.Tokenized, TokenizeRequest),
    "/detokenize": _Route("Turn token ids into a text", replies.Detokenized, DetokenizeRequest),
    "/v1/models": _Route("List the model", replies.Models),
    "/v1/models/{name}": _Route("Describe the model", replies.Model),
    "/health": _Route("Whether the router is alive", replies.Probe),
    "/ready": _Route("Whether a request can be served", replies.Probe),
}


def describe(dialects: Sequence[Dialect[Any]], *, needs_key: bool) -> Json:
    routes = {dialect.path: _route_of(dialect) for dialect in dialects} | _OTHER_ROUTES
    requests = _definitions([route.request for route in routes.values() if route.request])
    for schema in requests.values():
        _allow_nulls(schema)
    answers = _definitions(
        [each for route in routes.values() for each in (route.reply, route.error)]
    )
    return {
        "openapi": "3.1.0",
        "info": {"title": "kvbaton", "version": __version__},
        "paths": {path: _operation(path, route, needs_key) for path, route in routes.items()},
        "components": {
            "schemas": requests | answers,
            "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
        },
    }


def _route_of(dialect: Dialect[Any]) -> _Route:
    return _Route(
        dialect.summary,
        dialect.reply_type,
        dialect.request_type,
        dialect.error_type,
        dialect.events_summary,
    )


def _definitions(models: list[type[BaseModel]]) -> Json:
    _, schema = models_json_schema([(m, "validation") for m in models], ref_template=_REFERENCE)
    return dict(schema["$defs"])


def _allow_nulls(schema: Json) -> None:
    """In a request, null means absent, so every optional field takes it."""
    null = {"type": "null"}
    for name, field in schema["properties"].items():
        if name not in schema.get("required", ()) and null not in field.get("anyOf", ()):
            schema["properties"][name] = {"anyOf": [field, null]}


def _content(model: type[BaseModel]) -> Json:
    return {"application/json": {"schema": {"$ref": _REFERENCE.format(model=model.__name__)}}}


def _operation(path: str, route: _Route, needs_key: bool) -> Json:
    answers: Json = {"200": {"description": "The reply", "content": _content(route.reply)}}
    operation: Json = {"summary": route.summary, "responses": answers}
    if route.reply is replies.Probe:
        if path == "/ready":
            answers["503"] = answers["200"] | {"description": "No"}
        return {"get": operation}
    for status in _ERRORS if route.request else (401, 404):
        answers[str(status)] = {"description": _ERRORS[status], "content": _content(route.error)}
    if needs_key:
        operation["security"] = [{"key": []}]
    if "{name}" in path:
        name = {"name": "name", "in": "path", "required": True, "schema": {"type": "string"}}
        operation["parameters"] = [name]
    if route.request is None:
        return {"get": operation}
    if route.events_summary:
        answers["200"]["description"] += f", or {route.events_summary}"
        answers["200"]["content"]["text/event-stream"] = {}
    operation["requestBody"] = {"required": True, "content": _content(route.request)}
    return {"post": operation}
