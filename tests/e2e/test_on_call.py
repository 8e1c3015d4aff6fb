"""The log line that explains a request, and the metrics under vLLM's names, on two real routers."""

import contextlib
import dataclasses
import json
import re
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.server import wait_for
from kvbaton_cli.tools.admin import status
from tests.support.adapters import save_adapter
from tests.support.live import Growth, Stream, assert_clean, post, request
from tests.support.pods import Pods
from tests.support.programs import program
from tests.support.prometheus import Prometheus

STEP_S = 0.02
MODEL = 'my "model"\\'
KEY = {"Authorization": "Bearer key"}
PHASES = ("queue", "prefill", "transfer", "decode")
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def fleet(tiny, tmp_path_factory):
    """`first` splits every request and logs JSON. `second` has tenants, and logs text."""
    folder = tmp_path_factory.mktemp("on-call")
    save_adapter(tiny, folder / "adapter")
    (folder / "tenants.yaml").write_text("tenants: [{name: team-a, keys: [key]}]")
    flags = [f"--served-model-name={MODEL}", f"--lora-modules=tuned={folder}/adapter"]
    flags += ["--metrics-on-api-port"]
    place = {"KVBATON_POD_NAME": "pod-1", "KVBATON_NODE_NAME": "node-1"}
    with Pods(tiny) as pods:
        prefill = pods.worker("prefill", "--enable-lora", step_s=STEP_S, **place)
        workers = [prefill, pods.worker("decode", "--enable-lora", step_s=STEP_S)]
        first = pods.router(
            workers, *flags, "--api-key=key", "--placement=split", "--log-format=json"
        )
        second = pods.router(workers, *flags, f"--tenants={folder}/tenants.yaml")
        for router in (first, second):
            router.client = dataclasses.replace(router.client, api_key="key")
        yield SimpleNamespace(first=first, second=second, workers=workers)


def ask(router, body, path="/v1/completions", **headers):
    return httpx.post(router.url + path, json=body, headers=KEY | headers, timeout=60)


def lines_with(router, text, count=1):
    def found():
        lines = [line for line in router.process.log().splitlines() if text in line]
        return lines if len(lines) >= count else None

    return wait_for(found, 10)


def explained(router, text):
    (line,) = lines_with(router, text)
    fields = json.loads(line)
    parts = sum(fields[f"{phase}_seconds"] for phase in PHASES)
    assert parts == pytest.approx(fields["seconds"], abs=1e-4)
    return fields


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/completions", request(100, 5, n=2)),
        ("/v1/chat/completions", {"messages": HELLO, "max_tokens": 5, "ignore_eos": True}),
        ("/v1/responses", {"input": "Hello", "max_output_tokens": 16, "temperature": 0}),
    ],
)
def test_the_replys_id_finds_one_line_that_explains_the_request(fleet, path, body):
    router = fleet.first
    ask(router, body, path)
    reply = ask(router, body, path)
    line = explained(router, reply.json()["id"])
    assert (line["request_id"], line["outcome"]) == (reply.headers["x-request-id"], "ok")
    usage = reply.json()["usage"]
    details = usage.get("prompt_tokens_details") or usage["input_tokens_details"]
    assert line["prompt_tokens"] + line["output_tokens"] == usage["total_tokens"]
    assert line["cached_tokens"] == details["cached_tokens"] > 0
    assert line["prefill_seconds"] >= STEP_S
    assert line["transfer_seconds"] > 0
    assert line["decode_seconds"] >= 3 * STEP_S
    (prefill,), (decode,) = router.workers("prefill"), router.workers("decode")
    assert line["workers"] == [
        {"id": prefill["id"], "role": "prefill", "pod": "pod-1", "node": "node-1"},
        {"id": decode["id"], "role": "decode", "pod": None, "node": socket.gethostname()},
    ]
    move = {"kind": "handoff", "source": prefill["id"], "destination": decode["id"], "at_token": 1}
    assert line["moves"] == [move] * body.get("n", 1)


