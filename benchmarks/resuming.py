"""How soon a stream goes on at another router, and what it costs to make streams resumable."""

import argparse
import contextlib
import dataclasses
import http.client
import itertools
import json
import statistics
import sys
import time
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

from benchmarks.in_turns import ratios, take_turns
from benchmarks.server import ExtraRouter, Front, Server, cpu_s
from benchmarks.table import Table, new_parser, report
from kvbaton.net import http_client
from kvbaton.net.sockets import join_address
from kvbaton_cli.tools.bench.load import Load, request
from kvbaton_cli.tools.bench.workloads import require_success

_BATCH, _OUTPUT_TOKENS = 32, 128
_TARGET_PAUSE_S, _TARGET_THROUGHPUT = 1.0, 0.95
_WATCHED_GAPS = 20  # the first tokens after a kill can be ones that the worker had ready


class _Turn(NamedTuple):
    tokens_per_s: float
    router_s: float  # of CPU time, for each token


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


def _pause_s(
    server: Server, given: argparse.Namespace, logprobs: int | None
) -> tuple[float, float]:
    """Returns the longest wait for a token after the kill, and the time of the part before it."""
    body = request(100, given.kill_at + given.tokens_left, logprobs=logprobs)
    restored = server.total("restored_tokens_total")
    num_tokens, cursor, killed_at = 0, "", 0.0
    with ExtraRouter(server, given.model, "--placement=adaptive") as first:
        started_at = time.monotonic()
        with contextlib.suppress(OSError, http.client.HTTPException):
            for event_id, _ in _chunks(first, body):
                num_tokens, cursor = num_tokens + 1, event_id
                if num_tokens == given.kill_at:
                    killed_at = time.monotonic()
                    first.process.popen.kill()
        times = [time.monotonic() for _ in _chunks(server, body, cursor)]
    if num_tokens + len(times) != body["max_tokens"]:
        raise RuntimeError("the stream lost or repeated tokens")
    if server.total("restored_tokens_total") - restored < given.kill_at:
        raise RuntimeError("the stream was generated again")
    watched = itertools.pairwise([killed_at, *times[:_WATCHED_GAPS]])
    return max(later - earlier for earlier, later in watched), killed_at - started_at


def pauses(table: Table, server: Server, given: argparse.Namespace) -> None:
    for name, logprobs in (
        (f"The pause after a kill {given.kill_at:,} tokens in", None),
        ("The same with logprobs", 5),
    ):
        pause_s, before_s = max(_pause_s(server, given, logprobs) for _ in range(given.kills))
        result = f"{pause_s * 1e3:,.0f} ms; those tokens had taken {before_s:.0f} s"
        table.add(name, result, f"Under {_TARGET_PAUSE_S:g} s", met=pause_s <= _TARGET_PAUSE_S)


def _turn(router: ExtraRouter, *, resumable: bool) -> _Turn:
    client = dataclasses.replace(router.client, resume_within_s=1 if resumable else 0)
    bodies = [request(16, _OUTPUT_TOKENS) for _ in range(_BATCH)]
    pid = router.process.popen.pid
    cpu_before_s = cpu_s(pid, "*")
    run = require_success(Load(client).closed(bodies, _BATCH))
    num_tokens = run.total("output_tokens")
    return _Turn(num_tokens / run.took_s, (cpu_s(pid, "*") - cpu_before_s) / num_tokens)


def cost(table: Table, server: Server, given: argparse.Namespace) -> None:
    with ExtraRouter(server, given.model, "--placement=adaptive") as router:
        _turn(router, resumable=True)  # to warm up
        turns = {each: partial(_turn, router, resumable=each) for each in (True, False)}
        resumable, plain = take_turns(turns, given.rounds).values()
    shares = ratios(
        [each.tokens_per_s for each in resumable], [each.tokens_per_s for each in plain]
    )
    table.add(
        "Throughput of resumable streams, divided by that of plain ones",
        f"{statistics.median(shares):.2f}, from {min(shares):.2f} to {max(shares):.2f}",
        f"At least {_TARGET_THROUGHPUT}",
        met=statistics.median(shares) >= _TARGET_THROUGHPUT,
    )
    costs = ratios([each.router_s for each in resumable], [each.router_s for each in plain])
    name = "The router's CPU time for a token, resumable divided by plain"
    table.add(name, f"{statistics.median(costs):.2f}", "")


def main() -> int:
    parser = new_parser(__doc__)
    parser.add_argument("--kills", type=int, default=1, help="for each kind; the worst counts")
    parser.add_argument("--kill-at", type=int, default=2000, help="tokens into the stream")
    parser.add_argument("--tokens-left", type=int, default=200, help="at the kill")
    parser.add_argument("--rounds", type=int, default=6, help="of the throughput")
    given = parser.parse_args()
    table = Table(["What", "Result", "Target"])
    with Server(given.model, "--placement=adaptive") as server:
        pauses(table, server, given)
        cost(table, server, given)
    return report(table, given)


if __name__ == "__main__":
    sys.exit(main())
