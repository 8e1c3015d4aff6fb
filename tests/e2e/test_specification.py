"""Replies against /openapi.json and the SDK's types, and against OpenAI's own specification.

That one is checked where OPENAI_SPEC names its YAML file.
"""

import json
import os
from pathlib import Path

import httpx
import jsonschema
import pydantic
import pytest
import yaml
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent

from tests.support.forking import ForkedServer
from tests.support.templates import HELLO, JSON_FORMAT, SCHEMA, TOOLS, with_template

CHAT, TEXT, RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/responses"
THINKING = {"chat_template_kwargs": {"opening": "<think>"}, "logit_bias": {"261": 5}}
FLAT = [{"type": "function", **tool["function"]} for tool in TOOLS]
NAMED = {"type": "function", "name": "weather"}
FORMAT = {"type": "json_schema", "name": "a", "schema": SCHEMA}
REQUESTS = [
    (CHAT, {"messages": HELLO, "max_tokens": 5, "n": 2, "logprobs": True, "top_logprobs": 2}),
    (CHAT, {"messages": HELLO, "tools": TOOLS, "tool_choice": "required", **THINKING}),
    (
        CHAT,
        {"messages": HELLO, "response_format": JSON_FORMAT, "return_token_ids": True, **THINKING},
    ),
    (TEXT, {"prompt": ["a", "b"], "logprobs": 2, "return_token_ids": True, "stop": None}),
    (TEXT, {"prompt": "a", "echo": True}),
    (RESPONSES, {"input": "a", "max_output_tokens": 5, "top_logprobs": 1, "metadata": {"a": "b"}}),
    (RESPONSES, {"input": HELLO, "tools": FLAT, "tool_choice": NAMED, **THINKING}),
    (RESPONSES, {"input": "a", "instructions": "b", "text": {"format": FORMAT}, **THINKING}),
]
OTHERS = [
    ("/v1/models", None),
    ("/health", None),
    ("/ready", None),
    ("/tokenize", {"prompt": "a"}),
    ("/detokenize", {"tokens": [5]}),
    (CHAT, {"messages": HELLO, "model": "other"}),
    (TEXT, {"prompt": "a", "echo": True, "logprobs": 1, "max_tokens": 9000}),
]


@pytest.fixture(scope="module")
def http(tiny, tmp_path_factory):
    folder = with_template(tiny, tmp_path_factory.mktemp("hermes") / "model", "hermes")
    with ForkedServer(folder) as server, httpx.Client(base_url=server.url, timeout=60) as client:
        yield client


@pytest.fixture(scope="module")
def exchanges(http):
    """Each path, its plain reply and its events."""
    found = []
    for path, body in REQUESTS:
        body = body | {"seed": 1, "stream_options": {"include_usage": True}}
        lines = http.post(path, json=body | {"stream": True}).text.split("\n")
        events = [json.loads(line[6:]) for line in lines if line.startswith("data: {")]
        assert len(events) > 2
        found.append((path, http.post(path, json=body).raise_for_status().json(), events))
    return found


def validate(value, document, schema):
    jsonschema.Draft202012Validator(schema | {"components": document["components"]}).validate(value)


def test_our_description_fits_what_is_sent_and_answered(http):
    document = http.get("/openapi.json").json()
    stored = {f"{RESPONSES}/{{response_id}}{tail}" for tail in ("", "/cancel", "/input_items")}
    tested_elsewhere = {*stored, "/v1/messages", "/v1/messages/count_tokens", "/v1/models/{name}"}
    assert set(document["paths"]) == {path for path, _ in REQUESTS + OTHERS} | tested_elsewhere
    for path, body in REQUESTS + OTHERS:
        ((method, operation),) = document["paths"][path].items()
        if body:
            validate(
                body, document, operation["requestBody"]["content"]["application/json"]["schema"]
            )
        reply = http.request(method, path, json=body)
        content = operation["responses"][str(reply.status_code)]["content"]
        validate(reply.json(), document, content[reply.headers["content-type"]]["schema"])
    with pytest.raises(jsonschema.ValidationError):
        validate(
            {"prompt": "a", "n": 0}, document, {"$ref": "#/components/schemas/CompletionRequest"}
        )


def test_replies_are_of_the_types_of_the_sdk(exchanges):
    types = {
        CHAT: (ChatCompletion, ChatCompletionChunk),
        RESPONSES: (Response, ResponseStreamEvent),
    }
    for path, whole, events in exchanges:
        if path in types:
            types[path][0].model_validate(whole)
            pydantic.TypeAdapter(list[types[path][1]]).validate_python(events)
    kinds = {item["type"] for _, whole, _ in exchanges for item in whole.get("output", [])}
    assert kinds == {"message", "reasoning", "function_call"}


def modernise(schema):
    """The specification says `nullable`, which JSON Schema does not know."""
    if isinstance(schema, list):
        return list(map(modernise, schema))
    if not isinstance(schema, dict):
        return schema
    schema = {name: modernise(value) for name, value in schema.items()}
    return {"anyOf": [schema, {"type": "null"}]} if schema.get("nullable") is True else schema


@pytest.mark.skipif("OPENAI_SPEC" not in os.environ, reason="OPENAI_SPEC is not set")
def test_replies_fit_the_specification_of_openai(http, exchanges):
    document = modernise(yaml.load(Path(os.environ["OPENAI_SPEC"]).read_text(), yaml.CSafeLoader))

    def check(value, name):
        validate(value, document, {"$ref": f"#/components/schemas/{name}"})

    names = {
        CHAT: ("CreateChatCompletionResponse", "CreateChatCompletionStreamResponse"),
        TEXT: ("CreateCompletionResponse", "CreateCompletionResponse"),
        RESPONSES: ("Response", "ResponseStreamEvent"),
    }
    for path, whole, events in exchanges:
        check(whole, names[path][0])
        for event in events:
            if path == TEXT and event["choices"]:
                # One schema serves chunks too, though OpenAI's own have null in these two places.
                event = {name: value for name, value in event.items() if value is not None}
                event["choices"] = [
                    c | {"finish_reason": c["finish_reason"] or "stop"} for c in event["choices"]
                ]
            check(event, names[path][1])
    check(http.get("/v1/models").json(), "ListModelsResponse")
    check(http.post(CHAT, json={}).json(), "ErrorResponse")
