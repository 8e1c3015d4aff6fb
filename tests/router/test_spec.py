"""A spec is all of a request, in no dialect, and nothing is decided after it."""

import asyncio
import dataclasses
import random
import time

import msgspec
import pytest

from kvbaton_router.api.body.parsing import parse
from kvbaton_router.api.generation import Generation
from kvbaton_router.api.routes.reply import Reply
from kvbaton_router.api.spec.context import RequestContext
from kvbaton_router.api.spec.types import GenerationSpec
from tests.router.rig import CHAT, COMPLETIONS, RESPONSES, ScriptedDispatcher, call, spec_of
from tests.support.templates import HELLO, JSON_FORMAT, TOOLS, served, with_template

FLAT_TOOLS = [{"type": "function", **tool["function"]} for tool in TOOLS]
CALL = '<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>'
SHARED_FIELDS = [
    {},
    {"seed": 3, "temperature": 0.5, "top_k": 4, "top_p": 0.9, "presence_penalty": 1},
    {"stop": ["x", ""], "stop_token_ids": [7], "min_tokens": 2, "logit_bias": {"5": 1}},
    {"cache_salt": "a", "ignore_eos": True},
]
REQUESTS = {
    "chat": (CHAT, {"messages": HELLO, "tools": TOOLS, "n": 2, "logprobs": True}),
    "completions": (COMPLETIONS, {"prompt": ["a", [5, 6]], "n": 2, "echo": True, "max_tokens": 99}),
    "responses": (RESPONSES, {"input": "Hello", "tools": FLAT_TOOLS, "metadata": {"a": "b"}}),
}


@pytest.fixture(scope="module")
def model(tiny, tmp_path_factory):
    return served(with_template(tiny, tmp_path_factory.mktemp("spec") / "model", "hermes"))


@pytest.mark.parametrize("fields", SHARED_FIELDS)
def test_equivalent_requests_in_the_three_dialects_give_equal_specs(tiny, fields):
    model = served(tiny)

    def specs(**more):
        chat = spec_of(CHAT, model, messages=HELLO, max_tokens=9, **fields, **more)
        response = spec_of(RESPONSES, model, input="Hello", max_output_tokens=9, **fields, **more)
        ids = chat.prompts[0].token_ids
        return (
            chat,
            response,
            spec_of(COMPLETIONS, model, prompt=ids, max_tokens=9, **fields, **more),
        )

    chat, response, completion = specs()
    assert chat == response
    # Only a conversation's reply may open with reasoning, unless a grammar rules that out.
    assert dataclasses.replace(completion, layout=chat.layout) == chat != completion
    if not fields.get("ignore_eos"):
        chat, response, completion = specs(guided_regex="a+")
        assert chat == response == completion


def test_tools_and_formats_mean_the_same_in_chat_and_responses(model):
    chat = {"tools": TOOLS, "response_format": JSON_FORMAT, "logprobs": True, "top_logprobs": 2}
    text = {"format": {"type": "json_schema", **JSON_FORMAT["json_schema"]}}
    response = {"tools": FLAT_TOOLS, "text": text, "top_logprobs": 2}
    expected = spec_of(CHAT, model, messages=HELLO, **chat)
    assert spec_of(RESPONSES, model, input="Hello", **response) == expected
    assert spec_of(RESPONSES, model, input="Hello!", **response) != expected


def generate(dialect, spec, model, failure=None, tokens_at_once=None):
    """The reply's bytes, and those of the records."""
    written = f"<think>a</think>é{CALL}{CALL}" + ("" if failure else "</s>")
    dispatcher = ScriptedDispatcher(model, written, failure, tokens_at_once)

    async def run():
        generation = Generation(spec, model.tokenizer, dispatcher, lambda _: None)
        reply = Reply(
            generation,
            dialect.formatter(spec, model, generation),
            stream=spec.reply.stream,
            error_body=dialect.error_body,
            on_status=lambda _: None,
            on_end=lambda _: None,
        )
        return await call(reply, {})

    status, body = asyncio.run(run())
    assert status == (500 if failure and not spec.reply.stream else 200)
    return body, msgspec.msgpack.encode(dispatcher.records)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("dialect", "fields"), REQUESTS.values(), ids=REQUESTS)
def test_two_generations_from_one_spec_give_the_same_bytes(
    model, monkeypatch, dialect, fields, stream
):
    def new_spec():
        request = parse(msgspec.json.encode(fields | {"stream": stream}), dialect.request_type)
        return dialect.to_spec(
            request,
            RequestContext(
                model=model, model_name="tiny", worker_max_lens=(8192,), request_id="req_1"
            ),
        )

    spec = new_spec()
    body, records = generate(dialect, spec, model)
    assert spec.id.encode() in body

    monkeypatch.setattr(time, "time", lambda: spec.created_at + 1000)
    random.seed()
    copy = msgspec.msgpack.decode(msgspec.msgpack.encode(spec), type=GenerationSpec)
    assert generate(dialect, spec, model) == generate(dialect, copy, model) == (body, records)
    assert hash(copy) == hash(spec)

    other = new_spec()
    assert other.id != spec.id
    assert other.prompts[0].seed != spec.prompts[0].seed


@pytest.mark.parametrize("failure", [None, "worker_crash"])
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("dialect", "fields"), REQUESTS.values(), ids=REQUESTS)
def test_the_bytes_do_not_depend_on_how_many_tokens_arrive_together(
    model, dialect, fields, stream, failure
):
    if stream:  # the choices of a stream interleave as their tokens arrive
        fields = fields | {"n": 1} | ({"prompt": "a"} if dialect is COMPLETIONS else {})
    if dialect is COMPLETIONS:
        fields = fields | {"max_tokens": 200}
    spec = spec_of(dialect, model, **fields, stream=stream)
    bodies = set()
    for tokens_at_once in (None, 1, 7):
        body, _ = generate(dialect, spec, model, failure, tokens_at_once)
        bodies.add(body.replace(b": ping\n\n", b""))
    (body,) = bodies
    assert (b"the worker failed" in body) == bool(failure)


def test_each_prompt_without_a_seed_gets_its_own(model):
    def seeds(**fields):
        spec = spec_of(COMPLETIONS, model, prompt=["a", "a"], n=2, **fields)
        return [spec.record(index).sampling.seed for index in range(spec.num_choices)]

    first, same, second, _ = seeds()
    assert first == same != second
    assert seeds(seed=3) == [3] * 4


def test_each_item_of_each_response_has_its_own_id(model):
    spec = spec_of(RESPONSES, model, **REQUESTS["responses"][1])
    ids = []
    for each in (spec, dataclasses.replace(spec, id="f" * 32)):
        body, _ = generate(RESPONSES, each, model)
        ids += [item["id"].partition("_")[2] for item in msgspec.json.decode(body)["output"]]
    assert len(set(ids)) == 8
    assert set(map(len, ids)) == {32}
