"""Each kind of tool that coding agents offer goes round a two-turn loop, through a handoff."""

import json
import os
import re
from pathlib import Path

import httpx
import pydantic
import pytest
import yaml
from openai.types.responses import Response, ResponseStreamEvent

from tests.e2e.test_specification import modernise, validate
from tests.support.agent_tools import ALL_TOOLS, HOSTED, KINDS, with_regex, without_ids
from tests.support.forking import ForkedServer
from tests.support.live import Growth, assert_clean
from tests.support.tool_caller import ANSWER, LOST, THOUGHT, Errand, ask, save_tool_caller

SETTINGS = {
    "tools": [*ALL_TOOLS, *HOSTED[:2]],
    "reasoning": {"summary": "auto"},
    "include": ["reasoning.encrypted_content"],
    "store": False,
    "seed": 0,
}
RULES = [{"role": "developer", "content": text} for text in ("Be brief.", "Be kind.")]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    errands = {name: Errand(k.function, k.arguments, k.shown) for name, k in KINDS.items()}
    with ForkedServer(save_tool_caller(tmp_path_factory.mktemp("caller"), errands)) as started:
        yield started


def post(server, body):
    return httpx.post(f"{server.url}/v1/responses", json=body, timeout=60)


def exchange(server, items):
    """The request, its plain reply and its events."""
    body = SETTINGS | {"input": items}
    whole = post(server, body).raise_for_status().json()
    lines = post(server, body | {"stream": True}).text.split("\n")
    events = [json.loads(line[6:]) for line in lines if line.startswith("data: ")]
    streamed = events[-1]["response"]["output"]
    assert list(map(without_ids, streamed)) == list(map(without_ids, whole["output"]))
    return body, whole, events


@pytest.fixture(scope="module")
def loops(server):
    """For each kind of tool, the exchange with the call and the one with the answer."""
    growth = Growth(server)
    found = {}
    for name, kind in KINDS.items():
        question = [*RULES, {"role": "user", "content": ask(name)}]
        first = exchange(server, question)
        output = first[1]["output"]
        result = kind.output | {"call_id": output[-1]["call_id"]}
        found[name] = [first, exchange(server, [*question, *output, result])]
    growth.assert_moved(4 * len(KINDS))
    assert_clean(server)
    return found


@pytest.fixture(scope="module")
def exchanges(loops):
    return [each for loop in loops.values() for each in loop]


@pytest.mark.parametrize("name", KINDS)
def test_a_call_comes_in_its_own_form_and_its_result_gets_an_answer(loops, name):
    (_, calling, _), (_, answering, _) = loops[name]
    reasoning, call = calling["output"]
    assert reasoning["summary"][0]["text"] == THOUGHT
    assert without_ids(call) == KINDS[name].call
    assert Response.model_validate(answering).output_text == ANSWER
    assert answering["ignored_tools"] == ["web_search", "file_search"]


def test_the_model_answers_only_if_it_reads_the_result(server, loops):
    body, _, _ = loops["namespace"][1]
    *earlier, result = body["input"]
    reply = post(server, body | {"input": [*earlier, result | {"output": "wet"}]})
    assert Response.model_validate(reply.json()).output_text == LOST


def test_replies_fit_our_description_and_the_types_of_the_sdk(server, exchanges):
    document = httpx.get(f"{server.url}/openapi.json").json()
    operation = document["paths"]["/v1/responses"]["post"]
    request = operation["requestBody"]["content"]["application/json"]["schema"]
    reply = operation["responses"]["200"]["content"]["application/json"]["schema"]
    sdk_events = pydantic.TypeAdapter(list[ResponseStreamEvent])
    for body, whole, events in exchanges:
        validate(body, document, request)
        validate(whole, document, reply)
        Response.model_validate(whole)
        sdk_events.validate_python(events)


@pytest.mark.skipif("OPENAI_SPEC" not in os.environ, reason="OPENAI_SPEC is not set")
def test_replies_fit_the_specification_of_openai(exchanges):
    document = modernise(yaml.load(Path(os.environ["OPENAI_SPEC"]).read_text(), yaml.CSafeLoader))
    for _, whole, events in exchanges:
        validate(whole, document, {"$ref": "#/components/schemas/Response"})
        for event in events:
            validate(event, document, {"$ref": "#/components/schemas/ResponseStreamEvent"})


def test_a_regex_overrules_the_model_or_is_refused(server):
    def with_edit(regex):
        tools = [with_regex(regex) | {"name": "edit"}]
        body = {"input": ask("custom"), "tools": tools, "parallel_tool_calls": False, "seed": 0}
        return post(server, body).json()

    _, call = with_edit(r'^"\d{3}\n$')["output"]
    assert re.fullmatch(r'"\d{3}\n', call["input"])
    error = with_edit("b{2,1}")["error"]
    assert error["param"] == "tools"
    assert "'edit'" in error["message"]
    assert "strict" not in error["message"]
