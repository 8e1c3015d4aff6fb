"""How soon a stream goes on at another router, and what it costs to make streams resumable."""

import argparse
import contextlib
import dataclasses
import http.client
import json
import statistics
import sys
import time
from collections.abc import Iterator
from typing import Any

from benchmarks.server import DEFAULT_MODEL, KVBATON, Front, Process, Server, cpu_s
from kvbaton.net import http_client
from kvbaton.net.sockets import join_address
from kvbaton_cli.tools.bench.load import Load, request
from kvbaton_cli.tools.bench.workloads import require_success

_TOKENS_IN, _TOKENS_LEFT = 2000, 200
_BATCH, _OUTPUT_TOKENS = 32, 128
_TARGET_PAUSE_S, _TARGET_COST = 1.0, 0.05


@contextlib.contextmanager
def _another_router(server: Server, model: str) -> Iterator[tuple[Front, Process]]:
    addresses = [worker["address"] for worker in server.workers()]
    command = [*KVBATON, "router", model, f"--workers={','.join(addresses)}"]
    command += ["--host=127.0.0.1", "--port=18000", "--admin-port=18001", "--placement=adaptive"]
    with contextlib.closing(Process(command, {"KVBATON_CLUSTER_TOKEN": server.token})) as process:
        process.expect("ready at")
        front = Front("127.0.0.1", 18000, 18001, server.token)
        front.wait_for_workers(len(addresses))
        yield front, process


def _chunks(front: Front, body: dict[str, Any], after: str = "") -> Iterator[tuple[str, Any]]:
    """Yields each chunk's id and choice."""
    with http_client.request(
        join_address(front.client.host, front.client.port),
        "POST",
        "/v1/completions",
        timeout_s=600,
        json_body=json.dumps(body | {"stream": True}),
        headers={"Kvbaton-Resumable": "true", "Last-Event-ID": after},
    ) as response:
        event_id = ""
        for line in response:
            if line.startswith(b"id: "):
                event_id = line.removeprefix(b"id: ").strip().decode()
            elif line.startswith(b"data: {"):
                yield event_id, json.loads(line.removeprefix(b"data: "))["choices"][0]


def _pause_s(server: Server, model: str, logprobs: int | None) -> tuple[float, float]:
    """Returns the longest wait for a token after the kill, and the time that the first part took.

    The first tokens after the kill can be ones that the worker had ready, so it looks at 20.
    """
    body = request(100, _TOKENS_IN + _TOKENS_LEFT, logprobs=logprobs)
    restored = server.total("restored_tokens_total")
    num_tokens, cursor, killed_at = 0, "", 0.0
    with _another_router(server, model) as (first, process):
        started_at = time.monotonic()
        with contextlib.suppress(OSError, http.client.HTTPException):
            for event_id, _ in _chunks(first, body):
                num_tokens, cursor = num_tokens + 1, event_id
                if num_tokens == _TOKENS_IN:
                    killed_at = time.monotonic()
                    process.popen.kill()
        times = [killed_at] + [time.monotonic() for _ in _chunks(server, body, cursor)]
    if num_tokens + len(times) - 1 != body["max_tokens"]:
        raise RuntimeError("the stream lost or repeated tokens")
    if server.total("restored_tokens_total") - restored < _TOKENS_IN:
        raise RuntimeError("the stream was generated again")
    longest_gap_s = max(times[i + 1] - times[i] for i in range(20))
    return longest_gap_s, killed_at - started_at


def _throughput(front: Front, router_pid: int, *, resumable: bool) -> tuple[float, float]:
    """Returns the tokens a second, and the router's CPU time for each."""
    client = dataclasses.replace(front.client, resume_within_s=1 if resumable else 0)
    bodies = [request(16, _OUTPUT_TOKENS) for _ in range(_BATCH)]
    cpu_before_s = cpu_s(router_pid, "*")
    run = require_success(Load(client).closed(bodies, _BATCH))
    num_tokens = run.total("output_tokens")
    return num_tokens / run.took_s, (cpu_s(router_pid, "*") - cpu_before_s) / num_tokens


def _cost(server: Server, model: str, rounds: int) -> float:
    """Prints and returns the median loss of throughput, over pairs of runs in alternating order."""
    runs: dict[bool, list[tuple[float, float]]] = {False: [], True: []}
    with _another_router(server, model) as (front, process):
        _throughput(front, process.popen.pid, resumable=True)
        for number in range(rounds):
            for resumable in (False, True) if number % 2 else (True, False):
                runs[resumable].append(_throughput(front, process.popen.pid, resumable=resumable))
    pairs = zip(runs[False], runs[True], strict=True)
    ratios = [resumable_rate / plain_rate for (plain_rate, _), (resumable_rate, _) in pairs]
    print(
        f"Throughput of resumable streams over plain ones: median {statistics.median(ratios):.3f}, "
        f"from {min(ratios):.3f} to {max(ratios):.3f} (target {1 - _TARGET_COST})"
    )
    for resumable, name in ((False, "plain"), (True, "resumable")):
        router_us = 1e6 * statistics.median(router_s for _, router_s in runs[resumable])
        print(f"  The router's time for a token, {name}: {router_us:.0f} us")
    return 1 - statistics.median(ratios)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--kills", type=int, default=2, help="for each kind of request")
    parser.add_argument("--rounds", type=int, default=12, help="pairs of runs for the throughput")
    arguments = parser.parse_args()
    with Server(arguments.model, "--placement=adaptive") as server:
        missed = _cost(server, arguments.model, arguments.rounds) > _TARGET_COST
        for logprobs, name in ((None, "plain"), (5, "with logprobs")):
            for _ in range(arguments.kills):
                pause_s, first_part_s = _pause_s(server, arguments.model, logprobs)
                print(
                    f"A router is killed {_TOKENS_IN} tokens into a stream, {name}: it pauses for "
                    f"{pause_s:.3f} s (target {_TARGET_PAUSE_S}); those took {first_part_s:.0f} s",
                    flush=True,
                )
                missed |= pause_s > _TARGET_PAUSE_S
    return missed


if __name__ == "__main__":
    sys.exit(main())
