"""A steady flow of short chats behind three long prompts: the chats' TTFT, and when those end.

It stops when the long prompts have finished, or after `--seconds`. Other flags go to `serve`.
"""

import argparse
import statistics
import sys
import time
from concurrent.futures import Future, ThreadPoolExecutor, wait

from benchmarks.server import DEFAULT_MODEL, Server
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


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--long-tokens", type=int, default=8000)
    parser.add_argument("--period", type=float, default=2, help="seconds between two chats")
    parser.add_argument("--seconds", type=float, default=480, help="the longest that it runs")
    arguments, flags = parser.parse_known_args()
    with Server(arguments.model, *flags, KVBATON_PLACEMENT="adaptive") as server:
        long_ones, chats = _run(server, arguments)
        num_recomputed = server.total("recomputed_tokens_total")

    for each in long_ones:
        result = each.error or f"first token after {each.first_token_s:.1f} s"
        print(f"A prompt of {arguments.long_tokens} tokens: {result}.")
    waits_s = [each.first_token_s for each in chats if not each.error]
    print(f"{len(waits_s)} of {len(chats)} chats were answered.")
    if not waits_s:
        return 1
    longest_gap_s = max(gap_s for each in chats for gap_s in (0, *each.gaps_s))
    print(
        f"Their TTFT: first {waits_s[0]:.2f} s, median {statistics.median(waits_s):.2f} s, "
        f"worst {max(waits_s):.2f} s (target {_TARGET_S:g} s)."
    )
    print(f"Their longest gap between two tokens: {longest_gap_s:.2f} s.")
    print(f"{num_recomputed:.0f} tokens were recomputed.")
    return max(waits_s) > _TARGET_S or any(each.error for each in long_ones + chats)


if __name__ == "__main__":
    sys.exit(main())
