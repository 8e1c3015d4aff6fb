"""The `profile` command."""

import json
from pathlib import Path
from typing import Annotated

from kvbaton.errors import SetupError
from kvbaton.net.sockets import join_address
from kvbaton.targets import Targets
from kvbaton_cli.commands.flag_kinds import flag
from kvbaton_cli.commands.flags import ApiPort, RouterAdminPort, TokenGapTarget
from kvbaton_cli.completions import CompletionsClient
from kvbaton_cli.tools.admin_client import AdminClient, fetch
from kvbaton_cli.tools.flags import ApiKey, RouterHost
from kvbaton_cli.tools.outputs import check_writable, write_file
from kvbaton_cli.tools.plan.measure import Profiler
from kvbaton_cli.tools.plan.profile import DecodeStep, PrefillStep, format_profile


def profile(
    output: Annotated[Path, flag("output", "The file to write.")] = Path("profile.json"),
    host: RouterHost = "127.0.0.1",
    port: ApiPort = 8000,
    admin_port: RouterAdminPort = 8001,
    api_key: ApiKey = None,
    step_seconds: Annotated[
        float,
        flag(
            "step-seconds",
            "How long to measure each kind of step.",
            min=0.05,
            max=60,
            metavar="SECONDS",
        ),
    ] = 2,
    token_gap_target: TokenGapTarget = Targets.token_gap_s,
) -> None:
    """Measure the step times of a server with one worker, for `kvbaton plan --profile`."""
    check_writable(output)
    workers = AdminClient(host, admin_port).workers()
    if len(workers) != 1:
        raise SetupError(
            f"the router has {len(workers)} workers, and a profile is of exactly one: "
            "start it with `kvbaton serve MODEL --mixed 1`"
        )
    model, max_len = _served_model(join_address(host, port), api_key)
    client = CompletionsClient(host, port, api_key, model=model)
    profiler = Profiler(client, workers[0], max_len, step_seconds, token_gap_target)
    write_file(output, format_profile(profiler.measure(_print_step)))
    print(f"wrote {output}")


def _served_model(address: str, api_key: str | None) -> tuple[str, int]:
    """The model's name and its context."""
    status, body = fetch(address, "GET", "/v1/models", bearer=api_key or None)
    try:
        card = json.loads(body)["data"][0]
        return str(card["id"]), int(card["max_model_len"])
    except (ValueError, LookupError, TypeError):
        advice = "check --api-key" if status == 401 else "check --port"
        raise SetupError(f"{address} lists no model (status {status}); {advice}") from None


def _print_step(step: DecodeStep | PrefillStep) -> None:
    if isinstance(step, DecodeStep):
        what = f"decode {step.sequences:,.0f} sequences"
    else:
        what = f"prefill {step.tokens:,.0f} tokens"
    print(f"{what} after {step.context:,.0f} tokens: {step.ms:,.2f} ms a step", flush=True)
