"""Links that break, clog or lead to the wrong worker, and waves of kills, with real processes."""

import shutil
import time
from itertools import pairwise

import httpx

from benchmarks.server import wait_for
from tests.support.live import Growth, Stream, assert_clean, request
from tests.support.tap import Tap
from tests.support.tiny_model import save_model

B = 16


def load(router):
    return sum(worker["running"] + worker["waiting"] for worker in router.workers())


def test_records_of_300_mb_fail_over_once_each(pods, assert_exact):
    slow, spare = pods.worker("mixed", step_s=2), pods.worker("mixed", step_s=0)
    spare.freeze()
    router = pods.router([slow], more=[spare])
    schema = {"type": "string", "pattern": "^[a-z]{500}$", "description": "x" * 490_000}
    output = {"type": "json_schema", "json_schema": {"name": "long", "schema": schema}}
    body = {"prompt": "a", "n": 30, "max_tokens": 60, "response_format": output, "seed": 1}
    plain = Stream(router, request(9, 100)).reach(1)
    streams = []
    for count in range(1, 21):
        streams.append(Stream(router, body))
        wait_for(lambda count=count: load(router) > 30 * count)
    slow.kill()
    spare.thaw()
    assert_exact(plain, streams[0])
    assert all(stream.result().choices == streams[0].result().choices for stream in streams)
    assert router.total("failovers_total") == 601
    assert router.process.log().count("lost mixed") == 1


def test_a_long_prompt_outlives_a_relay_that_keeps_dropping_its_link(pods, assert_exact):
    worker = pods.worker("mixed", "--max-batch-tokens=64", step_s=0.05)
    tap = Tap(worker)
    router = pods.router([tap])
    stream = Stream(router, request(6000, 5))
    for _ in range(4):
        computed = worker.metric("computed_tokens_total")
        wait_for(lambda before=computed: worker.metric("computed_tokens_total") > before + 200)
        assert stream.tokens == 0
        tap.drop()
    assert_exact(stream)
    assert router.total("failovers_total") == 4
    assert worker.metric("prefix_cache_hit_tokens_total") > 4 * 200
    assert_clean(router)


def test_a_wave_of_kills_fails_no_stream(pods, assert_exact):
    """Each worker joins just in time to take the streams, and dies in their first step."""
    workers = [pods.worker("mixed", step_s=step_s) for step_s in (0.2, 5, 5, 0)]
    for worker in workers[1:]:
        worker.process.expect("is ready")
        worker.freeze()
    router = pods.router(workers[:1], more=workers[1:])
    streams = [Stream(router, request(9, 40, seed)) for seed in range(64)]
    wait_for(lambda: all(stream.tokens for stream in streams))
    for dying, joining in pairwise(workers):
        joining.thaw()
        router.wait_for_workers(2)
        time.sleep(0.5)
        dying.kill()
        router.wait_for_workers(1)
    assert_exact(*streams)
    assert_clean(router)


def test_a_message_that_a_worker_cannot_read_fails_one_request(pods, assert_exact):
    worker = pods.worker("mixed")
    tap = Tap(worker)
    router = pods.router([tap])
    neighbour = Stream(router, request(9, 400)).reach(3)
    tap.replace(b"\xa5top_k\x28", b"\xa5top_k\xc3")  # 40 becomes true
    garbled = Stream(router, request(9, 5, top_k=40))
    wait_for(lambda: garbled.done or router.total("failovers_total"))
    assert router.total("failovers_total") == 0
    assert "the worker cannot read a message about this request" in garbled.result().error
    assert_exact(neighbour)


