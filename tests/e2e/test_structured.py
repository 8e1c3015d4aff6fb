"""Schemas, tools and reasoning, with the openai client and a real handoff."""

import json
from concurrent.futures import ThreadPoolExecutor

import httpx
import jsonschema
import openai
import pytest

from tests.support.forking import ForkedServer
from tests.support.hard_schemas import ENDLESS
from tests.support.live import Growth, Stream, assert_clean, assert_same, request
from tests.support.templates import HELLO, JSON_FORMAT, SCHEMA, TOOLS, with_template

GUIDED = {
    "prompt": "Hello",
    "max_tokens": 99,
    "n": 3,
    "seed": 7,
    "logprobs": 2,
    "response_format": JSON_FORMAT,
}


def test_a_schema_holds_and_gives_the_same_split_or_mixed(split, assert_exact):
    growth, stream = Growth(split), Stream(split, GUIDED)
    for choice in stream.result().choices.values():
        jsonschema.validate(json.loads(choice.text), SCHEMA)
        assert choice.finish_reason == "stop"
    assert_exact(stream)
    growth.assert_moved(3)
    assert_clean(split)


@pytest.mark.parametrize("fault", ["kill", "stop"])
def test_it_is_the_same_when_its_worker_is_killed_or_drained(pods, plain, fault):
    """A stream that outlives three workers. tests/core has every position, on virtual time."""
    workers = [pods.worker("mixed", step_s=0.05) for _ in range(4)]
    router = pods.router(workers)
    stream = Stream(router, GUIDED)
    for tokens in (1, 21, 42):
        stream.reach(tokens)
        busy = max(router.workers(), key=lambda each: (each["state"] == "ready", each["running"]))
        getattr(next(w for w in workers if w.process.popen.pid == busy["pid"]), fault)()
    assert_same(stream.result(), plain.client.complete(GUIDED))
    moves = [router.metric(f"{name}_total") for name in ("failovers", "migrations")]
    assert moves[fault == "stop"] >= 3
    assert moves[fault == "kill"] == 0
    assert fault == "kill" or router.total("kv_transfer_bytes_total") > 0
    assert_clean(router)


@pytest.mark.parametrize("style", ["hermes", "llama3", "mistral"])
def test_calls_are_the_same_streamed_or_not_and_can_be_answered(tiny, tmp_path, style):
    folder = with_template(tiny, tmp_path / "model", style)
    with (
        ForkedServer(folder, "--served-model-name=tiny") as server,
        openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as sdk,
    ):
        fields = {"model": "tiny", "messages": HELLO, "tools": TOOLS, "tool_choice": "required"}
        fields |= {"seed": 1, "n": 4, "logit_bias": {"261": 7} if style == "hermes" else {}}
        if style == "hermes":  # token 261 ends the reasoning
            fields["extra_body"] = {"chat_template_kwargs": {"opening": "<think>"}}
        growth, whole = Growth(server), sdk.chat.completions.create(**fields)
        state = openai.lib.streaming.chat.ChatCompletionStreamState()
        for chunk in sdk.chat.completions.create(**fields, stream=True):
            state.handle_chunk(chunk)
        growth.assert_moved(8)
        for choice, joined in zip(
            whole.choices, state.current_completion_snapshot.choices, strict=True
        ):
            assert choice.finish_reason == joined.finish_reason == "tool_calls"
            assert choice.message.content is None
            assert summary(choice.message) == summary(joined.message)
        thought = any(summary(choice.message)[0] for choice in whole.choices)
        assert thought == (whole.usage.completion_tokens_details.reasoning_tokens > 0)
        assert thought == (style == "hermes")
        ids = [call.id for choice in whole.choices for call in choice.message.tool_calls]
        assert len(set(ids)) == len(ids)

        turn = whole.choices[0].message
        results = [
            {"role": "tool", "tool_call_id": c.id, "content": "dry"} for c in turn.tool_calls
        ]
        more = fields | {"messages": [*HELLO, turn, *results], "max_tokens": 3}
        assert sdk.chat.completions.create(**more).choices[0].finish_reason == "length"
        assert_clean(server)


def summary(message):
    calls = [(call.id, call.function.name, call.function.arguments) for call in message.tool_calls]
    return getattr(message, "reasoning", None), getattr(message, "reasoning_content", None), calls


