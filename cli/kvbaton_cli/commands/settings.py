"""Turns flags into a router's or a worker's settings, whether a command or Ray Serve runs it."""

import json
import logging
import math
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from kvbaton import host
from kvbaton.errors import SetupError
from kvbaton.offload.settings import TierSettings
from kvbaton.targets import Targets
from kvbaton.worker.ranks.launch import Launcher
from kvbaton.worker.settings import WorkerSettings
from kvbaton_cli.commands.flags import CommonFlags, RouterFlags, WorkerFlags
from kvbaton_cli.commands.model_flags import parse_extra_model, parse_lora_module
from kvbaton_cli.processes.private_store import PrivateStore
from kvbaton_cli.runtime import cluster_token
from kvbaton_cli.runtime.ports import Sockets
from kvbaton_router.settings import ModelSettings, RequestDefaults, RouterSettings, WorkerName
from kvbaton_router.store.settings import DAY_S, StoreSettings
from kvbaton_router.store.url import SqliteUrl, StoreUrl, parse_url

log = logging.getLogger(__name__)

_POD_UID = "KVBATON_POD_UID"
_POD_NAME = "KVBATON_POD_NAME"
_NODE_NAME = "KVBATON_NODE_NAME"
_OTLP = "OTEL_EXPORTER_OTLP"
_TRACES_PATH = "/v1/traces"
_SCHEMES = ("http://", "https://")


def router_settings(
    model: str,
    flags: RouterFlags,
    common: CommonFlags,
    sockets: Sockets,
    workers: Sequence[WorkerName],
    extra_models: Sequence[str] = (),
) -> RouterSettings:
    name, *aliases = common.served_model_name or [model]
    defaults = request_defaults(flags)
    if os.environ.get("VLLM_API_KEY") and not (flags.api_key or flags.tenants):
        log.warning("the API needs no key: VLLM_API_KEY is not read; set KVBATON_API_KEY instead")
    first = ModelSettings(
        model=model,
        revision=common.revision,
        served_model_name=name,
        model_aliases=aliases,
        chat_template=flags.chat_template,
        tool_call_parser=flags.tool_call_parser,
        reasoning_parser=flags.reasoning_parser,
        max_model_len=common.max_model_len,
        hf_overrides=common.hf_overrides,
        workers=workers,
    )
    models = [first, *map(parse_extra_model, extra_models)]
    return RouterSettings(
        models=[replace(each, defaults=defaults) for each in models],
        lora_modules=[parse_lora_module(each) for each in common.lora_modules or []],
        adapters_file=_path(flags.adapters),
        tenants_file=_path(flags.tenants),
        store=store_settings(flags),
        cluster_tokens=cluster_token.required(),
        pod_uid=os.environ.get(_POD_UID),
        pod_name=os.environ.get(_POD_NAME),
        node_name=os.environ.get(_NODE_NAME),
        api_key=flags.api_key,
        allowed_origins=flags.allowed_origins or [],
        metrics_on_api_port=flags.metrics_on_api_port,
        root_path=f"/{(flags.root_path or '').strip('/')}".rstrip("/"),
        keep_alive_s=flags.timeout_keep_alive,
        otlp_endpoint=traces_url(flags),
        api=sockets.main,
        admin=sockets.admin,
        placement=flags.placement,
        prefix_fetch=flags.prefix_fetch,
        audit_rate=flags.audit_rate,
        targets=Targets(common.first_token_target, common.token_gap_target),
        max_sequences=flags.max_sequences,
        max_queue_wait_s=flags.max_queue_wait,
        worker_timeout_s=flags.worker_timeout,
        drain_timeout_s=common.drain_timeout,
    )


def request_defaults(flags: RouterFlags) -> RequestDefaults:
    return RequestDefaults(
        generation_config=flags.generation_config,
        override_generation_config=json.loads(flags.override_generation_config or "{}"),
        chat_template_kwargs=json.loads(flags.default_chat_template_kwargs or "{}"),
        prefix_caching=flags.enable_prefix_caching,
        tokens_as_token_ids=flags.return_tokens_as_token_ids,
        force_include_usage=flags.enable_force_include_usage,
    )


