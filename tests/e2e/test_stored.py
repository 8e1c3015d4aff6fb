"""Stored responses under `serve`, which keeps a private store, and on a router that has none."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import jsonschema
import openai
import psutil
import pytest
import yaml

from benchmarks.server import Server, has_ended, wait_for
from tests.e2e.test_specification import modernise, validate
from tests.support.forking import ForkedServer
from tests.support.stored import Responses, code_of, in_general, sample, story
from tests.support.templates import TOOLS, with_template

UNKNOWN = "resp_" + "0" * 32
FLAT = [{"type": "function", **tool["function"]} for tool in TOOLS]
CALLING = {"tools": FLAT, "tool_choice": {"type": "function", "name": "weather"}}
THINKING = {"chat_template_kwargs": {"opening": "<think>"}, "logit_bias": {"261": 5}}


def user(text):
    return {"role": "user", "content": text}


def private_folders():
    return set(Path("/dev/shm").glob("kvbaton-store-*"))


@pytest.fixture(scope="module")
def server(tiny, tmp_path_factory):
    folder = with_template(tiny, tmp_path_factory.mktemp("hermes") / "model", "hermes")
    with ForkedServer(folder, "--mixed=1", "--private-store-mib=2") as started:
        yield started


@pytest.fixture(scope="module")
def client(server):
    return Responses(server)


def test_the_sdk_stores_retrieves_and_deletes(client):
    sdk = client.sdk
    created = sdk.create(input="a\0b 😀", max_output_tokens=5, top_logprobs=2, metadata={"a": "\0"})
    assert created.store is True
    assert sdk.retrieve(created.id) == created
    assert sdk.input_items.list(created.id).data[0].content[0].text == "a\0b 😀"
    sdk.delete(created.id)
    for ask in (sdk.retrieve, sdk.delete, sdk.cancel, sdk.input_items.list):
        with pytest.raises(openai.NotFoundError, match="not found"):
            ask(created.id)


def test_a_stream_is_stored_by_the_time_of_its_last_event(client):
    events = client.stream(story(9)).result()
    assert client.get(events[0]["response"]["id"]).json() == events[-1]["response"]


def test_the_sdk_streams_a_response_that_was_cancelled_at_once(client):
    created = client.create(story(5000, background=True))
    cancelled = client.cancel(created["id"]).json()
    with client.sdk.stream(response_id=created["id"]) as stream:
        events = list(stream)
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert [event.type for event in events[:2]] == ["response.created", "response.in_progress"]
    assert events[0].response.to_dict() == created
    assert events[-1].response.to_dict() == cancelled


def test_numbers_count_as_booleans_as_in_the_first_release(client):
    created = client.create(story(2, store=0, background=0))
    assert (created["store"], created["usage"]["output_tokens"]) == (False, 2)


def test_store_false_stores_nothing_but_may_continue_a_response(client):
    first = client.create(story(3))
    second = client.create(story(3, store=False, previous_response_id=first["id"]))
    assert second["store"] is False
    assert second["usage"]["input_tokens"] > first["usage"]["total_tokens"]
    assert code_of(client.get(second["id"])) == (404, "response_not_found")


def test_three_ways_to_continue_a_tool_loop_give_the_same_reply(client):
    first = client.create(
        {"input": "Weather?", "seed": 1, "instructions": "Old", **CALLING, **THINKING}
    )
    assert [item["type"] for item in first["output"]] == ["reasoning", "function_call"]
    result = {
        "type": "function_call_output",
        "call_id": first["output"][1]["call_id"],
        "output": "sun",
    }
    asking = story(20, top_logprobs=1, tools=FLAT, tool_choice="none")
    reasoning, call = (item["id"] for item in first["output"])
    references = [{"type": "item_reference", "id": reasoning}, {"id": call, "type": None}]

    whole = client.create(asking | {"input": [user("Weather?"), *first["output"], result]})
    chained = client.create(asking | {"input": [result], "previous_response_id": first["id"]})
    referring = client.create(asking | {"input": [user("Weather?"), *references, result]})
    assert chained["previous_response_id"] == first["id"]
    for other in (chained, referring):
        assert in_general(other["output"]) == in_general(whole["output"])
        assert other["usage"]["input_tokens"] == whole["usage"]["input_tokens"]
        listed = client.get(other["id"], "/input_items", order="asc").json()["data"]
        assert listed[1:3] == first["output"]


def test_a_conversation_outlives_its_deleted_beginning(client):
    first = client.create(story(5, 1))
    second = client.create(story(5, 2, previous_response_id=first["id"]))
    third = story(5, 3, previous_response_id=second["id"], store=False)
    before = client.create(third)
    client.delete(first["id"]).raise_for_status()
    assert in_general(client.create(third)) == in_general(before)
    refused = client.post(story(5, previous_response_id=first["id"]))
    assert code_of(refused) == (404, "previous_response_not_found")
    refused = client.post({"input": [{"id": first["output"][0]["id"]}]})
    assert code_of(refused) == (404, "item_not_found")


def test_input_items_come_in_pages_even_if_ids_repeat(client):
    items = [user(str(number)) | {"id": "same" if number % 2 else None} for number in range(25)]
    created = client.create(story(1, input=items))
    page = client.get(created["id"], "/input_items").json()
    assert (len(page["data"]), page["has_more"]) == (20, True)
    assert (page["first_id"], page["last_id"]) == (page["data"][0]["id"], page["data"][-1]["id"])
    for order, numbers in (("asc", range(25)), ("desc", range(24, -1, -1))):
        listed = list(client.sdk.input_items.list(created["id"], limit=4, order=order))
        assert [item.content[0].text for item in listed] == list(map(str, numbers))
    referring = client.create(story(1, input=[{"id": page["first_id"]}]))
    assert client.get(referring["id"], "/input_items").json()["data"] == page["data"][:1]


def test_bad_requests_name_their_fault(client):
    stored = client.create(story(2))["id"]
    faults = [
        (client.post(story(2, store="perhaps")), 400, "store"),
        (client.post(story(2, background=True, store=False)), 400, "store"),
        (client.post(story(2, background=True, stream="yes")), 400, "stream"),
        (client.post(story(2, previous_response_id=5)), 400, "previous_response_id"),
        (client.post(story(2, previous_response_id="\0'")), 404, "previous_response_id"),
        (client.post(story(2, previous_response_id=UNKNOWN)), 404, "previous_response_id"),
        (client.post({"input": [user("a"), {"id": "\0" * 9000}]}), 404, "input[1].id"),
        (client.post({"input": [{"id": 5}]}), 400, "input[0].id"),
        (client.post({"input": {}, "previous_response_id": stored}), 400, "input"),
        (client.post({"input": [5], "previous_response_id": stored}), 400, "input[0]"),
        (
            client.post({"input": [{"role": "x"}], "previous_response_id": stored}),
            400,
            "input[0].role",
        ),
        (client.post({"input": "a" * 9000, "background": True}), 400, "input"),
        (client.get("%00"), 404, None),
        (client.get(stored, stream="true"), 400, "stream"),
        (client.get(stored, stream="perhaps"), 400, "stream"),
        (client.get(stored, starting_after="x"), 400, "starting_after"),
        (client.get(stored, "/input_items", limit=101), 400, "limit"),
        (client.get(stored, "/input_items", order="up"), 400, "order"),
        (client.get(stored, "/input_items", after="nothing"), 404, "after"),
        (client.cancel(stored), 400, None),
    ]
    found = [(reply.status_code, reply.json()["error"]["param"]) for reply, _, _ in faults]
    assert found == [(status, param) for _, status, param in faults]
    assert client.create({"previous_response_id": stored, "max_output_tokens": 1})["store"]


@pytest.fixture(scope="module")
def replies(client):
    """One of each kind, with the name of its schema at OpenAI and its operation in ours."""
    parts = [{"type": "text", "text": "a"}]
    said = [{"role": "assistant", "content": "b"}, {"role": "developer", "content": parts}]
    first = client.create({"input": [*said, user("c")], "seed": 1, **CALLING, **THINKING})
    result = {"type": "function_call_output", "call_id": "c", "output": "sun"}
    second = client.create(story(4, input=[result], previous_response_id=first["id"]))
    running = client.create(story(5000, background=True))
    follower = client.follow(running["id"]).reach(3)
    cancelled = client.cancel(running["id"]).json()
    whole = "/v1/responses/{response_id}"
    return follower.result() + client.stream(story(4, background=True)).result(), [
        (second, "Response", "/v1/responses", "post"),
        (running, "Response", whole, "get"),
        (cancelled, "Response", f"{whole}/cancel", "post"),
        (
            client.get(second["id"], "/input_items").json(),
            "ResponseItemList",
            f"{whole}/input_items",
            "get",
        ),
        (client.delete(second["id"]).json(), None, whole, "delete"),
    ]


def test_replies_fit_our_description(server, replies):
    document = httpx.get(f"{server.url}/openapi.json").json()
    for reply, _, path, method in replies[1]:
        content = document["paths"][path][method]["responses"]["200"]["content"]
        validate(reply, document, content["application/json"]["schema"])


def test_our_description_allows_references(server):
    document = httpx.get(f"{server.url}/openapi.json").json()
    content = document["paths"]["/v1/responses"]["post"]["requestBody"]["content"]
    schema = content["application/json"]["schema"]
    references = [{"type": "item_reference", "id": "a"}, {"id": "b"}]
    for body in ({"previous_response_id": UNKNOWN}, {"input": [user("a"), *references]}):
        validate(body, document, schema)
    with pytest.raises(jsonschema.ValidationError):
        validate({"input": [{"id": "a", "role": "nobody"}]}, document, schema)


@pytest.mark.skipif("OPENAI_SPEC" not in os.environ, reason="OPENAI_SPEC is not set")
def test_replies_fit_the_specification_of_openai(replies):
    document = modernise(yaml.load(Path(os.environ["OPENAI_SPEC"]).read_text(), yaml.CSafeLoader))
    events, wholes = replies
    named = [(reply, name) for reply, name, *_ in wholes if name]
    for value, name in named + [
        (event, "ResponseStreamEvent") for event in events[:4] + events[-12:]
    ]:
        validate(value, document, {"$ref": f"#/components/schemas/{name}"})


def test_a_full_private_store_fails_no_request(server, client):
    bulky = story(1, metadata={"a": "x" * 200_000})
    ids = [client.create(bulky)["id"] for _ in range(15)]
    assert client.get(ids[0]).status_code == 404
    assert client.get(ids[-1]).json()["metadata"] == bulky["metadata"]
    assert sample(server, "store_evictions_total") > 0

    huge = story(1, metadata={"a": "x" * 600_000})
    assert client.create(huge)["store"] is False
    assert client.stream(huge).result()[-1]["response"]["store"] is False
    assert code_of(client.post(huge | {"store": True})) == (400, "response_too_large")
    events = client.stream(story(3000, background=True, top_logprobs=20)).result()
    assert [event["type"] for event in events[-2:]] == ["error", "response.failed"]
    assert events[-2]["code"] == "response_too_large"
    assert [event["sequence_number"] for event in events] == list(range(len(events)))


def test_background_responses_cannot_wedge_the_private_store(client):
    def last_event(seed):
        body = story(80, seed, background=True, stream=True, top_logprobs=20)
        reply = client.post(body)
        if reply.is_error:  # it came when the others had filled the store
            assert code_of(reply) == (503, "store_full")
            return None
        return json.loads(reply.text.rpartition("\ndata: ")[2])

    with ThreadPoolExecutor(20) as pool:
        ends = [event for event in pool.map(last_event, range(20)) if event]
    assert {event["type"] for event in ends} <= {"response.failed", "response.incomplete"}
    assert "filled the private store" in str([event["response"]["error"] for event in ends])

    def works_again():
        reply = client.post(story(5, background=True))
        return reply.is_success and client.ended(reply.json()["id"])["status"] == "incomplete"

    wait_for(works_again, 10)


def test_the_private_store_outlives_the_router_has_quotas_and_ends_with_serve(tiny):
    others = private_folders()
    with Server(tiny, "--mixed=1", "--store-max-tenant-mib=2") as server:
        (folder,) = [each for each in private_folders() - others if is_used_by(server, each)]
        assert folder.stat().st_mode & 0o077 == 0
        client = Responses(server)
        stored = client.create(story(5))
        follower = client.stream(story(2000, background=True)).reach(3)
        router = router_of(server)
        router.kill()
        wait_for(lambda: has_ended(router))
        assert follower.result()[-1]["type"] == "response.output_text.delta"
        assert client.get(stored["id"]).json() == stored
        server.wait_for_workers(1)  # the new router reads its store before it can generate
        expected = client.create(story(2000))
        assert in_general(client.ended(follower.id)["output"]) == in_general(expected["output"])

        # Its quota holds for a request that does not mention `store` too, and does not fail it.
        client.create(story(1, metadata={"a": "x" * 2_200_000}))
        wait_for(lambda: client.post(story(1, store=True)).status_code == 429, 10)
        assert client.create(story(1))["store"] is False

        server.process.send(signal.SIGKILL)
        wait_for(lambda: not folder.exists(), 10)


def test_serve_gives_a_named_stores_password_to_its_router_alone(tiny):
    others = private_folders()
    url = "postgres://me:s3cret@127.0.0.1:1/db\n"  # nothing listens there
    with Server(tiny, "--mixed=1", KVBATON_STORE=url) as server:
        assert code_of(Responses(server).post(story(1))) == (503, "store_unavailable")
        assert not any(is_used_by(server, each) for each in private_folders() - others)
        router = router_of(server)
        for child in router.parent().children(recursive=True):
            assert "s3cret" not in str(child.cmdline())
            assert child == router or "s3cret" not in str(child.environ())
        assert "s3cret" not in server.process.log()


def router_of(server):
    children = psutil.Process(server.process.popen.pid).children()
    (router,) = [child for child in children if "router" in child.cmdline()]
    return router


def is_used_by(server, folder):
    return str(folder) in router_of(server).environ()["KVBATON_PARENT"]


def test_a_router_without_a_store_is_as_released(pods):
    router = pods.router([pods.worker("mixed")])
    client = Responses(router)
    created = client.create(story(2, store=True, background=False))
    assert created["store"] is False
    assert "background" not in created
    assert client.create(story(2, store="any"))["store"] is False
    for fields, param in (
        ({"background": True}, "background"),
        ({"previous_response_id": created["id"]}, "previous_response_id"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "input[0].type"),
    ):
        refused = client.post(story(2) | fields)
        assert code_of(refused) == (400, "unsupported_parameter")
        assert refused.json()["error"]["param"] == param
        assert "--store" in refused.text
    missing = client.get(created["id"])
    assert (missing.status_code, "--store" in missing.text) == (404, True)
    assert "kvbaton_store_up" not in httpx.get(f"{router.admin_url}/metrics").text
    maps = Path(f"/proc/{router.process.popen.pid}/maps").read_text()
    assert "sqlalchemy" not in maps
