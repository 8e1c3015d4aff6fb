"""The replies, streams and errors of the Messages API, for scripted tokens."""

import asyncio
import json
import re

import httpx
import pytest
from starlette.requests import Request

from kvbaton_router.api.auth import require_tenant
from kvbaton_router.api.dialects.messages.described import MessageReply, MessagesError
from kvbaton_router.api.errors import overloaded, unavailable
from kvbaton_router.tenants.directory import Tenants
from tests.router.rig import Api, ScriptedDispatcher, spec_of
from tests.router.test_messages_requests import MESSAGES, NOW, TOOL, prompt, said, text
from tests.router.test_resuming import stream as resumable_stream
from tests.support.messages import accumulate, events_of, input_deltas
from tests.support.replies import encode
from tests.support.resuming import parse_events
from tests.support.templates import HELLO, served, with_template
from tests.support.tool_formats import FAMILIES

PATH, COUNT = "/v1/messages", "/v1/messages/count_tokens"
BODY = {"model": "tiny", "messages": HELLO, "max_tokens": 300, "seed": 1}
ARGUMENTS = '{"city": "Zürich", "days": [1, 2]}'
INPUT = json.loads(ARGUMENTS)


def written_call(arguments=ARGUMENTS, name="weather"):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


EVERYTHING = f"<think>a\n\nb</think>é\r\n\nx{written_call()}\n{written_call('{}', 'now')}Done</s>"


@pytest.fixture(scope="module")
def model(tiny, tmp_path_factory):
    return served(with_template(tiny, tmp_path_factory.mktemp("messages") / "model", "hermes"))


def serving(model, written="Hi</s>", failure=None, **options):
    api = Api(model, ScriptedDispatcher(model, written, failure), **options)

    async def no_fault(grammar):
        return ""

    api.checker.fault_in = no_fault
    return api


def send(api, path=PATH, method="POST", **options):
    async def run():
        transport = httpx.ASGITransport(api.app, raise_app_exceptions=False)
        async with httpx.AsyncClient(transport=transport, base_url="http://router") as client:
            return await client.request(method, path, **options)

    return asyncio.run(run())


def streamed(model, written, **fields):
    return events_of(send(serving(model, written), json=BODY | fields | {"stream": True}).text)


def answer(model, written, **fields):
    """Returns the whole reply, once the stream has added up to the same."""
    whole = send(serving(model, written), json=BODY | fields).json()
    MessageReply.model_validate(whole)
    assert accumulate(streamed(model, written, **fields)) | {"id": whole["id"]} == whole
    return whole


def outline(message):
    shown = {"text": "text", "thinking": "thinking", "tool_use": "input"}
    return [block[shown[block["type"]]] for block in message["content"]], message["stop_reason"]


def test_each_section_is_a_block(model):
    message = answer(model, EVERYTHING, tools=[TOOL, NOW])
    assert outline(message) == (["a\n\nb", "é\r\n\nx", INPUT, {}, "Done"], "tool_use")
    thinking, _, first, second, _ = message["content"]
    assert thinking["signature"]
    assert (first["name"], second["name"]) == ("weather", "now")
    assert first["id"] != second["id"]
    assert message["usage"]["output_tokens"] == len(encode(model, EVERYTHING))
    assert message["usage"]["output_tokens_details"] == {"thinking_tokens": 6}
    unseeded = send(serving(model, EVERYTHING), json=BODY | {"tools": [TOOL], "seed": None})
    assert unseeded.json()["content"][2]["id"] != first["id"]


@pytest.mark.parametrize("name", FAMILIES)
def test_every_tool_format_gives_ids_that_anthropics_clients_take(tiny, tmp_path, name):
    family = FAMILIES[name]
    written = family.thought % "Hmm" + family.call + family.end_of_call
    message = answer(family.served(tiny, tmp_path), written, tools=[TOOL])
    assert outline(message) == (["Hmm", {"city": "Oslo"}], "tool_use")
    assert re.fullmatch("toolu_[0-9a-f]{24}", message["content"][1]["id"])


def test_without_parallel_use_only_the_first_call_counts(model):
    choice = {"type": "auto", "disable_parallel_tool_use": True}
    message = answer(model, written_call() * 2 + "</s>", tools=[TOOL], tool_choice=choice)
    assert outline(message) == ([INPUT], "tool_use")


def test_input_streams_as_it_is_written_only_if_that_is_safe_or_asked_for(model):
    def deltas(**fields):
        return input_deltas(streamed(model, written_call() + "</s>", **{"tools": [TOOL]} | fields))

    assert deltas() == [ARGUMENTS]
    assert deltas(tool_choice={"type": "any"}) == list(ARGUMENTS)
    assert deltas(tools=[TOOL | {"eager_input_streaming": True}]) == list(ARGUMENTS)


