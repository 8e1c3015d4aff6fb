"""OpenTelemetry traces. The router makes a request's spans when it has ended.

Every step of a sequence passes the router, so workers need no exporter, a trace outlives a worker
that is killed, and all spans share one clock.
"""

import logging
import threading
import time
from typing import Any

from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from kvbaton import __version__
from kvbaton_router.supervision.events import Change
from kvbaton_router.telemetry.phases import Phase, phases
from kvbaton_router.telemetry.timeline import ENDINGS, ObservedRequest

_MOST_CHOICES = 16
_FLUSH_S = 3


class Tracing:
    def __init__(self, endpoint: str, model: str) -> None:
        own = Resource({"service.name": "kvbaton", "service.version": __version__})
        self._provider = TracerProvider(
            resource=own.merge(OTELResourceDetector().detect()), shutdown_on_exit=False
        )
        # It sends from a thread, and drops spans when its queue is full.
        self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(endpoint)))
        self._tracer = self._provider.get_tracer("kvbaton", __version__)
        self._model = model
        logging.getLogger("opentelemetry.trace").setLevel(logging.ERROR)  # it quotes bad headers

    def export(self, request: ObservedRequest) -> None:
        offset_s = time.time() - time.monotonic()

        def stamp(at: float) -> int:
            return int((at + offset_s) * 1e9)

        root = self._tracer.start_span(
            f"POST {request.route}",
            TraceContextTextMapPropagator().extract(request.headers),
            trace.SpanKind.SERVER,
            self._describe(request),
            start_time=stamp(request.arrived_at),
        )
        inside = trace.set_span_in_context(root)
        for choice, line in enumerate(request.timelines[: _MOST_CHOICES * root.is_recording()]):
            finished = line.sequence.record.finish_reason()
            for phase in phases(line, line.last_token_at if finished else request.ended_at):
                attributes = {"kvbaton.choice": choice, **_attributes(phase)}
                span = self._tracer.start_span(
                    phase.name, inside, attributes=attributes, start_time=stamp(phase.start)
                )
                if phase.result is Change.FAILOVER:
                    span.set_status(trace.StatusCode.ERROR, "the worker was lost")
                    span.set_attribute("error.type", "worker_lost")
                span.end(stamp(phase.end))
        if request.status:
            root.set_attribute("http.response.status_code", request.status)
        if _server_failed(request):
            root.set_status(trace.StatusCode.ERROR, request.ending)
            root.set_attribute("error.type", request.ending)
        root.end(stamp(request.ended_at))

    def close(self) -> None:
        """A collector that is down must not hold up an exit."""
        flushing = threading.Thread(target=self._provider.shutdown, daemon=True)
        flushing.start()
        flushing.join(_FLUSH_S)

    def _describe(self, request: ObservedRequest) -> dict[str, Any]:
        prompts = {line.sequence.siblings[0] for line in request.timelines}
        return {
            "http.request.method": "POST",
            "http.route": request.route,
            "url.path": request.route,
            "gen_ai.request.model": self._model,
            "gen_ai.usage.input_tokens": sum(each.record.prompt_len for each in prompts),
            "gen_ai.usage.output_tokens": sum(line.tokens for line in request.timelines),
            "kvbaton.request_id": request.id,
            "kvbaton.ending": request.ending,
        }


def _server_failed(request: ObservedRequest) -> bool:
    """For OpenTelemetry no 4xx is a server's error, not even 429. A stream can fail after 200."""
    if request.ending == "overloaded" or 400 <= (request.status or 0) < 500:
        return False
    return ENDINGS[request.ending] in ("error", "refused")


def _attributes(phase: Phase) -> dict[str, Any]:
    found = {
        "kvbaton.worker": phase.worker and phase.worker.id,
        "kvbaton.role": phase.worker and str(phase.worker.role),
        "kvbaton.source": phase.source and phase.source.id,
        "kvbaton.result": phase.result and str(phase.result),
        "kvbaton.tokens": phase.tokens or None,
    }
    return {name: value for name, value in found.items() if value is not None}
