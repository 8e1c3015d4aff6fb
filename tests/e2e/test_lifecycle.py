"""Drain, failover, probes and overload, with real processes."""

import os
import subprocess
import time

import httpx
import pytest

from benchmarks.server import KVBATON, Server, wait_for
from tests.support.faulty_worker import CRASH, CRAWL, HANG
from tests.support.live import Growth, Stream, assert_clean, request
from tests.support.tap import Tap

B = 16


def probe(url):
    return httpx.get(url).status_code


def long_streams(router, count=20, tokens=500):
    streams = [Stream(router, request(10 + 7 * seed, tokens, seed)) for seed in range(count)]
    return [stream.reach(5) for stream in streams]


def test_a_terminated_decode_worker_hands_its_streams_on_and_exits_0(pods, assert_exact):
    prefill, leaving, staying = (pods.worker(role) for role in ("prefill", "decode", "decode"))
    router = pods.router([prefill, leaving, staying])
    streams = long_streams(router)
    held, moved = leaving.metric("sequences_running"), staying.metric("kv_transfer_bytes_total")
    leaving.stop()
    leaving.stop()
    assert leaving.exit_status() == 0
    assert_exact(*streams)
    assert router.total("migrations_total") == held > 0
    assert staying.metric("kv_transfer_bytes_total") > moved
    assert router.total("recomputed_tokens_total") + router.total("failovers_total") == 0
    assert_clean(router)


def test_a_terminated_prefill_worker_stays_until_its_kv_is_read(pods, assert_exact):
    prefill, decode = pods.worker("prefill", "--max-batch-tokens=16"), pods.worker("decode")
    tap = Tap(decode)
    router = pods.router([prefill, tap])
    probes = []

    def terminate_before_the_read():
        prefill.stop()
        wait_for(lambda: probe(f"{prefill.admin_url}/ready") == 503)
        time.sleep(1)
        probes.append(probe(f"{prefill.admin_url}/health"))

    tap.on(terminate_before_the_read, "Lease", final=True)
    streams = [Stream(router, request(100, 20, seed)) for seed in range(20)]
    assert_exact(*streams)
    assert prefill.exit_status() == 0
    assert probes == [200]
    assert decode.metric("kv_transfer_bytes_total") > 0
    assert decode.metric("kv_transfer_failures_total") + router.total("failovers_total") == 0
    assert decode.metric("recomputed_tokens_total") == 0
    assert_clean(router)


def test_everything_terminated_at_once_still_finishes_every_stream(pods, assert_exact):
    workers = [pods.worker("prefill"), pods.worker("decode")]
    router = pods.router(workers)
    streams = long_streams(router)
    assert router.total("kv_transfers_total") == 20
    for pod in (*workers, router, router):
        pod.stop()
    wait_for(lambda: probe(f"{router.url}/ready") == 503)
    assert probe(f"{router.url}/health") == 200
    late = router.client.complete(request(5, 5))
    assert late.status == 503
    assert late.retry_after
    assert_exact(*streams)
    assert [pod.exit_status() for pod in (*workers, router)] == [0, 0, 0]


def test_a_drained_worker_stays_until_a_slow_router_has_its_last_tokens(pods, assert_exact):
    worker = pods.worker("mixed", step_s=0.01)
    router = pods.router([worker], "--worker-timeout=1")
    streams = [Stream(router, request(9, 300, seed, logprobs=20)) for seed in range(8)]
    wait_for(lambda: all(stream.tokens for stream in streams))
    worker.stop()
    router.freeze()
    worker.process.expect("has drained")
    time.sleep(1)
    router.thaw()
    assert_exact(*streams)
    assert worker.exit_status() == 0


def test_a_drain_that_runs_out_of_time_ends_streams_with_an_error_event(pods):
    worker, other = pods.worker("mixed", "--drain-timeout=0.5"), pods.worker("mixed")
    routers = [
        pods.router([worker], "--worker-timeout=1"),
        pods.router([other], "--drain-timeout=1"),
    ]
    streams = [Stream(router, request(9, 8000)).reach(5) for router in routers]
    worker.stop()
    routers[1].stop()
    assert streams[0].result().error == "no worker could take this request within 1 s"
    assert streams[1].result().error == "the router stopped before this request ended"
    assert (worker.exit_status(), routers[1].exit_status()) == (1, 0)
    wait_for(lambda: not other.metric("kv_blocks_used"), 5)


