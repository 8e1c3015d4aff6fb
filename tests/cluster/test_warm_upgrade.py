"""A conversation stays warm through an upgrade that replaces every pod."""

import contextlib
import secrets

import httpx
from prometheus_client.parser import text_string_to_metric_families

from tests.cluster.release import ADMIN_PORTS, STATE, VALUES, WORKER, Release, claim, until
from tests.support.live import assert_same, request

SMALL = {"requests": {"cpu": "10m"}}
CONTEXT_TOKENS = 768  # whole blocks, and well within the half of a pool that a drain leaves


@contextlib.contextmanager
def own_release(name, namespace, prefix_cache):
    """One worker of each role, whose pools hold nothing from other tests."""
    release = Release(name, namespace)
    release.install({
        "model": VALUES["model"],
        "prefixCache": prefix_cache,
        "workers": {"args": ["--kv-cache-tokens=4096"]},
        "router": VALUES["router"] | {"replicas": 1, "resources": SMALL},
        "prefill": WORKER | {"resources": SMALL},
        "decode": WORKER | {"resources": SMALL},
        "controller": {"resources": SMALL},
    })  # fmt: skip
    try:
        release.settle()
        yield release
    finally:
        release.describe()
        release.helm("uninstall", "--wait")
        until(lambda: not release.pods(), 90)


def cached_tokens(result):
    assert result.error is None
    return result.usage["prompt_tokens_details"]["cached_tokens"]


def fetched_tokens(release, tier):
    """By the workers that run now."""
    total = 0
    for pod in release.pods("prefill", "decode"):
        text = httpx.get(f"http://{pod.ip}:{ADMIN_PORTS[pod.role]}/metrics").text
        for family in text_string_to_metric_families(text):
            for sample in family.samples:
                if sample.name == "kvbaton_prefix_fetched_tokens_total":
                    total += sample.value if sample.labels["tier"] == tier else 0
    return total


def assert_warm_through_an_upgrade(release):
    first_turn = request(CONTEXT_TOKENS, 48, cache_salt=secrets.token_hex(8))
    reply = release.client.complete(first_turn)
    assert cached_tokens(reply) == 0

    old = {pod.name for pod in release.pods()}
    release.upgrade({"drain": {"timeoutSeconds": 500}})  # every pod has it in a variable
    release.settle()
    assert not old & {pod.name for pod in release.pods()}

    question = request(20, 1)["prompt"]
    second_turn = first_turn | {"prompt": first_turn["prompt"] + reply.choices[0].tokens + question}
    warm = release.client.complete(second_turn)
    cold = release.client.complete(second_turn | {"cache_salt": secrets.token_hex(8)})
    print(cached_tokens(warm), "of", len(second_turn["prompt"]), "tokens were cached")
    assert cached_tokens(warm) >= CONTEXT_TOKENS
    assert cached_tokens(cold) == 0
    assert_same(warm, cold)


def test_a_shared_disk_keeps_a_conversation_warm(namespace):
    (folder := STATE / "kv-offload").mkdir(exist_ok=True)
    claim(namespace, "kv-offload", folder)
    disk = {"volume": {"persistentVolumeClaim": {"claimName": "kv-offload"}}, "sizeGiB": 0.5}
    # Or else the old workers would leave the prefix to the new ones, and no disk would be read.
    with own_release("disk", namespace, {"disk": disk, "fetchFromPeers": False}) as release:
        assert_warm_through_an_upgrade(release)
        assert fetched_tokens(release, "disk") >= CONTEXT_TOKENS


def test_with_no_tier_draining_workers_leave_a_conversation_to_their_peers(namespace):
    with own_release("peers", namespace, {}) as release:
        assert_warm_through_an_upgrade(release)
