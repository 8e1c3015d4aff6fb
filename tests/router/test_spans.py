"""A request's span follows OpenTelemetry's conventions for an HTTP server."""

import pytest
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import StatusCode

from kvbaton_router.telemetry import tracing
from kvbaton_router.telemetry.timeline import ObservedRequest


@pytest.mark.parametrize(
    ("ending", "status", "error_type"),
    [
        ("ok", 200, None),
        ("cancelled", None, None),
        ("invalid", 413, None),
        ("unauthorized", 401, None),
        ("overloaded", 429, None),
        ("unavailable", 503, "unavailable"),
        ("internal", 500, "internal"),
        ("grammar_failed", 400, None),
        ("worker_crash", 200, "worker_crash"),  # a stream that ends in an error event
    ],
)
def test_only_the_servers_failures_are_errors(monkeypatch, ending, status, error_type):
    exporter = InMemorySpanExporter()
    monkeypatch.setattr(tracing, "OTLPSpanExporter", lambda _: exporter)
    request = ObservedRequest("id", "/v1/completions", {}, 1.0, ending=ending, ended_at=2.0)
    if status:
        request.status = status
    traces = tracing.Tracing("", "model")
    traces.export(request)
    traces._provider.shutdown()
    (span,) = exporter.get_finished_spans()
    assert span.status.status_code == (StatusCode.ERROR if error_type else StatusCode.UNSET)
    assert span.attributes.get("error.type") == error_type
    assert span.attributes.get("http.response.status_code") == status
