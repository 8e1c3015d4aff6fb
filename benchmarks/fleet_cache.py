"""What peers and a disk gain for a long prompt and for a failover, and what they cost otherwise."""

import argparse
import contextlib
import os
import signal
import statistics
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.in_turns import mean_and_error, throughput_ratios
from benchmarks.server import Server, completed, wait_for
from benchmarks.table import Table, new_parser, report
from kvbaton.protocol.record import BLOCK_TOKENS
from kvbaton_cli.completions import Completion
from kvbaton_cli.tools.bench.load import Body, request

_KILL_AT = 40  # output tokens
_TARGET_SPEEDUP = 10
_TARGET_PAUSE_SHARE = 0.25
_TARGET_THROUGHPUT = 0.97


def _first_token_s(server: Server, body: Body, tier: str | None = None) -> float:
    """Raises unless nearly all of the prompt came from that tier, or with none from no cache."""
    before = server.fetched_tokens()
    result = completed(server.client, body)
    fetched = server.fetched_tokens() - before
    if tier and fetched[tier] < len(body["prompt"]) - 2 * BLOCK_TOKENS:
        raise RuntimeError(f"the prompt did not come from {tier}: {fetched}")
    if not tier and result.usage["prompt_tokens_details"]["cached_tokens"]:
        raise RuntimeError("the prompt was not cold")
    return result.choices[0].times[0] - result.sent_at


def _restart_prefill(server: Server) -> None:
    (worker,) = server.workers("prefill")
    os.kill(worker["pid"], signal.SIGKILL)
    server.wait_for_workers(2, gone=worker["id"])
    completed(server.client, request(256, 2))


def _forget_cached_pages(folder: Path) -> None:
    """So that the files are read from the disk, and not from the kernel's page cache."""
    os.sync()
    for path in folder.rglob("*.kv"):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def first_token(table: Table, folder: Path, given: argparse.Namespace) -> None:
    """The prefill worker is replaced between the cold request and the warm one."""
    disk = [f"--kv-offload-dir={folder}", "--no-prefix-fetch"]
    for name, tier, flags, bypasses_page_cache in (
        (f"TTFT of a prompt of {given.context:,} tokens from a peer", "peer", [], False),
        ("The same from the kernel's page cache", "disk", disk, False),
        ("The same from the disk", "disk", disk, True),
    ):
        cold_s, warm_s = [], []
        with Server(given.model, *flags) as server:
            completed(server.client, request(256, 2))
            for _ in range(given.rounds):
                body = request(given.context, 2)
                cold_s.append(_first_token_s(server, body))
                time.sleep(1)  # for the last saves
                _restart_prefill(server)
                if bypasses_page_cache:
                    _forget_cached_pages(folder)
                warm_s.append(_first_token_s(server, body, tier))
        cold, warm = statistics.median(cold_s), statistics.median(warm_s)
        result = f"{cold / warm:.0f} times sooner than cold: {warm:.2f} s against {cold:.1f} s"
        table.add(name, result, f"{_TARGET_SPEEDUP} times", met=cold / warm >= _TARGET_SPEEDUP)


def _pause_for_kill_s(server: Server, context: int) -> float:
    server.wait_for_workers(2)
    victims: list[str] = []

    def kill_in_mid_stream(result: Completion) -> None:
        if len(result.choices[0].tokens) >= _KILL_AT and not victims:
            victim = next(worker for worker in server.workers() if worker["running"])
            os.kill(victim["pid"], signal.SIGKILL)
            victims.append(victim["id"])

    failovers = server.total("failovers_total")
    result = completed(server.client, request(context - _KILL_AT, 2 * _KILL_AT), kill_in_mid_stream)
    server.wait_for_workers(2, gone=victims[0])
    if server.total("failovers_total") != failovers + 1:
        raise RuntimeError("the stream did not fail over")
    return max(result.choices[0].gaps_s())


def failover(table: Table, folder: Path, given: argparse.Namespace) -> None:
    def pause_s(flag: str) -> float:
        with Server(given.model, "--mixed=2", flag) as server:
            pauses_s = [_pause_for_kill_s(server, given.context) for _ in range(given.rounds)]
        return statistics.median(pauses_s)

    without, with_disk = pause_s("--no-prefix-fetch"), pause_s(f"--kv-offload-dir={folder}")
    share = with_disk / without
    table.add(
        f"The pause after a kill at {given.context:,} tokens, with a shared disk",
        f"{share:.3f} of the pause without: {with_disk:.2f} s against {without:.1f} s",
        f"Under {_TARGET_PAUSE_SHARE}",
        met=share < _TARGET_PAUSE_SHARE,
    )


def _wait_for_saves(server: Server) -> None:
    def are_over() -> bool:
        saved = server.total("kv_offload_saved_bytes_total")
        return server.total("kv_offload_saved_bytes_total") == saved

    wait_for(are_over)


def no_repeats(table: Table, folder: Path, given: argparse.Namespace) -> None:
    """Pools and disk are small, so that later rounds evict from both."""
    layout = ["--prefill=2", "--decode=2", "--placement=adaptive", "--kv-cache-tokens=4096"]
    variants = {
        "neither": ["--no-prefix-fetch"],
        "Throughput with fetching, divided by that with `--no-prefix-fetch`": [],
        "The same with a disk too": [f"--kv-offload-dir={folder}", "--kv-offload-gib=0.25"],
    }
    with contextlib.ExitStack() as stack:
        servers = {
            name: stack.enter_context(Server(given.model, *layout, *flags))
            for name, flags in variants.items()
        }
        ratios = throughput_ratios(
            servers,
            lambda: [request(256, 16) for _ in range(given.requests)],
            given.throughput_rounds,
            _wait_for_saves,
        )
    for name, shares in ratios.items():
        is_met = statistics.mean(shares) >= _TARGET_THROUGHPUT
        table.add(name, mean_and_error(shares), f"At least {_TARGET_THROUGHPUT}", met=is_met)


def main() -> int:
    parts = {"first-token": first_token, "failover": failover, "no-repeats": no_repeats}
    parser = new_parser(__doc__)
    parser.add_argument("--only", choices=parts)
    parser.add_argument("--context", type=int, default=4000, help="tokens that are cached")
    parser.add_argument("--rounds", type=int, default=2, help="of a TTFT and of a pause")
    parser.add_argument("--throughput-rounds", type=int, default=12, help="at least 2")
    parser.add_argument("--requests", type=int, default=8, help="in each turn of those")
    given = parser.parse_args()
    table = Table(["What", "Result", "Target"])
    for name in [given.only] if given.only else parts:
        with tempfile.TemporaryDirectory() as folder:
            parts[name](table, Path(folder), given)
    return report(table, given)


if __name__ == "__main__":
    sys.exit(main())
