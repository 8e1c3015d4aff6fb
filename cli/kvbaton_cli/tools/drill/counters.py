"""Adds up the counters of a router and its workers, although the drill keeps killing them."""

import contextlib
from collections import Counter
from urllib.parse import urlsplit

from prometheus_client.parser import text_string_to_metric_families

from kvbaton.errors import SetupError
from kvbaton.net.sockets import join_address
from kvbaton_cli.tools.admin_client import AdminClient, fetch

_KEPT_LABELS = ("result", "tier")


class FleetCounters:
    """Remembers each process's counters as they last were. Read them just before killing one.

    A counter is named without `kvbaton_` and `_total`, and is summed over the models. Those by
    result or tier are named like `audits:match`.
    """

    def __init__(self, admin: AdminClient, admin_port: int) -> None:
        self._admin = admin
        self._router_address = join_address("127.0.0.1", admin_port)
        self._by_process: dict[tuple[str, float], Counter[str]] = {}  # by address and start time

    def read(self) -> Counter[str]:
        """Returns the sums over all processes seen so far. Raises SetupError without a router."""
        self._read_process(self._router_address)
        for worker in self._admin.workers():
            with contextlib.suppress(SetupError):  # it has just ended
                self._read_process(urlsplit(worker["metrics_url"]).netloc)
        return sum(self._by_process.values(), Counter())

    def _read_process(self, address: str) -> None:
        _, text = fetch(address, "GET", "/metrics")
        counts: Counter[str] = Counter()
        started_at = 0.0
        for family in text_string_to_metric_families(text):
            if family.name == "process_start_time_seconds":
                started_at = family.samples[0].value
            elif family.type == "counter":
                for sample in family.samples:
                    labels = [sample.labels[each] for each in _KEPT_LABELS if each in sample.labels]
                    name = ":".join([family.name.removeprefix("kvbaton_"), *labels])
                    counts[name] += int(sample.value)
        self._by_process[address, started_at] = counts
