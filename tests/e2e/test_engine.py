"""A full pool, releases and chunking, between real processes over NIXL."""

import random

import httpx
import pytest

from benchmarks.server import wait_for
from tests.support.forking import ForkedServer
from tests.support.live import Growth, Stream, assert_clean, post, request

B = 16


@pytest.mark.parametrize("roles", [["mixed"], ["prefill", "decode"]], ids="+".join)
def test_a_full_pool_preempts_and_every_reply_is_unchanged(pods, plain, assert_exact, roles):
    router = pods.router([pods.worker(role, f"--kv-cache-tokens={8 * B}") for role in roles])
    growth = Growth(router)
    streams = [Stream(router, request(B, 5 * B, seed)) for seed in range(3)]
    body = request(B, 5 * B, 3)
    whole, expected = (
        httpx.post(f"{front.url}/v1/completions", json=body, timeout=60).json()
        for front in (router, plain)
    )
    assert (whole["choices"], whole["usage"]) == (expected["choices"], expected["usage"])
    assert_exact(*streams)
    assert growth["preemptions"] > 0
    assert 0 < growth["recomputed_tokens"] <= 3 * 6 * B
    assert (growth["kv_transfer_bytes"] > 0) == (len(roles) == 2)
    assert_clean(router)

    assert router.client.complete(request(B, 7 * B)).error is None
    refused = router.client.complete(request(B, 7 * B + 1))
    assert refused.status == 400
    assert "KV pool (--kv-cache-tokens) holds 128 tokens" in refused.error


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_leaves_in_any_state_leaves_nothing_behind(pods, stream):
    prefill = pods.worker("prefill", "--max-batch-tokens=8", "--kv-cache-tokens=8192")
    decode = pods.worker("decode", "--kv-cache-tokens=8192")
    router = pods.router([prefill, decode], "--api-key=key")
    growth = Growth(router)
    states = {
        "queued": ([(4000, 4000)] * 3, lambda: prefill.metric("sequences_waiting")),
        "mid-chunk": ([(4000, 4000)], lambda: decode.metric("sequences_running")),
        "decoding": ([(9, 8000)], lambda: decode.metric("runner_sequences")),
        "several choices": ([(9, 2000)], lambda: decode.metric("runner_sequences") == 3),
    }
    for seed, (state, (sizes, reached)) in enumerate(list(states.items()) * 3):
        n = 3 if state == "several choices" else 1
        bodies = [request(*size, 3 * seed + i, stream=stream, n=n) for i, size in enumerate(sizes)]
        steps = growth["steps"]
        connections = [post(router, body) for body in bodies]
        wait_for(reached)
        for connection in connections:
            connection.close()
        assert_clean(router)
        assert growth["steps"] - steps < 450, f"it ran on when {state}"
    assert growth["kv_transfer_bytes"] > 0
    assert httpx.get(f"{router.admin_url}/metrics").text.count('outcome="cancelled"} 18.0') == 1


def test_adaptive_placement_and_speculation_change_no_token(tiny, assert_exact):
    with ForkedServer(tiny, "--placement=adaptive", "--speculative-tokens=4") as server:
        few = {"logit_bias": {"7": 30, "8": 30}, "frequency_penalty": 0}
        growth, streams = Growth(server), []
        for length in (20, 300):
            streams.append(Stream(server, request(length, 100, **few)))
            assert_exact(streams[-1])
        history = streams[1].body["prompt"] + streams[1].result().choices[0].tokens
        assert_exact(turn := Stream(server, request(1, 5) | {"prompt": [*history, 5, 6]}))
        assert turn.result().usage["prompt_tokens_details"]["cached_tokens"] == 384
        growth.assert_moved(1)
        assert growth["accepted_draft_tokens"] > 10
        assert_clean(server)


def test_a_finished_request_is_released_without_more_traffic(split):
    growth = Growth(split)
    for max_tokens in range(1, 21):
        assert split.client.complete(request(20, max_tokens, seed=max_tokens)).error is None
        assert_clean(split)
    growth.assert_moved(19)  # a request for one token has nothing to hand on


@pytest.mark.parametrize("overlap", ["--overlap", "--no-overlap"])
@pytest.mark.parametrize("roles", [["--mixed=1"], []], ids=["mixed", "split"])
def test_unfinished_chunks_beside_decodes_change_nothing(tiny, assert_exact, roles, overlap):
    c = 20
    lengths = random.Random(0).sample([c - 1, c, c + 1, 2 * c, 3 * c + 1] * 4, 20)
    with ForkedServer(tiny, *roles, overlap, f"--max-batch-tokens={c}") as server:
        growth = Growth(server)
        streams = [Stream(server, request(n, 60, seed)) for seed, n in enumerate(lengths)]
        post(server, request(3 * c + 1, 60, 99)).close()
        assert_exact(*streams)
        assert_clean(server)
        assert growth["recomputed_tokens"] == 0
        assert roles or growth["kv_transfers"] >= 20
