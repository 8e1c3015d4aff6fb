"""The prefix hit rate on Mooncake's trace: with one pooled cache, with peers, and with a disk."""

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
_POOLED, _UNBOUNDED = "one pooled cache", "one unbounded cache"
_WITH_PEERS, _SMALL_WITH_DISK = "2P2D", "2P2D, an eighth, with a disk"


def _hit_rate(servers: list[Server], entries: list[Entry]) -> float:
    def send(server: Server, entry: Entry) -> int:
        usage = completed(server.client, entry.body(0)).usage
        return int(usage["prompt_tokens_details"]["cached_tokens"])

    with ThreadPoolExecutor(_AT_A_TIME) as threads:
        hits = sum(threads.map(send, itertools.cycle(servers), entries))
    return hits / sum(entry.prompt_tokens for entry in entries)


def _fleets(pool: int, num_tokens: int, folder: Path) -> dict[str, list[list[str]]]:
    """Gives the flags of each server of each fleet."""

    def split(tokens: int, *flags: str) -> list[list[str]]:
        roles = ["--prefill=2", "--decode=2", "--placement=adaptive"]
        return [[*roles, f"--kv-cache-tokens={tokens}", *flags]]

    own = f"--kv-cache-tokens={pool}"
    return {
        _POOLED: [["--mixed=1", f"--kv-cache-tokens={4 * pool}"]],
        _UNBOUNDED: [["--mixed=1", f"--kv-cache-tokens={num_tokens}"]],
        "four workers, round-robin": [["--mixed=1", own]] * 4,
        "four mixed workers": [["--mixed=4", own]],
        "2P2D, no fetching": split(pool, "--no-prefix-fetch"),
        _WITH_PEERS: split(pool),
        "2P2D with a disk": split(pool, f"--kv-offload-dir={folder / 'large'}"),
        "2P2D, an eighth of the pools": split(pool // 8),
        _SMALL_WITH_DISK: split(pool // 8, f"--kv-offload-dir={folder / 'small'}"),
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path)
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--pool", type=int, default=1 << 18, help="tokens on each of four workers")
    given = parser.parse_args()
    entries, rates = read_trace(given.trace, given.requests, _DIVISOR, 4096), {}
    num_tokens = sum(entry.prompt_tokens + entry.output_tokens for entry in entries)
    with tempfile.TemporaryDirectory() as folder:
        model = checkpoint("tiny", Path(folder), "cpu")
        for name, fleet in _fleets(given.pool, num_tokens, Path(folder)).items():
            with contextlib.ExitStack() as stack:
                servers = [stack.enter_context(Server(model, *flags)) for flags in fleet]
                rates[name] = _hit_rate(servers, entries)
                fetched = dict(servers[0].fetched_tokens())
            share = rates[name] / rates[_POOLED]
            print(f"{name:32}{rates[name]:6.1%}, {share:6.1%} of pooled; {fetched}", flush=True)
    with_peers = rates[_WITH_PEERS] / rates[_POOLED]
    with_disk = rates[_SMALL_WITH_DISK] / rates[_UNBOUNDED]
    print(f"Peers alone: {with_peers:.1%} of pooled (target 97%)")
    print(f"Small pools and a disk: {with_disk:.1%} of unbounded (target 90%)")
    mixed = rates["four mixed workers"] / rates[_POOLED]
    return with_peers < 0.97 or with_disk < 0.9 or mixed < 0.85


if __name__ == "__main__":
    sys.exit(main())
