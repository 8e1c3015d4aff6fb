"""A real Prometheus watches real processes under load and faults."""

import contextlib
import re

import httpx

from benchmarks.server import wait_for
from tests.support.live import Stream, assert_clean, post, request
from tests.support.prometheus import CHART, Prometheus


def target(role, pod):
    labels = {"namespace": "llm", "release": "demo", "role": role, "pod": pod.address}
    return {"targets": [pod.admin_url.removeprefix("http://")], "labels": labels}


def test_every_panel_has_series_and_the_counters_agree_with_the_clients(pods, tmp_path):
    prefill, decoders = pods.worker("prefill"), [pods.worker("decode") for _ in range(3)]
    router = pods.router([prefill, *decoders], "--token-gap-target=60", "--first-token-target=60")
    targets = [target("router", router), target("prefill", prefill)]
    job = {"static_configs": targets + [target("decode", each) for each in decoders]}
    with contextlib.closing(Prometheus(tmp_path, job, 1)) as prometheus:

        def scraped(query):
            return wait_for(lambda: prometheus.value(query), 30)

        scraped("count(kvbaton_worker_state{state='ready'} == 1) == 4")
        scraped("kvbaton_router_requests + 1")
        streams = [Stream(router, request(100, 1500, seed)) for seed in range(6)]
        for stream in streams:
            stream.reach(20)
        decoders[0].stop()
        assert decoders[0].exit_status() == 0
        decoders[1].kill()
        streams += [Stream(router, request(100, 5, seed)) for seed in range(3)]  # cached
        results = [stream.result() for stream in streams]
        assert [result.error for result in results] == [None] * 9
        for body in ({"prompt": []}, {"prompt": "a", "model": "other"}):
            assert httpx.post(f"{router.url}/v1/completions", json=body).is_client_error
        assert_clean(router)
        scraped("sum(kvbaton_requests_total) == 11")

        output = sum(len(result.choices[0].tokens) for result in results)
        cached = sum(result.usage["prompt_tokens_details"]["cached_tokens"] for result in results)
        handoffs = 9 + router.metric("failovers_total")  # each goes through prefill again
        expected = {
            "requests_total{outcome='ok'}": 9,
            "request_targets_total{verdict='met'}": 9,
            "request_targets_total": 9,
            "request_errors_total{cause='invalid'}": 2,
            "request_errors_total": 2,
            "prompt_tokens_total": 900,
            "cached_prompt_tokens_total": cached,
            "generated_tokens_total": output,
            "queue_seconds_count": 9,
            "first_token_seconds_count": 9,
            "token_gap_seconds_count": output - 9,
            "request_seconds_count": 9,
            "handoffs_total": handoffs,
            "move_pause_seconds_count{kind='handoff'}": handoffs,
        }
        assert {name: prometheus.value(f"kvbaton_{name}") for name in expected} == expected
        assert cached == 3 * 96
        for counter in ("migrations_total", "failovers_total", "kv_transfer_bytes_total"):
            assert prometheus.value(f"kvbaton_{counter}") > 0
        assert prometheus.value("kvbaton_kv_read_seconds_count{transport='tcp'}") > 0
        # A client's wait holds the router's. Their clocks are the same.
        waits = [result.choices[0].times[0] - result.sent_at for result in results]
        whole = [result.choices[0].times[-1] - result.sent_at for result in results]
        first_s, gaps_s = (
            prometheus.value(f"kvbaton_{name}_seconds_sum") for name in ("first_token", "token_gap")
        )
        assert 0 < prometheus.value("kvbaton_queue_seconds_sum") < first_s <= sum(waits)
        assert sum(whole) / 2 < first_s + gaps_s <= sum(whole)

        with post(router, request(9, 8000, stream=True)):
            wait_for(lambda: router.metric("router_sequences_running"))
            router.stop()
            scraped("kvbaton_drain_seconds{role='router'}")
        # The cluster's tests check the controller's queries, and test_audits.py a mismatch's.
        elsewhere = re.compile("kvbaton_controller_|kvbaton_audit_mismatch_info")
        empty = prometheus.empty_panels("llm", "demo")
        assert [query for query in empty if not elsewhere.search(query)] == []
        assert prometheus.empty_panels("llm", "another") != empty
        in_alerts = re.findall(r"kvbaton_\w+", (CHART / "alerts.yaml").read_text())
        in_alerts = {*in_alerts, "process_start_time_seconds"}
        in_alerts -= {"kvbaton_controller_leader", "kvbaton_audit_mismatch_info"}
        assert in_alerts <= set(prometheus.get("label/__name__/values"))
