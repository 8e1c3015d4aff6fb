"""The `controller` command."""

import dataclasses
import re
from typing import Annotated

import uvloop

from kvbaton.errors import SetupError
from kvbaton.net.sockets import listen
from kvbaton.protocol.lifecycle import Role
from kvbaton.targets import Targets
from kvbaton_cli.commands.flag_kinds import flag
from kvbaton_cli.commands.flags import (
    AdminPort,
    FirstTokenTarget,
    Host,
    LogFormat,
    LogLevel,
    TokenGapTarget,
)
from kvbaton_cli.commands.services import service
from kvbaton_cli.runtime import cluster_token, logs
from kvbaton_controller.decisions import Deadlines
from kvbaton_controller.settings import ControllerSettings, ScaledModel
from kvbaton_controller.sizing import Bounds, Scaling

_AUTOSCALE_ENTRY = re.compile(
    r"(?:(?P<model>[a-z0-9-]+)/)?"
    r"(?P<role>prefill|decode|mixed):(?P<deployment>[a-z0-9.-]+)"
    r":(?P<min>[0-9]{1,4}):(?P<max>[0-9]{1,4})"
)


def controller(
    *,
    namespace: Annotated[str, flag("namespace", "The namespace of the pods.", metavar="NAME")],
    selector: Annotated[
        str, flag("selector", "A label selector for routers and workers.", metavar="LABELS")
    ],
    lease: Annotated[
        str,
        flag(
            "lease",
            "The name of the Lease by which controllers elect their leader.",
            metavar="NAME",
        ),
    ],
    service_account: Annotated[
        str,
        flag(
            "service-account",
            "The service account that owns the Lease.",
            metavar="NAME",
            show_default="the Lease's name",
        ),
    ] = "",
    host: Host = "127.0.0.1",
    admin_port: AdminPort = 8031,
    router_delay: Annotated[
        float,
        flag(
            "router-delay",
            "How long a router gets to leave its Service before it drains.",
            min=0,
            metavar="SECONDS",
        ),
    ] = 5.0,
    drain_timeout: Annotated[
        float,
        flag(
            "drain-timeout",
            "How long a pod may drain before it is ordered to stop.",
            min=0,
            metavar="SECONDS",
        ),
    ] = 600.0,
    wedged_timeout: Annotated[
        float,
        flag(
            "wedged-timeout",
            "How long a pod may be stalled or silent before it is replaced.",
            min=1,
            metavar="SECONDS",
        ),
    ] = 30.0,
    watch_nodes: Annotated[
        bool,
        flag(
            "watch-nodes", "Drain the pods of nodes that are cordoned or about to end.", switch=True
        ),
    ] = False,
    termination_taints: Annotated[
        str,
        flag(
            "termination-taints",
            "The keys of taints that announce a node's end.",
            metavar="KEY,...",
        ),
    ] = "",
    autoscale: Annotated[
        str,
        flag(
            "autoscale",
            "The Deployments to scale, each with its role and its bounds.",
            metavar="[MODEL/]ROLE:DEPLOYMENT:MIN:MAX,...",
        ),
    ] = "",
    startup_time: Annotated[
        float,
        flag(
            "startup-time", "How long a new worker takes until it serves.", min=0, metavar="SECONDS"
        ),
    ] = 120.0,
    scaling_window: Annotated[
        float,
        flag(
            "scaling-window",
            "The time over which demand is averaged.",
            min=10,
            max=3600,
            metavar="SECONDS",
        ),
    ] = 120.0,
    first_token_target: FirstTokenTarget = Targets.first_token_s,
    token_gap_target: TokenGapTarget = Targets.token_gap_s,
    log_level: LogLevel = "info",
    log_format: LogFormat = "text",
) -> None:
    """Run the controller, which drains, replaces and scales pods.

    It runs in a pod, and the Helm chart sets its flags. It needs KVBATON_CLUSTER_TOKEN, the secret
    of its routers and workers.
    """
    with service("controller", logs.Settings(log_level, log_format)):
        from kvbaton_controller.service import run_controller

        scaling = Scaling(
            bounds={},
            first_token_s=first_token_target,
            token_gap_s=token_gap_target,
            startup_s=startup_time,
            window_s=scaling_window,
        )
        settings = ControllerSettings(
            namespace=namespace,
            selector=selector,
            lease=lease,
            service_account=service_account,
            cluster_tokens=cluster_token.required(),
            admin=listen(host, admin_port, "--admin-port"),
            deadlines=Deadlines(router_delay, drain_timeout, wedged_timeout),
            scaled_models=_scaled_models(autoscale, scaling),
            watch_nodes=watch_nodes,
            termination_taints=frozenset(key.strip() for key in termination_taints.split(",")),
        )
        uvloop.run(run_controller(settings))


def _scaled_models(text: str, scaling: Scaling) -> dict[str, ScaledModel]:
    """Parses --autoscale. MODEL is the label kvbaton.io/model, which the first model lacks."""
    models = {"": ScaledModel(scaling, {})}
    for entry in filter(None, map(str.strip, text.split(","))):
        found = _AUTOSCALE_ENTRY.fullmatch(entry)
        if not (found and 1 <= int(found["min"]) <= int(found["max"])):
            raise SetupError(f"--autoscale needs ROLE:DEPLOYMENT:MIN:MAX from 1 up, not {entry!r}")
        role = Role(found["role"])
        key = found["model"] or ""
        before = models.get(key, ScaledModel(scaling, {}))
        bounds = {**before.scaling.bounds, role: Bounds(int(found["min"]), int(found["max"]))}
        deployments = {**before.deployments, role: found["deployment"]}
        models[key] = ScaledModel(dataclasses.replace(scaling, bounds=bounds), deployments)
    return models
