"""Poisson arrivals at ten times the sustainable rate: memory, answers and throughput."""

import argparse
import random
import statistics
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import psutil

from benchmarks.server import DEFAULT_MODEL, Server, completed
from kvbaton_cli.completions import Completion
from kvbaton_cli.tools.bench.load import request

PROMPT_TOKENS, OUTPUT_TOKENS = 128, 128
_MAX_OPEN = 3000


def peak_rate(server: Server, clients: int, seconds: float) -> float:
    """Output tokens/s with that many clients, each sending its next request at once."""
    deadline = time.monotonic() + 1.5 * seconds

    def repeat() -> None:
        time.sleep(random.uniform(0, seconds / 4))
        while time.monotonic() < deadline:
            completed(server.client, request(PROMPT_TOKENS, OUTPUT_TOKENS))

    with ThreadPoolExecutor(clients) as threads:
        loops = [threads.submit(repeat) for _ in range(clients)]
        time.sleep(seconds / 2)
        before = _generated(server)
        time.sleep(seconds)
        rate = (_generated(server) - before) / seconds
    for loop in loops:
        loop.result()
    return rate


def _generated(server: Server) -> float:
    return server.admin.metrics()["generated_tokens_total"]


def _memory_mb(server: Server) -> float:
    children = psutil.Process(server.process.popen.pid).children()
    return float(sum(child.memory_full_info().pss for child in children) / 1e6)


def _outcome(result: Completion) -> str:
    if result.status in (429, 503) and result.retry_after:
        return "refused"
    complete = not result.error and len(result.choices[0].tokens) == OUTPUT_TOKENS
    return "answered" if complete else f"FAILED ({result.error})"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--minutes", type=int, default=10)
    arguments, flags = parser.parse_known_args()
    with Server(arguments.model, *flags) as server, ThreadPoolExecutor(_MAX_OPEN) as threads:
        peak = max(peak_rate(server, clients, 40) for clients in (16, 48))
        rate = 10 * peak / OUTPUT_TOKENS
        print(f"Peak: {peak:.0f} tokens/s. Sending {rate:.1f} requests/s.", flush=True)

        def send() -> tuple[str, float]:
            result = server.client.complete(request(PROMPT_TOKENS, OUTPUT_TOKENS))
            return _outcome(result), time.monotonic() - result.sent_at

        sent, rates, memory = [], [], []
        start = due = time.monotonic()
        for minute in range(1, arguments.minutes + 1):
            before = _generated(server)
            while (due := due + random.expovariate(rate)) < start + 60 * minute:
                time.sleep(max(0, due - time.monotonic()))
                sent.append(threads.submit(send))
            rates.append((_generated(server) - before) / 60)
            memory.append(_memory_mb(server))
            print(f"minute {minute}: {rates[-1]:.0f} tokens/s, {memory[-1]:.0f} MB", flush=True)
        results = [each.result() for each in sent]
        recomputed = server.total("recomputed_tokens_total") / server.total("computed_tokens_total")

    outcomes = Counter(outcome for outcome, _ in results)
    longest_s = max(seconds for _, seconds in results)
    # The first minutes touch the KV pools' pages for the first time.
    share, growth = statistics.mean(rates) / peak, memory[-1] / memory[len(memory) // 3] - 1
    print(", ".join(f"{count} {outcome}" for outcome, count in outcomes.most_common()))
    print(
        f"The longest request took {longest_s:.0f} s; {recomputed:.1%} of tokens were recomputed."
    )
    print(f"Throughput was {share:.0%} of the peak (target 90%).")
    print(f"Memory grew {growth:.1%} after the first third (target under 2%).")
    return share < 0.9 or growth > 0.02 or not set(outcomes) <= {"answered", "refused"}


if __name__ == "__main__":
    sys.exit(main())
