"""What a default `kvbaton serve` costs: time to ready, idle CPU, memory, and a restart's time."""

import os
import re
import signal
import sys
import time
from pathlib import Path
from typing import Any

import psutil

from benchmarks.server import Server, completed
from benchmarks.table import Table, new_parser, report
from kvbaton_cli.tools.admin_client import scrape
from kvbaton_cli.tools.bench.load import Load, request
from kvbaton_cli.tools.bench.workloads import batch

_SETTLE_S = 2  # for a restarted worker to give its KV pool all of its pages
_POOL_TOKENS = 4096  # small enough for the load below to touch all of it


def _idle_percent(server: Server, seconds: float) -> float:
    root = psutil.Process(server.process.popen.pid)
    processes = [root, *root.children(recursive=True)]
    before = sum(sum(process.cpu_times()[:2]) for process in processes)
    time.sleep(seconds)
    return 100 * (sum(sum(process.cpu_times()[:2]) for process in processes) - before) / seconds


def _peak_bytes(pid: int) -> int:
    (kib,) = re.findall(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(kib) << 10


def _settled_bytes(server: Server) -> float:
    """The memory of all processes apart from their KV pools. A shared page counts once."""
    root = psutil.Process(server.process.popen.pid)
    total = sum(each.memory_full_info().pss for each in [root, *root.children(recursive=True)])
    return float(total - server.total("kv_pool_bytes"))


def _slowest_restart_s(server: Server, rounds: int) -> float:
    """From SIGKILL until the router has the worker ready again."""
    times_s = []
    for role in ("prefill", "decode") * rounds:
        (worker,) = server.workers(role)
        killed_at = time.monotonic()
        os.kill(worker["pid"], signal.SIGKILL)
        server.wait_for_workers(2, gone=worker["id"])
        times_s.append(time.monotonic() - killed_at)
        time.sleep(_SETTLE_S)
    return max(times_s)


def _extra_peak_mb(worker: dict[str, Any]) -> float:
    metrics = scrape(worker["metrics_url"])
    return (_peak_bytes(worker["pid"]) - metrics["weight_bytes"] - metrics["kv_pool_bytes"]) / 1e6


def measure(model: str, idle_s: float, rounds: int) -> Table:
    table = Table(["What", "Result", "Target"])

    def add(name: str, figure: float, limit: float) -> None:
        table.add(name, f"{figure:.1f}", f"Under {limit:.0f}", met=figure < limit)

    with Server(model, f"--kv-cache-tokens={_POOL_TOKENS}") as server:
        add("Seconds until it is ready", server.ready_s, 30)
        batch(Load(server.client))
        completed(server.client, request(_POOL_TOKENS - 16, 16))
        add("Percent of a core that all processes use when idle", _idle_percent(server, idle_s), 3)
        extra_mb = max(map(_extra_peak_mb, server.workers()))
        add("MB of a worker's peak memory beyond its weights and KV pool", extra_mb, 600)
    with Server(model, "--mixed=1") as server:
        one_worker_bytes = _settled_bytes(server)
        weights_mb = server.total("weight_bytes") / 1e6
    with Server(model) as server:
        added_mb = (_settled_bytes(server) - one_worker_bytes) / 1e6
        add("MB that a second worker adds beyond its KV pool", added_mb, weights_mb)
        add(
            "Seconds until a killed worker is back, at worst", _slowest_restart_s(server, rounds), 2
        )
    return table


def main() -> int:
    parser = new_parser(__doc__)
    parser.add_argument("--idle-seconds", type=float, default=20)
    parser.add_argument("--rounds", type=int, default=2, help="in each, both workers are killed")
    given = parser.parse_args()
    return report(measure(given.model, given.idle_seconds, given.rounds), given)


if __name__ == "__main__":
    sys.exit(main())