def order(pod, token, **query):
    headers = {"Authorization": f"Bearer {token}"}
    return httpx.post(f"{pod.admin_url}/admin/lifecycle", params=query, headers=headers)


def test_an_ordered_drain_avoids_a_worker_that_is_leaving_too(pods, assert_exact):
    first = pods.worker("mixed", KVBATON_POD_UID="first")
    leaving, staying = pods.worker("mixed"), pods.worker("mixed")
    router = pods.router([first, leaving, staying])
    streams = long_streams(router, 12)
    for token, query, status in [
        ("wrong", {"wanted": "draining"}, 401),
        (pods.token, {"wanted": "draining", "pod_uid": "its predecessor"}, 409),
        (pods.token, {"wanted": "gone"}, 400),
    ]:
        assert order(first, token, **query).status_code == status
    report = order(first, pods.token, pod_uid="first").json()
    assert report.pop("usage")["streams"] == 4
    assert report == {"ranks": ["ready"], "load": 4, "leaving": False, "stalled": False}
    assert order(leaving, pods.token, leaving=True).json()["leaving"]
    wait_for(lambda: any(worker["leaving"] for worker in router.workers()))
    order(first, pods.token, wanted="draining")
    assert first.exit_status() == 0
    assert_exact(*streams)
    assert [pod.metric("kv_transfers_total") for pod in (leaving, staying)] == [0, 4]
    assert router.total("recomputed_tokens_total") == 0


def test_an_order_to_stop_does_not_wait_for_the_drain(pods):
    worker = pods.worker("mixed")
    router = pods.router([worker])
    stream = Stream(router, request(9, 8000)).reach(5)
    for pod, status in ((worker, 1), (router, 0)):
        order(pod, pods.token, wanted="draining")
        wait_for(lambda pod=pod: order(pod, pods.token).json()["ranks"] == ["draining"])
        order(pod, pods.token, wanted="stopped")
        assert pod.exit_status() == status
        assert "ordered to stop with 1 " in pod.process.log()
    assert stream.result().error == "the router stopped before this request ended"


def test_streams_wait_for_a_worker_to_return(pods, assert_exact):
    worker = pods.worker("mixed")
    router = pods.router([worker])
    stream = Stream(router, request(40, 300, n=2)).reach(20)
    worker.kill()
    wait_for(lambda: probe(f"{router.url}/ready") == 503)
    assert probe(f"{router.url}/health") == 200
    assert router.client.complete(request(5, 5)).status == 503
    worker.restart()
    assert_exact(stream)
    assert router.total("failovers_total") == 2
    assert worker.metric("recomputed_tokens_total") > 0


def test_a_reply_with_no_limit_fits_every_worker(pods):
    workers = [pods.worker("mixed", f"--kv-cache-tokens={blocks * B}") for blocks in (4, 8)]
    url = f"{pods.router(workers).url}/v1/chat/completions"

    def total_tokens(text, **limit):
        body = {"messages": [{"role": "user", "content": text}], "ignore_eos": True, **limit}
        return httpx.post(url, json=body, timeout=60).json()["usage"]["total_tokens"]

    assert (total_tokens("a"), total_tokens("a" * 4 * B)) == (4 * B, 8 * B)
    assert total_tokens("a", max_tokens=5 * B) > 5 * B


def test_routers_share_workers_and_a_killed_one_leaves_nothing_behind(pods, assert_exact):
    workers = [pods.worker("prefill"), pods.worker("decode")]
    for worker in workers:
        worker.address = f"localhost:{worker.port}"
    doomed, router = pods.router(workers), pods.router(workers)
    growth = Growth(router)
    lost = Stream(doomed, request(40, 8000)).reach(5)
    streams = long_streams(router, 3, 200)
    doomed.kill()
    assert lost.result().error
    assert_exact(*streams)
    growth.assert_moved(4)
    assert_clean(router)


def test_a_stalled_step_fails_the_probes_and_its_streams_go_on_elsewhere(pods, assert_exact):
    stalling, other = pods.worker("mixed", "--stall-timeout=2"), pods.worker("mixed")
    other.freeze()
    router, culprit = pods.router([stalling, other], expect=1), pods.router([stalling])
    stream = Stream(router, request(20, 600)).reach(5)
    Stream(culprit, {"prompt": HANG})
    other.thaw()
    wait_for(lambda: probe(f"{stalling.admin_url}/health") == 503)
    assert probe(f"{stalling.admin_url}/ready") == 503
    router.process.expect("lost mixed-.* no progress")
    assert stalling.exit_status() == 1
    assert_exact(stream)
    assert router.total("failovers_total") == 1


