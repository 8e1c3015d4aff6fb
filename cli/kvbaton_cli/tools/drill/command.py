"""`kvbaton drill`: breaks a local `serve` under load, and checks every stream."""

import itertools
import random
import signal
import time
from dataclasses import replace
from typing import Annotated

import typer

from kvbaton.errors import SetupError
from kvbaton_cli.commands.flag_kinds import flag
from kvbaton_cli.commands.flags import ApiPort, RouterAdminPort
from kvbaton_cli.commands.list_flags import read_values
from kvbaton_cli.completions import CompletionsClient
from kvbaton_cli.tools.admin_client import AdminClient
from kvbaton_cli.tools.drill.conversations import clients_for_every_model, record_conversations
from kvbaton_cli.tools.drill.counters import FleetCounters
from kvbaton_cli.tools.drill.faults import FAULTS, ROUTER_FAULTS, Saboteur, order_faults
from kvbaton_cli.tools.drill.load import Load
from kvbaton_cli.tools.drill.report import Report

_SETTLE_S = 10
_AUDITS_WITHIN_S = 600
_RESUME_WITHIN_S = 600


def drill(
    port: ApiPort = 8000,
    admin_port: RouterAdminPort = 8001,
    api_key: Annotated[
        list[str] | None,
        flag(
            "api-key",
            "The API key. Repeat it for each tenant.",
            callback=read_values,
            metavar="KEY",
        ),
    ] = None,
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

    It uses all of the server's models and adapters. The server must have no other clients: their
    blocks would count as leaked.
    """
    named_kinds = None if fault_kinds is None else _parse_kinds(fault_kinds)
    for signum in (signal.SIGTERM, signal.SIGHUP):  # unwind, so that no worker stays frozen
        signal.signal(signum, signal.default_int_handler)
    rng = random.Random(seed)
    admin = AdminClient("127.0.0.1", admin_port)
    counters = FleetCounters(admin, admin_port)
    saboteur = Saboteur(admin, admin_port, rng, before_strike=counters.read)
    saboteur.check_api_port(port)
    model_clients = clients_for_every_model(port, api_key or [])
    model_names = dict.fromkeys(str(each.model) for each in model_clients)
    print(f"Using {', '.join(model_names)}")
    num_conversations = max(clients, len(model_clients))
    print(f"Recording {num_conversations} undisturbed requests", flush=True)
    conversations = record_conversations(model_clients, num_conversations, tokens, rng)

    resuming_client = replace(model_clients[0], resume_within_s=_RESUME_WITHIN_S)
    kinds = choose_kinds(named_kinds, saboteur, resuming_client)
    counts_before = counters.read()
    load = Load(conversations, clients, seed)
    leaked = 0
    order = itertools.cycle(order_faults(kinds, rng))
    for number in range(1, faults + 1):
        fault = next(order)
        # A worker's fault must break no stream, and resuming would hide it if one did.
        with load.running(resume_within_s=_RESUME_WITHIN_S if fault in ROUTER_FAULTS else 0):
            print(f"{number}/{faults}: {saboteur.strike(fault)}", flush=True)
        # Now, before the next restart could hide them.
        leaked = max(leaked, count_leaked_blocks(admin, counters))
    report = Report(conversations, load.tally, counters.read() - counts_before, leaked)
    print("", *report.lines(), sep="\n")
    if not report.has_passed:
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


def count_leaked_blocks(admin: AdminClient, counters: FleetCounters) -> int:
    """Counts the KV blocks that are still in use once the workers have had time to free them.

    Audits come after the replies, so that time begins only when the workers stop computing.
    """
    started_at = last_computed_at = time.monotonic()
    num_computed = counters.read()["computed_tokens"]
    while True:
        time.sleep(0.1)
        num_used: int = sum(worker["kv_blocks_used"] for worker in admin.workers())
        num_computed_before, num_computed = num_computed, counters.read()["computed_tokens"]
        now = time.monotonic()
        if num_computed > num_computed_before:
            last_computed_at = now
        elif num_used == 0:
            return 0
        if now > last_computed_at + _SETTLE_S or now > started_at + _AUDITS_WITHIN_S:
            return num_used
