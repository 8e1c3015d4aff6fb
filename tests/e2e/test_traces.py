"""Traces at a collector that speaks OTLP, and the request's id in header, log and trace."""

import json
import socket
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import pairwise

import httpx
import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from benchmarks.server import wait_for
from tests.support.http_server import serving
from tests.support.live import Growth, request

TRACE, PARENT = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"


@pytest.fixture
def collector():
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            for resource in ExportTraceServiceRequest.FromString(body).resource_spans:
                server.spans += [span for scope in resource.scope_spans for span in scope.spans]
            self.send_response(200 if self.path == "/v1/traces" else 404)
            self.send_header("Content-Length", "0")
            self.end_headers()

    with serving(ThreadingHTTPServer(("127.0.0.1", 0), Handler)) as server:
        server.spans, server.url = [], f"http://127.0.0.1:{server.server_port}"
        yield server


def attributes(span):
    values = {each.key: each.value for each in span.attributes}
    return {key: getattr(value, value.WhichOneof("value")) for key, value in values.items()}


def test_a_request_that_moves_three_times_has_one_whole_trace_and_one_id(pods, collector):
    workers = [pods.worker("prefill", KVBATON_POD_NAME="pod-1", KVBATON_NODE_NAME="node-1")]
    workers += [pods.worker("decode") for _ in range(3)]
    router = pods.router(workers, f"--otlp-endpoint={collector.url}", "--log-format=json")
    url, growth = f"{router.url}/v1/completions", Growth(router)
    by_address, visited = {each.address: each for each in workers}, []

    def decoder():
        busy = [w for w in router.workers("decode") if w["running"] and w["id"] not in visited]
        visited.append(busy[0]["id"])
        return by_address[busy[0]["address"]]

    headers, body = {"traceparent": f"00-{TRACE}-{PARENT}-01"}, request(100, 900, stream=True)
    with httpx.stream("POST", url, json=body, headers=headers, timeout=60) as reply:
        lines = (line for line in reply.iter_lines() if line.startswith("data:"))
        assert [next(lines) for _ in range(10)]
        (first := decoder()).stop()
        wait_for(lambda: growth["migrations"] and growth["kv_transfer_bytes"])
        tokens = growth["generated_tokens"]
        wait_for(lambda: growth["generated_tokens"] > tokens)
        assert (growth["recomputed_tokens"], first.exit_status()) == (0, 0)
        victim = decoder()
        # A wait that is shorter than the router's clock can tell would get no span.
        survivors = [each for each in workers if each not in (first, victim)]
        for worker in survivors:
            worker.freeze()
        victim.kill()
        wait_for(lambda: router.admin.metrics()["failovers_total"])
        time.sleep(0.01)
        for worker in survivors:
            worker.thaw()
        assert list(lines)[-1] == "data: [DONE]"
    unsampled = {"traceparent": f"00-{'1' * 32}-{PARENT}-00", "tracestate": "forged text"}
    assert httpx.post(url, json=request(5, 2), headers=unsampled).is_success
    refused = httpx.post(url, json={"prompt": []}, headers={"traceparent": "nonsense"})
    prefill = router.workers("prefill")[0]["id"]
    router.stop()  # before the exporter's period has passed
    assert router.exit_status() == 0

    (other,) = [span for span in collector.spans if span.trace_id.hex() != TRACE]
    assert attributes(other)["kvbaton.request_id"] == refused.headers["x-request-id"]
    assert attributes(other)["http.response.status_code"] == refused.status_code == 400
    *spans, root = [span for span in collector.spans if span is not other]
    assert (root.name, root.parent_span_id.hex()) == ("POST /v1/completions", PARENT)
    request_id = reply.headers["x-request-id"]
    assert attributes(root)["kvbaton.request_id"] == request_id
    assert attributes(root)["http.response.status_code"] == 200
    assert attributes(root)["gen_ai.usage.output_tokens"] == 900
    assert {span.parent_span_id for span in spans} == {root.span_id}
    told = [
        (span.name, *(attributes(span).get(f"kvbaton.{key}") for key in ("worker", "result")))
        for span in spans
    ]
    assert told[:6] == [
        ("queue", prefill, None),
        ("prefill", prefill, None),
        ("transfer", visited[0], "handoff"),
        ("decode", visited[0], None),
        ("transfer", visited[1], "migration"),
        ("decode", visited[1], "failover"),
    ]
    assert [attributes(spans[1])[f"kvbaton.{key}"] for key in ("pod", "node")] == [
        "pod-1",
        "node-1",
    ]
    assert attributes(spans[2])["kvbaton.source_pod"] == "pod-1"
    assert attributes(spans[2])["kvbaton.node"] == socket.gethostname()
    assert attributes(spans[5])["error.type"] == "worker_lost"
    assert "error.type" not in attributes(root)
    assert [name for name, *_ in told[6:8]] == ["queue", "recompute"]
    assert told[-1][0] == "decode"
    assert sum(attributes(span).get("kvbaton.tokens", 0) for span in spans) == 900
    in_turn = [span for span in spans if span.name != "transfer"]
    assert all(a.end_time_unix_nano <= b.start_time_unix_nano for a, b in pairwise(in_turn))
    for span in spans:
        assert root.start_time_unix_nano <= span.start_time_unix_nano <= span.end_time_unix_nano
        assert span.end_time_unix_nano <= root.end_time_unix_nano

    log = [json.loads(line) for line in router.process.log().splitlines()]
    assert "forged" not in router.process.log()
    assert all({"time", "level", "service", "message"} <= line.keys() for line in log)
    own = [line for line in log if line.get("request_id") == request_id]
    assert [line["message"].split()[0] for line in own[:2]] == ["migration", "failover"]
    assert (own[-1]["ending"], own[-1]["output_tokens"]) == ("ok", 900)
    assert {line["reply_id"] for line in own} == {attributes(root)["gen_ai.response.id"]}
    assert [tuple(move.values())[:3] for move in own[-1]["moves"][:3]] == [
        ("handoff", prefill, visited[0]),
        ("migration", visited[0], visited[1]),
        ("failover", visited[1], None),
    ]
    assert f"from {visited[1]} (node {socket.gethostname()})" in own[1]["message"]


def test_a_collector_that_never_answers_delays_no_request_and_no_exit(pods):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        endpoint = f"--otlp-endpoint=http://127.0.0.1:{silent.getsockname()[1]}"
        router = pods.router([pods.worker("mixed")], endpoint)
        assert router.client.complete(request(5, 5)).error is None
        router.stop()
        assert router.exit_status() == 0
        silent.settimeout(0)
        assert silent.accept()[0].recv(100).startswith(b"POST /v1/traces ")


def test_every_response_has_an_id_of_its_own(http):
    replies = [http.get(path) for path in ("/health", "/v1/models", "/nothing", "/v1/completions")]
    assert len({reply.headers["x-request-id"] for reply in replies}) == 4
