"""The Ray Serve application: `serve run kvbaton_cli.ray_serve:app model=MODEL`."""

import dataclasses
import json
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from kvbaton.errors import SetupError
from kvbaton_cli.commands.command_line import Takes
from kvbaton_cli.commands.flag_checks import (
    check_fleet_flags,
    check_router_flags,
    check_worker_flags,
)
from kvbaton_cli.commands.flag_groups import with_groups
from kvbaton_cli.commands.flag_kinds import flag
from kvbaton_cli.commands.flags import AdminPort, CommonFlags, RouterFlags, WorkerFlags
from kvbaton_cli.commands.parsing import Command
from kvbaton_cli.commands.settings import store_settings
from kvbaton_cli.commands.vllm.config_file import switch_use
from kvbaton_cli.commands.vllm.foreign_flags import FOREIGN_FLAGS
from kvbaton_cli.commands.vllm.spelling import usual_flag
from kvbaton_cli.commands.vllm.translation import HUB_VARIABLES
from kvbaton_cli.ray.setup import require_ray

if TYPE_CHECKING:
    from ray.serve import Application

_ROLES = ("prefill", "decode")
_EXIT_GRACE_S = 20  # beyond the drain timeout, which a service keeps by itself
_UNLIMITED = 1 << 20  # the router bounds its own requests, and answers 429


def app(args: dict[str, Any]) -> "Application":
    """`args` are `model` and the flags of routers and workers, without their dashes.

    A list stands for a flag that is repeated.
    """
    require_ray("the Ray Serve application")
    parser = typer.Typer(add_completion=False)
    parser.command(cls=Command)(with_groups(_build))
    if isinstance(args.get("model"), list) and len(args["model"]) > 1:
        raise SetupError("a Ray Serve application has one model; run one for each")
    words = []
    for name, given in args.items():
        if given is None:  # or "None" would become an API key
            raise SetupError(f"in the application's args: {name} has no value")
        values = given if isinstance(given, list) else [given]
        words += [_as_flag(name.replace("_", "-"), value) for value in values]
    try:
        built: Application = parser(words, prog_name="kvbaton", standalone_mode=False)
    except Exception as error:
        if explain := getattr(error, "format_message", None):  # Typer's errors have no public base
            raise SetupError(f"in the application's args: {explain()}") from None
        raise
    return built


def _as_flag(name: str, value: object) -> str:
    flag_name = usual_flag(f"--{name}")
    field = flag_name.removeprefix("--").replace("-", "_")
    defaults = [getattr(group, field, None) for group in (WorkerFlags, RouterFlags)]
    foreign = FOREIGN_FLAGS.get(flag_name)
    is_foreign_switch = foreign is not None and foreign.takes is Takes.NOTHING
    if variable := HUB_VARIABLES.get(flag_name):  # replicas would not inherit it from here
        raise SetupError(f"in place of {field}, set {variable} in the application's runtime_env")
    if is_foreign_switch or any(isinstance(each, bool) for each in defaults):
        use = switch_use(flag_name, value)
        return "=".join([use.flag, *use.values])
    return f"{flag_name}={json.dumps(value) if isinstance(value, dict) else value}"


def _build(
    *,
    model: Annotated[str, flag("model", "A Hugging Face name, or a folder on every node.")],
    port: Annotated[
        int, flag("port", "A router's own port, past Serve's proxy.", min=0, max=65535)
    ] = 8100,
    admin_port: AdminPort = 8101,
    router: RouterFlags,
    worker: WorkerFlags,
    common: CommonFlags,
) -> "Application":
    from ray import serve

    from kvbaton_cli.ray.ranks import rank_bundle
    from kvbaton_cli.ray.replicas import Launch, RouterReplica, WorkerReplica

    if worker.ray_address:
        raise SetupError("Serve places the ranks itself; leave ray_address out")
    # A replica may use only what Serve has reserved for it.
    device: Literal["cpu", "cuda"] = "cuda" if worker.device == "cuda" else "cpu"
    threads = worker.threads or 1
    worker = dataclasses.replace(worker.for_fleet_of(router), threads=threads, device=device)
    check_fleet_flags(router, worker, _ROLES)
    check_worker_flags(worker, common, _ROLES)
    check_router_flags(router, has_store=bool(router.store))
    store_settings(router)  # only to check it
    launch = Launch(model, router, worker, common)
    shared: dict[str, Any] = {
        "graceful_shutdown_timeout_s": common.drain_timeout + _EXIT_GRACE_S,
        "graceful_shutdown_wait_loop_s": 0.1,
        "health_check_period_s": 5,
        "max_ongoing_requests": _UNLIMITED,
        "logging_config": {"enable_access_log": False},
    }
    deployment: Any = serve.deployment
    bundle = rank_bundle(threads, gpu=worker.wants_gpu)
    workers = []
    for role in _ROLES:
        worker_deployment = deployment(
            WorkerReplica,
            name=role.title(),
            ray_actor_options={"num_cpus": bundle.get("CPU", 0), "num_gpus": bundle.get("GPU", 0)},
            placement_group_bundles=[bundle] * worker.num_ranks(role),
            **shared,
        )
        workers.append(worker_deployment.bind(role, launch))
    router_deployment = deployment(
        RouterReplica,
        name="Router",
        ray_actor_options={"num_cpus": 0},
        max_replicas_per_node=1,  # for the sake of its ports
        **shared,
    )
    built: Application = router_deployment.bind(launch, port, admin_port, workers)
    return built
