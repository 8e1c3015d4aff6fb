"""What metrics, logs and traces cost: two routers, one with none of them, share one worker."""

import contextlib
import itertools
import statistics
import sys
import threading
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from unittest import mock

from benchmarks.server import DEFAULT_MODEL, KVBATON, Process, Server, cpu_s
from kvbaton import host
from kvbaton_cli.completions import CompletionsClient
from kvbaton_cli.main import main as kvbaton
from kvbaton_cli.tools.admin_client import scrape
from kvbaton_cli.tools.bench.load import Load
from kvbaton_cli.tools.bench.workloads import batch
from kvbaton_router.telemetry.observer import Observer

_ROUNDS = 4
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


class _Router(Process):
    def __init__(self, command: list[str], server: Server) -> None:
        flags = ["--port=0", "--admin-port=0", f"--workers={server.workers()[0]['address']}"]
        super().__init__([*command, DEFAULT_MODEL, *flags], {"KVBATON_CLUSTER_TOKEN": server.token})
        ports = self.expect(r" at http://[\d.]+:(\d+)/v1.* at (http://[\d.]+:\d+/metrics)")
        self.load = Load(CompletionsClient("127.0.0.1", int(ports[1])))
        self.metrics_url = ports[2]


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


def _measure(router: _Router, worker_pid: int, scraped: list[str]) -> _Run:
    def used_s() -> float:
        return cpu_s(router.popen.pid, "*") + cpu_s(worker_pid, worker_pid)

    before_s = used_s()
    with _scraping(scraped):
        result = batch(router.load)
    return _Run(result.figure, used_s() - before_s, result.run.took_s)


def _medians(runs: list[_Run]) -> _Run:
    return _Run._make(statistics.median(values) for values in zip(*runs, strict=True))


def main() -> None:
    collector = ThreadingHTTPServer(("127.0.0.1", 0), _Collector)
    threading.Thread(target=collector.serve_forever, daemon=True).start()
    flags = ["--log-format=json", f"--otlp-endpoint=http://127.0.0.1:{collector.server_port}"]
    with (
        Server(DEFAULT_MODEL, "--mixed=1") as server,
        contextlib.closing(_Router([*KVBATON, "router", *flags], server)) as full,
        contextlib.closing(
            _Router([sys.executable, "-m", __spec__.name, "router"], server)
        ) as bare,
    ):
        (worker,) = server.workers()
        scraped = {full: [full.metrics_url, worker["metrics_url"]], bare: []}
        runs: dict[_Router, list[_Run]] = {full: [], bare: []}
        for router in itertools.islice(itertools.cycle([full, bare, bare, full]), 2 * _ROUNDS):
            runs[router].append(_measure(router, worker["pid"], scraped[router]))
    if not _Collector.received:
        raise RuntimeError("no trace arrived")
    with_them, without = _medians(runs[full]), _medians(runs[bare])
    rate, bare_rate = with_them.tokens_per_s, without.tokens_per_s
    print(f"{rate:.0f} tokens/s with them, {bare_rate:.0f} without: {rate / bare_rate:.3f}")
    share_of_cores = (with_them.cpu_s - without.cpu_s) / with_them.took_s / host.cores()
    print(f"They take {share_of_cores:.2%} of the cores")


def _run_bare_router() -> None:
    nothing = dict.fromkeys(("follow", "on_actions", "end"), lambda *_: None)
    with mock.patch.multiple(Observer, **nothing):  # type: ignore[call-overload]
        kvbaton()


if __name__ == "__main__":
    if sys.argv[1:]:
        _run_bare_router()
    else:
        main()
