"""How long a stream pauses for a drain, and how soon a killed or frozen worker is noticed."""

import argparse
import os
import signal
import statistics
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks.server import DEFAULT_MODEL, Server, completed, wait_for
from kvbaton_cli.completions import Completion
from kvbaton_cli.tools.bench.load import request

_WINDOW = 30  # tokens; the drain is ordered between two such windows


def _drain_pause(server: Server, context: int, *, busy: bool) -> tuple[float, float, float]:
    """The usual gap, and the longest before and after the drain, in seconds."""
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
    return statistics.median(before), max(before), max(after)


def _time_to_notice_s(server: Server, signum: signal.Signals) -> float:
    server.wait_for_workers(2)
    victim = server.workers()[0]
    started = time.monotonic()
    os.kill(victim["pid"], signum)
    try:
        while any(w["id"] == victim["id"] for w in server.workers()):
            if time.monotonic() > started + 60:
                break
            time.sleep(0.002)
        return time.monotonic() - started
    finally:
        if signum == signal.SIGSTOP:
            os.kill(victim["pid"], signal.SIGCONT)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    missed = False
    with Server(arguments.model, "--mixed=2") as server:
        print("A drain, with nothing recomputed: decode steps added to the longest gap (target 2)")
        for busy, context in ((False, 100), (False, 2000), (True, 100), (True, 2000)):
            rounds = [_drain_pause(server, context, busy=busy) for _ in range(arguments.rounds)]
            added = [(after - before) / step for step, before, after in rounds]
            step_ms = 1e3 * statistics.median(step for step, _, _ in rounds)
            print(
                f"  {context:5} tokens, {'busy' if busy else 'idle'} destination: median "
                f"{statistics.median(added):.2f}, worst {max(added):.2f} ({step_ms:.0f} ms each)",
                flush=True,
            )
            missed |= max(added) > 2
        for name, signum, target_s in (
            ("killed", signal.SIGKILL, 0.2),
            ("frozen", signal.SIGSTOP, 5),
        ):
            times_s = [_time_to_notice_s(server, signum) for _ in range(arguments.rounds)]
            print(
                f"A {name} worker is noticed in: median {statistics.median(times_s):.3f} s, "
                f"worst {max(times_s):.3f} s (target {target_s})"
            )
            missed |= max(times_s) > target_s
    return missed


if __name__ == "__main__":
    sys.exit(main())
