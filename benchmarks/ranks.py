"""One worker on 1, 2 and 3 ranks, in turns: each rank's memory, and its speed beside one rank's."""

import argparse
import contextlib
import statistics

import psutil

from benchmarks.server import DEFAULT_MODEL, Server, completed
from kvbaton import host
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


def _compare(times_s: list[float], of_one_rank: list[float]) -> str:
    speed = statistics.median(one / own for one, own in zip(of_one_rank, times_s, strict=True))
    return f"{statistics.median(times_s) * 1e3:,.1f} ms, {speed:.2f} of one rank's speed"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--rounds", type=int, default=7)
    given = parser.parse_args()
    steps_s: dict[int, list[float]] = {ranks: [] for ranks in _RANK_COUNTS}
    prompts_s: dict[int, list[float]] = {ranks: [] for ranks in _RANK_COUNTS}
    with contextlib.ExitStack() as stack:
        flags = ("--mixed=1", f"--kv-cache-tokens={_POOL_TOKENS}")
        servers = {
            ranks: stack.enter_context(Server(given.model, *flags, f"--decode-tp={ranks}"))
            for ranks in _RANK_COUNTS
        }
        for _ in range(given.rounds):
            for ranks, server in servers.items():
                steps_s[ranks].append(_step_s(server))
            for ranks, server in servers.items():
                prompts_s[ranks].append(_prompt_s(server))
        print(f"{host.cores()} cores, divided among the ranks")
        for ranks, server in servers.items():
            print(
                f"{ranks} ranks: {_largest_rank_mib(server):,.0f} MiB each; "
                f"a step {_compare(steps_s[ranks], steps_s[1])}; "
                f"a prompt of 512 {_compare(prompts_s[ranks], prompts_s[1])}"
            )


if __name__ == "__main__":
    main()
