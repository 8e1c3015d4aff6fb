"""One worker on 1, 2 and 3 ranks, in turns: each rank's memory, and its speed beside one rank's."""

import contextlib
import statistics
import sys
from collections.abc import Callable
from functools import partial

import psutil

from benchmarks.in_turns import ratios, take_turns
from benchmarks.server import Server, completed
from benchmarks.table import Table, new_parser, report
from kvbaton_cli.tools.bench.load import request

_POOL_TOKENS = 16384
_RANK_COUNTS = (1, 2, 3)


def _step_s(server: Server) -> float:
    return statistics.mean(completed(server.client, request(128, 64)).choices[0].gaps_s())


def _prompt_s(server: Server) -> float:
    result = completed(server.client, request(512, 1))
    return result.choices[0].times[0] - result.sent_at


def _largest_rank_mib(server: Server) -> float:
    """Pages that several processes map are divided among them."""
    ranks = map(psutil.Process, server.workers()[0]["rank_pids"])
    return float(max(rank.memory_full_info().pss for rank in ranks) / 2**20)


def _speeds(
    servers: dict[int, Server], time_s: Callable[[Server], float], rounds: int
) -> dict[int, float]:
    """Returns each server's speed, divided by that of one rank."""
    turns = {ranks: partial(time_s, server) for ranks, server in servers.items()}
    times_s = take_turns(turns, rounds)
    return {ranks: statistics.median(ratios(times_s[1], times_s[ranks])) for ranks in servers}


def main() -> int:
    parser = new_parser(__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    given = parser.parse_args()
    speed_titles = ["Decode speed", "Prefill speed, for 512 tokens"]
    table = Table(["Ranks", "The largest rank's memory", *speed_titles])
    with contextlib.ExitStack() as stack:
        flags = ("--mixed=1", f"--kv-cache-tokens={_POOL_TOKENS}")
        servers = {
            ranks: stack.enter_context(Server(given.model, *flags, f"--decode-tp={ranks}"))
            for ranks in _RANK_COUNTS
        }
        decode = _speeds(servers, _step_s, given.rounds)
        prefill = _speeds(servers, _prompt_s, given.rounds)
        for ranks, server in servers.items():
            memory = f"{_largest_rank_mib(server):,.0f} MiB"
            table.add(ranks, memory, f"{decode[ranks]:.2f}", f"{prefill[ranks]:.2f}")
    return report(table, given)


if __name__ == "__main__":
    sys.exit(main())
