"""Several teams on one router and real workers."""

import dataclasses
import hashlib
import json
import re
import string
from types import SimpleNamespace

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.server import wait_for
from tests.support.live import Growth, Stream, assert_clean, request
from tests.support.pods import Pods

ODD_NAME = 'r&d "north" \\ <b>'
TENANTS = [
    {"name": "search", "keys": ["sk-search", f"sha256:{hashlib.sha256(b'sk-hashed').hexdigest()}"]},
    {"name": "partner", "keys": ["sk-partner"], "cache_namespace": "search", "priority": -1},
    {"name": ODD_NAME, "keys": ["sk-odd"]},
    {"name": "few", "keys": ["sk-few"], "max_open_requests": 1},
    {"name": "poor", "keys": ["sk-poor"], "tokens_per_minute": 60},
]


@pytest.fixture(scope="module")
def fleet(tiny, tmp_path_factory):
    path = tmp_path_factory.mktemp("tenants") / "tenants.yaml"
    path.write_text(json.dumps({"tenants": TENANTS}))
    with Pods(tiny) as pods:
        workers = [pods.worker(role, "--max-num-seqs=2") for role in ("prefill", "decode")]
        router = pods.router(workers, f"--tenants={path}", "--log-format=json")
        yield SimpleNamespace(router=router, workers=workers, path=path)


def as_tenant(fleet, key):
    return SimpleNamespace(client=dataclasses.replace(fleet.router.client, api_key=key))


def complete(fleet, key, body):
    return as_tenant(fleet, key).client.complete(body)


def post(fleet, key, route="completions", **body):
    headers = {"Authorization": f"Bearer {key}"}
    return httpx.post(f"{fleet.router.url}/v1/{route}", json=body, headers=headers, timeout=60)


def counted(fleet, tenant):
    text = httpx.get(f"{fleet.router.admin_url}/metrics").text
    families = text_string_to_metric_families(text)
    (family,) = [each for each in families if each.name == "kvbaton_tenant_tokens"]
    return {s.labels["kind"]: s.value for s in family.samples if s.labels["tenant"] == tenant}


def test_tenants_share_cached_prefixes_only_within_a_namespace(fleet):
    def cached(key, **fields):
        usage = complete(fleet, key, request(100, 2, **fields)).usage
        return usage["prompt_tokens_details"]["cached_tokens"]

    assert [cached(key) for key in ("sk-search", "sk-hashed", "sk-partner")] == [0, 96, 96]
    assert [cached("sk-few", cache_salt="search"), cached("sk-few")] == [0, 0]


def test_limits_give_429_with_the_usual_headers(fleet):
    stream = Stream(as_tenant(fleet, "sk-few"), request(9, 300)).reach(1)
    refused = post(fleet, "sk-few", prompt="a")
    assert (refused.status_code, refused.json()["error"]["code"]) == (429, "rate_limit_exceeded")
    assert refused.headers["x-ratelimit-remaining-requests"] == "0"
    assert int(refused.headers["retry-after"]) > 0
    first = post(fleet, "sk-poor", **request(20, 200), stream=True)
    assert first.headers["x-ratelimit-remaining-tokens"] == "40"
    second = post(fleet, "sk-poor", prompt="a")
    assert (second.status_code, second.headers["x-ratelimit-limit-tokens"]) == (429, "60")
    assert 100 < int(second.headers["retry-after"]) <= 162
    assert stream.result().error is None
    wait_for(lambda: post(fleet, "sk-few", prompt="a").is_success)


def test_urgent_work_takes_a_batchs_slots_and_the_batch_resumes_with_the_same_tokens(
    fleet, assert_exact
):
    growth, tenant = Growth(fleet.router), as_tenant(fleet, "sk-partner")
    batch = [Stream(tenant, request(20, 500, seed, service_tier="flex")) for seed in range(4)]
    for stream in batch:
        stream.reach(5)
    urgent = Stream(tenant, request(30, 10, priority=-7))
    assert_exact(urgent)
    assert not any(stream.done for stream in batch)
    assert growth["preemptions"] > 0
    assert_exact(*batch)
    for key, tier in (("sk-partner", "priority"), ("sk-search", "default")):
        answer = post(
            fleet, key, "responses", input="a", max_output_tokens=2, service_tier="priority"
        )
        assert answer.json()["service_tier"] == tier
    assert_clean(fleet.router)


def test_counted_usage_is_what_clients_saw_through_a_failover(fleet):
    tenant, growth = as_tenant(fleet, "sk-odd"), Growth(fleet.router)
    streams = [Stream(tenant, request(100, 300, n=2)).reach(20)]
    fleet.workers[1].kill()
    streams += [Stream(tenant, request(100, 200, stop=list(string.ascii_letters), seed=0))]
    usages = [stream.result().usage for stream in streams]
    usages.append(post(fleet, "sk-odd", prompt=["a", "bc"], max_tokens=3).json()["usage"])
    assert post(fleet, "sk-odd", prompt="a", max_tokens=10**6).status_code == 400
    assert growth["failovers"] > 0
    assert usages[1]["completion_tokens"] < 200
    expected = {
        "prompt": sum(each["prompt_tokens"] for each in usages),
        "cached": sum(each["prompt_tokens_details"]["cached_tokens"] for each in usages),
        "output": sum(each["completion_tokens"] for each in usages),
    }
    assert expected["cached"] > 0
    wait_for(lambda: counted(fleet, ODD_NAME) == expected, 10)

    def logged():
        lines = map(json.loads, re.findall(r"^\{.*\}$", fleet.router.process.log(), re.M))
        own = [line for line in lines if line.get("tenant") == ODD_NAME]
        return {kind: sum(line[f"{kind}_tokens"] for line in own) for kind in expected}

    wait_for(lambda: logged() == expected, 10)


def test_a_key_is_rotated_under_a_stream_and_no_key_is_ever_shown(fleet, assert_exact):
    stream = Stream(as_tenant(fleet, "sk-search"), request(9, 600)).reach(1)
    fleet.path.write_text("tenants:\n- name: search\n  keys: [sk-rotated]\n")
    wait_for(lambda: post(fleet, "sk-rotated", prompt="a", max_tokens=1).is_success)
    refused = post(fleet, "sk-search", prompt="a")
    assert refused.status_code == 401
    fleet.path.write_text("tenants:\n- name: search\n  keys: [sk-newer, *sk-broken]\n")
    fleet.router.process.expect("keeping the last good version.*line 3")
    assert fleet.router.metric("router_config_faults") == 1
    assert post(fleet, "sk-rotated", prompt="a", max_tokens=1).is_success
    assert_exact(stream)
    shown = [refused.text, httpx.get(f"{fleet.router.admin_url}/metrics").text]
    shown += [pod.process.log() for pod in (fleet.router, *fleet.workers)]
    assert "sk-" not in "".join(shown)
    fleet.router.restart()
    assert fleet.router.exit_status() == 1
    assert "not valid YAML at line 3" in fleet.router.process.log()
    assert "sk-" not in fleet.router.process.log()