def test_the_text_line_says_the_same(fleet):
    growth = Growth(fleet.second)
    reply = ask(fleet.second, request(2000, 5), **{"X-Request-Id": "gateway-text"})
    growth.assert_moved(1)
    (line,) = lines_with(fleet.second, reply.json()["id"])
    assert line.endswith("(gateway-text)")
    assert "ok, 5 tokens in" in line
    assert "after a prompt of 2000 with 0 cached" in line
    assert re.search(r"prefill-\w+ \(pod pod-1, node node-1\), decode-\w+ \(node ", line)
    assert "handoff at token 1" in line
    assert float(re.search(r"longest gap ([\d.]+) ms", line)[1]) > 0
    total_ms = 1000 * float(re.search(r"tokens in ([\d.]+) s", line)[1])
    parts_ms = [float(re.search(rf"{phase} ([\d.]+) ms", line)[1]) for phase in PHASES]
    assert sum(parts_ms) == pytest.approx(total_ms, abs=6)


def test_two_requests_with_one_gateway_id_do_not_disturb_each_other(fleet):
    bodies = [request(50, 10, seed) for seed in range(2)]
    expected = [ask(fleet.first, body).json()["choices"] for body in bodies]
    with ThreadPoolExecutor() as threads:
        replies = list(
            threads.map(lambda b: ask(fleet.first, b, **{"X-Request-Id": "twice"}), bodies)
        )
    assert [reply.json()["choices"] for reply in replies] == expected
    assert [reply.headers.get_list("x-request-id") for reply in replies] == [["twice"]] * 2
    logged = [json.loads(line)["reply_id"] for line in lines_with(fleet.first, '"twice"', 2)]
    assert sorted(logged) == sorted({reply.json()["id"] for reply in replies})


@pytest.mark.parametrize(
    ("fields", "key", "expected"),
    [
        ({}, "wrong", (401, "unauthorized", "send the API key as a bearer token or in X-Api-Key")),
        ({"model": "s3cret"}, "key", (404, "invalid", "model_not_found")),
        ({"prompt": [5] * 9000}, "key", (400, "invalid", "context_length_exceeded")),
        ({"logit_bias": {"s3cret": 101}}, "key", (400, "invalid", "invalid_logit_bias")),
    ],
)
def test_a_refusal_is_found_by_the_gateways_id(fleet, fields, key, expected):
    headers = {
        "X-Request-Id": f"refused-{next(iter(fields), 'key')}",
        "Authorization": f"Bearer {key}",
    }
    reply = ask(fleet.first, request(5, 5) | fields, **headers)
    assert reply.headers["x-request-id"] == headers["X-Request-Id"]
    line = explained(fleet.first, headers["X-Request-Id"])
    assert (line["status"], line["ending"], line["reason"]) == expected
    assert "s3cret" not in fleet.first.process.log()


def test_a_router_that_reads_a_start_and_its_token_together_logs_the_real_prefill_time(fleet):
    router, (prefill, _) = fleet.first, fleet.workers
    steps = prefill.metric("steps_total")
    prefill.freeze()
    with ThreadPoolExecutor() as threads:
        reply = threads.submit(ask, router, request(30, 3, seed=77))
        try:
            wait_for(lambda: router.metric("router_sequences"))
            router.metric("router_sequences")  # its loop has turned again, and so has sent the Run
            router.freeze()
            prefill.thaw()
            wait_for(lambda: prefill.metric("steps_total") > steps, 10)
        finally:
            prefill.thaw()
            router.thaw()
    assert explained(router, reply.result().json()["id"])["prefill_seconds"] >= STEP_S


def test_workers_show_their_pod_and_node(fleet, capsys, monkeypatch):
    router = fleet.second
    (prefill,) = router.workers("prefill")
    assert (prefill["pod"], prefill["node"]) == ("pod-1", "node-1")
    assert f"{prefill['id']} has joined (pod pod-1, node node-1)" in router.process.log()
    monkeypatch.setenv("KVBATON_CLUSTER_TOKEN", router.token)
    status(router.host, router.admin_port)
    row = next(row for row in capsys.readouterr().out.splitlines() if row.startswith("prefill-"))
    assert row.split()[-2:] == ["pod-1", "node-1"]


