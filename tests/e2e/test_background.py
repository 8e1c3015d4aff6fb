"""Several routers on one PostgreSQL, while routers and the database fail."""

import contextlib
import json
import os
import re
import subprocess
import time
from types import SimpleNamespace

import httpx
import openai
import pytest

from benchmarks.server import wait_for
from tests.support.live import assert_clean, request
from tests.support.pods import Pods
from tests.support.postgres import Postgres
from tests.support.stored import Responses, code_of, in_general, sample, story
from tests.support.templates import SCHEMA, with_template

TENANTS = [
    {"name": "ours", "keys": ["ours"]},
    {"name": "theirs", "keys": ["theirs"], "max_open_requests": 1},
    {"name": "hoarder", "keys": ["hoarder"]},
]
RESUMABLE = {"Kvbaton-Resumable": "true"}  # a client may send it with every request
LONG_TEXT = {"type": "string", "minLength": 300, "maxLength": 300}
LONG_SCHEMA = SCHEMA | {"properties": SCHEMA["properties"] | {"city": LONG_TEXT}}
LONG_CALL = {
    "input": "Weather?",
    "seed": 3,
    "tools": [{"type": "function", "name": "weather", "parameters": LONG_SCHEMA, "strict": True}],
    "tool_choice": {"type": "function", "name": "weather"},
}


@pytest.fixture(scope="module")
def fleet(tiny, tmp_path_factory):
    """`router` lasts for the whole module, and `new_router` starts more."""
    folder = tmp_path_factory.mktemp("background")
    model = with_template(tiny, folder / "model", "hermes")
    (folder / "tenants.yaml").write_text(json.dumps({"tenants": TENANTS}))
    with Postgres() as postgres, Pods(model) as pods:
        url = postgres.new_database()
        workers = [pods.worker(role) for role in ("prefill", "decode")]

        def new_router(*flags, store=url):
            return pods.router(
                workers, f"--tenants={folder}/tenants.yaml", f"--store={store}", *flags
            )

        router = new_router()
        yield SimpleNamespace(
            postgres=postgres,
            url=url,
            router=router,
            client=Responses(router, "ours"),
            new_router=new_router,
        )


@contextlib.contextmanager
def another_router(fleet, *flags, **options):
    router = fleet.new_router(*flags, **options)
    try:
        yield router
    finally:
        router.kill()


def billed(router, tenant="ours"):
    return sample(router, "tenant_tokens_total", tenant=tenant, kind="output")


def undisturbed(fleet, body):
    return in_general(fleet.client.stream(body | {"background": True}).result())


def test_a_background_response_has_the_events_of_a_foreground_one(fleet):
    body = story(300, top_logprobs=1)
    foreground = fleet.client.stream(body).result()
    created = fleet.client.create(body | {"background": True})
    assert (created["status"], created["output"]) == ("in_progress", [])
    refused = fleet.client.post(story(1, previous_response_id=created["id"]))
    assert code_of(refused) == (400, "previous_response_in_progress")
    events = fleet.client.follow(created["id"]).result()
    assert fleet.client.get(created["id"]).json() == events[-1]["response"]
    for after in (0, 7, len(events) - 2, len(events) - 1, 10**12):
        rest = fleet.client.follow(created["id"], starting_after=after).result()
        assert rest == events[after + 1 :]
    for event in events:
        if "response" in event:
            assert event["response"].pop("background") is True
    assert in_general(events) == in_general(foreground)
    assert (
        fleet.client.create(story(1, previous_response_id=created["id"]))["usage"]["input_tokens"]
        > 300
    )


def test_killing_the_owner_changes_no_event(fleet):
    bodies = [story(400, 1, top_logprobs=2), story(400, 2), LONG_CALL]
    del bodies[1]["seed"]
    references = [fleet.client.stream(body | {"background": True}) for body in bodies]
    expected = [in_general(each.result()) for each in references]
    assert_clean(fleet.router)
    before = billed(fleet.router), sample(fleet.router, "background_takeovers_total")
    with another_router(fleet) as owner:
        assert billed(owner) == 0
        followers = [
            Responses(owner, "ours").stream(body | {"background": True}, **RESUMABLE)
            for body in bodies
        ]
        elsewhere = fleet.client.follow(followers[0].reach(1).id)
        for follower in followers:
            follower.reach(20)
    seen = [follower.result() for follower in followers]
    assert all(events[-1]["type"].endswith(".delta") for events in seen)

    sdk = fleet.client.sdk
    whole = []
    for follower, events in zip(followers, seen, strict=True):
        rest = sdk.retrieve(follower.id, stream=True, starting_after=events[-1]["sequence_number"])
        whole.append(events + [event.to_dict(warnings=False) for event in rest])
        assert whole[-1] == fleet.client.follow(follower.id).result()
    assert elsewhere.result() == whole[0]
    assert in_general(whole[0]) == expected[0]
    assert in_general(whole[2]) == expected[2]
    deltas = [event["delta"] for event in whole[1] if event["type"] == "response.output_text.delta"]
    messages = [item for item in whole[1][-1]["response"]["output"] if item["type"] == "message"]
    assert "".join(deltas) == "".join(item["content"][0]["text"] for item in messages)

    num_tokens = sum(events[-1]["response"]["usage"]["output_tokens"] for events in whole)
    wait_for(lambda: billed(fleet.router) == before[0] + num_tokens, 5)
    assert sample(fleet.router, "background_takeovers_total") == before[1] + 3
    assert sample(fleet.router, "restored_tokens_total") >= 3 * 15
    assert_clean(fleet.router)


