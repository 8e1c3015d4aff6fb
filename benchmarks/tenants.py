"""A light tenant or priority beside a flood, and two tenants that both saturate the workers.

Other flags go to `serve`.
"""

import argparse
import dataclasses
import gc
import itertools
import json
import random
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from pathlib import Path

from benchmarks.overload import OUTPUT_TOKENS, PROMPT_TOKENS, peak_rate
from benchmarks.server import ExtraRouter, Server
from benchmarks.table import Table, new_parser, progress, report
from kvbaton.targets import Targets
from kvbaton_cli.completions import Completion, CompletionsClient
from kvbaton_cli.tools.bench.load import request

_WEIGHTS = {"one": 1, "other": 1, "three": 3}  # each tenant's key is its name
# For the queues to fill, until requests are refused. A flood fills them sooner.
_FLOOD_SETTLE_S, _SHARES_SETTLE_S = 40, 75
_LIGHT_SHARE = 0.1  # of the capacity


class _Sender:
    """Poisson arrivals from one tenant, at each of its routers in turn, until the block ends."""

    def __init__(
        self, clients: Sequence[CompletionsClient], tenant: str, rate: float, **fields: object
    ) -> None:
        self.results: list[Completion] = []
        self.num_sent = 0
        self._token_times: list[float] = []
        self._clients = [dataclasses.replace(each, api_key=tenant) for each in clients]
        self._rate = rate
        self._fields = fields
        self._stopped = threading.Event()

    def __enter__(self) -> "_Sender":
        threading.Thread(target=self._keep_sending, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stopped.set()

    def tokens_per_s(self, since: float, until: float) -> float:
        return sum(since <= at < until for at in self._token_times) / (until - since)

    def _keep_sending(self) -> None:
        due = time.monotonic()
        for client in itertools.cycle(self._clients):
            due += random.expovariate(self._rate)
            if self._stopped.wait(max(0, due - time.monotonic())):
                return
            self.num_sent += 1
            threading.Thread(target=self._send, args=[client], daemon=True).start()

    def _send(self, client: CompletionsClient) -> None:
        body = request(PROMPT_TOKENS, OUTPUT_TOKENS, **self._fields)
        result = client.complete(body, lambda _: self._token_times.append(time.monotonic()))
        self.results.append(result)


def _measure(seconds: float) -> tuple[float, float]:
    since = time.monotonic()
    time.sleep(seconds)
    return since, time.monotonic()


def _flood(table: Table, server: Server, given: argparse.Namespace, *, by_priority: bool) -> None:
    """By priority, one tenant sends both kinds of request."""
    capacity, seconds = given.capacity, given.seconds
    clients = [server.client]
    flood = _Sender(clients, "one", 10 * capacity, priority=1 if by_priority else 0)
    light = _Sender(clients, "one" if by_priority else "other", _LIGHT_SHARE * capacity)
    with flood:
        time.sleep(given.settle_scale * _FLOOD_SETTLE_S)
        alone = flood.tokens_per_s(*_measure(seconds / 2))
        with light:
            period = _measure(seconds)
        deadline = time.monotonic() + 60
        while len(light.results) < light.num_sent and time.monotonic() < deadline:
            time.sleep(0.5)
    together = flood.tokens_per_s(*period) + light.tokens_per_s(*period)
    served = [result for result in light.results if not result.error]
    ttfts_s = [result.choices[0].times[0] - result.sent_at for result in served]
    gaps_s = [max(result.choices[0].gaps_s()) for result in served]
    num_met = sum(
        ttft_s <= Targets.first_token_s and gap_s <= Targets.token_gap_s
        for ttft_s, gap_s in zip(ttfts_s, gaps_s, strict=True)
    )
    num_refused = sum(result.status == 429 for result in light.results)
    beside = "Beside a lower priority" if by_priority else "Beside another tenant"
    table.add(
        f"{beside}: light requests on time",
        f"{num_met} of {light.num_sent}, and {num_refused} refused",
        "95%, and none refused",
        met=bool(served) and not num_refused and num_met >= 0.95 * light.num_sent,
    )
    worst = f"{max(ttfts_s):.2f} s and {max(gaps_s):.2f} s" if served else "None was served"
    table.add(f"{beside}: their worst TTFT and gap", worst, "")
    name = f"{beside}: total throughput, divided by the flood's alone"
    table.add(name, f"{together / alone:.2f}", "At least 0.9", met=together >= 0.9 * alone)


def _shares(table: Table, clients: Sequence[CompletionsClient], given: argparse.Namespace) -> None:
    """With two routers, one tenant uses both and the other only one, so neither sees the whole."""
    with (
        _Sender(clients, "one", 2 * given.capacity) as one,
        _Sender(clients[-1:], "three", 2 * given.capacity) as three,
    ):
        time.sleep(given.settle_scale * _SHARES_SETTLE_S)
        period = _measure(given.seconds)
    ratio = three.tokens_per_s(*period) / one.tokens_per_s(*period)
    name = "Tokens of a tenant of weight 3, divided by those of one of weight 1"
    if len(clients) > 1:
        name += ", through two routers"
    table.add(name, f"{ratio:.2f}", "2.7 to 3.3", met=2.7 <= ratio <= 3.3)


def main() -> int:
    parts = ["tenant", "priority", "shares", "two-routers"]
    parser = new_parser(__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts[:3])
    parser.add_argument("--seconds", type=float, default=44, help="of each measurement")
    parser.add_argument("--capacity", type=float, help="in requests/s; by default it is measured")
    parser.add_argument(
        "--settle-scale", type=float, default=1, help="multiplies the waits for queues to fill"
    )
    given, flags = parser.parse_known_args()
    tenants = [{"name": name, "keys": [name], "weight": each} for name, each in _WEIGHTS.items()]
    gc.disable()  # a collection in this client would count as a gap in every stream
    table = Table(["What", "Result", "Target"])
    with tempfile.NamedTemporaryFile("w") as file:
        Path(file.name).write_text(json.dumps({"tenants": tenants}))
        router_flags = ["--placement=adaptive", f"--tenants={file.name}"]
        for part in given.parts:
            with Server(given.model, *router_flags, *flags) as server:
                server.client = dataclasses.replace(server.client, api_key="one")
                if not given.capacity:
                    given.capacity = peak_rate(server, 48, 16) / OUTPUT_TOKENS
                    progress(f"The capacity is {given.capacity:.1f} requests/s.")
                if part == "shares":
                    _shares(table, [server.client], given)
                elif part == "two-routers":
                    with ExtraRouter(server, given.model, *router_flags) as second:
                        _shares(table, [server.client, second.client], given)
                else:
                    _flood(table, server, given, by_priority=part == "priority")
    return report(table, given)


if __name__ == "__main__":
    sys.exit(main())