def test_tokens_flow_while_a_hard_schema_compiles_and_a_huge_text_is_tokenised(split, assert_exact):
    hard = {
        "/v1/completions": {"prompt": "a", "guided_json": ENDLESS},
        "/tokenize": {"prompt": "a b" * 170_000},
    }
    for (path, body), status in zip(hard.items(), (400, 200), strict=True):
        with ThreadPoolExecutor(1) as threads:
            reply, streams = threads.submit(httpx.post, split.url + path, json=body, timeout=99), []
            while not reply.done():
                (stream := Stream(split, request(9, 10))).result()
                streams.append(stream)
        assert reply.result().status_code == status
        assert len(streams) > 3
        assert_exact(streams[-1])


def test_a_grammar_that_runs_into_a_dead_end_fails_alone(split, assert_exact):
    neighbour = Stream(split, request(30, 1000)).reach(1)
    schema = {
        "type": "array",
        "prefixItems": [{"type": "boolean"}, {"$ref": "#/$defs/a"}],
        "minItems": 2,
        "$defs": {"a": {"$ref": "#/$defs/a"}},
    }
    body = {"prompt": "a", "max_tokens": 50, "guided_json": schema}
    assert "dead end" in split.client.complete(body).error
    reply = httpx.post(f"{split.url}/v1/completions", json=body, timeout=60)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, "guided_json")
    assert_exact(neighbour)
    assert_clean(split)


# llguidance refuses each of oneOf, uniqueItems, propertyNames and this format.
REWRITTEN = {
    "type": "object",
    "properties": {
        "tags": {"type": "array", "items": {"enum": ["x", "y"]}, "uniqueItems": True},
        "path": {"type": "string", "format": "path", "maxLength": 3},
    },
    "oneOf": [{"required": ["tags"]}, {"required": ["path"]}],
    "propertyNames": {"type": "string"},
    "additionalProperties": False,
}
WORD = {"type": "object", "properties": {"word": {"enum": ["cat"], "pattern": r"\bcat\b"}}}


def tool(name, parameters, **fields):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **fields}}


def test_a_rewritten_schema_holds_on_every_route_and_through_a_handoff(http, split, assert_exact):
    bare = {"type": "json_schema", "json_schema": REWRITTEN}
    stream = Stream(split, GUIDED | {"response_format": bare})
    texts = [choice.text for choice in stream.result().choices.values()]
    assert_exact(stream)
    chat = http.post("/v1/chat/completions", json={"messages": HELLO, "response_format": bare})
    texts.append(chat.json()["choices"][0]["message"]["content"])
    body = {"input": "a", "text": {"format": {"type": "json_object", "schema": REWRITTEN}}}
    texts.append(http.post("/v1/responses", json=body).json()["output"][0]["content"][0]["text"])
    for text in texts:
        jsonschema.validate(json.loads(text), REWRITTEN)


def test_a_loose_tool_is_not_refused_for_a_keyword_even_beside_a_strict_one(http):
    loose = tool("loose", WORD | {"required": None})
    body = {"messages": HELLO, "tools": [loose, tool("strict", REWRITTEN, strict=True)], "seed": 1}
    assert http.post("/v1/chat/completions", json=body | {"max_tokens": 1}).status_code == 200
    body |= {"tool_choice": "required", "parallel_tool_calls": False, "n": 12}
    choices = http.post("/v1/chat/completions", json=body).json()["choices"]
    calls = [choice["message"]["tool_calls"][0]["function"] for choice in choices]
    schemas = {"loose": {"enum": [{}, {"word": "cat"}]}, "strict": REWRITTEN}
    assert {call["name"] for call in calls} == {"loose", "strict"}
    for call in calls:
        jsonschema.validate(json.loads(call["arguments"]), schemas[call["name"]])


@pytest.mark.parametrize(
    ("path", "fields", "param", "place"),
    [
        ("completions", {"guided_json": WORD}, "guided_json", "json_schema"),
        (
            "responses",
            {"text": {"format": {"type": "json_schema", "schema": WORD}}},
            "text.format",
            "",
        ),
        (
            "chat/completions",
            {
                "tools": [tool("loose", WORD), tool("odd", WORD, strict=True)],
                "response_format": JSON_FORMAT,
            },
            "tools",
            "'odd'",
        ),
    ],
)
def test_a_refusal_names_the_keyword_and_the_way_around_it(http, path, fields, param, place):
    text = {"completions": {"prompt": "a"}, "responses": {"input": "a"}}.get(path)
    reply = http.post(f"/v1/{path}", json=(text or {"messages": HELLO}) | fields)
    error = reply.json()["error"]
    assert (reply.status_code, error["param"]) == (400, param)
    assert all(each in error["message"] for each in ('"pattern"', "strict: false", place))
