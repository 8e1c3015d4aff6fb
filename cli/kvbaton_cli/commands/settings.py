"""From flags to what a service is started with, wherever it runs."""

import logging
import os
import socket
from collections.abc import Sequence

from kvbaton import host as machine
from kvbaton.errors import SetupError
from kvbaton.targets import Targets
from kvbaton.worker.ranks.launch import Launcher
from kvbaton.worker.settings import WorkerSettings
from kvbaton_cli.commands.flags import CommonFlags, RouterFlags, WorkerFlags
from kvbaton_cli.runtime import cluster_token
from kvbaton_router.settings import RouterSettings, WorkerSource

log = logging.getLogger(__name__)

_POD_UID = "KVBATON_POD_UID"
_OTLP, _TRACES, _SCHEMES = "OTEL_EXPORTER_OTLP", "/v1/traces", ("http://", "https://")

Sockets = tuple[socket.socket, socket.socket]  # the main port's, and the admin port's


def router_settings(
    model: str,
    own: RouterFlags,
    common: CommonFlags,
    sockets: Sockets,
    workers: Sequence[WorkerSource],
) -> RouterSettings:
    name, *aliases = common.served_model_name or [model]
    return RouterSettings(
        model=model,
        revision=common.revision,
        served_model_name=name,
        model_aliases=aliases,
        chat_template=own.chat_template,
        tool_call_parser=own.tool_call_parser,
        max_model_len=common.max_model_len,
        workers=workers,
        cluster_tokens=cluster_token.required(),
        pod_uid=os.environ.get(_POD_UID),
        api_key=own.api_key,
        allowed_origins=own.allowed_origins or [],
        keep_alive_s=own.timeout_keep_alive,
        otlp_endpoint=traces_url(own),
        api=sockets[0],
        admin=sockets[1],
        placement=own.placement,
        targets=Targets(common.first_token_target, common.token_gap_target),
        max_sequences=own.max_sequences,
        max_queue_wait_s=own.max_queue_wait,
        worker_timeout_s=own.worker_timeout,
        drain_timeout_s=common.drain_timeout,
    )


def traces_url(own: RouterFlags) -> str | None:
    """By the flag, or else by OpenTelemetry's variables, which may be meant for other software."""
    if own.otlp_endpoint:
        if not own.otlp_endpoint.startswith(_SCHEMES):
            raise SetupError("--otlp-endpoint must be an HTTP URL, such as http://collector:4318")
        return _below(own.otlp_endpoint)
    base = os.environ.get(f"{_OTLP}_ENDPOINT")
    url = os.environ.get(f"{_OTLP}_TRACES_ENDPOINT") or (base and _below(base))
    if not url or os.environ.get("OTEL_TRACES_EXPORTER") == "none":
        return None
    protocol = os.environ.get(f"{_OTLP}_TRACES_PROTOCOL") or os.environ.get(f"{_OTLP}_PROTOCOL")
    if protocol == "grpc" or not url.startswith(_SCHEMES):
        log.warning("traces are off: %s_* name no HTTP endpoint; use --otlp-endpoint", _OTLP)
        return None
    return url


def _below(base: str) -> str:
    return base.rstrip("/").removesuffix(_TRACES) + _TRACES


def worker_settings(
    role: str,
    model: str,
    own: WorkerFlags,
    common: CommonFlags,
    sockets: Sockets,
    launcher: Launcher,
) -> WorkerSettings:
    return WorkerSettings(
        model=model,
        revision=common.revision,
        served_model_names=tuple(common.served_model_name or ()),
        options=own.model_options(common),
        ranks=own.ranks(role),
        launcher=launcher,
        threads=own.threads_among(own.ranks(role)),
        memory_bytes=machine.memory_bytes(),
        local_world_size=own.ranks(role),
        cluster_tokens=cluster_token.required(),
        pod_uid=os.environ.get(_POD_UID),
        control=sockets[0],
        admin=sockets[1],
        overlap=own.overlap,
        speculative_tokens=own.speculative_tokens,
        token_gap_s=common.token_gap_target,
        require_rdma=own.require_rdma,
        stall_timeout_s=own.stall_timeout,
        transfer_timeout_s=own.transfer_timeout,
        lease_timeout_s=own.lease_timeout,
        drain_timeout_s=common.drain_timeout,
    )
