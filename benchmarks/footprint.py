"""What a default `kvbaton serve` costs: time to ready, idle CPU and each worker's memory."""

import argparse
import re
import sys
import time
from pathlib import Path

import psutil

from benchmarks.server import DEFAULT_MODEL, Server, completed
from kvbaton_cli.tools.admin_client import scrape
from kvbaton_cli.tools.bench.load import Load, request
from kvbaton_cli.tools.bench.workloads import batch

_IDLE_S = 20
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


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    with Server(parser.parse_args().model, f"--kv-cache-tokens={_POOL_TOKENS}") as server:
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
    for name, value, limit in figures:
        print(f"{name:42}{value:8.1f}  ({'within' if value < limit else 'OVER'} {limit})")
    return any(value >= limit for _, value, limit in figures)


if __name__ == "__main__":
    sys.exit(main())