def series(url):
    families = text_string_to_metric_families(httpx.get(f"{url}/metrics").text)
    return {sample.name: sample for family in families for sample in family.samples}


def test_an_endpoint_picker_finds_what_it_needs_without_a_key(fleet):
    router, (prefill, _) = fleet.first, fleet.workers
    with post(router, request(500, 5000, stream=True, model="tuned")):
        wait_for(lambda: series(router.url)["vllm:num_requests_running"].value == 1)
        now = series(router.url)
    assert_clean(router)
    assert all(name.startswith("vllm:") for name in now)
    assert now["vllm:num_requests_waiting"].labels == {"engine": "0", "model_name": MODEL}
    assert now["vllm:num_requests_waiting"].value == 0
    cache = now["vllm:cache_config_info"].labels
    assert int(cache["num_gpu_blocks"]) == sum(w["kv_blocks_total"] for w in router.workers())
    adapters = now["vllm:lora_requests_info"].labels
    assert (adapters["running_lora_adapters"], adapters["waiting_lora_adapters"]) == ("tuned", "")
    assert int(adapters["max_lora"]) > 0

    prefill.freeze()
    try:
        stream = Stream(router, request(500, 40, seed=1, model="tuned", n=2))
        wait_for(lambda: series(router.url)["vllm:num_requests_waiting"].value == 2, 3)
        adapters = series(router.url)["vllm:lora_requests_info"].labels
    finally:
        prefill.thaw()
    assert (adapters["running_lora_adapters"], adapters["waiting_lora_adapters"]) == ("", "tuned")
    stream.reach(2)
    blocks = series(router.url)["vllm:kv_cache_usage_perc"].value * int(cache["num_gpu_blocks"])
    assert 500 <= blocks * int(cache["block_size"]) < 4 * 600
    assert stream.result().error is None

    text = httpx.get(f"{fleet.second.url}/metrics").text
    assert "team-a" not in text
    assert "lora" not in text
    assert "vllm:lora_requests_info" in series(fleet.second.admin_url)
    checked = subprocess.run(
        [program("promtool"), "check", "metrics"], input=text, text=True, capture_output=True
    )
    complaints = set(re.findall(r"^\S+ (.*)", checked.stdout + checked.stderr, re.M))
    assert complaints == {"metric names should not contain ':'"}


