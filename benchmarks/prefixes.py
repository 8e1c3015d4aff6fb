"""The prefix hit rate on Mooncake's trace: routed by cache, in turn, and with one pooled cache."""

import argparse
import contextlib
import itertools
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.random_models import checkpoint
from benchmarks.server import Server, completed
from kvbaton_cli.tools.bench.traces import Entry, read_trace

_DIVISOR, _AT_A_TIME = 8, 8


def _hit_rate(servers: list[Server], entries: list[Entry]) -> float:
    def send(server: Server, entry: Entry) -> int:
        usage = completed(server.client, entry.body(0)).usage
        return int(usage["prompt_tokens_details"]["cached_tokens"])

    with ThreadPoolExecutor(_AT_A_TIME) as threads:
        hits = sum(threads.map(send, itertools.cycle(servers), entries))
    return hits / sum(entry.prompt_tokens for entry in entries)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path)
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--pool", type=int, default=1 << 18, help="tokens on each of four workers")
    given = parser.parse_args()
    entries, rates = read_trace(given.trace, given.requests, _DIVISOR, 4096), {}
    own, pooled = f"--kv-cache-tokens={given.pool}", f"--kv-cache-tokens={4 * given.pool}"
    fleets = {
        "one pooled cache": [["--mixed=1", pooled]],
        "four mixed workers": [["--mixed=4", own]],
        "two prefill and two decode": [["--prefill=2", "--decode=2", "--placement=adaptive", own]],
        "four workers, round-robin": [["--mixed=1", own]] * 4,
    }
    with tempfile.TemporaryDirectory() as folder:
        model = checkpoint("tiny", Path(folder), "cpu")
        for name, fleet in fleets.items():
            with contextlib.ExitStack() as stack:
                servers = [stack.enter_context(Server(model, *flags)) for flags in fleet]
                rates[name] = _hit_rate(servers, entries)
                steps = [
                    w["computed_tokens_total"]
                    for s in servers
                    for w in s.scrapes().values()
                    if "steps_total" in w
                ]
            share, busiest = rates[name] / rates["one pooled cache"], max(steps) / sum(steps)
            print(
                f"{name:28}{rates[name]:6.1%}, {share:4.0%} of pooled; busiest {busiest:.0%}",
                flush=True,
            )
    return rates["four mixed workers"] < 0.85 * rates["one pooled cache"]


if __name__ == "__main__":
    sys.exit(main())
