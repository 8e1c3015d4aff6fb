"""`kvbaton drill`: breaks a local `serve` under load, and checks every stream."""

import contextlib
import itertools
import random
import secrets
import signal
import statistics
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Annotated, Any

import typer

from kvbaton.errors import SetupError
from kvbaton_cli.commands.flag_kinds import client_flag, flag
from kvbaton_cli.commands.flags import RouterAdminPort
from kvbaton_cli.completions import Completion, CompletionsClient
from kvbaton_cli.tools.admin_client import AdminClient
from kvbaton_cli.tools.drill.faults import FAULTS, ROUTER_FAULTS, Saboteur, order_faults

_TOPICS = ("a lighthouse", "the number seven", "bread", "a slow river", "an old map", "winter")
_SETTLE_S = 10
_RESUME_WITHIN_S = 600
_NUMBERS_SCHEMA = {"type": "array", "items": {"type": "integer"}, "minItems": 100}
_PENALTIES = {"repetition_penalty": 1.1, "frequency_penalty": 0.3, "presence_penalty": 0.3}
_REQUEST_KINDS: tuple[dict[str, Any], ...] = (
    _PENALTIES,
    {"temperature": 0},  # it repeats itself, so that draft tokens are accepted
    {"structured_outputs": {"json": _NUMBERS_SCHEMA}, "ignore_eos": False},
    {"echo": True, **_PENALTIES},
)


@dataclass
class Tally:
    """How the streams fared. Each choice of a request counts as one stream."""

    streams: int = 0
    lost: list[str] = field(default_factory=list)  # the reason for each
    changed: int = 0
    resumed: int = 0  # with Last-Event-ID, after their router was killed
    refused: int = 0  # before streaming, while no worker was up
    pauses_s: list[float] = field(default_factory=list)  # each stream's longest gap

    def add(self, result: Completion, expected: Completion) -> None:
        if result.status in (429, 503) and not result.was_accepted:
            self.refused += 1
            return
        self.streams += len(expected.choices)
        for index, wanted in expected.choices.items():
            choice = result.choices[index]
            if result.error or not choice.finish_reason:
                self.lost.append(result.error or "no finish reason")
                continue
            if result.num_resumes:
                self.resumed += 1
            if choice != wanted:
                self.changed += 1
            self.pauses_s.append(max(choice.gaps_s(), default=0))


def drill(
    port: Annotated[int, flag("port", "The router's API port.", min=0, max=65535)] = 8000,
    admin_port: RouterAdminPort = 8001,
    api_key: Annotated[str | None, client_flag("api-key", "The server's API key.")] = None,
    faults: Annotated[int, flag("faults", "Faults to inject.", min=1, max=10_000)] = 10,
    fault_kinds: Annotated[
        str | None,
        flag(
            "fault-kinds",
            "The kinds of fault to inject in turn, separated by commas. By default all that the "
            f"server allows of {', '.join(FAULTS)}.",
        ),
    ] = None,
    clients: Annotated[int, flag("clients", "Requests open at once.", min=1, max=256)] = 4,
    tokens: Annotated[int, flag("tokens", "Tokens to generate for each choice.", min=2)] = 64,
    seed: Annotated[int, flag("seed", "Fixes the requests and the order of the faults.")] = 0,
) -> None:
    """Break the workers and the router of a local `serve` under load, and check every stream.

    The server must have no other clients: their blocks would count as leaked.
    """
    named_kinds = None if fault_kinds is None else _parse_kinds(fault_kinds)
    for signum in (signal.SIGTERM, signal.SIGHUP):  # unwind, so that no worker stays frozen
        signal.signal(signum, signal.default_int_handler)
    rng = random.Random(seed)
    admin = AdminClient("127.0.0.1", admin_port)
    client = CompletionsClient("127.0.0.1", port, api_key)
    resuming_client = replace(client, resume_within_s=_RESUME_WITHIN_S)
    saboteur = Saboteur(admin, admin_port, rng)
    saboteur.check_api_port(port)
    bodies = [_request(rng, tokens, index) for index in range(clients)]
    print(f"Recording {len(bodies)} undisturbed requests", flush=True)
    expected = [client.complete(body) for body in bodies]
    for result in expected:
        if result.error:
            raise SetupError(f"an undisturbed request to port {port} failed: {result.error}")

    kinds = choose_kinds(named_kinds, saboteur, resuming_client)
    cases = list(zip(bodies, expected, strict=True))
    metrics_before = saboteur.metrics()
    tally = Tally()
    leaked = 0
    order = itertools.cycle(order_faults(kinds, rng))
    for number in range(1, faults + 1):
        fault = next(order)
        # A worker's fault must break no stream, and resuming would hide it if one did.
        with _under_load(resuming_client if fault in ROUTER_FAULTS else client, cases, tally):
            print(f"{number}/{faults}: {saboteur.strike(fault)}", flush=True)
        leaked = max(leaked, _leaked_blocks(admin))  # before the next restart could hide them
    metrics_after = saboteur.metrics()
    growth = {name: value - metrics_before.get(name, 0) for name, value in metrics_after.items()}
    _print_report(tally, expected, growth, leaked)
    if not tally.streams or tally.lost or tally.changed or leaked:
        raise typer.Exit(1)


