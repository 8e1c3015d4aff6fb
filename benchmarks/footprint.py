"""What a default `kvbaton serve` costs: time to ready, idle CPU, memory, and a restart's time."""

import argparse
import os
import re
import signal
import sys
import time
from pathlib import Path

import psutil

from benchmarks.server import DEFAULT_MODEL, Server, completed
from kvbaton_cli.tools.admin_client import scrape
from kvbaton_cli.tools.bench.load import Load, request
from kvbaton_cli.tools.bench.workloads import batch

_IDLE_S = 20
_NUM_KILLS = 4
_SETTLE_S = 2  # for a restarted worker to give its KV pool all of its pages
_POOL_TOKENS = 4096  # small enough for the load below to touch all of it


def _idle_percent(server: Server) -> float:
    root = psutil.Process(server.process.popen.pid)
    processes = [root, *root.children()]
    before = sum(sum(process.cpu_times()[:2]) for process in processes)
    time.sleep(_IDLE_S)
    return 100 * (sum(sum(process.cpu_times()[:2]) for process in processes) - before) / _IDLE_S


def _peak_bytes(pid: int) -> int:
    (kib,) = re.findall(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(kib) << 10


def _settled_bytes(server: Server) -> float:
    """The memory of all processes apart from their KV pools. A shared page counts once."""
    root = psutil.Process(server.process.popen.pid)
    total = sum(each.memory_full_info().pss for each in [root, *root.children(recursive=True)])
    return float(total - server.total("kv_pool_bytes"))


def _slowest_restart_s(server: Server) -> float:
    """From SIGKILL until the router has the worker ready again."""
    times_s = []
    for role in ("prefill", "decode") * (_NUM_KILLS // 2):
        (worker,) = server.workers(role)
        killed_at = time.monotonic()
        os.kill(worker["pid"], signal.SIGKILL)
        server.wait_for_workers(2, gone=worker["id"])
        times_s.append(time.monotonic() - killed_at)
        time.sleep(_SETTLE_S)
    return max(times_s)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    model = parser.parse_args().model
    with Server(model, f"--kv-cache-tokens={_POOL_TOKENS}") as server:
        batch(Load(server.client))
        completed(server.client, request(_POOL_TOKENS - 16, 16))
        figures = [
            ("seconds to ready", server.ready_s, 30),
            ("idle, all processes, % of a core", _idle_percent(server), 3),
        ]
        for worker in server.workers():
            metrics = scrape(worker["metrics_url"])
            extra = _peak_bytes(worker["pid"]) - metrics["weight_bytes"] - metrics["kv_pool_bytes"]
            figures.append((f"{worker['role']}: peak MB beyond weights and KV", extra / 1e6, 600))
    with Server(model, "--mixed=1") as server:
        one_worker_bytes = _settled_bytes(server)
        weights_mb = round(server.total("weight_bytes") / 1e6)
    with Server(model) as server:
        added_mb = (_settled_bytes(server) - one_worker_bytes) / 1e6
        figures.append(("a second worker: MB added beyond its KV", added_mb, weights_mb))
        figures.append(("seconds until a killed worker is back", _slowest_restart_s(server), 2))
    for name, value, limit in figures:
        print(f"{name:42}{value:8.1f}  ({'within' if value < limit else 'OVER'} {limit})")
    return any(value >= limit for _, value, limit in figures)


if __name__ == "__main__":
    sys.exit(main())