def test_a_long_step_and_a_long_idle_are_not_stalls(pods):
    worker = pods.worker("mixed", "--stall-timeout=1")
    router = pods.router([worker])
    stream = Stream(router, {"prompt": CRAWL, "max_tokens": 1})
    for _ in range(80):
        assert probe(f"{worker.admin_url}/health") == probe(f"{worker.admin_url}/ready") == 200
        time.sleep(0.1)
    assert stream.result().error is None
    assert "lost" not in router.process.log()


def test_a_request_that_crashes_workers_is_failed_and_the_fleet_survives(pods, assert_exact):
    workers = [pods.worker("mixed") for _ in range(4)]
    router = pods.router(workers)
    streams = long_streams(router, 8, 300)
    result = httpx.post(f"{router.url}/v1/completions", json={"prompt": CRASH, "n": 4}, timeout=60)
    assert result.json()["error"]["message"] == "this request crashed a worker that ran it alone"
    assert (result.status_code, result.headers["x-should-retry"]) == (500, "false")
    assert_exact(*streams)
    assert sum(worker.process.popen.poll() is None for worker in workers) == 1
    assert_clean(router)


@pytest.mark.parametrize("limit", ["--max-sequences=3", "--max-queue-wait=0.2"])
def test_overload_gets_429_and_accepted_streams_finish(pods, assert_exact, limit):
    worker = pods.worker("mixed", "--max-num-seqs=1")
    router = pods.router([worker], limit)
    # Their prompts are as short as the newcomer's, or it would pass them and have no long wait.
    streams = [Stream(router, request(5, 14 * B, seed)) for seed in range(3)]
    wait_for(lambda: worker.metric("sequences_waiting") == 2)
    time.sleep(0.3)
    refused = router.client.complete(request(5, 5))
    assert refused.status == 429
    assert refused.retry_after
    assert "overloaded" in refused.error
    assert probe(f"{worker.admin_url}/health") == probe(f"{router.url}/ready") == 200
    assert_exact(*streams)
    assert router.client.complete(request(5, 5)).error is None


def test_a_router_with_the_wrong_token_gets_no_worker(pods):
    worker = pods.worker("mixed")
    router = pods.router([worker], "--api-key=sesame")
    assert router.client.complete(request(5, 5)).status == 401
    key = {"Authorization": "Bearer sesame"}
    assert httpx.post(f"{router.url}/v1/completions", json=request(5, 5), headers=key).is_success
    pods.token = "another"
    stranger = pods.router([worker], expect=0)
    stranger.process.expect("WARNING.*KVBATON_CLUSTER_TOKEN differs")
    assert (stranger.workers(), probe(f"{stranger.url}/ready")) == ([], 503)


def drill(front, *flags):
    ports = (f"--port={front.client.port}", f"--admin-port={front.admin_port}")
    environment = os.environ | {"KVBATON_CLUSTER_TOKEN": front.token}
    command = [*KVBATON, "drill", *ports, *flags]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


@pytest.mark.parametrize("layout", [None, "fp8-block", "awq"])
def test_the_drill_injects_every_fault_and_finds_nothing_wrong(tiny, quantized, layout):
    model = quantized(layout, kv_scales="tensor")[0] if layout else tiny
    narrower = "--kv-dtype=fp8" if layout else "--quantization=int8"
    features = ("--prefill-tp=2", "--speculative-tokens=4", narrower)
    with Server(model, "--prefill=1", "--decode=2", *features) as server:
        growth = Growth(server)
        assert server.client.complete(request(40, 8)).error is None
        growth.assert_moved(1)  # before the faults, which reset workers' counters
        run = drill(server, "--faults=5", "--tokens=400")
        assert run.returncode == 0, run.stdout + run.stderr
        for line in ("streams lost      0", "streams changed   0", "blocks leaked     0"):
            assert line in run.stdout
        for fault in ("kill", "freeze", "pause", "terminate", "drain"):
            assert f": {fault} " in run.stdout
        assert min(server.total("handoffs_total"), server.total("failovers_total")) > 0


def test_the_drill_touches_no_worker_that_serve_did_not_start(pods):
    run = drill(pods.router([pods.worker("mixed")]))
    assert run.returncode == 1
    assert "is not a worker of a `kvbaton serve`" in run.stderr
