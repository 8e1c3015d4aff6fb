"""What Python costs beside the kernels, what the router costs, and how many streams it holds."""

import contextlib
import http.client
import json
import sys
import time
from typing import Any

import psutil

from benchmarks.server import Process, Server, cpu_s
from benchmarks.table import Table, new_parser, report
from kvbaton import host
from kvbaton.checkpoint.files import Checkpoint
from kvbaton.core.plan import Chunk, NewSequence, Plan
from kvbaton.executor.loading import load_model
from kvbaton.kernels.cpu.backend import CpuBackend
from kvbaton.models.config import ModelConfig
from kvbaton.models.memory_plan import plan_memory
from kvbaton.models.options import ModelOptions
from kvbaton.protocol.record import Sampling
from kvbaton_cli.completions import CompletionsClient
from kvbaton_cli.tools.bench.load import Load, request
from kvbaton_cli.tools.bench.workloads import require_success

_BATCH = 16


class _Timed:
    """Adds up the time spent in another object's methods."""

    def __init__(self, inner: Any) -> None:
        self.inner, self.total_s = inner, 0.0

    def __getattr__(self, name: str) -> Any:
        def call(*arguments: Any) -> Any:
            started = time.perf_counter()
            result = getattr(self.inner, name)(*arguments)
            self.total_s += time.perf_counter() - started
            return result

        return call


def _runner_s(model: str) -> float:
    """Python's time in a step of the runner."""
    found, backend = Checkpoint.find(model), CpuBackend(host.cores())
    config = ModelConfig.read(found)
    runner = load_model(found, config, plan_memory(config, ModelOptions(), 1 << 40), backend).runner
    runner.step(
        Plan([], [NewSequence(i, [5] * 128, 128, Sampling(999)) for i in range(_BATCH)], [])
    )
    timed: Any = _Timed(backend._device)
    backend._device, started = timed, time.perf_counter()
    for start in range(127, 191):
        chunks = [Chunk(i, start, 1, list(range(12 * i, 12 * i + 12)), True) for i in range(_BATCH)]
        runner.step(Plan([], [], chunks))
    return float(time.perf_counter() - started - timed.total_s) / 64


def _loop_cpu_s(
    client: CompletionsClient, pids: list[int], num_steps: int
) -> tuple[list[float], float]:
    """Returns the CPU time of each process's main thread in a step, and the step's own time."""
    before = [cpu_s(pid, thread=pid) for pid in pids]
    bodies = [request(8, num_steps) for _ in range(_BATCH)]
    run = require_success(Load(client).closed(bodies, _BATCH))
    used_s = [cpu_s(pid, thread=pid) - start for pid, start in zip(pids, before, strict=True)]
    return [each / num_steps for each in used_s], run.took_s / num_steps


def _router_of(server: Server) -> psutil.Process:
    return next(
        c for c in psutil.Process(server.process.popen.pid).children() if "router" in c.cmdline()
    )


def _hold_streams(server: Server, count: int) -> float:
    """Returns how many were open together. All must then complete."""
    host.allow_many_sockets()
    with contextlib.ExitStack() as stack:
        connections = [
            http.client.HTTPConnection(server.client.host, server.client.port) for _ in range(count)
        ]
        for connection in connections:
            stack.callback(connection.close)
            connection.request(
                "POST", "/v1/completions", json.dumps(request(2, 3) | {"stream": True})
            )
        responses = [connection.getresponse() for connection in connections]
        most_open = server.admin.metrics()["router_requests"]
        if any(response.read().count(b'"choices"') != 3 for response in responses):
            raise RuntimeError("a stream did not complete")
    return most_open


def measure(model: str, num_steps: int, num_streams: int) -> Table:
    command = [sys.executable, "-m", "benchmarks.bare_stream", 0]
    with Server(model, "--mixed=1") as server, contextlib.closing(Process(command, {})) as bare:
        port = int(bare.expect(r"running on http://[\d.]+:(\d+)")[1])
        bare_client = CompletionsClient("127.0.0.1", port)
        router = _router_of(server)
        pids = [server.workers()[0]["pid"], router.pid]
        (engine_s, router_s), step_s = _loop_cpu_s(server.client, pids, num_steps)
        (bare_s,), _ = _loop_cpu_s(bare_client, [bare.popen.pid], num_steps)
        most_open = _hold_streams(server, num_streams)
        router_mib = router.memory_info().rss >> 20
    python_s = engine_s + _runner_s(model)
    table = Table(["What", "Result"])
    table.add(f"Python's share of a step with {_BATCH} streams", f"{python_s / step_s:.1%}")
    table.add(
        "The router's CPU time for a token",
        f"{router_s / _BATCH * 1e6:.0f} µs, {router_s / bare_s:.1f} times a bare stream's",
    )
    table.add(
        "Streams open at once, and the router's memory", f"{most_open:,.0f}, in {router_mib} MiB"
    )
    return table


def main() -> int:
    parser = new_parser(__doc__)
    parser.add_argument("--tokens", type=int, default=384, help="of each stream that is timed")
    parser.add_argument("--streams", type=int, default=2500, help="that are opened together")
    given = parser.parse_args()
    return report(measure(given.model, given.tokens, given.streams), given)


if __name__ == "__main__":
    sys.exit(main())