def test_the_queries_of_vllms_dashboards_agree_with_the_clients(fleet, tmp_path):
    routers = [fleet.first, fleet.second]
    targets = [pod.admin_url.removeprefix("http://") for pod in (*routers, *fleet.workers)]
    job = {"static_configs": [{"targets": targets}]}
    of_model = f"model_name={json.dumps(MODEL)}"
    histograms = ["time_to_first_token", "inter_token_latency", "time_per_output_token"]
    histograms += ["request_time_per_output_token", "e2e_request_latency"]
    histograms += [f"request_{phase}_time" for phase in ("queue", "prefill", "decode", "inference")]
    text = ask(fleet.first, request(100, 12)).json()["choices"][0]["text"]
    stop = next(char for char in text[3:] if char.isascii() and char not in text[:3])

    with contextlib.closing(Prometheus(tmp_path, job, 1)) as prometheus:

        def totals():
            query = f"{{__name__=~'vllm:.*', {of_model}}}"
            found = {}
            for each in prometheus.get("query", query=query)["result"]:
                labels = each["metric"]
                name = labels["__name__"].removeprefix("vllm:")
                key = f"{name} {labels.get('finished_reason') or labels.get('le', '')}".strip()
                found[key] = found.get(key, 0) + float(each["value"][1])
            return found

        wait_for(lambda: prometheus.value("up") == 4, 30)
        before = totals()
        bodies = [request(100, 12, stop=[stop]), request(100, 20, n=2), request(300, 8, seed=9)]
        streams = [Stream(router, body) for body in bodies for router in routers]
        results = [stream.result() for stream in streams]
        assert [result.error for result in results] == [None] * 6
        assert ask(fleet.first, {"prompt": []}).status_code == 400

        def grown():
            return {key: value - before[key] for key, value in totals().items()}

        wait_for(lambda: grown()["request_prompt_tokens_count"] == 8, 30)
        growth = grown()
        choices = [(each, choice) for each in results for choice in each.choices.values()]
        assert (
            sorted(choice.finish_reason for _, choice in choices) == ["length"] * 6 + ["stop"] * 2
        )
        output = sum(result.usage["completion_tokens"] for result in results)
        expected = {
            "request_success_total stop": 2,
            "request_success_total length": 6,
            "request_success_total abort": 0,
            "request_success_total error": 0,
            "prompt_tokens_total": 1200,
            "prefix_cache_queries_total": 1200,
            "request_prompt_tokens_sum": 1200,
            "request_prompt_tokens_bucket 100.0": 6,
            "request_prompt_tokens_bucket 500.0": 8,
            "request_generation_tokens_sum": output,
            "request_max_num_generation_tokens_sum": output - 2 * 20,
            "request_params_max_tokens_sum": 2 * (12 + 2 * 20 + 8),
            "request_params_n_sum": 8,
            "request_params_n_count": 6,
            "num_preemptions_total": 0,
            "time_to_first_token_seconds_count": 8,
            "e2e_request_latency_seconds_count": 8,
        }
        assert {name: growth[name] for name in expected} == expected
        assert output <= growth["generation_tokens_total"] <= output + 2 * 12  # past a stop string
        cached = sum(each.usage["prompt_tokens_details"]["cached_tokens"] for each in results)
        assert growth["prefix_cache_hits_total"] == cached + 2 * 96  # with the second choices'
        took = {name: growth[f"{name}_seconds_sum"] for name in histograms}
        first_s = sum(choice.times[0] - each.sent_at for each, choice in choices)
        assert 8 * STEP_S <= took["request_prefill_time"] < took["time_to_first_token"] <= first_s
        parts = sum(took[f"request_{phase}_time"] for phase in ("queue", "prefill", "decode"))
        assert parts == pytest.approx(took["e2e_request_latency"])
        assert took["inter_token_latency"] == pytest.approx(took["request_decode_time"])
        whole_s = sum(choice.times[-1] - each.sent_at for each, choice in choices)
        assert took["e2e_request_latency"] == pytest.approx(whole_s, rel=0.5)

        for name in histograms:
            buckets = f"sum by (le) (rate(vllm:{name}_seconds_bucket{{{of_model}}}[1m]))"
            assert 0 < prometheus.value(f"histogram_quantile(0.9, {buckets})") < 60
            parts = [
                f"rate(vllm:{name}_seconds_{part}{{{of_model}}}[1m])" for part in ("sum", "count")
            ]
            assert prometheus.value(" / ".join(parts)) > 0
        ended = f"sum by (finished_reason) (increase(vllm:request_success_total{{{of_model}}}[1m]))"
        assert prometheus.value(f"count({ended} > 0)") == 2
        with post(fleet.second, request(9, 5000, stream=True)):
            wait_for(lambda: prometheus.value("sum(vllm:num_requests_running)") == 1, 30)
        wait_for(lambda: grown()["request_success_total abort"] == 1, 30)
        assert prometheus.value("count(vllm:num_requests_waiting)") == 2


def test_a_stream_whose_worker_is_lost_counts_as_waiting(pods):
    worker = pods.worker("mixed", step_s=STEP_S)
    router = pods.router([worker])
    with post(router, request(9, 5000, stream=True)):
        wait_for(lambda: series(router.admin_url)["vllm:num_requests_running"].value == 1)
        worker.kill()
        wait_for(lambda: series(router.admin_url)["vllm:num_requests_waiting"].value == 1, 10)
        assert series(router.admin_url)["vllm:num_requests_running"].value == 0
