"""Slots, full workers, long queues and the router's memory, with real processes."""

import socket
import time

import httpx
import psutil

from benchmarks.server import wait_for
from tests.support.live import Stream, assert_clean, post, request
from tests.support.tap import Tap

B = 16
PROMPTS_AT_ONCE = "--token-gap-target=60"  # or a slow step takes only one beside its streams


def choices(prompts, n, max_tokens):
    return request(5, max_tokens, logprobs=None) | {"prompt": [[9] * 20] * prompts, "n": n}


def test_a_stream_past_decodes_slots_goes_on_from_prefill(pods, assert_exact):
    prefill, decode = pods.worker("prefill"), pods.worker("decode", "--max-num-seqs=2")
    router = pods.router([prefill, decode])
    with post(router, request(9, 8000, n=1)), post(router, request(9, 8000, 1)):
        wait_for(lambda: decode.metric("kv_transfers_total") == 2)
        third = Stream(router, request(9, 1200, 2)).reach(30)
        assert (decode.metric("sequences_running"), decode.metric("sequences_waiting")) == (2, 0)
    assert_exact(third)
    assert decode.metric("kv_transfers_total") == 3
    assert router.total("recomputed_tokens_total") == 0


def test_more_slots_than_the_default_all_run_at_once(pods):
    worker = pods.worker("mixed", "--max-num-seqs=400", PROMPTS_AT_ONCE, step_s=0.2)
    router = pods.router([worker])
    with post(router, choices(3, 100, 50)), post(router, choices(1, 100, 50)):
        wait_for(lambda: worker.metric("sequences_running") == 400)


def test_what_two_routers_admit_past_a_workers_limit_is_served(pods):
    worker = pods.worker("mixed", PROMPTS_AT_ONCE, step_s=0.05)
    taps = [Tap(worker), Tap(worker)]
    routers = [pods.router([tap], "--worker-timeout=0.5") for tap in taps]

    def admitted():
        return sum(router.admin.metrics()["router_sequences"] for router in routers)

    streams = [Stream(router, choices(1, 128, 70)) for router in routers]  # they take every slot
    wait_for(lambda: worker.metric("sequences_running") == 256)
    with taps[0].feigning_life(), taps[1].feigning_life():
        worker.freeze()  # so that neither router hears of the other's sequences
        streams += [Stream(router, choices(1, 128, 1)) for router in routers for _ in range(19)]
        wait_for(lambda: admitted() == 5120)
        worker.thaw()
    assert {stream.result().error for stream in streams} == {None}
    assert_clean(routers[0])


def test_a_request_that_only_a_dead_worker_fits_shuts_nobody_out(pods):
    large = pods.worker("mixed", "--max-batch-tokens=16", step_s=1)
    small = pods.worker("mixed", f"--kv-cache-tokens={4 * B}")
    router = pods.router([large, small], "--max-queue-wait=0.3")
    with post(router, request(20 * B, 5)), post(router, request(20 * B, 5, 1)):
        wait_for(lambda: large.metric("sequences_waiting"))
        large.kill()
        time.sleep(1)
        assert router.client.complete(request(5, 5)).error is None


def test_a_request_with_1024_choices_shuts_nobody_out_and_finishes(pods, assert_exact):
    router = pods.router(
        [pods.worker("mixed", PROMPTS_AT_ONCE, step_s=0.1)], "--max-queue-wait=1.5"
    )
    many = Stream(router, choices(8, 128, 12)).reach(1)
    time.sleep(1.5)
    assert_exact(Stream(router, request(5, 5)))
    assert not many.done
    assert_exact(many)


def test_the_router_keeps_no_logprobs_that_it_has_delivered_or_cannot_deliver(pods):
    worker = pods.worker("mixed", "--kv-cache-tokens=131072", step_s=0)
    router = pods.router([worker])
    process = psutil.Process(router.process.popen.pid)
    body = request(5, 800, n=128, logprobs=20, stream=True)  # 240 MB, if all were kept
    before, peak, tail = process.memory_info().rss, 0, b""
    with post(router, body) as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 20)
        wait_for(lambda: router.total("generated_tokens_total"))
        wait_for(lambda: not worker.metric("sequences_running"), 120)  # with nothing read
        assert router.total("generated_tokens_total") < 128 * 400
        while b"[DONE]" not in tail:
            data = connection.recv(1 << 20)
            assert data
            tail, peak = (tail + data)[-600:], max(peak, process.memory_info().rss)
    assert b"error" not in tail
    assert router.total("generated_tokens_total") == 128 * 800
    assert peak - before < 120 << 20


def test_a_reply_that_would_have_to_be_kept_whole_counts_at_admission(pods):
    router = pods.router([pods.worker("mixed")])
    url, body = f"{router.url}/v1/completions", request(5, 1000, n=128, logprobs=20)
    too_large = httpx.post(url, json=body | {"max_tokens": 8000}, timeout=10)
    assert (too_large.status_code, too_large.json()["error"]["code"]) == (400, "reply_too_large")
    with post(router, body), post(router, body):
        wait_for(lambda: router.admin.metrics()["router_sequences"] == 256)
        assert "the open replies need" in httpx.post(url, json=body).json()["error"]["message"]
        with post(router, request(5, 1000)):
            wait_for(lambda: router.admin.metrics()["router_sequences"] == 257)
    assert_clean(router, 30)
    with post(router, body):
        wait_for(lambda: router.admin.metrics()["router_sequences"] == 128)
