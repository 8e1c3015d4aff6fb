"""What metrics, logs and traces cost: two routers, one with none of them, share one worker."""

import contextlib
import statistics
import sys
import threading
from collections.abc import Iterator
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

from benchmarks.in_turns import take_turns
from benchmarks.server import ExtraRouter, Server, cpu_s, wait_for
from benchmarks.table import Table, new_parser, report
from kvbaton import host
from kvbaton_cli.tools.admin_client import scrape
from kvbaton_cli.tools.bench.load import Load
from kvbaton_cli.tools.bench.workloads import batch

_UNOBSERVED = (sys.executable, "-m", "benchmarks.unobserved_router")
_SCRAPE_S = 1  # ten times as often as the chart's default


class _Run(NamedTuple):
    tokens_per_s: float
    cpu_s: float  # of the router, and of the worker's event loop
    took_s: float


class _Collector(BaseHTTPRequestHandler):
    received = 0

    def do_POST(self) -> None:
        _Collector.received += len(self.rfile.read(int(self.headers["Content-Length"])))
        self.send_response_only(200)
        self.end_headers()


@contextlib.contextmanager
def _scraping(urls: list[str]) -> Iterator[None]:
    def repeat() -> None:
        while not done.wait(_SCRAPE_S):
            for url in urls:
                scrape(url)

    done = threading.Event()
    threading.Thread(target=repeat, daemon=True).start()
    try:
        yield
    finally:
        done.set()


def _measure(router: ExtraRouter, worker_pid: int, scraped: list[str]) -> _Run:
    def used_s() -> float:
        return cpu_s(router.process.popen.pid, "*") + cpu_s(worker_pid, worker_pid)

    before_s = used_s()
    with _scraping(scraped):
        result = batch(Load(router.client))
    return _Run(result.figure, used_s() - before_s, result.run.took_s)


def _medians(runs: list[_Run]) -> _Run:
    return _Run._make(statistics.median(values) for values in zip(*runs, strict=True))


def measure(model: str, rounds: int) -> Table:
    collector = ThreadingHTTPServer(("127.0.0.1", 0), _Collector)
    threading.Thread(target=collector.serve_forever, daemon=True).start()
    flags = ["--log-format=json", f"--otlp-endpoint=http://127.0.0.1:{collector.server_port}"]
    with (
        Server(model, "--mixed=1") as server,
        ExtraRouter(server, model, *flags) as full,
        ExtraRouter(server, model, program=_UNOBSERVED) as bare,
    ):
        (worker,) = server.workers()
        scraped = [f"{full.admin_url}/metrics", worker["metrics_url"]]
        turns = {
            "with": partial(_measure, full, worker["pid"], scraped),
            "without": partial(_measure, bare, worker["pid"], []),
        }
        with_it, without = map(_medians, take_turns(turns, rounds).values())
        wait_for(lambda: _Collector.received)  # traces must really have been sent
    table = Table(["What", "Result"])
    share = with_it.tokens_per_s / without.tokens_per_s
    table.add("Throughput with telemetry, divided by that without", f"{share:.2f}")
    share_of_cores = (with_it.cpu_s - without.cpu_s) / with_it.took_s / host.cores()
    table.add("The share of the cores' time that telemetry takes", f"{share_of_cores:.2%}")
    return table


def main() -> int:
    parser = new_parser(__doc__)
    parser.add_argument("--rounds", type=int, default=4)
    given = parser.parse_args()
    return report(measure(given.model, given.rounds), given)


if __name__ == "__main__":
    sys.exit(main())