def test_a_frozen_owner_is_fenced_off_and_a_draining_one_hands_over(fleet):
    body = story(500, 4)
    expected = undisturbed(fleet, body)
    before = billed(fleet.router)
    with another_router(fleet) as owner:
        follower = Responses(owner, "ours").stream(body | {"background": True}).reach(20)
        owner.freeze()
        wait_for(lambda: sample(fleet.router, "background_responses") == 1)
        owner.thaw()
        assert in_general(follower.result()) == expected
        owner.process.expect("handed_over")
        assert billed(owner) == 0

        follower = Responses(owner, "ours").stream(body | {"background": True}).reach(20)
        owner.stop()
        owner.process.expect("handing over 1 background")
        assert in_general(follower.result()) == expected  # its client stays to the end
        assert owner.exit_status() == 0
    wait_for(lambda: billed(fleet.router) == before + 1000, 5)


def test_cancelling_and_deleting_reach_the_owner_and_only_its_tenant_can(fleet):
    with another_router(fleet) as owner:
        there, here = Responses(owner, "theirs"), Responses(fleet.router, "theirs")
        stored = there.create(story(3))
        follower = there.stream(story(8000, background=True)).reach(10)
        assert code_of(there.post(story(1))) == (429, "rate_limit_exceeded")

        stranger = fleet.client
        for response_id in (stored["id"], follower.id):
            refusals = [
                stranger.get(response_id),
                stranger.get(response_id, stream="true"),
                stranger.get(response_id, "/input_items"),
                stranger.cancel(response_id),
                stranger.delete(response_id),
                stranger.post(story(1, previous_response_id=response_id)),
                stranger.post({"input": [{"id": stored["output"][0]["id"]}]}),
                Responses(owner, "wrong").get(response_id),
            ]
            assert [each.status_code for each in refusals] == [404] * 7 + [401]
        assert here.get(stored["id"]).json() == stored

        assert here.sdk.cancel(follower.id).status == "cancelled"
        last = follower.result()[-1]
        assert last["response"] == there.cancel(follower.id).json() == here.get(follower.id).json()
        assert last["sequence_number"] == len(follower.events) - 1
        assert_clean(owner)
        assert 10 < billed(owner, "theirs") < 4000

        follower = there.stream(story(8000, background=True)).reach(10)
        here.delete(follower.id).raise_for_status()
        assert follower.result()[-1]["code"] == "response_not_found"
        assert_clean(owner)


def test_a_resumed_foreground_stream_is_stored_once_under_its_id(fleet):
    first = fleet.client.create(story(3))
    body = story(30, stream=True, previous_response_id=first["id"])
    text = fleet.client.post(body, **RESUMABLE).text.replace(": ping\n", "")
    cursors = re.findall(r"^id: (.*)$", text, re.MULTILINE)
    last = json.loads(text.rpartition("\ndata: ")[2])["response"]
    for is_stored_already in (True, False):
        rest = fleet.client.post(body, **{"Last-Event-ID": cursors[9]}).text.replace(": ping\n", "")
        assert rest.split("\n\n") == text.split("\n\n")[10:]
        assert fleet.client.get(last["id"]).json() == last, is_stored_already
        assert len(fleet.client.get(last["id"], "/input_items").json()["data"]) == 3
        fleet.client.delete(last["id"]).raise_for_status()


def test_a_response_that_cannot_be_continued_fails_and_says_why(fleet):
    with another_router(fleet, '--override-generation-config={"top_p": 0.5}') as owner:
        changed = Responses(owner, "ours").stream(story(3000, background=True)).reach(5)
        deadly = Responses(owner, "ours").stream(story(3000, background=True)).reach(5)
    with fleet.postgres.connect(fleet.url) as database:
        database.execute(
            "UPDATE kvbaton_jobs SET lease_until = 0, num_takeovers = 4 * (response_id = %s)::int",
            [deadly.id],
        )
    for follower, code in ((changed, "cursor_mismatch"), (deadly, "router_crash")):
        events = fleet.client.follow(follower.id).result()
        assert (events[-2]["code"], events[-1]["type"]) == (code, "response.failed")
        assert [event["sequence_number"] for event in events] == list(range(len(events)))
        assert fleet.client.get(follower.id).json()["status"] == "failed"


