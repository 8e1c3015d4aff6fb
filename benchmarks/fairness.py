"""A steady flow of short chats behind three long prompts: the chats' TTFT, and when those end.

It stops when the long prompts have finished, or after `--seconds`. Other flags go to `serve`.
"""

import argparse
import statistics
import sys
import time
from concurrent.futures import Future, ThreadPoolExecutor, wait

from benchmarks.server import Server
from benchmarks.table import Table, new_parser, report
from kvbaton_cli.tools.bench.load import Outcome, request

_NUM_LONG = 3
_CHAT_TOKENS = 40  # one line, in a chat template with its system prompt
_OUTPUT_TOKENS = 16
_TARGET_S = 1.0  # for a chat's first token
_MAX_OPEN = 512


def _send(server: Server, prompt_tokens: int) -> Outcome:
    body = request(prompt_tokens, _OUTPUT_TOKENS)
    return Outcome.of(body, server.client.complete(body))


def _outcomes(sent: list[Future[Outcome]]) -> list[Outcome]:
    return [each.result() if each.done() else Outcome("it did not finish") for each in sent]


def _run(server: Server, arguments: argparse.Namespace) -> tuple[list[Outcome], list[Outcome]]:
    """Returns the outcomes of the long prompts and of the chats."""
    threads = ThreadPoolExecutor(_MAX_OPEN)
    deadline = time.monotonic() + arguments.seconds
    long_ones = [threads.submit(_send, server, arguments.long_tokens) for _ in range(_NUM_LONG)]
    chats = []
    while wait(long_ones, arguments.period).not_done and time.monotonic() < deadline:
        chats.append(threads.submit(_send, server, _CHAT_TOKENS))
    wait(chats, 10 * _TARGET_S)
    threads.shutdown(wait=False, cancel_futures=True)  # open requests end with the server
    return _outcomes(long_ones), _outcomes(chats)


def _tabulate(table: Table, long_ones: list[Outcome], chats: list[Outcome], length: int) -> None:
    waits_s = [each.first_token_s for each in chats if not each.error]
    if not waits_s:
        raise RuntimeError(f"none of {len(chats)} chats was answered")
    answered = f"{len(waits_s)} of {len(chats)}"
    table.add("Chats that were answered", answered, "All", met=len(waits_s) == len(chats))
    waits = f"Median {statistics.median(waits_s):.2f} s, worst {max(waits_s):.2f} s"
    table.add("A chat's TTFT", waits, f"Under {_TARGET_S:g} s", met=max(waits_s) <= _TARGET_S)
    longest_gap_s = max(max(each.gaps_s, default=0) for each in chats)
    table.add("A chat's longest gap between tokens", f"{longest_gap_s:.2f} s", "")
    in_order = sorted(long_ones, key=lambda each: each.first_token_s)
    waits = ", ".join(each.error or f"{each.first_token_s:.0f} s" for each in in_order)
    have_finished = not any(each.error for each in long_ones)
    table.add(f"TTFT of the prompts of {length:,} tokens", waits, "All finish", met=have_finished)


def main() -> int:
    parser = new_parser(__doc__)
    parser.add_argument("--long-tokens", type=int, default=8000)
    parser.add_argument("--period", type=float, default=2, help="seconds between two chats")
    parser.add_argument("--seconds", type=float, default=360, help="the longest that it runs")
    given, flags = parser.parse_known_args()
    with Server(given.model, *flags, KVBATON_PLACEMENT="adaptive") as server:
        long_ones, chats = _run(server, given)
        num_recomputed = server.total("recomputed_tokens_total")
    table = Table(["What", "Result", "Target"])
    _tabulate(table, long_ones, chats, given.long_tokens)
    table.add("Tokens recomputed", f"{num_recomputed:,.0f}", "")
    return report(table, given)


if __name__ == "__main__":
    sys.exit(main())