@pytest.mark.parametrize("arguments", ['{"city": "Oslo", "dry": True}', '{"a": NaN}', "{'a': 1}"])
def test_input_that_is_not_json_gives_a_tool_no_argument_to_run_on(model, arguments):
    message = answer(model, written_call(arguments) + "</s>", tools=[TOOL])
    assert outline(message) == ([{"unparsed": arguments}], "tool_use")


def test_input_that_the_model_itself_breaks_off_is_unparsed(model):
    message = answer(model, written_call().partition(', "days')[0] + "</s>", tools=[TOOL])
    assert outline(message) == ([{"unparsed": '{"city": "Zürich"'}], "tool_use")


@pytest.mark.parametrize("choice", ["auto", "any"])
def test_a_call_that_max_tokens_cuts_off_anywhere_has_its_finished_arguments(model, choice):
    written = written_call()
    api = serving(model, written)
    inputs = []
    for limit in range(len(encode(model, written.partition(ARGUMENTS)[0])) + 1, 72):
        body = BODY | {"tools": [TOOL], "tool_choice": {"type": choice}, "max_tokens": limit}
        whole = send(api, json=body).json()
        events = events_of(send(api, json=body | {"stream": True}).text)
        assert outline(accumulate(events)) == outline(whole)
        (given,), reason = outline(whole)
        assert reason == "max_tokens"
        inputs += [given] if given not in inputs else []
    days = [{"city": "Zürich", "days": each} for each in ([], [1], [1, 2])]
    assert inputs == [{}, {"city": "Zürich"}, *days]


def test_omitted_thinking_comes_back_to_the_model_through_its_signature(model):
    written = "<think>Secret é</think>Hi</s>"
    thinking = {"type": "adaptive", "display": "omitted"}
    message = answer(model, written, thinking=thinking)
    assert outline(message) == (["", "Hi"], "end_turn")
    history = [*HELLO, said("assistant", *message["content"]), *HELLO]
    assert "<think>Secret é</think>Hi" in prompt(model, history)


def test_with_thinking_disabled_no_block_shows_any(model):
    message = answer(model, "<think>a</think>Hi</s>", thinking={"type": "disabled"})
    assert outline(message) == (["Hi"], "end_turn")


def test_a_stop_sequence_ends_the_answer_and_is_named(model):
    message = answer(model, "<think>END</think>Hi END no</s>", stop_sequences=["zz", "END"])
    assert outline(message) == (["END", "Hi "], "stop_sequence")
    assert message["stop_sequence"] == "END"
    assert answer(model, "Hi</s>", stop_sequences=["END"])["stop_sequence"] is None


def test_a_prefill_is_continued_and_not_repeated(model):
    prefilled = [*HELLO, said("assistant", text("It is"))]
    assert outline(answer(model, " dry</s>", messages=prefilled)) == ([" dry"], "end_turn")


def test_the_stop_reason_says_which_limit_was_reached(tiny):
    model = served(tiny, max_model_len=30)
    room = 30 - len(spec_of(MESSAGES, model, **BODY).prompts[0].token_ids)
    assert outline(answer(model, "a" * 30, max_tokens=room)) == (["a" * room], "max_tokens")
    filled = answer(model, "a" * 30, max_tokens=room + 1)
    assert outline(filled) == (["a" * room], "model_context_window_exceeded")
    warming = answer(model, "a", max_tokens=0)
    assert (outline(warming), warming["usage"]["output_tokens"]) == (([], "max_tokens"), 0)


@pytest.mark.parametrize("display", ["summarized", "omitted"])
def test_a_stream_resumes_after_any_event_however_the_tokens_arrive(model, display):
    fields = {"tools": [TOOL, NOW], "thinking": {"type": "adaptive", "display": display}}
    spec = spec_of(MESSAGES, model, **BODY, **fields, stream=True)

    def events(after=None, **script):
        written = resumable_stream(MESSAGES, spec, model, after, EVERYTHING, **script)
        return list(parse_events(written.split("\n")))

    whole = events(tokens_at_once=3)
    assert len(accumulate([event.data for event in whole])["content"]) == 5
    for count, event in enumerate(whole, 1):
        rest = events(after=event.id)
        assert [each.text for each in rest] == [each.text for each in whole[count:]], count


def error_of(reply):
    error = MessagesError.model_validate_json(reply.content)
    assert error.request_id == reply.headers["request-id"] == reply.headers["x-request-id"]
    return reply.status_code, error.error.type


