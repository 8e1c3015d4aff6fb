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

from benchmarks.in_turns import describe, throughput_ratios
from benchmarks.server import DEFAULT_MODEL, Server, completed, wait_for
from kvbaton_cli.completions import Completion
from kvbaton_cli.tools.bench.load import Body, request

_CONTEXT = 4000
_KILL_AT = 40  # output tokens


def _first_token_s(server: Server, body: Body, tier: str | None = None) -> float:
    """Raises unless nearly all of the prompt came from that tier, or with none from no cache."""
    before = server.fetched_tokens()
    result = completed(server.client, body)
    fetched = server.fetched_tokens() - before
    if tier and fetched[tier] < 0.99 * _CONTEXT:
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


def first_token(model: str, folder: Path, rounds: int) -> bool:
    """The prefill worker is replaced between the cold request and the warm one."""
    missed = False
    disk = (f"--kv-offload-dir={folder}", "--no-prefix-fetch")
    for name, tier, flags in (
        ("a peer", "peer", ()),
        ("the disk, in the page cache", "disk", disk),
        ("the disk itself", "disk", disk),
    ):
        cold_s, warm_s = [], []
        with Server(model, *flags) as server:
            completed(server.client, request(256, 2))
            for _ in range(rounds):
                body = request(_CONTEXT, 2)
                cold_s.append(_first_token_s(server, body))
                time.sleep(1)  # for the last saves
                _restart_prefill(server)
                if name == "the disk itself":
                    _forget_cached_pages(folder)
                warm_s.append(_first_token_s(server, body, tier))
        cold, warm = statistics.median(cold_s), statistics.median(warm_s)
        print(
            f"From {name}: {warm:.3f} s against {cold:.2f} s cold, "
            f"{cold / warm:.1f} times sooner (target 10)",
            flush=True,
        )
        missed |= cold / warm < 10
    return missed


def _pause_for_kill_s(server: Server) -> float:
    server.wait_for_workers(2)
    victims: list[str] = []

    def kill_in_mid_stream(result: Completion) -> None:
        if len(result.choices[0].tokens) >= _KILL_AT and not victims:
            victim = next(worker for worker in server.workers() if worker["running"])
            os.kill(victim["pid"], signal.SIGKILL)
            victims.append(victim["id"])

    failovers = server.total("failovers_total")
    result = completed(
        server.client, request(_CONTEXT - _KILL_AT, 2 * _KILL_AT), kill_in_mid_stream
    )
    server.wait_for_workers(2, gone=victims[0])
    if server.total("failovers_total") != failovers + 1:
        raise RuntimeError("the stream did not fail over")
    return max(result.choices[0].gaps_s())


def failover(model: str, folder: Path, rounds: int) -> bool:
    pauses_s = []
    for flags in (["--no-prefix-fetch"], [f"--kv-offload-dir={folder}"]):
        with Server(model, "--mixed=2", *flags) as server:
            pauses_s.append(statistics.median(_pause_for_kill_s(server) for _ in range(rounds)))
    without, with_disk = pauses_s
    print(
        f"A kill at {_CONTEXT} tokens pauses a stream for {with_disk:.3f} s with a shared disk "
        f"and {without:.2f} s without: {with_disk / without:.3f} of it (target under 0.25)"
    )
    return with_disk / without >= 0.25


def _wait_for_saves(server: Server) -> None:
    def are_over() -> bool:
        saved = server.total("kv_offload_saved_bytes_total")
        return server.total("kv_offload_saved_bytes_total") == saved

    wait_for(are_over)


def no_repeats(model: str, folder: Path, rounds: int) -> bool:
    """Pools and disk are small, so that most rounds evict from both."""
    layout = ["--prefill=2", "--decode=2", "--placement=adaptive", "--kv-cache-tokens=16384"]
    variants = {
        "neither": ["--no-prefix-fetch"],
        "peers": [],
        "peers and a disk": [f"--kv-offload-dir={folder}", "--kv-offload-gib=1"],
    }
    with contextlib.ExitStack() as stack:
        servers = {
            name: stack.enter_context(Server(model, *layout, *flags))
            for name, flags in variants.items()
        }
        ratios = throughput_ratios(
            servers, lambda: [request(256, 16) for _ in range(8)], 18 * rounds, _wait_for_saves
        )
    for name, each in ratios.items():
        print(f"Throughput with {name}, when no prompt repeats: {describe(each)} (target 0.97)")
    return any(statistics.mean(each) < 0.97 for each in ratios.values())


def main() -> int:
    parts = {"first-token": first_token, "failover": failover, "no-repeats": no_repeats}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--rounds", type=int, default=5)
    given = parser.parse_args()
    missed = False
    for name in [given.only] if given.only else parts:
        with tempfile.TemporaryDirectory() as folder:
            missed |= parts[name](given.model, Path(folder), given.rounds)
    return missed


if __name__ == "__main__":
    sys.exit(main())
