"""How long a stream pauses for a drain, and how soon a killed or frozen worker is noticed."""

import os
import signal
import statistics
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks.server import Server, completed, wait_for
from benchmarks.table import Table, new_parser, report
from kvbaton_cli.completions import Completion
from kvbaton_cli.tools.bench.load import request

_WINDOW = 30  # tokens; the drain is ordered between two such windows
_TARGET_STEPS = 2


def _steps_added_by_drain(server: Server, context: int, *, busy: bool) -> float:
    """Compares the longest gap after the drain with the longest before it."""
    server.wait_for_workers(2)
    moved, recomputed = server.total("migrations_total"), server.total("recomputed_tokens_total")
    reached, over = threading.Event(), threading.Event()

    def watch(result: Completion) -> None:
        if len(result.choices[0].tokens) == _WINDOW:
            reached.set()

    def until_over(_: Completion) -> None:
        if over.is_set():
            raise ConnectionAbortedError

    with ThreadPoolExecutor(2) as threads:
        stream = threads.submit(completed, server.client, request(context, 2 * _WINDOW), watch)
        victim = wait_for(lambda: next((w for w in server.workers() if w["running"]), None))
        if busy:  # it lands on the other worker
            threads.submit(server.client.complete, request(16, 4000), until_over)
        reached.wait(300)
        server.admin.drain(victim["id"])
        gaps_s = stream.result().choices[0].gaps_s()
        over.set()
    server.wait_for_workers(2, gone=victim["id"])
    if server.total("migrations_total") != moved + 1:
        raise RuntimeError("the stream did not move with its KV")
    if server.total("recomputed_tokens_total") > recomputed:
        raise RuntimeError("the drain recomputed tokens")
    before, after = gaps_s[: _WINDOW - 1], gaps_s[_WINDOW - 1 :]
    return (max(after) - max(before)) / statistics.median(before)


def _time_to_notice_s(server: Server, signum: signal.Signals) -> float:
    server.wait_for_workers(2)
    victim = server.workers()[0]
    started = time.monotonic()
    os.kill(victim["pid"], signum)
    try:
        while any(w["id"] == victim["id"] for w in server.workers()):
            if time.monotonic() > started + 60:
                raise TimeoutError("the router still has the worker")
            time.sleep(0.002)
        return time.monotonic() - started
    finally:
        if signum == signal.SIGSTOP:
            os.kill(victim["pid"], signal.SIGCONT)


def measure(server: Server, contexts: list[int], rounds: int) -> Table:
    table = Table(["What", "Median", "Worst", "Target for the worst"])

    def add(name: str, figures: list[float], target: float) -> None:
        median, worst = statistics.median(figures), max(figures)
        table.add(name, f"{median:.2f}", f"{worst:.2f}", target, met=worst <= target)

    for destination, busy in (("an idle", False), ("a busy", True)):
        for context in contexts:
            added = [_steps_added_by_drain(server, context, busy=busy) for _ in range(rounds)]
            name = f"Steps that a drain adds at {context:,} tokens, to {destination} worker"
            add(name, added, _TARGET_STEPS)
    for fate, signum, target_s in (("killed", signal.SIGKILL, 0.2), ("frozen", signal.SIGSTOP, 5)):
        times_s = [_time_to_notice_s(server, signum) for _ in range(rounds)]
        add(f"Seconds to notice a {fate} worker", times_s, target_s)
    return table


def main() -> int:
    parser = new_parser(__doc__)
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--contexts", type=int, nargs="+", default=[100, 2000])
    given = parser.parse_args()
    with Server(given.model, "--mixed=2") as server:
        table = measure(server, given.contexts, given.rounds)
    return report(table, given)


if __name__ == "__main__":
    sys.exit(main())