def store_settings(flags: RouterFlags, private: PrivateStore | None = None) -> StoreSettings | None:
    """`private` is the store that `serve` keeps if the flags name none."""
    url: StoreUrl
    if private:
        url = SqliteUrl(Path(private.path))
    elif flags.store:
        url = parse_url(flags.store)
    else:
        return None
    return StoreSettings(
        url=url,
        retention_s=flags.store_retention_days * DAY_S,
        max_response_bytes=flags.store_max_response_mib << 20,
        max_tenant_bytes=flags.store_max_tenant_mib << 20 if flags.store_max_tenant_mib else None,
        private_bytes=private.size_bytes if private else None,
    )


def _path(given: str | None) -> Path | None:
    return Path(given).expanduser() if given else None


def traces_url(flags: RouterFlags) -> str | None:
    """Where to send traces: by the flag, or else by OpenTelemetry's variables.

    Those may be meant for other software, so a value that we cannot use only turns traces off.
    """
    if flags.otlp_endpoint:
        if not flags.otlp_endpoint.startswith(_SCHEMES):
            raise SetupError("--otlp-endpoint must be an HTTP URL, such as http://collector:4318")
        return _with_traces_path(flags.otlp_endpoint)
    base = os.environ.get(f"{_OTLP}_ENDPOINT")
    url = os.environ.get(f"{_OTLP}_TRACES_ENDPOINT") or (base and _with_traces_path(base))
    if not url or os.environ.get("OTEL_TRACES_EXPORTER") == "none":
        return None
    protocol = os.environ.get(f"{_OTLP}_TRACES_PROTOCOL") or os.environ.get(f"{_OTLP}_PROTOCOL")
    if protocol == "grpc" or not url.startswith(_SCHEMES):
        log.warning("traces are off: %s_* name no HTTP endpoint; use --otlp-endpoint", _OTLP)
        return None
    return url


def _with_traces_path(base: str) -> str:
    return base.rstrip("/").removesuffix(_TRACES_PATH) + _TRACES_PATH


def tier_settings(flags: WorkerFlags) -> TierSettings:
    if math.isnan(flags.kv_host_gib) or math.isnan(flags.kv_offload_gib):
        raise SetupError("--kv-host-gib and --kv-offload-gib need numbers")
    return TierSettings(
        host_bytes=int(flags.kv_host_gib * 2**30),
        folder=flags.kv_offload_dir or None,
        disk_bytes=int(flags.kv_offload_gib * 2**30),
    )


def worker_settings(
    role: str,
    model: str,
    flags: WorkerFlags,
    common: CommonFlags,
    sockets: Sockets,
    launcher: Launcher,
) -> WorkerSettings:
    return WorkerSettings(
        model=model,
        revision=common.revision,
        served_model_names=tuple(common.served_model_name or ()),
        options=flags.model_options(common),
        tiers=tier_settings(flags),
        ranks=flags.num_ranks(role),
        launcher=launcher,
        threads=flags.threads_per_rank(flags.num_ranks(role)),
        memory_bytes=host.memory_bytes(),
        local_world_size=flags.num_ranks(role),
        cluster_tokens=cluster_token.required(),
        pod_uid=os.environ.get(_POD_UID),
        pod_name=os.environ.get(_POD_NAME),
        node_name=os.environ.get(_NODE_NAME),
        control=sockets.main,
        admin=sockets.admin,
        overlap=flags.overlap,
        speculative_tokens=flags.speculative_tokens,
        token_gap_s=common.token_gap_target,
        require_rdma=flags.require_rdma,
        stall_timeout_s=flags.stall_timeout,
        transfer_timeout_s=flags.transfer_timeout,
        lease_timeout_s=flags.lease_timeout,
        drain_timeout_s=common.drain_timeout,
    )
