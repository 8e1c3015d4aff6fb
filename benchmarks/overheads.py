"""What Python costs beside the kernels, what the router costs, and how many streams it holds."""

import contextlib
import http.client
import json
import resource
import sys
import time
from typing import Any

import psutil

from benchmarks.server import DEFAULT_MODEL, Process, Server, cpu_s
from kvbaton import host
from kvbaton.checkpoint.files import Checkpoint
from kvbaton.core.plan import Chunk, NewSequence, Plan
from kvbaton.executor.loading import load_model
from kvbaton.kernels.cpu.backend import CpuBackend
from kvbaton.models.config import ModelConfig
from kvbaton.models.memory_plan import ModelOptions, plan_memory
from kvbaton.protocol.record import Sampling
from kvbaton_cli.completions import CompletionsClient
from kvbaton_cli.tools.bench.load import Load, request
from kvbaton_cli.tools.bench.workloads import require_success

_BATCH, _TOKENS, _STREAMS = 16, 384, 2500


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


def _runner_s() -> float:
    """Python's time in a step of the runner."""
    found, backend = Checkpoint.find(DEFAULT_MODEL), CpuBackend(host.cores())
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


def _loop_cpu_s(client: CompletionsClient, pids: list[int]) -> tuple[list[float], float]:
    """For each process's main thread in a step at that batch, and the step's own time."""
    before = list(map(cpu_s, pids, pids))
    run = require_success(Load(client).closed([request(8, _TOKENS) for _ in range(_BATCH)], _BATCH))
    after = map(cpu_s, pids, pids)
    return [(b - a) / _TOKENS for a, b in zip(before, after, strict=True)], run.took_s / _TOKENS


def _router_of(server: Server) -> psutil.Process:
    return next(
        c for c in psutil.Process(server.process.popen.pid).children() if "router" in c.cmdline()
    )


def _hold_streams(server: Server) -> float:
    """Returns how many were open together. All must then complete."""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))
    with contextlib.ExitStack() as stack:
        connections = [
            http.client.HTTPConnection(server.client.host, server.client.port)
            for _ in range(_STREAMS)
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


def main() -> None:
    command = [sys.executable, "-m", "benchmarks.bare_stream", 0]
    with (
        Server(DEFAULT_MODEL, "--mixed=1") as server,
        contextlib.closing(Process(command, {})) as bare,
    ):
        port = int(bare.expect(r"running on http://[\d.]+:(\d+)")[1])
        pids = [server.workers()[0]["pid"], _router_of(server).pid]
        (engine_s, router_s), step_s = _loop_cpu_s(server.client, pids)
        (bare_s,), _ = _loop_cpu_s(CompletionsClient("127.0.0.1", port), [bare.popen.pid])
        most_open = _hold_streams(server)
        print(
            f"{most_open:.0f} streams at once, in {_router_of(server).memory_info().rss >> 20} MiB"
        )
    python_s = engine_s + _runner_s()
    print(f"Python: {python_s / step_s:.1%} of a step of {step_s * 1e3:.1f} ms")
    print(f"Router: {router_s / _BATCH * 1e6:.0f} us a token; bare: {bare_s / _BATCH * 1e6:.0f}")


if __name__ == "__main__":
    main()
