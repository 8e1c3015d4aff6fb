"""Counts what audits find, and reports each mismatch in the log and to alerts."""

import logging
import time
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

from prometheus_client import CollectorRegistry, Counter, Metric
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from kvbaton_router.supervision.audits.auditor import EndedAudit
from kvbaton_router.supervision.audits.investigation import Finding, Result
from kvbaton_router.supervision.state import Sequence

log = logging.getLogger(__name__)

_MAX_SHOWN = 16
_SHOWN_S = 3600.0


class _Mismatch(NamedTuple):
    at_fault: str
    kv_path: str
    found_at: float


class AuditLog(Collector):
    """Shows the latest mismatches as series of their own, so that an alert can name the worker."""

    def __init__(self, registry: CollectorRegistry) -> None:
        self._request_ids: dict[Sequence, str] = {}  # until its audit has ended
        self._mismatches: deque[_Mismatch] = deque(maxlen=_MAX_SHOWN)
        self._results = Counter(
            "kvbaton_audits", "Audits, by what they found.", ["result"], registry=registry
        )
        for result in Result:
            self._results.labels(result)
        registry.register(self)

    def follow(self, seq: Sequence, request_id: str) -> None:
        if seq.trail:
            self._request_ids[seq] = request_id

    def on_ended(self, audit: EndedAudit) -> None:
        finding = audit.finding
        request_id = self._request_ids.pop(audit.sequence, None)
        self._results.labels(finding.result).inc()
        if finding.result is Result.MISMATCH:
            self._mismatches.append(_Mismatch(finding.at_fault, finding.kv_path, time.monotonic()))
            _log_mismatch(finding, request_id, audit.sequence.record.prompt_len)

    def collect(self) -> Iterator[Metric]:
        family = GaugeMetricFamily(
            "kvbaton_audit_mismatch_info",
            "1 for each mismatch of the last hour.",
            labels=["at_fault", "kv_path"],
        )
        since = time.monotonic() - _SHOWN_S
        recent = {
            (each.at_fault, each.kv_path) for each in self._mismatches if each.found_at > since
        }
        for labels in sorted(recent):
            family.add_metric(labels, 1)
        yield family


def _log_mismatch(finding: Finding, request_id: str | None, prompt_len: int) -> None:
    fields = {
        "request_id": request_id,
        "at_fault": [suspect.id for suspect in finding.suspects],
        "is_proven": finding.is_proven,
        "kv_path": finding.kv_path,
    }
    log.error(
        "audit mismatch at token %d; at fault: %s, since %s; path of the KV: %s; checked on %s",
        finding.position - prompt_len,
        finding.at_fault,
        finding.reason,
        finding.kv_path,
        " and ".join(finding.checked_on),
        extra=fields,
    )