def assert_only_the_store_is_missed(fleet, router, stored_id):
    client = Responses(router, "ours")
    wait_for(lambda: sample(router, "store_up") == 0)
    assert client.create(story(3, store=False))["status"] == "incomplete"
    headers = {"Authorization": "Bearer ours"}
    httpx.post(
        f"{router.url}/v1/completions", json=request(9, 3), headers=headers
    ).raise_for_status()
    assert httpx.get(f"{router.url}/ready").status_code == 200
    refusals = [
        client.post(story(3)),
        client.post(story(3, stream=True)),
        client.post(story(3, background=True)),
        client.post(story(3, store=False, previous_response_id=stored_id)),
        client.get(stored_id),
    ]
    assert {code_of(each) for each in refusals} == {(503, "store_unavailable")}
    shown = [each.text for each in refusals] + [router.process.log()]
    assert not any("s3cret" in text for text in shown)


def test_a_crashed_database_pauses_the_background_and_loses_nothing(fleet):
    body = story(400, 5, top_logprobs=20)
    expected = undisturbed(fleet, body)
    stored = fleet.client.create(story(3))
    follower = fleet.client.stream(body | {"background": True}).reach(10)
    unacknowledged = fleet.client.stream(story(200)).reach(3)
    fleet.postgres.crash()
    with another_router(fleet) as late:  # it starts all the same
        assert_only_the_store_is_missed(fleet, late, stored["id"])
        assert_only_the_store_is_missed(fleet, fleet.router, stored["id"])
        assert unacknowledged.result()[-2]["code"] == "store_unavailable"
        fleet.postgres.start()
        assert in_general(follower.result()) == expected
        assert Responses(late, "ours").get(stored["id"]).json() == stored
        assert sample(late, "background_takeovers_total") == 0
    assert_clean(fleet.router)


def test_a_frozen_database_delays_only_those_who_need_it(fleet):
    body = story(300, 6)
    expected = undisturbed(fleet, body)
    follower = fleet.client.stream(body | {"background": True}).reach(10)
    fleet.postgres.freeze()
    try:
        assert fleet.client.create(story(3, store=False))["status"] == "incomplete"
        with pytest.raises(openai.InternalServerError, match="the store"):
            fleet.client.sdk.create(input="a", background=True)
    finally:
        fleet.postgres.thaw()
    assert in_general(follower.result()) == expected
    assert_clean(fleet.router)
    with fleet.postgres.connect(fleet.url) as database:
        assert database.execute("SELECT count(*) FROM kvbaton_jobs").fetchone() == (0,)


@pytest.mark.skipif("ISOLATED" not in os.environ, reason="it mounts a small disk")
def test_a_full_database_refuses_new_responses_and_pauses_running_ones(fleet):
    body = story(300, 7, top_logprobs=20)
    expected = undisturbed(fleet, body)
    with (
        fleet.postgres.database_on_small_disk(mib=12) as (url, disk),
        another_router(fleet, store=url) as router,
    ):
        client = Responses(router, "ours")
        stored = client.create(story(3))
        follower = client.stream(body | {"background": True}).reach(3)
        subprocess.run(["dd", "if=/dev/zero", f"of={disk}/filler", "bs=4k"], capture_output=True)
        wait_for(lambda: sample(router, "store_errors_total", kind="full") > 3)
        bulky = story(3, metadata={"a": os.urandom(100_000).hex()})
        for refused in (bulky, bulky | {"background": True}):
            assert code_of(client.post(refused)) == (503, "store_full")
        assert client.create(bulky | {"store": False})["status"] == "incomplete"
        assert client.get(stored["id"]).json() == stored
        assert client.get(follower.id).json()["status"] == "in_progress"
        (disk / "filler").unlink()
        assert in_general(follower.result()) == expected


def test_a_named_sqlite_store_has_quotas_and_expiry(fleet, tmp_path):
    flags = ("--store-max-tenant-mib=1", f"--store-retention-days={7 / 86400}")
    with another_router(fleet, *flags, store=f"sqlite:///{tmp_path}/new/a.db\n") as router:
        hoarder = Responses(router, "hoarder")
        began = time.monotonic()
        first = hoarder.create(story(1, metadata={"a": "x" * 1_100_000}))
        assert hoarder.get(first["id"]).json() == first
        refused = wait_for(lambda: (reply := hoarder.post(story(1))).is_error and reply)
        assert code_of(refused) == (429, "store_quota_exceeded")
        assert hoarder.post(story(1, store=False)).is_success
        assert Responses(router, "ours").post(story(1)).is_success
        wait_for(lambda: hoarder.get(first["id"]).status_code == 404)
        assert time.monotonic() - began >= 7