@pytest.mark.parametrize("path", [PATH, COUNT])
def test_every_refusal_has_anthropics_format(model, path):
    api = serving(model)
    assert error_of(send(api, path, content="{")) == (400, "invalid_request_error")
    assert error_of(send(api, path, json=BODY | {"model": "a"})) == (404, "not_found_error")
    assert error_of(send(api, path, "GET")) == (405, "invalid_request_error")
    assert error_of(send(api, path, content=" " * (9 << 20))) == (413, "request_too_large")
    keyed = serving(model, api_key=["key"])
    assert error_of(send(keyed, path, json=BODY)) == (401, "authentication_error")
    for error, expected in [
        (overloaded("a"), (429, "rate_limit_error")),
        (unavailable("a"), (503, "overloaded_error")),
        (RuntimeError("a"), (500, "api_error")),
    ]:
        api.admission.enter.side_effect = error
        assert error_of(send(api, path, json=BODY)) == expected
    assert api.admission.open_requests == 0


@pytest.mark.parametrize(
    ("code", "status", "kind"),
    [("no_worker", 503, "overloaded_error"), ("worker_crash", 500, "api_error")],
)
def test_a_failure_in_mid_reply_is_an_error_event(model, code, status, kind):
    api = serving(model, "H", failure=code)
    assert error_of(send(api, json=BODY)) == (status, kind)
    *_, delta, last = events_of(send(api, json=BODY | {"stream": True}).text)
    assert delta["delta"]["text"] == "H"
    codes = {"code": code, "details": {"error_code": code}}
    assert last["error"] == {"type": kind, "message": "the worker failed"} | codes


def test_a_thread_is_refused_with_the_code_on_which_the_sdk_does_without(model):
    reply = send(serving(model), json=BODY | {"thread": {"type": "create"}})
    assert error_of(reply) == (400, "invalid_request_error")
    assert reply.json()["error"]["details"] == {"error_code": "thread_unsupported_request"}


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"x-api-key": "key"}, 200),
        ({"x-api-key": " key "}, 200),
        ({"x-api-key": "key", "Authorization": "Bearer dummy"}, 200),
        ({"x-api-key": "dummy", "Authorization": "Bearer key"}, 200),
        ({"x-api-key": "dummy", "Authorization": "Bearer dummy"}, 401),
        ({"x-api-key": ""}, 401),
        ({"x-api-key": "é".encode()}, 401),
    ],
)
def test_a_key_counts_in_either_header_on_every_route(model, headers, status):
    api = serving(model, api_key=["key"])
    for path in (PATH, COUNT, "/v1/chat/completions", "/tokenize"):
        assert send(api, path, json=BODY, headers=headers).status_code == status
    assert send(api, "/v1/models", "GET", headers=headers).status_code == status


def test_a_wrong_key_is_not_blamed_on_its_header(model):
    reply = send(serving(model, api_key=["key"]), json=BODY, headers={"x-api-key": "wrong"})
    assert "X-Api-Key" in reply.json()["error"]["message"]


def test_of_two_valid_keys_the_bearer_token_decides_the_tenant(tmp_path):
    path = tmp_path / "tenants.yaml"
    path.write_text(json.dumps({"tenants": [{"name": each, "keys": [each]} for each in "ab"]}))

    def tenant(bearer):
        headers = [(b"x-api-key", b"a"), (b"authorization", b"Bearer " + bearer)]
        request = Request({"type": "http", "headers": headers})
        return require_tenant(request, Tenants([], path)).name

    assert (tenant(b"b"), tenant(b"dummy")) == ("b", "a")


def test_only_anthropics_clients_get_its_fields_in_the_list_of_models(model):
    api = serving(model)
    plain = send(api, "/v1/models", "GET")
    assert plain.json().keys() == {"object", "data"}
    (card,) = plain.json()["data"]
    assert card.keys() == {"id", "object", "created", "owned_by", "max_model_len"}
    assert "request-id" not in plain.headers

    headers = {"anthropic-version": "2023-06-01"}
    listed = send(api, "/v1/models?limit=1000", "GET", headers=headers)
    page = listed.json()
    assert (page["has_more"], page["first_id"], page["last_id"]) == (False, "tiny", "tiny")
    (own,) = page["data"]
    expected = {"type": "model", "display_name": "tiny", "max_input_tokens": 8191}
    assert own.items() > (card | expected).items()
    assert send(api, "/v1/models/tiny", "GET", headers=headers).json() == own
    assert listed.headers["request-id"]


def test_both_routes_are_described(model):
    paths = send(serving(model), "/openapi.json", "GET").json()["paths"]
    for path, reply in [(PATH, "MessageReply"), (COUNT, "TokenCount")]:
        responses = paths[path]["post"]["responses"]
        assert reply in json.dumps(responses["200"])
        assert "MessagesError" in json.dumps(responses["400"])
