"""A light tenant or priority beside a flood, and two tenants that both saturate the workers."""

import argparse
import contextlib
import dataclasses
import gc
import itertools
import json
import random
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks.overload import OUTPUT_TOKENS, PROMPT_TOKENS, peak_rate
from benchmarks.server import DEFAULT_MODEL, KVBATON, Process, Server
from kvbaton.targets import Targets
from kvbaton_cli.completions import Completion, CompletionsClient
from kvbaton_cli.tools.bench.load import request

_WEIGHTS = {"one": 1, "other": 1, "three": 3}  # each tenant's key is its name
_SETTLE_S = 75  # for the queues to fill, until requests are refused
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


def _flood(server: Server, capacity: float, seconds: float, *, by_priority: bool) -> bool:
    """Returns whether the targets were met. By priority, one tenant sends both kinds of request."""
    clients = [server.client]
    flood = _Sender(clients, "one", 10 * capacity, priority=1 if by_priority else 0)
    light = _Sender(clients, "one" if by_priority else "other", _LIGHT_SHARE * capacity)
    with flood:
        time.sleep(_SETTLE_S)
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
    print(
        f"Beside a flood of {'a lower priority' if by_priority else 'another tenant'}: "
        f"{num_met} of {light.num_sent} met both targets, and {num_refused} got 429. "
        f"Worst TTFT {max(ttfts_s):.2f} s, worst gap {max(gaps_s):.2f} s. "
        f"Throughput {together / alone:.2f} of the flood's alone ({alone:.0f} tokens/s). "
        f"The flood got {sum(result.status == 429 for result in flood.results)} times 429.",
        flush=True,
    )
    return not num_refused and num_met >= 0.95 * light.num_sent and together >= 0.9 * alone


def _shares(clients: Sequence[CompletionsClient], capacity: float, seconds: float) -> bool:
    """With two routers, one tenant uses both and the other only one, so neither sees the whole."""
    with (
        _Sender(clients, "one", 2 * capacity) as one,
        _Sender(clients[-1:], "three", 2 * capacity) as three,
    ):
        time.sleep(_SETTLE_S)
        period = _measure(seconds)
    ratio = three.tokens_per_s(*period) / one.tokens_per_s(*period)
    print(f"Weights 1 and 3, through {len(clients)} router(s): 1 to {ratio:.2f}.", flush=True)
    return abs(ratio / 3 - 1) <= 0.1


@contextlib.contextmanager
def _second_router(server: Server, model: str, tenants_flag: str) -> Iterator[CompletionsClient]:
    workers = ",".join(worker["address"] for worker in server.workers())
    flags = ["--port=0", "--admin-port=0", "--placement=adaptive", tenants_flag]
    command = [*KVBATON, "router", model, f"--workers={workers}", *flags]
    with contextlib.closing(Process(command, {"KVBATON_CLUSTER_TOKEN": server.token})) as process:
        port = process.expect(r"ready at http://[\d.]+:(\d+)/v1")[1]
        yield CompletionsClient("127.0.0.1", int(port))


def main() -> int:
    parts = ["tenant", "priority", "shares", "two-routers"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--seconds", type=int, default=120, help="of each measurement")
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    arguments, flags = parser.parse_known_args()
    tenants = [{"name": name, "keys": [name], "weight": each} for name, each in _WEIGHTS.items()]
    gc.disable()  # a collection in this client would count as a gap in every stream
    capacity = 0.0  # in requests a second
    passed = []
    with tempfile.NamedTemporaryFile("w") as file:
        Path(file.name).write_text(json.dumps({"tenants": tenants}))
        tenants_flag = f"--tenants={file.name}"
        for part in arguments.parts:
            with Server(arguments.model, "--placement=adaptive", tenants_flag, *flags) as server:
                server.client = dataclasses.replace(server.client, api_key="one")
                if not capacity:
                    capacity = peak_rate(server, 48, 20) / OUTPUT_TOKENS
                    print(f"The capacity is {capacity:.1f} requests/s.", flush=True)
                if part == "shares":
                    passed.append(_shares([server.client], capacity, arguments.seconds))
                elif part == "two-routers":
                    with _second_router(server, arguments.model, tenants_flag) as second:
                        passed.append(_shares([server.client, second], capacity, arguments.seconds))
                else:
                    by_priority = part == "priority"
                    passed.append(
                        _flood(server, capacity, arguments.seconds, by_priority=by_priority)
                    )
    return not all(passed)


if __name__ == "__main__":
    sys.exit(main())
