"""Streams that go on at another router, with real processes."""

import json
from types import SimpleNamespace

import httpx
import openai
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.server import wait_for
from tests.support.live import Growth, assert_clean, request
from tests.support.pods import Pods
from tests.support.resuming import by_choice, headers_for, open_events, parse_events, take

COMPLETIONS = "/v1/completions"
USAGE = {"stream_options": {"include_usage": True}}
HELLO = [{"role": "user", "content": "Hello"}]
SCHEMA = {"type": "object", "properties": {"a": {"enum": ["some", "more"]}}, "required": ["a"]}
NUM_OPENING_EVENTS = {"/v1/responses": 2}
# No request has a seed, so the cursor has to carry the one that its first router drew.
SINGLE_CHOICE = {
    "chat": ("/v1/chat/completions", {"messages": HELLO, "max_tokens": 12, **USAGE}),
    "chat with logprobs and a schema": (
        "/v1/chat/completions",
        {"messages": HELLO, "max_tokens": 12, "logprobs": True, "guided_json": SCHEMA},
    ),
    "an echo": (COMPLETIONS, {"prompt": "abc", "echo": True, "max_tokens": 5, **USAGE}),
    "a scored echo": (COMPLETIONS, {"prompt": "abc", "echo": True, "logprobs": 1, "max_tokens": 5}),
    "only an echo": (COMPLETIONS, {"prompt": "abc", "echo": True, "logprobs": 1, "max_tokens": 0}),
    "responses": ("/v1/responses", {"input": "Hello", "max_output_tokens": 8}),
    "responses with logprobs": (
        "/v1/responses",
        {"input": "Hello", "max_output_tokens": 8, "top_logprobs": 1},
    ),
    "messages": ("/v1/messages", {"model": "tiny", "messages": HELLO, "max_tokens": 8}),
}


@pytest.fixture(scope="module")
def fleet(tiny, tmp_path_factory):
    tenants = tmp_path_factory.mktemp("resuming") / "tenants.yaml"
    keys = [{"name": "own", "keys": ["key"]}, {"name": "other", "keys": ["other-key"]}]
    keys.append({"name": "limited", "keys": ["limited-key"], "tokens_per_minute": 60})
    tenants.write_text(json.dumps({"tenants": keys}))
    with Pods(tiny) as pods:
        workers = [pods.worker(role, "--max-num-seqs=4") for role in ("prefill", "decode")]
        flags = (f"--tenants={tenants}", "--served-model-name=tiny")
        first, second = (pods.router(workers, *flags) for _ in range(2))
        yield SimpleNamespace(first=first, second=second, workers=workers, pods=pods, flags=flags)


def revive(fleet):
    fleet.first.restart()
    fleet.first.process.expect("ready at")
    fleet.first.wait_for_workers(2)


def billed(*routers):
    """Waits until their requests have ended, since that is when usage is counted."""
    total = {"prompt": 0, "output": 0}
    for router in routers:
        wait_for(lambda router=router: not router.metric("router_requests"))
        text = httpx.get(f"{router.admin_url}/metrics").text
        for family in text_string_to_metric_families(text):
            for sample in family.samples if family.name == "kvbaton_tenant_tokens" else ():
                if sample.labels["kind"] in total:
                    total[sample.labels["kind"]] += sample.value
    return total


def refusal(router, body, after, key="key", path=COMPLETIONS):
    headers = headers_for(after, key)
    reply = httpx.post(router.url + path, json={"stream": True} | body, headers=headers, timeout=60)
    return reply.status_code, reply.json()["error"]["code"]


@pytest.mark.parametrize(("path", "body"), SINGLE_CHOICE.values(), ids=SINGLE_CHOICE)
def test_after_any_event_another_router_gives_exactly_the_rest(fleet, path, body):
    body = body | {"temperature": 1}
    whole = list(open_events(fleet.first, path, body))
    assert all(event.id for event in whole)
    for count, event in enumerate(whole, 1):
        rest = list(open_events(fleet.second, path, body, after=event.id))
        if count > NUM_OPENING_EVENTS.get(path, 0):
            assert rest == whole[count:], count
        else:  # it starts anew, and so may find its own prompt in the prefix cache
            assert [each.text for each in rest[:-1]] == [each.text for each in whole[count:-1]]