def test_a_router_whose_clock_is_ahead_keeps_its_place_in_line(pods):
    worker = pods.worker("mixed", f"--kv-cache-tokens={20 * B}", step_s=0.01)
    true, ahead = pods.router([worker]), pods.faulty_router(worker, CLOCK_AHEAD_S="60")
    in_order = []

    def admitted():
        return sum(each.admin.metrics()["prompt_tokens_total"] for each in (true, ahead)) / (12 * B)

    for seed, router in enumerate([true, ahead, true, true]):
        in_order.append(Stream(router, request(12 * B, 7 * B, seed)))
        wait_for(lambda: admitted() == len(in_order))
        # A deadline includes an estimate of the prefill's time, which moves by some milliseconds.
        wait_for(lambda: in_order[0].tokens >= 5)
        time.sleep(0.25)
    starts = [stream.result().choices[0].times[0] for stream in in_order]
    assert starts == sorted(starts)
    assert 59 < ahead.admin.metrics()["router_clock_skew_seconds"] < 61
    assert abs(true.admin.metrics()["router_clock_skew_seconds"]) < 1
    assert "60 s ahead of the workers'" in ahead.process.log()


def test_a_fault_in_telemetry_ends_no_stream(pods, assert_exact):
    router = pods.faulty_router(pods.worker("mixed"), BROKEN_TELEMETRY="1")
    assert_exact(Stream(router, request(9, 50)), Stream(router, request(9, 50, 1)))
    assert router.process.log().count("ZeroDivisionError") == 1


def test_hanging_reads_open_a_breaker_that_closes_when_they_end(pods, assert_exact, tmp_path):
    flag = tmp_path / "hang"
    source = pods.worker("prefill")
    destination = pods.worker("decode", "--transfer-timeout=1", HANG_READS_WHILE=str(flag))
    router = pods.router([source, destination])
    flag.touch()
    assert_exact(Stream(router, request(3 * B, 20)))
    assert destination.metric("kv_transfer_failures_total") == 1

    for seed in range(1, 6):
        assert_exact(Stream(router, request(3 * B, 20, seed)))
    assert destination.metric("kv_transfer_failures_total") == 1, "another request waited"
    assert router.admin.metrics()["router_transfer_breakers_open"] == 1
    assert router.workers("decode")[0]["unreadable_sources"] == [router.workers("prefill")[0]["id"]]

    def has_closed():
        assert router.client.complete(request(3 * B, 40, time.time_ns())).error is None
        return not router.admin.metrics()["router_transfer_breakers_open"]

    flag.unlink()
    wait_for(has_closed)
    growth = Growth(router)
    assert_exact(Stream(router, request(3 * B, 20, 9)))
    growth.assert_moved(1)
    assert router.admin.metrics()["transfer_breaker_trips_total"] == 1


def test_another_model_is_refused_and_a_copy_or_a_revision_serves(pods, tiny, tmp_path):
    copy = shutil.copytree(tiny, tmp_path / "copy")
    tuned = save_model(tmp_path / "tuned", seed=1)
    ours, foreign = pods.worker("mixed", model=copy), pods.worker("mixed", model=tuned)
    revision = pods.worker("mixed", model=tuned, KVBATON_SERVED_MODEL_NAME="chat")
    router = pods.router([ours, revision], "--served-model-name=chat", more=[foreign])
    router.process.expect(f"not using {foreign.address}: .* holds the model '{tuned}'", 30)
    fingerprints = {worker["address"]: worker["fingerprint"] for worker in router.workers()}
    assert fingerprints.keys() == {ours.address, revision.address}

    def reply(route, **body):
        return httpx.post(f"{router.url}/v1/{route}", json=body | {"temperature": 0}, timeout=60)

    for leaving, serving in ((revision, ours), (ours, revision)):
        revision.thaw()
        router.wait_for_workers(2)
        leaving.freeze()
        router.wait_for_workers(1)
        wanted = fingerprints[serving.address]
        chat = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 3}
        assert reply("completions", prompt="a").json()["system_fingerprint"] == wanted
        assert reply("chat/completions", **chat).json()["system_fingerprint"] == wanted
        assert (
            reply("responses", input="a", max_output_tokens=16).json()["system_fingerprint"]
            == wanted
        )
        chunks = reply("chat/completions", **chat, stream=True).text
        assert chunks.count(f'"system_fingerprint":"{wanted}"') == chunks.count("data: {") > 0
    assert len(set(fingerprints.values())) == 2
