"""Poisson arrivals at ten times the sustainable rate: memory, answers and throughput.

Other flags go to `serve`.
"""

import random
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import psutil

from benchmarks.server import Server, completed
from benchmarks.table import Table, new_parser, progress, report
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
    children = psutil.Process(server.process.popen.pid).children(recursive=True)
    return float(sum(child.memory_full_info().pss for child in children) / 1e6)


def _send(server: Server) -> tuple[str, float]:
    """Returns how a request ended, and its seconds."""
    result = server.client.complete(request(PROMPT_TOKENS, OUTPUT_TOKENS))
    took_s = time.monotonic() - result.sent_at
    if result.status in (429, 503) and result.retry_after:
        return "refused", took_s
    if result.error or len(result.choices[0].tokens) != OUTPUT_TOKENS:
        progress(f"A request failed: {result.error}")
        return "failed", took_s
    return "answered", took_s


def measure(server: Server, seconds: float, peak_seconds: float) -> Table:
    peak = max(peak_rate(server, clients, peak_seconds) for clients in (16, 48))
    rate = 10 * peak / OUTPUT_TOKENS
    progress(f"The peak is {peak:.0f} tokens/s. Sending {rate:.1f} requests/s.")
    sent, memory_mb = [], []
    with ThreadPoolExecutor(_MAX_OPEN) as threads:
        generated_before = _generated(server)
        started_at = due = time.monotonic()
        for third in (1, 2, 3):
            while (due := due + random.expovariate(rate)) < started_at + seconds * third / 3:
                time.sleep(max(0, due - time.monotonic()))
                sent.append(threads.submit(_send, server))
            memory_mb.append(_memory_mb(server))
        share = (_generated(server) - generated_before) / (time.monotonic() - started_at) / peak
    results = [each.result() for each in sent]
    outcomes = Counter(outcome for outcome, _ in results)
    # The first third touches the KV pools' pages for the first time.
    growth = memory_mb[-1] / memory_mb[0] - 1
    recomputed = server.total("recomputed_tokens_total") / server.total("computed_tokens_total")

    table = Table(["What", "Result", "Target"])
    counts = ", ".join(f"{outcomes[each]:,} {each}" for each in ("answered", "refused", "failed"))
    table.add(f"Requests in {seconds:g} s", counts, "None fails", met=not outcomes["failed"])
    table.add(
        "Throughput, as a share of the peak", f"{share:.0%}", "At least 90%", met=share >= 0.9
    )
    table.add(
        "Growth of memory after the first third", f"{growth:.1%}", "Under 2%", met=growth < 0.02
    )
    table.add("Tokens recomputed after preemption", f"{recomputed:.1%}", "")
    table.add("The longest request", f"{max(took_s for _, took_s in results):.0f} s", "")
    return table


def main() -> int:
    parser = new_parser(__doc__)
    parser.add_argument("--seconds", type=float, default=120, help="of overload")
    parser.add_argument("--peak-seconds", type=float, default=16, help="of each trial of the peak")
    given, flags = parser.parse_known_args()
    with Server(given.model, *flags) as server:
        table = measure(server, given.seconds, given.peak_seconds)
    return report(table, given)


if __name__ == "__main__":
    sys.exit(main())