def test_a_stream_without_the_header_has_no_ids_and_the_same_chunks(fleet):
    body = request(20, 6, stream=True)
    headers = {"Authorization": "Bearer key"}
    reply = httpx.post(fleet.first.url + COMPLETIONS, json=body, headers=headers, timeout=60)
    assert "id: " not in reply.text
    assert "Kvbaton-Resumable" not in reply.headers
    plain = parse_events(reply.text.splitlines())
    assert by_choice(plain) == by_choice(open_events(fleet.first, COMPLETIONS, body))


def test_the_stock_sdk_reads_a_stream_with_ids(fleet):
    with openai.OpenAI(base_url=f"{fleet.first.url}/v1", api_key="key", max_retries=0) as sdk:
        fields = {"model": "tiny", "prompt": "a", "max_tokens": 9, "seed": 1}
        chunks = sdk.completions.create(**fields, stream=True, extra_headers=headers_for())
        text = "".join(chunk.choices[0].text for chunk in chunks)
        assert text == sdk.completions.create(**fields).choices[0].text


@pytest.mark.parametrize("logprobs", [None, 2])
def test_a_killed_routers_stream_goes_on_from_its_kv_and_is_billed_once(fleet, logprobs):
    body = request(100, 400, seed=logprobs or 0, n=2, logprobs=logprobs, **USAGE)
    before, growth = billed(fleet.second), Growth(fleet.second)
    events = open_events(fleet.first, COMPLETIONS, body)
    head = take(events, 300)
    fleet.first.kill()
    rest = list(open_events(fleet.second, COMPLETIONS, body, after=head[-1].id))

    assert growth["resumed_sequences"] == 2
    assert growth["restored_tokens"] >= 300
    assert growth["recomputed_tokens"] < 2 * 16  # only each choice's last block is not cached
    assert growth["kv_transfers"] == 2  # the first request's handoffs
    after = billed(fleet.second)
    assert (after["prompt"] - before["prompt"], after["output"] - before["output"]) == (100, 800)
    undisturbed = list(open_events(fleet.second, COMPLETIONS, body | {"cache_salt": "apart"}))
    assert by_choice(head + rest) == by_choice(undisturbed)
    assert rest[-2].data["usage"] == undisturbed[-2].data["usage"]
    assert {event.data["id"] for event in (head + rest)[:-1]} == {head[0].data["id"]}
    assert_clean(fleet.second)
    revive(fleet)


def test_a_router_does_not_wait_to_check_a_schema_that_another_has_checked(fleet):
    router = fleet.pods.router(fleet.workers, *fleet.flags)
    children = psutil.Process(router.process.popen.pid).children
    path, body = SINGLE_CHOICE["chat with logprobs and a schema"]
    whole = list(open_events(fleet.first, path, body))
    assert list(open_events(router, path, body, after=whole[2].id)) == whole[3:]
    assert not children()
    list(open_events(router, path, body))
    assert children()  # the process that checks schemas
    router.kill()


def test_a_stream_whose_router_is_frozen_goes_on_at_once_beside_its_first_copy(fleet):
    body = request(30, 300, logprobs=None)
    growth = Growth(fleet.second)
    head = take(events := open_events(fleet.first, COMPLETIONS, body), 50)
    fleet.first.freeze()
    try:
        rest = list(open_events(fleet.second, COMPLETIONS, body, after=head[-1].id))
    finally:
        fleet.first.thaw()
    assert growth["restored_tokens"] >= 50
    assert by_choice(rest) == by_choice(events)


def test_a_client_whose_connection_breaks_again_and_again_is_billed_once(fleet):
    body = request(40, 300, n=6, **USAGE)  # more choices than slots, so that some are deferred
    before = billed(fleet.first, fleet.second)
    got = []
    for router, count in [(fleet.first, 1), (fleet.second, 500), (fleet.second, 700)]:
        events = open_events(router, COMPLETIONS, body, after=got[-1].id if got else None)
        got += take(events, count)
        events.close()
    got += open_events(fleet.first, COMPLETIONS, body, after=got[-1].id)
    assert list(open_events(fleet.second, COMPLETIONS, body, after=got[-3].id)) == got[-2:]

    after = billed(fleet.first, fleet.second)
    assert (after["prompt"] - before["prompt"], after["output"] - before["output"]) == (40, 1800)
    assert by_choice(got) == by_choice(open_events(fleet.second, COMPLETIONS, body))
    assert_clean(fleet.second)


