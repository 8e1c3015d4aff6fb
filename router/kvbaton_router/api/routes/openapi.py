"""/openapi.json. The routes read their own bodies, so the framework cannot describe them."""

import re
from collections.abc import Mapping, Sequence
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
    404: "The model, or the stored response, is unknown",
    408: "The body came too slowly",
    410: "A resumed stream's fingerprint, or its version of an adapter, is gone",
    413: "The body is too large",
    429: "The server is overloaded, or the tenant has reached a limit",
    500: "The request failed on a worker",
    503: "No worker is ready, the router is draining, or its store is down",
}


class Route(NamedTuple):
    summary: str
    reply: type[BaseModel]
    request: type[Fields] | None = None
    error: type[BaseModel] = replies.Error
    events_summary: str = ""  # if it can stream
    query: type[BaseModel] | None = None
    error_statuses: Sequence[int] = tuple(_ERRORS)


Routes = Mapping[tuple[str, str], Route]  # by their method and path


_OTHER_ROUTES: Routes = {
    ("post", "/tokenize"): Route("Turn a text into token ids", replies.Tokenized, TokenizeRequest),
    ("post", "/detokenize"): Route(
        "Turn token ids into a text", replies.Detokenized, DetokenizeRequest
    ),
    ("get", "/v1/models"): Route(
        "List the models and adapters", replies.Models, error_statuses=(401, 404)
    ),
    ("get", "/v1/models/{name}"): Route(
        "Describe a model or an adapter", replies.Model, error_statuses=(401, 404)
    ),
    ("get", "/health"): Route("Whether the router is alive", replies.Probe),
    ("get", "/ready"): Route("Whether a request can be served", replies.Probe),
}


def describe(dialects: Sequence[Dialect[Any]], more_routes: Routes, *, needs_key: bool) -> Json:
    routes = {("post", dialect.path): _route_of(dialect) for dialect in dialects}
    for dialect in dialects:
        if counter := dialect.token_counter:
            routes["post", counter.path] = Route(
                counter.summary, counter.reply_type, counter.request_type, dialect.error_type
            )
    routes |= {**more_routes, **_OTHER_ROUTES}
    paths: dict[str, Json] = {}
    for (method, path), route in routes.items():
        paths.setdefault(path, {})[method] = _operation(path, route, needs_key)
    requests = _definitions([route.request for route in routes.values() if route.request])
    for schema in requests.values():
        _allow_nulls(schema)
    answers = _definitions(
        [each for route in routes.values() for each in (route.reply, route.error)]
    )
    return {
        "openapi": "3.1.0",
        "info": {"title": "kvbaton", "version": __version__},
        "paths": paths,
        "components": {
            "schemas": requests | answers,
            "securitySchemes": {
                "key": {"type": "http", "scheme": "bearer"},
                "x-api-key": {"type": "apiKey", "in": "header", "name": "X-Api-Key"},
            },
        },
    }


def _route_of(dialect: Dialect[Any]) -> Route:
    return Route(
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


def _operation(path: str, route: Route, needs_key: bool) -> Json:
    answers: Json = {"200": {"description": "The reply", "content": _content(route.reply)}}
    operation: Json = {"summary": route.summary, "responses": answers}
    if route.reply is replies.Probe:
        if path == "/ready":
            answers["503"] = answers["200"] | {"description": "No"}
        return operation
    for status in route.error_statuses:
        answers[str(status)] = {"description": _ERRORS[status], "content": _content(route.error)}
    if needs_key:
        operation["security"] = [{"key": []}, {"x-api-key": []}]
    if parameters := _parameters(path, route):
        operation["parameters"] = parameters
    if route.events_summary:
        answers["200"]["description"] += f", or {route.events_summary}"
        answers["200"]["content"]["text/event-stream"] = {}
    if route.request:
        operation["requestBody"] = {"required": True, "content": _content(route.request)}
    return operation


def _parameters(path: str, route: Route) -> list[Json]:
    parameters = [
        {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
        for name in re.findall(r"{(\w+)}", path)
    ]
    fields = route.query.model_json_schema()["properties"] if route.query else {}
    return parameters + [{"name": name, "in": "query", "schema": fields[name]} for name in fields]
