"""The prefix hit rate on Mooncake's trace: with one pooled cache, with peers, and with a disk."""

import contextlib
import itertools
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from benchmarks.random_models import tiny_checkpoint
from benchmarks.server import Server, completed
from benchmarks.table import Table, new_parser, report
from kvbaton_cli.tools.bench.traces import Entry, read_trace

_DIVISOR, _AT_A_TIME = 8, 8
_UNBOUNDED = "One worker whose pool holds everything"
_POOLED = "One worker with all four pools"


class _Fleet(NamedTuple):
    servers: list[list[str]]  # the flags of each
    compared_with: str | None = None  # an earlier fleet
    target: float = 0  # as a share of that one's hit rate


def _hit_rate(servers: list[Server], entries: list[Entry]) -> float:
    def send(server: Server, entry: Entry) -> int:
        usage = completed(server.client, entry.body(0)).usage
        return int(usage["prompt_tokens_details"]["cached_tokens"])

    with ThreadPoolExecutor(_AT_A_TIME) as threads:
        hits = sum(threads.map(send, itertools.cycle(servers), entries))
    return hits / sum(entry.prompt_tokens for entry in entries)


def _fleets(pool: int, num_tokens: int, folder: Path) -> dict[str, _Fleet]:
    def split(tokens: int, *flags: str) -> list[list[str]]:
        roles = ["--prefill=2", "--decode=2", "--placement=adaptive"]
        return [[*roles, f"--kv-cache-tokens={tokens}", *flags]]

    own = f"--kv-cache-tokens={pool}"
    with_disk = split(pool // 8, f"--kv-offload-dir={folder / 'kv'}")
    return {
        _UNBOUNDED: _Fleet([["--mixed=1", f"--kv-cache-tokens={num_tokens}"]]),
        _POOLED: _Fleet([["--mixed=1", f"--kv-cache-tokens={4 * pool}"]]),
        "Four separate servers, round-robin": _Fleet([["--mixed=1", own]] * 4),
        "Four mixed workers": _Fleet([["--mixed=4", own]], _POOLED, 0.85),
        "Two prefill and two decode workers": _Fleet(split(pool), _POOLED, 0.97),
        "The same with `--no-prefix-fetch`": _Fleet(split(pool, "--no-prefix-fetch")),
        "The same with an eighth of the pools": _Fleet(split(pool // 8)),
        "The same with an eighth of the pools and a disk": _Fleet(with_disk, _UNBOUNDED, 0.9),
    }


def measure(entries: list[Entry], pool: int, folder: Path) -> Table:
    model = tiny_checkpoint(folder)
    num_tokens = sum(entry.prompt_tokens + entry.output_tokens for entry in entries)
    table = Table(["Fleet", "Prompt tokens that were cached", "Target"])
    rates: dict[str, float] = {}
    for name, fleet in _fleets(pool, num_tokens, folder).items():
        with contextlib.ExitStack() as stack:
            servers = [stack.enter_context(Server(model, *flags)) for flags in fleet.servers]
            rates[name] = _hit_rate(servers, entries)
        if fleet.compared_with:
            target = f"{fleet.target:.0%} of the rate of {fleet.compared_with.lower()}"
            is_met = rates[name] >= fleet.target * rates[fleet.compared_with]
            table.add(name, f"{rates[name]:.1%}", target, met=is_met)
        else:
            table.add(name, f"{rates[name]:.1%}", "")
    return table


def main() -> int:
    parser = new_parser(__doc__, model=None)
    parser.add_argument("--mooncake-trace", type=Path, required=True)
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--pool", type=int, default=1 << 18, help="tokens on each of four workers")
    given = parser.parse_args()
    entries = read_trace(given.mooncake_trace, given.requests, _DIVISOR, 4096)
    with tempfile.TemporaryDirectory() as folder:
        table = measure(entries, given.pool, Path(folder))
    return report(table, given)


if __name__ == "__main__":
    sys.exit(main())