def test_a_first_request_that_outlives_its_resumption_bills_only_the_rest(fleet):
    body = request(40, 400, seed=3)
    before = billed(fleet.first, fleet.second)
    head = take(first := open_events(fleet.first, COMPLETIONS, body), 20)
    take(second := open_events(fleet.second, COMPLETIONS, body, after=head[-1].id), 20)
    second.close()
    assert list(first)[-1].data == "[DONE]"
    after = billed(fleet.first, fleet.second)
    assert (after["prompt"] - before["prompt"], after["output"] - before["output"]) == (40, 400)


def test_a_stream_that_a_stopping_router_ends_goes_on_and_is_billed_once(fleet):
    flags = (*fleet.flags, "--drain-timeout=0.1", "--log-format=json")
    stopping, body = fleet.pods.router(fleet.workers, *flags), request(10, 500)
    before = billed(fleet.second)
    head = take(events := open_events(stopping, COMPLETIONS, body), 5)
    stopping.stop()
    *more, error, _ = events
    assert error.data["error"]["code"] == "router_stopped"
    assert stopping.exit_status() == 0
    head += more
    rest = list(open_events(fleet.second, COMPLETIONS, body, after=head[-1].id))
    assert len(head + rest) == 500 + 1
    after = billed(fleet.second)
    assert after == {"prompt": before["prompt"], "output": before["output"] + 500 - len(head)}


def test_a_tenants_limit_is_charged_for_kept_tokens_but_not_for_delivered_ones(fleet):
    body, key = request(50, 200, logprobs=None), "limited-key"
    whole = list(open_events(fleet.first, COMPLETIONS, body, key=key))
    assert refusal(fleet.first, body, whole[-3].id, key) == (429, "rate_limit_exceeded")
    for _ in range(3):  # the other router's bucket is full, and these take one token each
        assert len(list(open_events(fleet.second, COMPLETIONS, body, whole[-3].id, key))) == 2
    list(open_events(fleet.second, COMPLETIONS, body, whole[0].id, key))
    assert refusal(fleet.second, body, whole[-3].id, key) == (429, "rate_limit_exceeded")


def test_a_cursor_that_does_not_fit_is_refused_by_name(fleet):
    body = request(10, 4)
    cursor = list(open_events(fleet.first, COMPLETIONS, body))[1].id
    other = list(open_events(fleet.first, COMPLETIONS, body))[2].id
    head, tail, signature = cursor.split(".")
    spliced = [
        f"{head}.{other.split('.')[1]}.{signature}",
        f"{other.split('.')[0]}.{tail}.{signature}",
    ]
    for forged in ["7", "a.b.c", cursor[:-1], cursor + "A", cursor.swapcase(), *spliced]:
        assert refusal(fleet.second, body, forged) == (400, "invalid_cursor")
    assert refusal(fleet.second, body, cursor, key="other-key") == (400, "invalid_cursor")
    changes = [{"seed": 1}, {"max_tokens": 5}, {"n": 2}, {"prompt": [5]}, {"stream": False}]
    for change in [*changes, {"stop": "x"}, {"user": "b"}, {"logprobs": 1}, {"echo": True}, USAGE]:
        assert refusal(fleet.second, body | change, cursor) == (400, "cursor_mismatch"), change
    chat = {"messages": HELLO}
    assert refusal(fleet.second, chat, cursor, path="/v1/chat/completions")[1] == "cursor_mismatch"
    reordered = dict(reversed(body.items()))
    assert len(list(open_events(fleet.second, COMPLETIONS, reordered, after=cursor))) == 3
    assert_clean(fleet.second)


def test_with_router_and_worker_gone_it_is_generated_again_but_only_with_its_fingerprint(pods):
    body = request(30, 200)
    del body["max_tokens"], body["seed"]
    body["min_tokens"] = 120  # with no limit, it gets what fits the first worker
    worker = pods.worker("mixed", "--kv-cache-tokens=160")
    router = pods.router([worker])
    whole = list(open_events(router, COMPLETIONS, body))
    router.kill()
    worker.kill()

    other_numerics = pods.worker("mixed", "--kv-dtype=fp8")
    larger = pods.worker("mixed")
    assert refusal(pods.router([other_numerics]), body, whole[50].id) == (410, "fingerprint_gone")
    router = pods.router([other_numerics, larger])
    assert list(open_events(router, COMPLETIONS, body, after=whole[50].id)) == whole[51:]
    assert router.metric("restored_tokens_total") == 0
    larger.kill()
    router.wait_for_workers(1)
    assert refusal(router, body, whole[50].id) == (503, "unavailable")  # it may be restarting