def _parse_kinds(listed: str) -> list[str]:
    kinds = [kind.strip() for kind in listed.split(",")]
    for kind in kinds:
        if kind not in FAULTS:
            raise SetupError(f"--fault-kinds has {kind!r}, which is none of {', '.join(FAULTS)}")
    return kinds


def choose_kinds(
    named: list[str] | None, saboteur: Saboteur, resuming_client: CompletionsClient
) -> list[str]:
    """By default, all that suit the server. Raises SetupError for a named kind that does not."""
    kinds = []
    for kind in named or FAULTS:
        obstacle = _obstacle_to(kind, saboteur, resuming_client)
        if obstacle is None:
            kinds.append(kind)
        elif named:
            raise SetupError(f"--fault-kinds has {kind!r}, but {obstacle}")
        else:
            print(f"Leaving out {kind}: {obstacle}", flush=True)
    return kinds


def _obstacle_to(kind: str, saboteur: Saboteur, resuming_client: CompletionsClient) -> str | None:
    if kind == "disconnect" and not saboteur.can_disconnect():
        return "the router's release cannot drop a link on request"
    if kind in ROUTER_FAULTS:
        if saboteur.find_router() is None:
            return "the workers' `kvbaton serve` did not start the router, and would not restart it"
        if not resuming_client.complete({"prompt": "Hello", "max_tokens": 1}).cursor:
            return "the router's release cannot resume streams"
    return None


@contextlib.contextmanager
def _under_load(
    client: CompletionsClient, cases: list[tuple[dict[str, Any], Completion]], tally: Tally
) -> Iterator[None]:
    """Repeats each request on its own thread during the block, then waits for the last replies."""
    done = threading.Event()
    aborted = threading.Event()  # the router may be gone for good, so no stream waits for it
    lock = threading.Lock()

    def repeat(body: dict[str, Any], wanted: Completion) -> None:
        while not done.is_set():
            # A fresh salt, or the prefix cache would spare the handoff its work.
            result = client.complete(body | {"cache_salt": secrets.token_hex(8)}, give_up=aborted)
            with lock:
                tally.add(result, wanted)
            if result.error:
                done.wait(1)

    with ThreadPoolExecutor(len(cases)) as threads:
        repeating = [threads.submit(repeat, *case) for case in cases]
        try:
            yield
        except BaseException:
            aborted.set()
            raise
        finally:
            done.set()
    for each in repeating:
        each.result()


def _request(rng: random.Random, tokens: int, index: int) -> dict[str, Any]:
    num_lines = rng.choice([1, 8, 24])
    lines = [f"Tell me about {rng.choice(_TOPICS)}." for _ in range(num_lines)]
    return {
        "prompt": " ".join(lines),
        "max_tokens": tokens,
        "ignore_eos": True,
        "n": 1 + index % 3,
        "seed": rng.getrandbits(63),
        "temperature": 0.9,
        "top_p": 0.95,
        "logprobs": 2,
        **_REQUEST_KINDS[index % len(_REQUEST_KINDS)],
    }


def _leaked_blocks(admin: AdminClient) -> int:
    """The KV blocks that are still in use once the idle workers have had time to free them."""
    deadline = time.monotonic() + _SETTLE_S
    while True:
        num_used: int = sum(worker["kv_blocks_used"] for worker in admin.workers())
        if num_used == 0 or time.monotonic() >= deadline:
            return num_used
        time.sleep(0.1)


def _print_report(
    tally: Tally, expected: list[Completion], growth: dict[str, float], leaked: int
) -> None:
    """`growth` is how much each of the router's metrics has grown during the faults."""
    undisturbed = [choice for result in expected for choice in result.choices.values()]
    usual_s = statistics.median(gap_s for choice in undisturbed for gap_s in choice.gaps_s())
    pauses_s = tally.pauses_s or [0.0]
    moves = []
    for name in ("handoffs", "migrations", "failovers"):
        count = growth[f"{name}_total"]
        moves.append(f"{count:.0f} {name}")
    rows = {
        "streams": f"{tally.streams}, with {', '.join(moves)}",
        "streams resumed": f"{tally.resumed} (with Last-Event-ID, after a router's kill)",
        "streams lost": len(tally.lost),
        "streams changed": tally.changed,
        "blocks leaked": leaked,
        "requests refused": f"{tally.refused} (before streaming; clients retry these)",
        "longest pause": (
            f"{statistics.median(pauses_s):.2f} s for the median stream, {max(pauses_s):.2f} s at "
            f"worst (undisturbed, tokens come every {usual_s:.3f} s)"
        ),
    }
    print()
    for name, value in rows.items():
        print(f"{name:18}{value}")
    for reason in sorted(set(tally.lost)):
        print(f"lost: {reason}")
